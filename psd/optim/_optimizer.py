"""The base of psd's optimizers: a public `step` that checks, over a core that does not."""

import functools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .. import _kernels, _tree
from .._backend import Array, is_narrow, on_host, to_numpy, zeros_like
from .._foreign import Bridge, bridge_for, largest_value
from .._tree import Leaves, Tree
from ._schedules import checked_learning_rate, rate_at, rate_of
from ._state import SKIPPED, Shapes, State, require_skipped, require_slots

# An optimizer keeps the plans for this many different trees.
_KEPT_PLANS = 32

# Parameters that move in one call: their values, their gradients and their slots, then the count
# of earlier gradients and the step size that they share.
Cohort: TypeAlias = tuple[list[Array], list[Array], list[Leaves], int, float]
# Their new values, and their peaks.
Moved: TypeAlias = tuple[Sequence[Array], Sequence[Array]]


class Peaks(list[tuple[Sequence[str], Sequence[Array]]]):
    """The names and peaks of the parameters that were moved together, for each such cohort.

    A peak is a new value's largest magnitude, and is not finite if anything in its step was not.
    A cohort's peaks are a list on the host, and on a GPU one vector, which is left there.
    """

    def add(self, name: str, peak: Array) -> None:
        """One more number, as a cohort of its own."""
        self.append(([name], [peak] if on_host(peak) else peak))

    def read(self) -> dict[str, float]:
        """On the host, after at most one wait."""
        found = {}
        for names, peaks in self:
            if type(peaks) is not list:
                fetch_peaks([self])
                return self.read()
            for i, name in enumerate(names):
                found[name] = float(peaks[i])
        return found


def fetch_peaks(steps: Sequence[Peaks]) -> None:
    """Turn the arrays among these peaks into lists, by one copy from their device."""
    places = [(x, i) for x in steps for i, (_, peaks) in enumerate(x) if type(peaks) is not list]
    if arrays := [x[i][1] for x, i in places]:
        joined = _kernels.concatenate(arrays, flattens=True) if arrays[1:] else arrays[0]
        numbers = iter(to_numpy(joined).ravel().tolist())
        for x, i in places:
            x[i] = x[i][0], [next(numbers) for _ in x[i][0]]


class NotFiniteError(ValueError):
    """A step met or made a number that is not finite, in the parameter ``name``."""

    name = ""


