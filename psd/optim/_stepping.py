"""Any optimizer as a training loop uses it: checked once, then called on flat dicts of arrays."""

from collections.abc import Callable
from typing import Any, TypeAlias

from .. import _kernels, _tree
from .._foreign import Bridge
from .._tree import Leaves, Tree
from . import _steepest
from ._optimizer import Optimizer, advance, bridged_rules
from ._state import require_state

Stepper: TypeAlias = Callable[[Leaves, Leaves, Any, dict[str, Any]], tuple[Leaves, Any, Leaves]]


def is_optimizer(value: Any) -> bool:
    """Whether this is an object, not a class, with the methods ``init`` and ``step``."""
    methods = getattr(value, "init", None), getattr(value, "step", None)
    return all(map(callable, methods)) and not isinstance(value, type)


def _is_built_in(optimizer: Any) -> bool:
    return getattr(optimizer.step, "__func__", None) is Optimizer.step


def stepper(optimizer: Any, params: Tree, state: Any, bridge: Bridge | None = None) -> Stepper:
    """A function ``(params, grads, state, extras) -> (params, state, peaks)`` on dicts by name.

    A parameter that ``grads`` lacks has a gradient of None. A peak is the largest magnitude in a
    new parameter, left on its device; it is not finite if the step failed. With a ``bridge``, the
    arrays are views of PyTorch's or JAX's, and the user's own code gets that library's arrays.
    """
    leaves = _tree.flatten("params", params)
    if _is_built_in(optimizer):
        rules = optimizer.checked_rules(leaves)
        require_state(rules, leaves, state)
        rules = bridged_rules(rules, bridge) if bridge else rules
        return lambda params, grads, state, extras: advance(rules, params, grads, state, **extras)

    template, source = params, f"the params from {type(optimizer).__name__}.step"
    shapes = {name: leaf.shape for name, leaf in leaves.items()}

    def step(params: Leaves, grads: Leaves, state: Any, extras: dict[str, Any]) -> Any:
        grads = dict.fromkeys(params) | grads
        args = _tree.unflatten(template, params), _tree.unflatten(template, grads), state
        if bridge:
            args, extras = bridge.give((args, extras))
        result = optimizer.step(*args, **extras)
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(f"{type(optimizer).__name__}.step must return (params, state)")
        moved, state = bridge.take(result) if bridge else result
        moved = _tree.flatten(source, moved)
        _tree.require_shapes(source, moved, shapes)
        return moved, state, {name: _kernels.largest_magnitude(x) for name, x in moved.items()}

    return step


def has_stopped(optimizer: Any, params: Tree, first_step: int, last_step: int) -> bool:
    """Whether every step size is known to be 0 at both of these steps."""
    if not _is_built_in(optimizer):
        return False
    rules = optimizer.checked_rules(_tree.flatten("params", params))
    return _steepest.has_stopped(rules, first_step, last_step)
