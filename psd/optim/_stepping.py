"""Any optimizer as a training loop uses it: checked once, then called on flat dicts of arrays."""

import inspect
import math
from collections.abc import Callable
from typing import Any, TypeAlias

from .. import _kernels, _tree
from .._backend import cast
from .._foreign import Bridge, bridge_for
from .._tree import Leaves, Tree
from ._optimizer import NotFiniteError, Optimizer, Peaks
from ._schedules import rate_at
from ._standardized import Standardized

Stepper: TypeAlias = Callable[[Leaves, Leaves, Any, dict[str, Any]], tuple[Leaves, Any, Peaks]]


def is_optimizer(value: Any) -> bool:
    """Whether this is an object, not a class, with the methods ``init`` and ``step``."""
    methods = getattr(value, "init", None), getattr(value, "step", None)
    return all(map(callable, methods)) and not isinstance(value, type)


def is_built_in(optimizer: Any) -> bool:
    """Whether both methods are psd's own, so that the unchecked core can stand in for them."""
    kind = type(optimizer)
    return all(getattr(kind, name, None) is getattr(Optimizer, name) for name in ("init", "step"))


def named_keywords(optimizer: Any, params: Tree) -> set[str]:
    """The extras that a step asks for by name. A partition asks for those that its members do."""
    leaves = _tree.flatten("params", params)
    if is_built_in(optimizer):
        return set(optimizer._plan(leaves).keywords)
    if hasattr(type(optimizer), "_named_keywords"):
        return optimizer._named_keywords(leaves)
    return set(list(inspect.signature(optimizer.step).parameters)[3:])


def takes_any_keyword(optimizer: Any) -> bool:
    """Whether a user's ``step`` has ``**extras``."""
    parameters = inspect.signature(optimizer.step).parameters.values()
    return not is_built_in(optimizer) and any(x.kind is x.VAR_KEYWORD for x in parameters)


def stepper(optimizer: Any, params: Tree, state: Any, bridge: Bridge | None = None) -> Stepper:
    """A function ``(params, grads, state, extras) -> (params, state, peaks)`` on dicts by name.

    A parameter that ``grads`` lacks has a gradient of None, and no peak. With a ``bridge``, the
    arrays are views of PyTorch's or JAX's, and the user's own code gets that library's arrays.
    """
    if type(optimizer) is Standardized:
        inner = stepper(optimizer.optimizer, params, state, bridge)
        return optimizer._around(inner, _tree.flatten("params", params))
    # Not if it is inherited: a subclass may have a step of its own.
    if "_stepper" in vars(type(optimizer)):
        return optimizer._stepper(params, state)
    if not is_built_in(optimizer):
        return _through_public_step(optimizer, params, bridge)
    leaves = _tree.flatten("params", params)
    crossing = bridge_for(next(iter(leaves.values())), stays=True)
    checked = crossing.take((leaves, state)) if crossing else (leaves, state)
    optimizer._plan(leaves).require_state(*checked)

    def step(params: Leaves, grads: Leaves, state: Any, extras: dict[str, Any]) -> Any:
        # A model may change a parameter's dtype between steps.
        plan = optimizer._plan(params)
        if not crossing:
            return plan.move(params, grads, state, extras, bridge)
        *new, peaks = plan.move(*crossing.take((params, grads, state, extras)), bridge or crossing)
        return *crossing.give(new), peaks

    return step


def _through_public_step(optimizer: Any, template: Tree, bridge: Bridge | None) -> Stepper:
    method = f"{type(optimizer).__name__}.step"
    shapes = {name: x.shape for name, x in _tree.flatten("params", template).items()}

    def step(params: Leaves, grads: Leaves, state: Any, extras: dict[str, Any]) -> Any:
        grads = dict.fromkeys(params) | grads
        args = _tree.unflatten(template, params), _tree.unflatten(template, grads), state
        if bridge:
            args, extras = bridge.give((args, extras))
        try:
            result = optimizer.step(*args, **extras)
        except NotFiniteError as error:
            # One of psd's optimizers failed inside the user's. To a loop, that is a divergence.
            failed = error.name if error.name in params else next(iter(params))
            return params, state, Peaks([([failed], [math.nan])])
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(f"{method} must return (params, state), not {type(result).__name__}")
        moved, state = bridge.take(result) if bridge else result
        moved = _tree.flatten(f"{method}'s params", moved)
        _tree.require_shapes(f"{method}'s params", moved, shapes)
        moved = {name: cast(moved[name], param.dtype) for name, param in params.items()}
        peaks = Peaks()
        for name, x in moved.items():
            peaks.add(name, _kernels.largest_magnitude(x))
        return moved, state, peaks

    return step


def has_stopped(optimizer: Any, params: Tree, first_step: int, last_step: int) -> bool:
    """Whether every step size is known to be 0 at both of these steps."""
    if hasattr(type(optimizer), "_has_stopped"):
        return optimizer._has_stopped(first_step)
    if type(optimizer) is Standardized:
        optimizer = optimizer.optimizer
    return is_built_in(optimizer) and all(
        rate_at(group.rule.learning_rate, name, step) == 0
        for name, group in optimizer._plan(_tree.flatten("params", params)).group_of.items()
        for step in (first_step, last_step)
    )