class Optimizer:
    """The base of psd's optimizers. One holds no state, so it can be shared and pickled.

    Your own optimizer needs only the two methods, and need not inherit from this class.
    """

    def _groups(self, params: Leaves) -> list["Group"]:
        """The parameters, divided among the groups that move them."""
        raise TypeError(f"{type(self).__name__} must define both init and step")

    @functools.cached_property
    def _plans(self) -> dict[Any, "Plan"]:
        return {}

    def _plan(self, params: Leaves) -> "Plan":
        """It is made once for parameters of these names, shapes and dtypes."""
        key = tuple([(name, type(x), x.shape, x.dtype) for name, x in params.items()])
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= _KEPT_PLANS:
                self._plans.clear()
            plan = self._plans[key] = Plan(self, params)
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
        groups = self._plan(leaves).group_of
        return State(0, {name: groups[name].init_slots(x) for name, x in leaves.items()})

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
        bridge = bridge_for(next(iter(given.values())), stays=True)
        if bridge and isinstance(state, State):
            gradients, take = _tree.named("grads", grads, keeps_none=True), bridge.take
            # On tensors, the checks below would take as long as a small step.
            if bridge.are_sound(given, gradients):
                views = take(given), take(gradients), State(state.step, take(state.slots))
                moved, (count, slots) = self._checked_step(*views, extras and take(extras), bridge)
                return _tree.unflatten(params, bridge.give(moved)), State(count, bridge.give(slots))
        leaves = _tree.as_floats("params", given)
        gradients = _tree.flatten_gradients(grads, leaves, params)
        if bridge:
            moved, state = self._step_across(bridge, given, leaves, gradients, state, extras)
        else:
            moved, state = self._checked_step(leaves, gradients, state, extras)
        if len(gradients) < len(given):
            moved = given | {name: moved[name] for name in gradients}
        return _tree.unflatten(params, moved), state

    def _checked_step(
        self,
        params: Leaves,
        grads: Leaves,
        state: State,
        extras: Mapping[str, Any],
        bridge: Bridge | None = None,
        narrow: Mapping[str, tuple[float, Any]] = {},
    ) -> tuple[Leaves, State]:
        """``narrow`` has the largest value and the dtype of parameters in half precision."""
        plan = self._plan(params)
        plan.require_state(params, state)
        moved, state, unread = plan.move(params, grads, state, extras, bridge)
        peaks = unread.read()
        for name in grads if narrow or not math.isfinite(sum(peaks.values())) else ():
            limit, dtype = narrow.get(name, (math.inf, params[name].dtype))
            if not math.isfinite(peaks[name]) or peaks[name] > limit:
                error = NotFiniteError(_cause(name, params[name], grads[name], dtype))
                error.name = name
                raise error
        return moved, state

    def _step_across(
        self,
        bridge: Bridge,
        given: Leaves,
        params: Leaves,
        grads: Leaves,
        state: State,
        extras: Any,
    ) -> tuple[Leaves, State]:
        """`_checked_step` for PyTorch's and JAX's arrays, which returns only what has moved."""
        _tree.require_one_place(params)
        narrow = {k: (largest_value(x), x.dtype) for k, x in given.items() if is_narrow(x)}

        def step(params: Leaves, grads: Leaves, state: State, extras: Any) -> Any:
            moved, new = self._checked_step(params, grads, state, extras, bridge, narrow)
            return {k: moved[k] for k in grads}, {k: new.slots[k] for k in grads}

        def outline(params: Leaves, grads: Leaves, state: State, _: Any) -> Any:
            """Arrays with the shapes and dtypes of the step's, for JAX to trace."""
            (plan := self._plan(params)).require_state(params, state)
            slots = {name: dict(state.slots[name]) for name in grads}
            for name, own in slots.items():
                for slot, shape in (plan.slot_shapes[name] or {}).items():
                    own.setdefault(slot, np.empty(shape, params[name].dtype))
            return grads, slots

        moved, slots = bridge.call(step, outline, params, grads, state, extras)
        moved = {name: bridge.restore(x, given[name]) for name, x in moved.items()}
        slots = {k: slots[k] if k in slots else _skipped(own) for k, own in state.slots.items()}
        return moved, State(state.step + 1, slots)


class Request(NamedTuple):
    """What a step is given besides its arrays."""

    extras: Mapping[str, Any]
    bridge: Bridge | None = None  # gives users' code its own library's arrays
    in_place: bool = False  # whether results may be written over the parameters and their slots


_PLAIN = Request({})


class Group:
    """Parameters that one rule of `steepest` can move together. It holds no arrays."""

    capacity = sys.maxsize  # the most that a cohort may have
    keywords = frozenset({"learning_rate"})  # the extras that its step takes
    is_replayable = False  # whether a move runs no user's code, and never waits for a GPU

    def __init__(self, rule: Any, params: Leaves) -> None:
        self.rule, self.names = rule, list(params)

    def slot_shapes(self, shape: tuple[int, ...]) -> Shapes | None:
        """The shapes that `init_slots` gives, or None if the user's own parts choose them."""
        return self.rule._slot_shapes(shape)

    def init_slots(self, param: Array) -> Leaves:
        """What a parameter remembers before the first step."""
        shapes = self.slot_shapes(param.shape)
        return {slot: zeros_like(param, shape) for slot, shape in (shapes or {}).items()}

    def move(self, cohort: Cohort, request: Request) -> Moved:
        """Step a cohort. The new slots are put into its dicts."""
        raise NotImplementedError

    def advance(
        self, params: Leaves, grads: Leaves, slots: Any, step: int, peaks: Peaks, request: Request
    ) -> None:
        """Move those that have a gradient, in cohorts that share a step size and a count.

        The results go into ``params``, ``slots`` and ``peaks``.
        """
        rates, kind = request.extras.get("learning_rate", self.rule.learning_rate), None
        cohorts: dict[tuple[int, Any], Any] = {}
        for name in self.names:
            if name in grads:
                own = slots[name] = slots[name].copy()
                if type(rate := rates) is dict:
                    # A schedule need not be hashable.
                    kind = id(rate) if callable(rate := rate_of(rates, name)) else rate
                key = int(_kernels.called_afresh(int, own[SKIPPED])) if SKIPPED in own else 0, kind
                if key not in cohorts:
                    cohorts[key] = [], [], [], [], rate
                names, values, gradients, dicts, _ = cohorts[key]
                names.append(name)
                values.append(params[name])
                gradients.append(grads[name])
                dicts.append(own)
        for (skipped, _), (names, values, gradients, dicts, rate) in cohorts.items():
            rate = rate if type(rate) is float else rate_at(rate, "", step)
            moved, own_peaks = self.move((values, gradients, dicts, step - skipped, rate), request)
            for i, name in enumerate(names):
                params[name] = moved[i]
            peaks.append((names, own_peaks))


