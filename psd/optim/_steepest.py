"""Steepest descent: the one composition of momentum, preconditioner, geometry, length and decay.

`_direction_by_parts` is the definition, and calls only the parts' public methods. Where all the
parts are built in, `_fused_direction` does the same in fewer passes, and a Euclidean step in one.
Each pass serves many parameters: any of one dtype in a Euclidean step, and otherwise matrices of
one shape, which are stacked.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from .. import _checks, _kernels, _tree
from .._backend import Array, namespace, on_host, reshaped, zeros_like
from .._foreign import Bridge
from .._kernels import Direction
from .._kinds import storable
from .._tree import Leaves
from ._geometries import (
    AlongAxis,
    Euclidean,
    FromFunction,
    MaxNorm,
    NewtonSchulz,
    Spectral,
    as_matrix,
    checked_result,
    factored_along,
    from_matrix,
    matrix_shape,
)
from ._history import Momentum, Preconditioner, as_moments, as_slots, history_at
from ._kronecker import Kronecker, formed
from ._optimizer import Move, Optimizer, Request, Rule
from ._schedules import LearningRate, checked_learning_rate
from ._stacks import joined, joined_slots, stacked
from ._state import PEAKS, SKIPPED, Shapes

# How a normalised step fades; `steepest` has the equations. The first two are Adam's decays. With
# the third, a gradient must drop more than a hundredfold, and faster than momentum does, to count.
_FADING = 0.9, 0.999, 10.0

# The most entries in a stack. A CPU's must stay in its cache, and a GPU's be worth their copies.
_HOST_STACK, _DEVICE_STACK = 2**17, 2**24

# A subclass may override the public methods, so it does not count.
_GEOMETRIES = Euclidean, MaxNorm, Spectral, NewtonSchulz, FromFunction
_BUILT_IN = Momentum, Preconditioner, Kronecker, *_GEOMETRIES
_METHODS = {"momentum": "update", "preconditioner": "wrap", "geometry": "direction"}


class _Slots(dict[str, Array]):
    """What a user's part is given, so that a state from another optimizer is named as such."""

    def __missing__(self, slot: str) -> NoReturn:
        raise ValueError(f"state lacks the slot {slot!r}; it must come from this optimizer's init")


def _is_part(value: Any, role: str) -> bool:
    methods = getattr(value, "init", None), getattr(value, _METHODS[role], None)
    return all(map(callable, methods)) and not isinstance(value, type)


def _has_failed(peak: Array) -> bool:
    """Whether to stop before a part, whose SVD might never return on such an input."""
    return on_host(peak) and not math.isfinite(peak.max() if peak.ndim else peak)


def _unchanged(tree: Any) -> Any:
    return tree


