"""How `steepest` moves a group of parameters.

`ByParts` is the definition, and calls only the parts' public methods. Where all the parts are built
in, `Matrices` does the same in fewer passes, and `Entries` takes a Euclidean step in one.
"""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from .. import _kernels
from .._backend import Array, namespace, on_host, zeros_like
from .._foreign import Bridge
from .._kernels import Direction
from .._kernels.kronecker import outer, whiten
from .._tree import Leaves, map_arrays
from ._geometries import (
    Euclidean,
    FromFunction,
    Spectral,
    as_matrix,
    checked_result,
    factored_along,
    from_matrix,
)
from ._history import as_moments, histories, put_moments
from ._optimizer import Cohort, Group, Moved, Request
from ._stacks import joined, joined_slots
from ._state import PEAKS, SKIPPED

# The method of each part.
METHODS = {"momentum": "update", "preconditioner": "wrap", "geometry": "direction"}
# How a normalised step fades; `steepest` has the equations. The first two are Adam's decays. With
# the third, a gradient must drop more than a hundredfold, and faster than momentum does, to count.
_FADING = 0.9, 0.999, 10.0
# The most entries in a stack. A CPU's must stay in its cache, and a GPU's be worth their copies.
_HOST_STACK, _DEVICE_STACK = 2**17, 2**24


class Empty(Group):
    """Parameters without entries."""

    def move(self, cohort: Cohort, request: Request) -> Moved:
        params, _, slots, *_ = cohort
        for own in slots:
            own |= map_arrays(lambda x: 1 * x, own)
        return [1 * x for x in params], [0.0] * len(params)


class Entries(Group):
    """Parameters of one dtype, in which each entry's step depends on that entry alone."""

    is_replayable = True

    def __init__(self, rule: Any, params: Leaves) -> None:
        super().__init__(rule, params)
        self.history = histories(rule.momentum, rule.preconditioner, params[self.names[0]])
        self.kept = rule.momentum is not None, rule.preconditioner is not None
        self.moments = ("momentum",) * self.kept[0] + ("square",) * self.kept[1]

    def move(self, cohort: Cohort, request: Request) -> Moved:
        params, grads, slots, step, rate = cohort
        old = params.copy()
        for slot in self.moments:
            for own in slots:
                old.append(own[slot])
        history, keep = self.history(step), 1 - rate * self.rule.weight_decay
        new, peaks = _kernels.diagonal_step(
            grads, old, self.kept, history, keep, rate, request.in_place
        )
        moments = iter(new[len(params) :])
        for slot in self.moments:
            for own in slots:
                own[slot] = next(moments)
        return new[: len(params)], peaks


def _has_failed(peak: Array) -> bool:
    """Whether to stop before a part, whose SVD might never return on such an input."""
    return on_host(peak) and not math.isfinite(peak.max() if peak.ndim else peak)