def _require_rates(rates: Mapping[str, Any], names: list[str], params: Leaves) -> None:
    if unknown := [name for name in rates if name not in params]:
        raise ValueError(f"learning_rate names {unknown}, but params has only {list(params)}")
    if missing := [name for name in names if name not in rates]:
        raise ValueError(f"learning_rate has no entry for {missing[0]!r}")


def _skipped(slots: Leaves) -> Leaves:
    """A parameter's slots after a gradient of None."""
    return slots and slots | {SKIPPED: slots.get(SKIPPED, 0) + 1}


class Plan:
    """The groups that move a tree of parameters."""

    def __init__(self, optimizer: Optimizer, params: Leaves) -> None:
        groups = optimizer._groups(params)
        for group in groups:
            if isinstance(group.rule.learning_rate, dict):
                _require_rates(group.rule.learning_rate, group.names, params)
        self.groups = [group for group in groups if group.names]
        self.group_of = {name: group for group in groups for name in group.names}
        self.slot_shapes = {k: self.group_of[k].slot_shapes(x.shape) for k, x in params.items()}
        self.keywords = Group.keywords.union(*(group.keywords for group in groups))
        self._accepted: Any = None
        self.is_replayable = all(group.is_replayable for group in self.groups)
        like = next(iter(params.values()), None) if self.is_replayable else None
        self._run = _kernels.replayed(self._move, like)

    def require_state(self, params: Leaves, state: State) -> None:
        """Refuse a state that belongs to other parameters or another optimizer."""
        if not isinstance(state, State):
            raise TypeError(f"state must come from the optimizer's init or step, not {type(state)}")
        layout: list[Any] = []
        for name, slots in state.slots.items():
            if not isinstance(slots, dict):
                raise TypeError(f"state[{name!r}] must be a dict of arrays, not {type(slots)}")
            layout.append(name)
            for slot, x in slots.items():
                if slot == SKIPPED:
                    require_skipped(name, state)
                else:
                    layout += slot, type(x), getattr(x, "shape", None), getattr(x, "dtype", None)
        if layout != self._accepted:
            _tree.require_names("state", state.slots, params)
            for name, param in params.items():
                if (shapes := self.slot_shapes[name]) is not None:
                    require_slots(f"state[{name!r}]", state.slots[name], shapes, param)
            self._accepted = layout

    def move(
        self,
        params: Leaves,
        grads: Leaves,
        state: State,
        extras: Mapping[str, Any],
        bridge: Bridge | None = None,
    ) -> tuple[Leaves, State, Peaks]:
        """A step with no check and no wait. A parameter that ``grads`` lacks is left alone."""
        # Only the user's code needs the bridge, and a new one would count as another layout.
        bridge = None if self.is_replayable else bridge
        request = self._request(extras, bridge) if extras or bridge else _PLAIN
        return self._run(params, grads, state, request)

    def _request(self, extras: Mapping[str, Any], bridge: Bridge | None) -> Request:
        if unknown := extras.keys() - self.keywords:
            raise TypeError(f"this optimizer's step takes no {sorted(unknown)}")
        if "learning_rate" in extras:
            extras = {**extras, "learning_rate": checked_learning_rate(extras["learning_rate"])}
        return Request(extras, bridge)

    def _move(self, params: Leaves, grads: Leaves, state: State, request: Request) -> Any:
        (count, slots), peaks = state, Peaks()
        params, slots = params.copy(), slots.copy()
        step = count if type(count) is int else _kernels.called_afresh(int, count)
        for group in self.groups:
            group.advance(params, grads, slots, step, peaks, request)
        if len(grads) < len(params):
            slots |= {name: _skipped(own) for name, own in slots.items() if name not in grads}
        return params, State(count + 1, slots), peaks


def _cause(name: str, param: Array, gradient: Array, dtype: Any) -> str:
    for argument, array in ("grads", gradient), ("params", param):
        if not math.isfinite(_kernels.largest_magnitude(array)):
            return f"{argument}[{name!r}] must be finite, but holds NaN or infinity"
    return f"the step for {name!r} overflows {dtype}"
