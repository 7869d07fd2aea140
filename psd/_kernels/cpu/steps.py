"""Elementwise passes, chiefly an optimizer's. To a kernel, an absent array is an empty one.

A `History` is passed as a plain tuple, which Numba accepts in less than half the time.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..._backend import Array
from .. import formulas
from ..formulas import History
from . import simd
from .compiler import array_memory, compiled, inline
from .lists import is_same, listed, size_of
from .memory import full, lanes, load, prefetch_to_write, store, stream
from .team import Team, job, parallel, team_for

CHUNK = 16384
# If a step's arrays take more than this, its results would leave the cache before the next step
# reads them, and so they bypass it.
_CACHE_BYTES = 2**25
# A task over a list of arrays searches it for its share, so there are not too many.
_MAX_TASKS = 512
# Shares of an array start at multiples of this, so that vectors stay aligned.
_GRAIN = 32
# How many vectors ahead memory is asked for.
_AHEAD = 8


@intrinsic
def raise_peak(typing: Any, peaks: Any, index: Any, peak: Any) -> Any:
    """Raise an entry that other threads may raise too. Among the bits of magnitudes, NaN wins."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        bits = ir.IntType(peak.bitwidth)
        entry = builder.gep(array_memory(context, builder, peaks, args[0])[0], [args[1]])
        entry, value = builder.bitcast(entry, bits.as_pointer()), builder.bitcast(args[2], bits)
        builder.atomic_rmw("umax", entry, value, "monotonic")

    return (types.void(peaks, types.int64, peak), emit) if peak == peaks.dtype else None


@inline
def place_of(task: int, arrays: int, parts: int, peaks: Array) -> tuple[int, int, slice]:
    """The member that a task serves, the task's number within it, and the member's entries."""
    (member, part), size = divmod(task, parts), size_of(arrays, 0) // peaks.size
    return member, part, slice(member * size, (member + 1) * size)


@inline
def _chunk(task: int, array: Array) -> range:
    """Where each vector of a task starts."""
    return range(task * CHUNK, min(task * CHUNK + CHUNK, array.size), lanes(array))


