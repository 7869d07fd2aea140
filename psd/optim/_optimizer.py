"""The base of psd's optimizers: a public `step` that checks, over a core that does not."""

import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from .. import _kernels, _tree
from .._backend import Array, is_narrow
from .._foreign import Bridge, bridge_for_steps, largest_value
from .._tree import Leaves, Tree
from ._state import SKIPPED, Shapes, State, next_state, require_skipped, require_slots

# By parameter name: its new value, its new slots, and its peak. A peak is the value's largest
# magnitude, left on its device. It is not finite if anything in the step was not.
Moves = dict[str, tuple[Array, Leaves, Array]]


class NotFiniteError(ValueError):
    """A step met or made a number that is not finite, in the parameter ``name``."""

    name = ""


class Optimizer:
    """The base of psd's optimizers. One holds no state, so it can be shared and pickled.

    Your own optimizer needs only the two methods, and need not inherit from this class.
    """

    def _groups(self, params: Leaves) -> list[tuple["Rule", Leaves]]:
        """The parameters, divided among the rules that move them."""
        raise TypeError(f"{type(self).__name__} must define both init and step")

    def init(self, params: Tree) -> Any:
        """The state before the first step.

        Parameters
        ----------
        params : array, or nested dicts, lists and tuples of arrays

        Returns
        -------
        State
        """
        leaves = _tree.flatten("params", params)
        _tree.require_one_place(leaves)
        rules = Plan(self, leaves).rules
        return State(0, {name: rules[name]._init_slots(x) for name, x in leaves.items()})

    def step(self, params: Tree, grads: Tree, state: Any, **extras: Any) -> tuple[Tree, Any]:
        """Take one step. No input is written to.

        Parameters
        ----------
        params, grads : arrays, or nested dicts, lists and tuples of arrays
            With the same names and shapes. A gradient of None leaves its parameter alone.
        state : State
            From `init` or the last step.
        **extras
            ``learning_rate`` replaces the optimizer's own for this step. `newton` takes
            ``hessian``, and `preconditioned` takes ``preconditioner``.

        Returns
        -------
        params, state
            In the library and on the device of ``params``.

        Raises
        ------
        ValueError
            If a gradient or a result is not finite. The message names the parameter.
        """
        given = _tree.named("params", params)
        leaves = _tree.as_floats("params", given)
        gradients = _tree.flatten_gradients(grads, leaves, params)
        plan = Plan(self, leaves, bridge_for_steps(next(iter(leaves.values()))))
        if bridge := plan.bridge:
            _tree.require_one_place(leaves)
            narrow = {k: (largest_value(x), x.dtype) for k, x in given.items() if is_narrow(x)}
            move = functools.partial(_checked_move, plan, narrow)
            outline = functools.partial(_outline, plan)
            moved, slots = bridge.call(move, outline, leaves, gradients, state, extras)
            moved = {name: bridge.restore(x, given[name]) for name, x in moved.items()}
        else:
            moved, slots = _checked_move(plan, {}, leaves, gradients, state, extras)
        return _tree.unflatten(params, given | moved), next_state(state, leaves, slots)


class Rule(Optimizer):
    """An optimizer that moves its parameters itself, and does not divide them among others."""

    learning_rate: Any
    _keywords: ClassVar[frozenset[str]] = frozenset({"learning_rate"})

    def _groups(self, params: Leaves) -> list[tuple["Rule", Leaves]]:
        return [(self, params)]

    def _init_slots(self, param: Array) -> Leaves:
        raise NotImplementedError

    def _slot_shapes(self, shape: tuple[int, ...]) -> Shapes | None:
        """The shapes that `_init_slots` gives, or None if the user's own parts choose them."""
        raise NotImplementedError

    def _move(
        self,
        params: Leaves,
        grads: Leaves,
        state: State,
        extras: Mapping[str, Any],
        bridge: Bridge | None,
    ) -> Moves:
        """Move those of ``params`` that are in ``grads``."""
        raise NotImplementedError


