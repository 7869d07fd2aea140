"""Elementwise passes on flat arrays, chiefly an optimizer's. An absent array is an empty one."""

import math
from typing import Any

import numpy as np

from ..._backend import Array
from .. import formulas
from ..formulas import History
from . import simd
from .compiler import compiled, inline
from .memory import array_with_id, full, lanes, load, store, stream
from .products import ceil_div
from .team import parallel

CHUNK = 16384
# From this size on, a result would leave the cache before the next step reads it.
_UNCACHED_BYTES = 2**23
NOTHING = {4: np.empty(0, np.float32), 8: np.empty(0, np.float64)}


def flat(like: Array, *arrays: Array | None) -> tuple[Array, ...]:
    """Vectors, which are empty for None."""
    nothing = NOTHING[like.itemsize]
    return tuple([nothing if x is None else x.ravel() for x in arrays])


def summaries_for(x: Array, stack: tuple[int, ...], per_task: int = CHUNK) -> Array:
    """Room for a number from each task, in a row for each member of the stack."""
    members = math.prod(stack)
    return np.empty((members, ceil_div(x.size // members, per_task)), x.dtype)


def combined(operation: np.ufunc, summaries: Array, stack: tuple[int, ...]) -> Array:
    """Each member's number, from those of its tasks."""
    if summaries.shape[1] > 1:
        summaries = operation.reduce(summaries, axis=1, keepdims=True)
    return summaries[:, 0] if stack else summaries[0, 0]


@inline
def place_of(task: int, stack: Array, summaries: Array) -> tuple[int, int, slice]:
    """The member that a task serves, the task's number within it, and the member's entries."""
    (member, part), size = divmod(task, summaries.shape[1]), stack.size // len(summaries)
    return member, part, slice(member * size, (member + 1) * size)


@inline
def chunk(task: int, array: Array) -> range:
    """Where each vector of a task starts."""
    return range(task * CHUNK, min(task * CHUNK + CHUNK, array.size), lanes(array))


@compiled
def _peak_of_chunk(task: int, x: Array) -> float:
    peak = full(x, 0)
    for at in chunk(task, x):
        peak = simd.larger_magnitude(peak, load(x, at, x.size - at))
    return simd.max(peak)


@parallel
def _largest_magnitude(task: int, x: Array, peaks: Array) -> None:
    member, part, own = place_of(task, x, peaks)
    peaks[member, part] = _peak_of_chunk(part, x[own])


def largest_magnitude(x: Array, stack: tuple[int, ...] = ()) -> Array:
    """The peak of ``x``."""
    if x.size <= CHUNK and not stack:
        # Every argument is checked with this, so for small ones its overhead counts.
        return x.dtype.type(_peak_of_chunk(0, x.ravel()))
    peaks = summaries_for(x, stack)
    _largest_magnitude(peaks.size, x.size, x.ravel(), peaks)
    return combined(np.maximum, peaks, stack)


@inline
def _push(at: int, gradient: Array, old: Any, new: Any, history: History, far: bool) -> Any:
    """Update one vector of both moments. Return the blend and the damped root mean square."""
    count = gradient.size - at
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


@parallel
def _diagonal_step(
    task: int, table: Array, kept: Any, history: History, keep: float, rate: float, peaks: Array
) -> None:
    # The last parameter whose first task is not beyond this one.
    member, end = 0, table.shape[1]
    while end - member > 1:
        middle = (member + end) // 2
        member, end = (middle, end) if table[-1, middle] <= task else (member, middle)
    ids, size, first_task = table[:, member], table[-2, member], table[-1, member]
    gradient = array_with_id(ids[0], size, peaks)
    # For the old arrays and the new, the row of the parameter, and of the last of its moments.
    rows, last = (1, 2 + kept[0] + kept[1]), kept[0] + kept[1]
    param, out = array_with_id(ids[rows[0]], size, peaks), array_with_id(ids[rows[1]], size, peaks)
    old = (
        array_with_id(ids[rows[0] + kept[0]], kept[0] * size, peaks),
        array_with_id(ids[rows[0] + last], kept[1] * size, peaks),
    )
    new = (
        array_with_id(ids[rows[1] + kept[0]], kept[0] * size, peaks),
        array_with_id(ids[rows[1] + last], kept[1] * size, peaks),
    )
    peak, far = full(param, 0), param.nbytes >= _UNCACHED_BYTES and ids[rows[0]] != ids[rows[1]]
    for at in chunk(task - first_task, param):
        entries = load(param, at, param.size - at)
        blend, divisor = _push(at, gradient, old, new, history, far)
        if old[1].size:
            blend *= formulas.reciprocal(simd, divisor)
        entries = formulas.moved(entries, blend, keep, rate)
        stream(out, at, param.size - at, entries, far)
        peak = simd.larger_magnitude(peak, entries)
    peaks[task] = simd.max(peak)


def diagonal_step(arrays: list[Array], sizes: list[int], *coefficients: Any) -> list[float]:
    """Fill the new arrays, which follow the gradients and the old ones. Return the peaks.

    Numba takes long to accept each array, so it gets a table with a column for each parameter:
    the ``id`` of each of its arrays, its size, and the number of its first task.
    """
    words, tasks = [*map(id, arrays), *sizes], 0
    for size in sizes:
        words.append(tasks)
        tasks -= -size // CHUNK
    table = np.array(words, np.int64).reshape(-1, len(sizes))
    peaks = np.empty(tasks, arrays[0].dtype)
    _diagonal_step(tasks, sum(sizes), table, *coefficients, peaks)
    return (peaks if tasks == len(sizes) else np.maximum.reduceat(peaks, table[-1])).tolist()


@inline
def _in_own_unit(history: History, units: Any, member: int) -> History:
    """``units`` has each member's unit, its gradient's peak, and room for its new unit."""
    if not units[0].size:
        return history
    units[2][member], history = formulas.in_new_unit(units[0][member], units[1][member], history)
    return history


@parallel
def _sum_roots(
    task: int, gradients: Array, squares: Array, history: History, units: Any, sums: Array
) -> None:
    """``sums`` gets each task's sum of roots, and its count of zeros in the gradient."""
    member, part, own = place_of(task, gradients, sums)
    gradient, square, size = gradients[own], squares[own], own.stop - own.start
    history = _in_own_unit(history, units, member)
    total = idle = full(gradient, 0)
    for at in chunk(part, gradient):
        entries = load(gradient, at, size - at)
        pushed = formulas.push_square(simd, entries, load(square, at, size - at), history)
        root = simd.sqrt(formulas.damped_rms(simd, pushed, history))
        is_inside = simd.first_lanes(root, size - at)
        total += simd.where(is_inside, root, 0.0)
        idle += simd.where(is_inside, simd.where(entries == 0.0, full(gradient, 1), 0.0), 0.0)
    sums[member, part, 0], sums[member, part, 1] = simd.sum(total), simd.sum(idle)


@parallel
def _precondition(
    task: int, arrays: Any, history: History, units: Any, sums: Array, in_place: bool, peaks: Array
) -> None:
    member, part, own = place_of(task, arrays[0], peaks)
    gradient, scaled, scale = arrays[0][own], arrays[3][own], arrays[4][own]
    old, new = (arrays[1][own], arrays[2][own]), (arrays[5][own], arrays[6][own])
    size, history = gradient.size, _in_own_unit(history, units, member)
    floor = 0.0
    if history.relative_damping:
        floor = formulas.least_root(sums[member, 0, 0] / size, sums[member, 0, 1] / size, history)
    # A spectral step goes on to fill the cache with more arrays than a diagonal one has.
    peak, far = full(gradient, 0), gradient.nbytes >= _UNCACHED_BYTES // 2
    root_scale = simd.sqrt(full(gradient, 1) * history.gradient_scale)
    unit = 1 / history.gradient_scale if history.relative_damping and not history.damping else 0.0
    for at in chunk(part, gradient):
        blend, divisor = _push(at, gradient, old, new, history, far and not in_place)
        if old[1].size:
            factor = root_scale * formulas.reciprocal(simd, simd.sqrt(divisor) + floor)
            stream(scale, at, size - at, factor, far)
            entries = load(gradient, at, size - at)
            blend = factor * formulas.without_stale(simd, blend, entries, unit * divisor)
        # This one is read again at once.
        store(scaled, at, size - at, blend)
        peak = simd.larger_magnitude(peak, blend)
    peaks[member, part] = simd.max(peak)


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
    arrays = flat(gradient, gradient, momentum, square, *outputs[:4])
    units = flat(gradient, unit, None if unit is None else gradient_peak, outputs[4])
    peaks = summaries_for(gradient, stack)
    sums = np.empty((*peaks.shape, 2))
    if history.relative_damping:
        _sum_roots(peaks.size, gradient.size, arrays[0], arrays[2], history, units, sums)
        sums = sums if peaks.shape[1] == 1 else np.add.reduce(sums, axis=1, keepdims=True)
    in_place = momentum is outputs[2] and square is outputs[3]
    _precondition(peaks.size, gradient.size, arrays, history, units, sums, in_place, peaks)
    return combined(np.maximum, peaks, stack)