def _tasks_over(sizes: list[int]) -> tuple[int, int, int]:
    """For arrays laid end to end: the number of tasks, their work, and the entries of each."""
    total = sum(sizes) + _GRAIN * len(sizes)
    span = CHUNK * (1 + total // (CHUNK * _MAX_TASKS))
    return -(-total // span), total, span


@compiled
def _peak_of(x: Array) -> float:
    peak = full(x, 0)
    for at in range(0, x.size, lanes(x)):
        peak = simd.larger_magnitude(peak, load(x, at, x.size - at))
    return simd.max(peak)


@parallel
def _largest_magnitudes(task: int, arrays: int, span: int, peaks: Array) -> None:
    """Tasks share the entries as in `_diagonal_step`, so each finds them in its cache there."""
    start = task * span
    for member in range(peaks.size):
        x = listed(arrays, member, peaks)
        if start < x.size and start + span > 0:
            raise_peak(peaks, member, _peak_of(x[max(start, 0) : start + span]))
        start -= x.size + -x.size % _GRAIN


def largest_magnitudes(arrays: list[Array]) -> Array:
    """The peak of each."""
    tasks, total, span = _tasks_over([x.size for x in arrays])
    peaks = np.zeros(len(arrays), arrays[0].dtype)
    _largest_magnitudes(tasks, total, id(arrays), span, peaks)
    return peaks


def largest_magnitude(x: Array, stack: tuple[int, ...] = ()) -> Array:
    """The peak of ``x``."""
    if stack:
        return largest_magnitudes([*x.ravel().reshape(*stack, -1)])
    # Every argument is checked with this, so for small ones its overhead counts.
    is_small = x.size <= CHUNK
    return x.dtype.type(_peak_of(x.ravel())) if is_small else largest_magnitudes([x.ravel()])[0]


@inline
def _push(
    at: int, count: int, gradient: Array, old: Any, new: Any, history: History, far: bool
) -> Any:
    """Update one vector of both moments. Return the blend and the damped root mean square."""
    blend = divisor = momentum = entries = load(gradient, at, count)
    if old[0].size:
        momentum, blend = formulas.push_momentum(simd, entries, load(old[0], at, count), history)
    if old[1].size:
        square = formulas.push_square(simd, entries, load(old[1], at, count), history)
        stream(new[1], at, count, square, far)
        blend = formulas.propagate_nan(blend, square)
        divisor = formulas.damped_rms(simd, square, history)
    # Large arrays lie whole pages apart, and a load would wait for a store that looks the same.
    if old[0].size:
        stream(new[0], at, count, momentum, far)
    return blend, divisor


@inline
def _move_vector(at: int, count: int, gradient: Array, old: Any, new: Any, rule: Any) -> Any:
    """``old`` and ``new`` have the two moments, and then the parameter.

    ``rule`` is the history, ``keep``, ``rate``, and whether to bypass the cache or to prefetch.
    """
    (history, keep, rate, far, _), entries = rule, load(old[2], at, count)
    blend, divisor = _push(at, count, gradient, old, new, history, far)
    if old[1].size:
        blend /= divisor
    entries = formulas.moved(entries, blend, keep, rate)
    stream(new[2], at, count, entries, far)
    return entries


@inline
def _move_run(start: int, stop: int, gradient: Array, old: Any, new: Any, rule: Any) -> float:
    """Return the peak. Whole vectors have a loop of their own, without masks."""
    width, peak, prefetches = lanes(gradient), full(gradient, 0), rule[4]
    rest = stop - (stop - start) % width
    for at in range(start, rest, width):
        if prefetches:
            ahead = at + _AHEAD * width
            prefetch_to_write(new[0], ahead)
            prefetch_to_write(new[1], ahead)
            prefetch_to_write(new[2], ahead)
        peak = simd.larger_magnitude(peak, _move_vector(at, width, gradient, old, new, rule))
    if rest < stop:
        entries = _move_vector(rest, stop - rest, gradient, old, new, rule)
        peak = simd.larger_magnitude(peak, entries)
    return simd.max(peak)


@parallel
def _diagonal_step(
    task: int, arrays: int, span: int, kept: Any, footprint: int, numbers: Any, peaks: Array
) -> None:
    """Each task takes ``span`` entries of the parameters, as if those were laid end to end."""
    history, keep, rate = History(*numbers[:-2]), numbers[-2], numbers[-1]
    count, start = peaks.size, task * span
    # From a parameter's place in the list to those of its moments, and of its new value.
    momentum, square = count * kept[0], count * (kept[0] + kept[1])
    to_new = square + count
    for member in range(count):
        size, was = size_of(arrays, member), count + member
        if start < size and start + span > 0:
            gradient, now = listed(arrays, member, peaks), was + to_new
            old = (
                listed(arrays, was + momentum, peaks)[: kept[0] * size],
                listed(arrays, was + square, peaks)[: kept[1] * size],
                listed(arrays, was, peaks),
            )
            new = (
                listed(arrays, now + momentum, peaks),
                listed(arrays, now + square, peaks),
                listed(arrays, now, peaks),
            )
            is_pure = not is_same(arrays, was, now)
            # Asking ahead for a line that is not in the cache slows a step down.
            prefetches = is_pure and 2 * footprint < _CACHE_BYTES
            rule = history, keep, rate, is_pure and footprint > _CACHE_BYTES, prefetches
            first, last = max(start, 0), min(start + span, size)
            raise_peak(peaks, member, _move_run(first, last, gradient, old, new, rule))
        start -= size + -size % _GRAIN


def diagonal_step(
    arrays: list[Array],
    sizes: list[int],
    kept: tuple[bool, bool],
    history: History,
    keep: float,
    rate: float,
) -> list[float]:
    """Fill the new arrays, which follow the gradients and the old ones. Return the peaks."""
    (tasks, total, span), peaks = _tasks_over(sizes), np.zeros(len(sizes), arrays[0].dtype)
    footprint = total * peaks.itemsize * len(arrays) // len(sizes)
    _diagonal_step(tasks, total, id(arrays), span, kept, footprint, (*history, keep, rate), peaks)
    return peaks.tolist()


# The places in the list of `precondition`.
_GRADIENT, _MOMENTUM, _SQUARE, _UNIT, _GRADIENT_PEAK = range(5)
_SCALED, _SCALE, _NEW_MOMENTUM, _NEW_SQUARE, _NEW_UNIT = range(5, 10)


@inline
def _in_own_unit(arrays: int, member: int, numbers: Any, like: Array) -> History:
    history, units = History(*numbers), listed(arrays, _UNIT, like)
    if units.size:
        peak = listed(arrays, _GRADIENT_PEAK, like)[member]
        unit, history = formulas.in_new_unit(units[member], peak, history)
        listed(arrays, _NEW_UNIT, like)[member] = unit
    return history


@job
def _sum_roots(task: int, arrays: int, parts: int, numbers: Any, sums: Array, peaks: Array) -> None:
    """``sums`` gets each task's sum of roots, and its count of zeros in the gradient."""
    member, part, own = place_of(task, arrays, parts, peaks)
    gradient = listed(arrays, _GRADIENT, peaks)[own]
    square = listed(arrays, _SQUARE, peaks)[own]
    size, history = gradient.size, _in_own_unit(arrays, member, numbers, peaks)
    total = idle = full(gradient, 0)
    for at in _chunk(part, gradient):
        entries = load(gradient, at, size - at)
        pushed = formulas.push_square(simd, entries, load(square, at, size - at), history)
        root = simd.sqrt(formulas.damped_rms(simd, pushed, history))
        is_inside = simd.first_lanes(root, size - at)
        total += simd.where(is_inside, root, 0.0)
        idle += simd.where(is_inside, simd.where(entries == 0.0, full(gradient, 1), 0.0), 0.0)
    sums[member, part, 0], sums[member, part, 1] = simd.sum(total), simd.sum(idle)


@job
def _precondition(
    task: int, arrays: int, parts: int, numbers: Any, sums: Array, peaks: Array
) -> None:
    member, part, own = place_of(task, arrays, parts, peaks)
    gradient = listed(arrays, _GRADIENT, peaks)[own]
    scaled = listed(arrays, _SCALED, peaks)[own]
    scale = listed(arrays, _SCALE, peaks)[own]
    old = listed(arrays, _MOMENTUM, peaks)[own], listed(arrays, _SQUARE, peaks)[own]
    new = listed(arrays, _NEW_MOMENTUM, peaks)[own], listed(arrays, _NEW_SQUARE, peaks)[own]
    size, history = gradient.size, _in_own_unit(arrays, member, numbers, peaks)
    floor = 0.0
    if history.relative_damping:
        floor = formulas.least_root(sums[member, 0, 0] / size, sums[member, 0, 1] / size, history)
    # A spectral step goes on to touch about eight arrays of this size.
    peak, far = full(gradient, 0), 8 * gradient.nbytes >= _CACHE_BYTES
    in_place = is_same(arrays, _MOMENTUM, _NEW_MOMENTUM) and is_same(arrays, _SQUARE, _NEW_SQUARE)
    root_scale = simd.sqrt(full(gradient, 1) * history.gradient_scale)
    unit = 1 / history.gradient_scale if history.relative_damping and not history.damping else 0.0
    for at in _chunk(part, gradient):
        blend, divisor = _push(at, size - at, gradient, old, new, history, far and not in_place)
        if old[1].size:
            factor = root_scale * formulas.reciprocal(simd, simd.sqrt(divisor) + floor)
            stream(scale, at, size - at, factor, far)
            entries = load(gradient, at, size - at)
            blend = factor * formulas.without_stale(simd, blend, entries, unit * divisor)
        # This one is read again at once.
        store(scaled, at, size - at, blend)
        peak = simd.larger_magnitude(peak, blend)
    raise_peak(peaks, member, simd.max(peak))


@compiled
def _both_passes(team: Team, arrays: int, numbers: Any, sums: Array, peaks: Array) -> None:
    members, parts, _ = sums.shape
    if History(*numbers).relative_damping:
        _sum_roots(team, members * parts, (arrays, parts, numbers, sums, peaks))
        for member in range(members):
            for part in range(1, parts):
                sums[member, 0, 0] += sums[member, part, 0]
                sums[member, 0, 1] += sums[member, part, 1]
    _precondition(team, members * parts, (arrays, parts, numbers, sums, peaks))


def precondition(
    stack: tuple[int, ...],
    gradient: Array,
    momentum: Array | None,
    square: Array | None,
    unit: Array | None,
    gradient_peak: Array | None,
    history: History,
    *outputs: Array | None,
) -> Array:
    """Fill ``blend / P``, ``1 / P`` and the three new moments. Return the peak of the first."""
    peaks = np.zeros(stack or 1, gradient.dtype)
    if unit is not None:
        unit = np.ascontiguousarray(unit, peaks.dtype)
        gradient_peak = np.asarray(gradient_peak, peaks.dtype)
    arrays = [gradient, momentum, square, unit, gradient_peak, *outputs]
    sums = np.empty((peaks.size, -(-gradient.size // (peaks.size * CHUNK)), 2))
    _both_passes(team_for(gradient.size), id(arrays), tuple(history), sums, peaks)
    return peaks if stack else peaks[0]