class Matrices(Group):
    """One parameter, or several of one shape that take their steps as a stack."""

    def __init__(self, rule: Any, params: Leaves) -> None:
        super().__init__(rule, params)
        like = params[self.names[0]]
        if rule._is_fused:
            self.history = histories(rule.momentum, rule._diagonal, like)
        # The user's code might hide a gradient that is not finite.
        self.is_exposed = not rule._is_fused or isinstance(rule._geometry, FromFunction)
        self.slot_names = set(self.slot_shapes(like.shape) or [PEAKS] * rule._is_normalized)
        is_plain = rule._is_fused and rule.preconditioner is rule._diagonal and not rule._out_axis
        is_stacked = is_plain and like.ndim > 1 and rule._geometry._takes_stacks(as_matrix(like))
        # A large exact SVD waits to choose its method.
        waits = type(rule._geometry) is Spectral and like.ndim > 1 and not is_stacked
        self.is_replayable = is_plain and not (self.is_exposed or waits)
        room = (_HOST_STACK if on_host(like) else _DEVICE_STACK) if is_stacked else 0
        self.capacity = max(min(room // math.prod(like.shape), _kernels.MAX_STACK), 1)

    # The peaks report any overflow, and by name.
    @np.errstate(all="ignore")
    def move(self, cohort: Cohort, request: Request) -> Moved:
        params, grads, dicts, step, rate = cohort
        param, gradient, slots, in_place = params[0], grads[0], dicts[0], request.in_place
        for own in dicts:
            if not own.keys() >= self.slot_names:
                self._complete(own, param)
        stack: tuple[int, ...] = ()
        if len(params) > 1:
            # The stacks are copies, so the results may take their place.
            stack, in_place = (len(params),), True
            param, gradient, slots = joined(params), joined(grads), joined_slots(dicts)
        needs_peak = self.rule._is_normalized or self.is_exposed
        peak = _kernels.largest_magnitude(gradient, stack) if needs_peak else None
        found = self.direction(gradient, peak, slots, step, stack, in_place, request.bridge)
        moved, peak = self.descend(param, *found, peak, slots, rate, stack, in_place)
        if not stack:
            return [moved], [peak] if on_host(peak) else peak.reshape(1)
        for slot, members in slots.items():
            for own, x in zip(dicts, members, strict=True):
                own[slot] = x
        return [*moved], peak

    def _complete(self, slots: Leaves, param: Array) -> None:
        """Add the small slots that a checkpoint of version 1 lacks."""
        if self.rule._diagonal and self.rule._is_fused:
            slots |= self.rule._diagonal._with_unit(slots)
        if self.rule._is_normalized:
            slots.setdefault(PEAKS, zeros_like(param, (2,)))

    def geometry_across(self, bridge: Bridge | None) -> Any:
        """The rule's geometry. A user's function gets the arrays of the user's library."""
        own = self.rule._geometry
        return FromFunction(bridge.take(own.function)) if bridge and self.is_exposed else own

    def descend(
        self,
        param: Array,
        direction: Direction,
        scale: Array | None,
        gradient_peak: Array,
        slots: Leaves,
        rate: float,
        stack: tuple[int, ...],
        in_place: bool,
    ) -> tuple[Array, Array]:
        """``keep * param - rate * D`` and its peak, once the length of ``D`` is set."""
        rule, fade = self.rule, None
        if rule._is_normalized:
            fade, slots[PEAKS] = _kernels.fading(gradient_peak, slots[PEAKS], *_FADING, in_place)
        keep = 1 - rate * rule.weight_decay
        moved, peak = _kernels.descend(
            param, direction, scale, keep, rate, rule.rms, fade, stack, in_place
        )
        return moved, _kernels.propagate_nan(peak, gradient_peak) if self.is_exposed else peak

    def direction(
        self,
        gradient: Array,
        peak: Array | None,
        slots: Leaves,
        step: int,
        stack: tuple[int, ...],
        in_place: bool,
        bridge: Bridge | None,
    ) -> tuple[Direction, Array | None]:
        """``D`` before its length is set, as a direction times ``1 / P``. It renews the slots."""
        rule, geometry, history = self.rule, self.geometry_across(bridge), self.history(step)
        x, scale, moments, peak = _kernels.precondition(
            gradient, as_moments(slots), history, peak, stack, in_place
        )
        if _has_failed(peak):
            return Direction(x), None
        x = _kernels.zero_if_negligible(x, peak)
        put_moments(slots, moments)
        if stack:
            direction, sketch = geometry._factored(x.reshape(*x.shape[:2], -1), slots, step)
        else:
            direction, sketch = factored_along(geometry, rule._out_axis, x, slots, step)
        slots |= sketch
        return direction, scale


class Whitened(Matrices):
    """Parameters of one dtype and any shapes, under a `Kronecker` preconditioner."""

    def __init__(self, rule: Any, params: Leaves) -> None:
        super().__init__(rule, params)
        # Enough for the threads to take whole matrices, without a copy of the whole model.
        self.capacity = 64 if on_host(params[self.names[0]]) else 1

    @np.errstate(all="ignore")
    def move(self, cohort: Cohort, request: Request) -> Moved:
        (params, grads, slots, step, rate), in_place = cohort, request.in_place
        part, geometry = self.rule.preconditioner, self.geometry_across(request.bridge)
        layouts, is_euclidean = [part._layout(x.shape) for x in params], type(geometry) is Euclidean
        settings = part._averaging(step), self.history(step), is_euclidean, in_place
        moved, peaks = [], []
        for i, (x, after, peak) in enumerate(whiten(grads, slots, layouts, *settings)):
            own, direction, scale = slots[i], Direction(x), None
            if PEAKS not in own:
                self._complete(own, x)
            if not (is_euclidean or _has_failed(peak)):
                direction, sketch = factored_along(geometry, 0, x, own, step)
                own |= sketch
                scale = outer(after, layouts[i].shape[0])
            x, peak = self.descend(params[i], direction, scale, peak, own, rate, (), in_place)
            moved.append(x)
            peaks.append(peak)
        return moved, peaks if on_host(peak) else peak.reshape(1)


class _Slots(dict[str, Array]):
    """What a user's part is given, so that a state from another optimizer is named as such."""

    def __missing__(self, slot: str) -> NoReturn:
        raise ValueError(f"state lacks the slot {slot!r}; it must come from this optimizer's init")


def _unchanged(tree: Any) -> Any:
    return tree


class ByParts(Matrices):
    """One parameter, whose direction comes from the parts' public methods."""

    def init_slots(self, param: Array) -> Leaves:
        slots = {PEAKS: zeros_like(param, (2,))} if self.rule._is_normalized else {}
        for role, part in self.rule._parts.items():
            own = part.init(as_matrix(param, self.rule._out_axis))
            if not isinstance(own, Mapping):
                raise TypeError(f"{role}.init must return a dict of arrays, not {type(own)}")
            if taken := own.keys() & {*slots, PEAKS, SKIPPED}:
                raise ValueError(f"the {role}'s slots {sorted(taken)} need other names")
            slots |= own
        return slots

    def direction(
        self, gradient: Array, peak: Array | None, slots: Leaves, step: int, *options: Any
    ) -> tuple[Direction, None]:
        rule, bridge = self.rule, options[-1]
        give, take = (bridge.give, bridge.take) if bridge else (_unchanged, _unchanged)
        changed: Leaves = {}

        def apply(role: str, x: Array, *args: Any) -> Array:
            if _has_failed(peak := _kernels.largest_magnitude(x)):
                return x
            x = _kernels.zero_if_negligible(x, peak) if role == "geometry" else x
            given = _Slots(give(slots))
            returned = getattr(rule._parts[role], METHODS[role])(give(x), given, step, *args)
            if not isinstance(returned, tuple) or not isinstance(returned[-1], Mapping):
                raise TypeError(f"{role}.{METHODS[role]} must return an array and a dict of slots")
            result, own = returned
            # A part may hand back the others' slots too, which must not undo their changes.
            changed.update(take({slot: a for slot, a in own.items() if a is not given[slot]}))
            return checked_result(role, take(result), x)

        # A copy, so that a part that works in place cannot reach the caller's gradient.
        matrix = as_matrix(namespace(gradient).asarray(gradient, copy=True), rule._out_axis)
        x = matrix if rule.momentum is None else apply("momentum", matrix)
        if rule.preconditioner is None:
            x = apply("geometry", x)
        else:
            x = apply("preconditioner", x, give(matrix), lambda y: give(apply("geometry", take(y))))
        slots |= changed
        return Direction(from_matrix(x, gradient.shape or (1,), rule._out_axis)), None