@storable("steepest")
@dataclass(frozen=True)
class Steepest(Rule):
    """The optimizer that `steepest` builds."""

    learning_rate: LearningRate
    geometry: Any
    momentum: Any = None
    preconditioner: Any = None
    rms: float | None = None
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        momentum = self.momentum
        if momentum is not None and not _is_part(momentum, "momentum"):
            momentum = Momentum(momentum)
        if self.preconditioner is not None and not _is_part(self.preconditioner, "preconditioner"):
            raise TypeError(
                "preconditioner must be a Preconditioner, or an object with the methods init and "
                f"wrap, not {self.preconditioner!r}"
            )
        is_absent = type(momentum) is Momentum and not (momentum.decay or momentum.normalize)
        _checks.store(
            self,
            learning_rate=checked_learning_rate(self.learning_rate),
            momentum=None if is_absent else momentum,
            rms=None if self.rms is None else _checks.number("rms", self.rms),
            weight_decay=_checks.number("weight_decay", self.weight_decay),
        )
        self._geometry  # noqa: B018 (it checks the argument)

    @cached_property
    def _out_axis(self) -> int:
        return self.geometry.out_axis if isinstance(self.geometry, AlongAxis) else 0

    @cached_property
    def _geometry(self) -> Any:
        given = self.geometry.geometry if isinstance(self.geometry, AlongAxis) else self.geometry
        if _is_part(given, "geometry"):
            return given
        if not callable(given) or isinstance(given, type):
            raise TypeError(
                "geometry must be a function, a Geometry instance, or an object with the methods "
                f"init and direction, not {given!r}"
            )
        return FromFunction(given)

    @cached_property
    def _parts(self) -> dict[str, Any]:
        parts = self.momentum, self.preconditioner, self._geometry
        return {role: x for role, x in zip(_METHODS, parts, strict=True) if x is not None}

    @cached_property
    def _diagonal(self) -> Preconditioner | None:
        """The preconditioner, if it is the one that shares a pass with the momentum."""
        return self.preconditioner if type(self.preconditioner) is Preconditioner else None

    @cached_property
    def _is_fused(self) -> bool:
        # Kronecker's pass is the one that normalises a gradient, and it takes no other axis.
        is_kronecker = type(self.preconditioner) is Kronecker
        if is_kronecker != getattr(self.momentum, "normalize", False):
            return False
        if is_kronecker and self._out_axis:
            return False
        return all(type(part) in _BUILT_IN for part in self._parts.values())

    @cached_property
    def _is_normalized(self) -> bool:
        parts = self._parts.values()
        return self.rms is not None or any(getattr(x, "is_normalized", False) for x in parts)

    @cached_property
    def _is_elementwise(self) -> bool:
        """Whether each entry's step depends on that entry alone."""
        if not self._is_fused or type(self._geometry) is not Euclidean or self._is_normalized:
            return False
        part = self.preconditioner
        return part is None or (part.damping > 0 and not part.relative_damping)

    def _slot_shapes(self, shape: tuple[int, ...]) -> Shapes | None:
        if not self._is_fused:
            return None
        # The kernels take the moments in the parameter's own shape.
        shapes = self.momentum._slot_shapes(shape) if self.momentum else {}
        if self._diagonal:
            shapes |= self._diagonal._slot_shapes(shape)
        elif self.preconditioner:
            shapes |= self.preconditioner._slot_shapes(matrix_shape(shape))
        if not self._is_elementwise:
            shapes |= self._geometry._slot_shapes(matrix_shape(shape, self._out_axis))
        if self._is_normalized:
            shapes[PEAKS] = (2,)
        return shapes

    def _init_slots(self, param: Array) -> Leaves:
        if (shapes := self._slot_shapes(param.shape)) is not None:
            return {slot: zeros_like(param, shape) for slot, shape in shapes.items()}
        slots = {PEAKS: zeros_like(param, (2,))} if self._is_normalized else {}
        for role, part in self._parts.items():
            own = part.init(as_matrix(param, self._out_axis))
            if not isinstance(own, Mapping):
                raise TypeError(f"{role}.init must return a dict of arrays, not {type(own)}")
            if taken := own.keys() & {*slots, PEAKS, SKIPPED}:
                raise ValueError(f"the {role}'s slots {sorted(taken)} need other names")
            slots |= own
        return slots

    def _groups(self, params: Leaves) -> list[tuple[Rule, Leaves]]:
        groups: dict[Any, Leaves] = {}
        for name, x in params.items():
            size = 0 in x.shape if self._is_elementwise else x.shape
            groups.setdefault((type(x), x.dtype, size), {})[name] = x
        return [(self, members) for members in groups.values() or [params]]

    def _move(self, params: Leaves, request: Request) -> Iterator[Move]:
        for (step, rate), names in request.cohorts(params, self.learning_rate).items():
            if self._is_elementwise:
                yield self._move_entries(names, params, request, step, rate)
                continue
            count = self._stack_size(params[names[0]]) if len(names) > 1 else 1
            for start in range(0, len(names), count):
                yield self._move_stack(names[start : start + count], params, request, step, rate)

    def _move_entries(
        self, names: list[str], params: Leaves, request: Request, step: int, rate: float
    ) -> Move:
        old, grads, slots = [], [], []
        for name in names:
            old.append(params[name])
            grads.append(request.grads[name])
            slots.append(request.state.slots[name].copy())
        kept = self.momentum is not None, self.preconditioner is not None
        moments = ("momentum",) * kept[0] + ("square",) * kept[1]
        old += [own[slot] for slot in moments for own in slots]
        history = history_at(self.momentum, self.preconditioner, step, old[0])
        keep = 1 - rate * self.weight_decay
        new, peaks = _kernels.diagonal_step(grads, old, kept, history, keep, rate, request.in_place)
        for slot in reversed(moments):
            for own in reversed(slots):
                own[slot] = new.pop()
        return Move(names, new, slots, peaks)

    def _stack_size(self, param: Array) -> int:
        """How many parameters like this one can take their steps as one stack."""
        is_plain = self._is_fused and self.preconditioner is self._diagonal and not self._out_axis
        if not (is_plain and param.ndim > 1 and self._geometry._takes_stacks(as_matrix(param))):
            return 1
        room = _HOST_STACK if on_host(param) else _DEVICE_STACK
        return max(min(room // param.size, _kernels.MAX_STACK), 1)

    def _completed(self, slots: Leaves, param: Array) -> Leaves:
        """With the small slots that a checkpoint of version 1 lacks."""
        if self._diagonal and self._is_fused:
            slots = self._diagonal._with_unit(slots)
        lacks_peaks = self._is_normalized and PEAKS not in slots
        return slots | {PEAKS: zeros_like(param, (2,))} if lacks_peaks else slots

    def _move_stack(
        self, names: list[str], params: Leaves, request: Request, step: int, rate: float
    ) -> Move:
        slots = [self._completed(request.state.slots[name], params[name]) for name in names]
        if len(names) == 1:
            inputs = params[names[0]], request.grads[names[0]], slots[0]
            moved, new, peak = self._step(*inputs, step, rate, request)
            peaks = [peak] if on_host(peak) else peak.reshape(1)
            return Move(names, [moved], [slots[0] | new], peaks)
        param, gradient = (joined([x[name] for name in names]) for x in (params, request.grads))
        # The stacks are copies, so the results may take their place.
        stacks, request = joined_slots(slots), request._replace(in_place=True)
        moved, new, peaks = self._step(param, gradient, stacks, step, rate, request, (len(names),))
        slots = [own | {slot: x[i] for slot, x in new.items()} for i, own in enumerate(slots)]
        return Move(names, [*moved], slots, peaks)

    # The peaks report any overflow, and by name.
    @np.errstate(all="ignore")
    def _step(
        self,
        param: Array,
        gradient: Array,
        slots: Leaves,
        step: int,
        rate: float,
        request: Request,
        stack: tuple[int, ...] = (),
    ) -> tuple[Array, Leaves, Array]:
        """``keep * param - rate * D``, the slots that have changed, and the result's peak."""
        keep = 1 - rate * self.weight_decay
        if 0 in param.shape:
            return keep * param, _tree.map_arrays(lambda x: 1 * x, slots), 0.0
        fade, gradient_peak = None, None
        # The user's code might hide a gradient that is not finite.
        is_exposed = not self._is_fused or isinstance(self._geometry, FromFunction)
        if self._is_normalized or is_exposed:
            gradient_peak = _kernels.largest_magnitude(gradient, stack)
        peaks = {}
        if self._is_normalized:
            fade, peaks[PEAKS] = _kernels.fading(gradient_peak, slots[PEAKS], *_FADING)
        if self._is_fused:
            direction, scale, new = self._fused_direction(
                gradient, gradient_peak, slots, step, request, stack
            )
        else:
            dense, new = self._direction_by_parts(gradient, slots | peaks, step, request.bridge)
            direction, scale = Direction(dense), None
        moved, peak = _kernels.descend(
            param, direction, scale, keep, rate, self.rms, fade, stack, request.in_place
        )
        peak = _kernels.propagate_nan(peak, gradient_peak) if is_exposed else peak
        return moved, new | peaks, peak

    def _direction_by_parts(
        self, gradient: Array, slots: Leaves, step: int, bridge: Bridge | None
    ) -> tuple[Array, Leaves]:
        """The direction ``D`` before its length is set, and the slots that have changed."""
        give, take = (bridge.give, bridge.take) if bridge else (_unchanged, _unchanged)
        changed: Leaves = {}

        def apply(role: str, x: Array, *args: Any) -> Array:
            if _has_failed(peak := _kernels.largest_magnitude(x)):
                return x
            x = _kernels.zero_if_negligible(x, peak) if role == "geometry" else x
            given = _Slots(give(slots))
            returned = getattr(self._parts[role], _METHODS[role])(give(x), given, step, *args)
            if not isinstance(returned, tuple) or not isinstance(returned[-1], Mapping):
                raise TypeError(f"{role}.{_METHODS[role]} must return an array and a dict of slots")
            result, own = returned
            # A part may hand back the others' slots too, which must not undo their changes.
            changed.update(take({slot: a for slot, a in own.items() if a is not given[slot]}))
            return checked_result(role, take(result), x)

        # A copy, so that a part that works in place cannot reach the caller's gradient.
        matrix = as_matrix(namespace(gradient).asarray(gradient, copy=True), self._out_axis)
        x = matrix if self.momentum is None else apply("momentum", matrix)
        if self.preconditioner is None:
            x = apply("geometry", x)
        else:
            x = apply("preconditioner", x, give(matrix), lambda y: give(apply("geometry", take(y))))
        return from_matrix(x, gradient.shape or (1,), self._out_axis), changed

    def _fused_direction(
        self,
        gradient: Array,
        peak: Array | None,
        slots: Leaves,
        step: int,
        request: Request,
        stack: tuple[int, ...],
    ) -> tuple[Direction, Array | None, Leaves]:
        """`_direction_by_parts` for built-in parts, with ``D`` as a direction times ``1 / P``."""
        history = history_at(self.momentum, self._diagonal, step, gradient)
        geometry = self._geometry
        if self.preconditioner is self._diagonal:
            x, scale, moments, peak = _kernels.precondition(
                gradient, as_moments(slots), history, peak, stack, request.in_place
            )
            if _has_failed(peak):
                return Direction(x), None, {}
            x, new = _kernels.zero_if_negligible(x, peak), as_slots(moments)
        elif _has_failed(peak):
            return Direction(gradient), None, {}
        else:
            inputs = gradient, peak, history, slots, step, request.in_place
            direction, scale, new = self.preconditioner._entering(*inputs)
            if type(geometry) is Euclidean:
                return direction, scale, new
            x = reshaped(formed(direction), gradient.shape)
        if request.bridge and isinstance(geometry, FromFunction):
            geometry = FromFunction(request.bridge.take(geometry.function))
        if stack:
            direction, sketch = geometry._factored(x.reshape(*x.shape[:2], -1), slots, step)
        else:
            direction, sketch = factored_along(geometry, self._out_axis, x, slots, step)
        return direction, scale, new | sketch


def steepest(
    learning_rate: LearningRate,
    geometry: Any,
    *,
    momentum: Any = None,
    preconditioner: Any = None,
    rms: float | None = None,
    weight_decay: float = 0.0,
    out_axis: int = 0,
    stack_axes: int = 0,
) -> Optimizer:
    """Steepest descent in any geometry. Every named optimizer is a call of this function.

    With ``M`` from the momentum and ``P`` from the preconditioner, a step is::

        D = geometry(M / P) / P
        W ← (1 - learning_rate * weight_decay) * W - learning_rate * D

    A step is normalised if ``rms`` is given, or with `NewtonSchulz` or `Kronecker`. Stale momentum
    would keep such a step at full length after the gradient ``G`` has vanished, so it fades::

        recent ← 0.9 * recent + 0.1 * max(abs(G))
        reference ← max(recent, 0.999 * reference - 10 * max(abs(G)))
        D ← D * min(1, 2 * recent / reference)

    The reference follows the gradient down, and the step stays whole, unless the gradient suddenly
    drops below a hundredth of it.

    Each part may be your own: an object with ``init`` and the method named below, which take and
    return what the built-in parts' do. A part sees a parameter of fewer than two axes as a
    vector, and any other as an ``out x rest`` matrix.

    Parameters
    ----------
    learning_rate : float, schedule, or dict of those by parameter name
        A schedule is a function of the step count, from 0.
    geometry : function, Geometry, or a part with ``direction``
        From a gradient to the steepest direction.
    momentum : float, Momentum, a part with ``update``, or None
        A number is the decay of a heavy ball.
    preconditioner : Preconditioner, Kronecker, a part with ``wrap``, or None
    rms : float or None
        If given, ``D`` is scaled to this root mean square.
    weight_decay : float
    out_axis : int
        The axis that holds a parameter's outputs, if it has two or more: -1 for Flax's kernels,
        which are ``(in, out)`` and ``(kh, kw, in, out)``. The step is the one that the parameter
        would take with that axis moved to the front.
    stack_axes : int
        This many leading axes count separate layers, experts or heads, each of which takes the
        step that it would take alone. With 1, a parameter ``(layers, out, in)`` is a stack of
        matrices and ``(layers, out)`` a stack of vectors. ``out_axis`` counts a member's own axes.

    Examples
    --------
    RMSspectral, rebuilt:

    >>> from psd.optim import Preconditioner, rmsspectral, steepest
    >>> def geometry(x):
    ...     return psd.approx_sharp(x, rank=30) if x.ndim == 2 else psd.flat(x)
    >>> ours = steepest(5e-4, geometry, preconditioner=Preconditioner(decay=0.95, damping=1e-3))
    >>> params = [np.zeros((3, 4)), np.zeros(3)]
    >>> grads = [np.arange(12.0).reshape(3, 4), np.arange(3.0)]
    >>> results = [opt.step(params, grads, opt.init(params))[0] for opt in (ours, rmsspectral())]
    >>> all(map(np.allclose, *results))
    True
    """
    rule = Steepest(learning_rate, geometry, momentum, preconditioner, rms, weight_decay)
    is_entrywise = isinstance(geometry, Euclidean | MaxNorm) and preconditioner is rule._diagonal
    ignores_axes = rule._is_fused and is_entrywise
    if _checks.integer("out_axis", out_axis) != 0 and not ignores_axes:
        rule = replace(rule, geometry=AlongAxis(geometry, out_axis))
    return stacked(rule, stack_axes)
