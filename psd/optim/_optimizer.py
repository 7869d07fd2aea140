"""The base of psd's optimizers: a public `step` that checks, over a core that does not."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from .. import _kernels, _tree
from .._backend import Array, is_narrow, namespace, on_host, to_numpy
from .._foreign import Bridge, bridge_for_steps, largest_value
from .._tree import Leaves, Tree
from ._schedules import LearningRate, checked_learning_rate, rate_at
from ._state import SKIPPED, Shapes, State, next_state, require_skipped, require_slots

# An optimizer keeps the plans for this many different trees.
_KEPT_PLANS = 32


class Request(NamedTuple):
    """What a step is given besides the parameters."""

    grads: Leaves  # without those that are None
    state: State
    extras: Mapping[str, Any]
    bridge: Bridge | None  # gives users' code its own library's arrays
    in_place: bool  # whether results may be written over the parameters and their slots

    def cohorts(self, params: Leaves, rates: LearningRate) -> dict[tuple[int, float], list[str]]:
        """The names of the parameters to move, by their count of gradients and their step size."""
        step, slots = int(self.state.step), self.state.slots
        if "learning_rate" in self.extras:
            rates = checked_learning_rate(self.extras["learning_rate"])
        # A schedule that all the parameters share is called once.
        rate = None if isinstance(rates, dict) else rate_at(rates, "", step)
        cohorts: dict[tuple[int, float], list[str]] = {}
        for name in params:
            if name in self.grads:
                seen = step - int(slots[name][SKIPPED]) if SKIPPED in slots[name] else step
                key = seen, rate_at(rates, name, step) if rate is None else rate
                cohorts.setdefault(key, []).append(name)
        return cohorts


class Move(NamedTuple):
    """The new values and slots of parameters that were moved together.

    A peak is a new value's largest magnitude, and is not finite if anything in its step was not.
    On a GPU the peaks are one vector, which is left there.
    """

    names: Sequence[str]
    params: Sequence[Array]
    slots: Sequence[Leaves]
    peaks: Sequence[Array]


class Peaks(list[tuple[Sequence[str], Sequence[Array]]]):
    """The names and peaks of each `Move` in a step."""

    def by_name(self) -> Leaves:
        """Still on their device."""
        return {name: x for names, peaks in self for name, x in zip(names, peaks, strict=True)}

    def read(self) -> dict[str, float]:
        """On the host, after one wait."""
        found: dict[str, float] = {}
        remote_names: list[str] = []
        vectors = []
        for names, peaks in self:
            if type(peaks) is list or on_host(peaks):
                found.update(zip(names, map(float, peaks), strict=True))
            else:
                remote_names += names
                vectors.append(peaks)
        if vectors:
            joined = namespace(vectors[0]).concat(vectors) if vectors[1:] else vectors[0]
            found.update(zip(remote_names, to_numpy(joined).tolist(), strict=True))
        return found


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

    def _plan(self, params: Leaves) -> "Plan":
        """It is made once for parameters of these names, shapes and dtypes."""
        plans = vars(self).setdefault("_plans", {})
        key = tuple([(name, type(x), x.shape, x.dtype) for name, x in params.items()])
        if (plan := plans.get(key)) is None:
            if len(plans) >= _KEPT_PLANS:
                plans.clear()
            plan = plans[key] = Plan(self, params)
        return plan

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_plans"}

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
        rules = self._plan(leaves).rules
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
        plan = self._plan(leaves)
        if bridge := bridge_for_steps(next(iter(leaves.values()))):
            _tree.require_one_place(leaves)
            narrow = {k: (largest_value(x), x.dtype) for k, x in given.items() if is_narrow(x)}
            move = functools.partial(_checked_move, plan, bridge, narrow)
            outline = functools.partial(_outline, plan)
            moved, slots = bridge.call(move, outline, leaves, gradients, state, extras)
            moved = {name: bridge.restore(x, given[name]) for name, x in moved.items()}
        else:
            moved, slots = _checked_move(plan, None, {}, leaves, gradients, state, extras)
        return _tree.unflatten(params, given | moved), next_state(state, slots)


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

    def _move(self, params: Leaves, request: Request) -> Iterator[Move]:
        """Move those parameters of one of `_groups` that have a gradient."""
        raise NotImplementedError


def _require_rates(rates: Mapping[str, Any], members: Leaves, params: Leaves) -> None:
    if unknown := [name for name in rates if name not in params]:
        raise ValueError(f"learning_rate names {unknown}, but params has only {list(params)}")
    if missing := [name for name in members if name not in rates]:
        raise ValueError(f"learning_rate has no entry for {missing[0]!r}")


class Plan:
    """Which rule moves which parameters together. It holds no arrays."""

    def __init__(self, optimizer: Optimizer, params: Leaves) -> None:
        self.groups: list[tuple[Rule, list[str]]] = []
        self.rules: dict[str, Rule] = {}
        self.keywords: frozenset[str] = frozenset()
        self._accepted: Any = None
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
        layout = []
        for name, slots in state.slots.items():
            if not isinstance(slots, dict):
                raise TypeError(f"state[{name!r}] must be a dict of arrays, not {type(slots)}")
            for slot, x in slots.items():
                if slot == SKIPPED:
                    require_skipped(name, state)
                else:
                    layout.append(
                        (name, slot, type(x), getattr(x, "shape", None), getattr(x, "dtype", None))
                    )
        if layout != self._accepted:
            for name, param in params.items():
                if (shapes := self.rules[name]._slot_shapes(param.shape)) is not None:
                    require_slots(f"state[{name!r}]", state.slots[name], shapes, param)
            self._accepted = layout

    def move(
        self,
        params: Leaves,
        grads: Leaves,
        state: State,
        extras: Mapping[str, Any],
        bridge: Bridge | None = None,
        in_place: bool = False,
    ) -> tuple[Leaves, dict[str, Leaves], Peaks]:
        """The new values, slots and peaks of the parameters in ``grads``, with no wait."""
        if extras and (unknown := extras.keys() - self.keywords):
            raise TypeError(f"this optimizer's step takes no {sorted(unknown)}")
        request = Request(grads, state, extras, bridge, in_place)
        # Copies, which give the results the order of the gradients.
        moved, slots, peaks = dict(grads), dict(grads), Peaks()
        for rule, names in self.groups:
            members = params if len(self.groups) == 1 else {k: params[k] for k in names}
            for move in rule._move(members, request):
                for i, name in enumerate(move.names):
                    moved[name], slots[name] = move.params[i], move.slots[i]
                peaks.append((move.names, move.peaks))
        return moved, slots, peaks


def _checked_move(
    plan: Plan,
    bridge: Bridge | None,
    narrow: Mapping[str, tuple[float, Any]],
    params: Leaves,
    grads: Leaves,
    state: State,
    extras: Mapping[str, Any],
) -> tuple[Leaves, dict[str, Leaves]]:
    """``narrow`` has the largest value and the dtype of parameters that end in half precision."""
    plan.require_state(params, state)
    moved, slots, unread = plan.move(params, grads, state, extras, bridge)
    peaks = unread.read()
    for name in grads if narrow or not math.isfinite(sum(peaks.values())) else ():
        limit, dtype = narrow.get(name, (math.inf, params[name].dtype))
        if not math.isfinite(peaks[name]) or peaks[name] > limit:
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