def _require_rates(rates: Mapping[str, Any], members: Leaves, params: Leaves) -> None:
    if unknown := [name for name in rates if name not in params]:
        raise ValueError(f"learning_rate names {unknown}, but params has only {list(params)}")
    if missing := [name for name in members if name not in rates]:
        raise ValueError(f"learning_rate has no entry for {missing[0]!r}")


class Plan:
    """Which rule moves which parameter. A bridge gives users' code its library's arrays."""

    def __init__(self, optimizer: Optimizer, params: Leaves, bridge: Bridge | None = None) -> None:
        self.bridge, self.groups = bridge, []
        self.rules: dict[str, Rule] = {}
        self.keywords: frozenset[str] = frozenset()
        for rule, members in optimizer._groups(params):
            if isinstance(rule.learning_rate, dict):
                _require_rates(rule.learning_rate, members, params)
            if members:
                self.groups.append((rule, list(members)))
                self.rules |= dict.fromkeys(members, rule)
            self.keywords |= rule._keywords

    def require_state(self, params: Leaves, state: State) -> None:
        """Refuse a state that belongs to other parameters or another optimizer."""
        if not isinstance(state, State):
            raise TypeError(f"state must come from the optimizer's init or step, not {type(state)}")
        _tree.require_names("state", state.slots, params)
        for name, param in params.items():
            if not isinstance(slots := state.slots[name], dict):
                raise TypeError(f"state[{name!r}] must be a dict of arrays, not {type(slots)}")
            if SKIPPED in slots:
                require_skipped(name, state)
            if (shapes := self.rules[name]._slot_shapes(param.shape)) is not None:
                require_slots(f"state[{name!r}]", slots, shapes, param)

    def move(
        self, params: Leaves, grads: Leaves, state: State, extras: Mapping[str, Any]
    ) -> tuple[Leaves, dict[str, Leaves], Leaves]:
        """The new values, slots and peaks of the parameters in ``grads``, with no wait."""
        if extras and (unknown := extras.keys() - self.keywords):
            raise TypeError(f"this optimizer's step takes no {sorted(unknown)}")
        moves: Moves = {}
        # The peaks report any overflow, and by name.
        with np.errstate(all="ignore"):
            for rule, names in self.groups:
                members = params if len(self.groups) == 1 else {k: params[k] for k in names}
                moves |= rule._move(members, grads, state, extras, self.bridge)
        moved, slots, peaks = {}, {}, {}
        for name in grads:
            moved[name], slots[name], peaks[name] = moves[name]
        return moved, slots, peaks


def _checked_move(
    plan: Plan,
    narrow: Mapping[str, tuple[float, Any]],
    params: Leaves,
    grads: Leaves,
    state: State,
    extras: Mapping[str, Any],
) -> tuple[Leaves, dict[str, Leaves]]:
    """``narrow`` has the largest value and the dtype of parameters that end in half precision."""
    plan.require_state(params, state)
    moved, slots, peaks = plan.move(params, grads, state, extras)
    for name, peak in peaks.items():
        if not math.isfinite(peak) or (name in narrow and peak > narrow[name][0]):
            dtype = narrow[name][1] if name in narrow else params[name].dtype
            error = NotFiniteError(_cause(name, params[name], grads[name], dtype))
            error.name = name
            raise error
    return moved, slots


def _cause(name: str, param: Array, gradient: Array, dtype: Any) -> str:
    for argument, array in ("grads", gradient), ("params", param):
        if not math.isfinite(_kernels.largest_magnitude(array)):
            return f"{argument}[{name!r}] must be finite, but holds NaN or infinity"
    return f"the step for {name!r} overflows {dtype}"


def _outline(
    plan: Plan, params: Leaves, grads: Leaves, state: State, extras: Mapping[str, Any]
) -> tuple[Leaves, dict[str, Leaves]]:
    """Arrays with the shapes and dtypes of `_checked_move`'s, for JAX to trace."""
    plan.require_state(params, state)
    slots = {name: dict(state.slots[name]) for name in grads}
    for name, own in slots.items():
        for slot, shape in (plan.rules[name]._slot_shapes(params[name].shape) or {}).items():
            own.setdefault(slot, np.empty(shape, params[name].dtype))
    return grads, slots
