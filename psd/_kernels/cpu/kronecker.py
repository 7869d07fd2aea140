"""The Kronecker preconditioner's pass, line by line as its portable definition, which explains it.

Where there are enough matrices, each thread takes whole ones, which then stay in its cache.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from ..._backend import Array
from .. import formulas
from ..allocation import aligned_empty
from ..formulas import History
from ..kronecker import (
    DAMPING,
    IDLE,
    IDLE_STEPS,
    REFRESH,
    SIZE_DAMPING,
    TINY,
    UNSEEN,
    Averaging,
    Layout,
)
from . import algebra, atomics, simd
from .algebra import left_singular, long_product, measure, scale
from .compiler import inline, subroutine
from .lists import listed
from .memory import full, item, lanes, load, store
from .products import Matrix, matrix, multiply, share, turned
from .team import Team, job, parallel, team_for
from .units import odds_at, row_stream

_FLOAT64 = np.dtype(float)


class _Factor(NamedTuple):
    """A full one has a rank of 0, and its ``vectors`` and ``values`` are its two matrices."""

    axis: bool
    rank: int
    vectors: Array
    values: Array
    shrinking: Array


class _Room(NamedTuple):
    """A thread's temporaries."""

    team: Team
    spare: Array  # for a whole matrix
    probe: Array  # for a factor's vectors
    along: Array  # for their product with a matrix
    sums: Array  # for `measure`
    parts: Array
    wide: Array  # for `left_singular`
    ones: Array  # for `scale`, and so empty


@subroutine
def _whitened(room: _Room, factor: _Factor, x: Matrix, out: Array) -> Matrix:
    """A full factor writes to ``out``, and one of low rank over ``x``."""
    team, x = room.team, turned(x, factor.axis)
    if not factor.rank:
        result = matrix(out, x.rows, x.columns, x.is_transposed)
        root = matrix(factor.values, x.rows, x.rows, x.is_transposed)
        multiply(team, result, 1.0, root, x, False, False)
        return turned(result, factor.axis)
    vectors = matrix(factor.vectors, x.rows, factor.rank, False)
    along = matrix(room.along, factor.rank, x.columns, x.is_transposed)
    long_product(team, along, 1.0, turned(vectors, True), x, False, False, room.parts)
    scale(team, room.along, along, 1.0, factor.shrinking, room.ones, 0.0)
    multiply(team, x, 1.0, vectors, along, True, False)
    return turned(x, factor.axis)


@job
def _add_noise(task: int, vectors: Matrix, amplitude: float, step: int, out: Array) -> None:
    zero, rank = full(out, 0), vectors.columns
    top, bottom = share(task, algebra.part_count(vectors), vectors.rows, 1)
    for i in range(top, bottom):
        stream = row_stream(zero, i, (step & 0xFFFFFFFF, step >> 32, 0))
        for j in range(0, rank, lanes(out)):
            at, noise = i * rank + j, formulas.centred(odds_at(zero, j, stream), amplitude)
            store(out, at, rank - j, load(vectors.entries, at, rank - j) + noise)


@inline
def _set_values(factor: _Factor, found: Array, side: int, crowding: float) -> None:
    """From the singular values that are more than noise."""
    squares, total = 0.0, 0.0
    for k in range(factor.rank):
        squares += found[k] * found[k]
    eps = np.finfo(factor.values.dtype).eps
    noise = 2 * eps * math.sqrt(squares) + UNSEEN * found[0]
    for k in range(factor.rank):
        factor.values[k] = found[k] if found[k] > noise else 0.0
        total += factor.values[k]
    other = crowding * abs(side - total) / (side - factor.rank) + DAMPING
    level = other if found[factor.rank - 1] > noise else max(found[0], other)
    for k in range(factor.rank):
        factor.shrinking[k] = math.sqrt(level / max(found[k], other)) - 1 if found[k] > noise else 0


@subroutine
def _update(room: _Room, factor: _Factor, x: Matrix, gain: float, step: int) -> None:
    team, ones, rank, x = room.team, room.ones, factor.rank, turned(x, factor.axis)
    side, total = x.rows, measure(team, x, 1.0, room.sums, room.parts)[1]
    if not rank:
        covariance = matrix(factor.vectors, side, side, False)
        scale(team, covariance.entries, covariance, 1 - gain, ones, ones, TINY)
        weight = gain * side / (total + TINY)
        long_product(team, covariance, weight, x, turned(x, True), True, True, room.parts)
        return
    mean, busy = total / side + TINY, 0.0
    for i in range(side):
        square = item(room.sums, i + factor.axis * x.columns) + TINY
        busy += square / (square + IDLE * mean)
    vectors = matrix(factor.vectors, side, rank, False)
    probe = matrix(room.probe, side, rank, False)
    along, weights = matrix(room.along, x.columns, rank, False), room.sums[:rank]
    amplitude = REFRESH * math.sqrt(3 / side)
    _add_noise(team, algebra.part_count(vectors), (vectors, amplitude, step, room.probe))
    if not step:
        multiply(team, along, 1.0, turned(x, True), probe, False, False)
        left_singular(team, along, room.wide)
        multiply(team, probe, 1.0, x, along, False, False)
        left_singular(team, probe, room.wide)
    weight = 1.0 if step else REFRESH
    long_product(team, along, weight, turned(x, True), probe, False, False, room.parts)
    for k in range(rank):
        weights[k] = 1.0 if factor.values[k] > 0 else 1 / REFRESH
    scale(team, room.along, along, gain / mean, ones, weights, 0.0)
    scale(team, factor.vectors, vectors, 1 - gain, ones, factor.values, TINY)
    multiply(team, vectors, 1.0, x, along, True, False)
    left_singular(team, vectors, room.wide)
    _set_values(factor, room.wide, side, side / busy)
    for k in range(rank):
        weights[k] = factor.values[k] > 0
    scale(team, factor.vectors, vectors, 1.0, ones, weights, 0.0)


@inline
def _invert_sizes(margins: Array, is_sized: bool, out: Array) -> None:
    largest = full(out, 0)
    for at in range(0, out.size, lanes(out)):
        largest = simd.larger_magnitude(largest, load(margins, at, out.size - at))
    for at in range(0, out.size, lanes(out)):
        sizes = simd.sqrt(load(margins, at, out.size - at) / simd.max(largest))
        store(out, at, out.size - at, 1.0 / ((sizes if is_sized else full(out, 1)) + SIZE_DAMPING))


@job
def _push(task: int, x: Matrix, weights: Any, history: History, arrays: Any) -> None:
    """Enter a gradient into the momentum, and scale the rows and columns of their blend."""
    (old, new, sizes, out), columns = arrays, x.columns
    top, bottom = share(task, algebra.part_count(x), x.rows, 1)
    for i in range(top, bottom):
        for j in range(0, columns, lanes(out)):
            at, count = i * columns + j, columns - j
            entries = load(x.entries, at, count) * weights[0] * weights[1]
            momentum, blend = formulas.push_momentum(simd, entries, load(old, at, count), history)
            store(new, at, count, momentum)
            store(out, at, count, blend * item(sizes, i) * load(sizes, x.rows + j, count))


@inline
def _factor(arrays: int, start: int, axis: int, rank: int, like: Array) -> _Factor:
    vectors, values = listed(arrays, start, like), listed(arrays, start + 1, like)
    return _Factor(axis > 0, rank, vectors, values, listed(arrays, start + 2, like))


@subroutine
def _whiten(room: _Room, arrays: int, numbers: Array, settings: Any) -> float:
    (step, decay, gain), coefficients, (is_euclidean, begins, ends) = settings
    team, like, start, rows, columns = room.team, room.ones, numbers[0], numbers[1], numbers[2]
    out, inverse = listed(arrays, start, like), listed(arrays, start + 1, like)
    new, old = listed(arrays, start + 2, like), listed(arrays, start + 4, like)
    gradient, sides = matrix(listed(arrays, start + 3, like), rows, columns, False), rows + columns
    margins, awake = listed(arrays, start + 5, like), listed(arrays, start + 6, like)
    first = _factor(arrays, start + 7, numbers[3], numbers[4], like)
    second = _factor(arrays, start + 9 + (first.rank > 0), not first.axis, numbers[5], like)
    by_row, by_column = inverse[:rows], inverse[rows:]

    peak = measure(team, gradient, 0.0, room.sums, room.parts)[0]
    unit = peak + 16 * np.finfo(like.dtype).tiny
    total = measure(team, gradient, 1 / unit, room.sums, room.parts)[1]
    weight = 1 / math.sqrt(total + (1 - peak / unit))
    for i in range(sides if begins else 0):
        term = item(room.sums, i) * weight * weight
        margins[i] = average = decay * item(margins, i) + term + TINY
        awake[i] = 2.0 if term > UNSEEN * average else item(awake, i) - 1 / IDLE_STEPS
    _invert_sizes(margins, first.rank > 0 or first.axis, by_row)
    _invert_sizes(margins[rows:], first.rank > 0 or second.axis, by_column)

    for turn in range(not begins, (1 + ends) * (gain > 0)):
        factor, other = (second, first) if turn else (first, second)
        x = scale(team, room.spare, gradient, weight / unit, by_row, by_column, 0.0)
        _update(room, factor, _whitened(room, other, x, out), gain * (peak / unit), step)
    if not ends:
        return peak

    for at in range(0, sides, lanes(like)):
        store(inverse, at, sides - at, simd.sqrt(load(inverse, at, sides - at)))
    x = matrix(out if first.rank else room.spare, rows, columns, False)
    history = History(*coefficients)
    weights = 1 / unit, weight * history.gradient_scale
    _push(team, algebra.part_count(x), (gradient, weights, history, (old, new, inverse, x.entries)))
    x = _whitened(room, second, _whitened(room, first, x, out), out)
    for i in range(sides):
        inverse[i] *= min(max(item(awake, i), 0.0), 1.0)
    if is_euclidean:
        scale(team, out, x, 1.0, by_row, by_column, 0.0)
    return peak


@parallel
def _take_matrices(
    task: int, workspace: int, team: Team, arrays: int, plan: Any, settings: Any, rooms: Any
) -> None:
    """Step matrices until none is left. A lone task has the team share each one's passes."""
    (numbers, (along, sums, parts, spare)), (narrow, wide, taken, peaks) = plan, rooms
    own, team = narrow[task], (team[0], team[1] if len(narrow) == 1 else 1, workspace)
    room = _Room(team, own[spare:], own, own[along:], own[sums:], own[parts:], wide[task], own[:0])
    while True:
        turn = atomics.add(taken, 0, 1)
        if turn >= len(numbers):
            return
        peaks[numbers[turn, -1]] = _whiten(room, arrays, numbers[turn], settings)


@functools.lru_cache(maxsize=256)
def _plan(*layouts: Layout) -> Any:
    """The matrices' numbers, the largest one's first, and the sizes of the temporaries."""
    numbers, start, lasts = [], 0, [x.factors[1] for x in layouts]
    for place, layout in enumerate(layouts):
        first, second = layout.factors
        numbers.append([start, *layout.shape, first.axis, first.rank, second.rank, place])
        start += 3 + len(layout.sizes)
    numbers.sort(key=lambda row: -row[1] * row[2])
    sizes = [x.sizes[0] for x in layouts]
    thin, sums = max(x.side * x.rank for x in lasts), max(2 * x.side for x in lasts)
    # Whole vectors keep each temporary aligned.
    lengths = [x + -x % 32 for x in (thin, thin, sums, algebra.MAX_PARTS * sums, max(sizes))]
    *starts, narrow = itertools.accumulate(lengths)
    wide = max(algebra.svd_room(x.side, x.rank) for x in lasts)
    return (np.array(numbers), tuple(starts)), narrow, wide + -wide % 32, sum(sizes), max(sizes)


def whiten(
    arrays: list[Array], layouts: list[Layout], averaging: Averaging, history: History, *flags: bool
) -> Array:
    """Each matrix lists its two results and its new momentum, then its gradient and all its slots.

    The flags are ``is_euclidean``, whether to do all up to the first factor's update, and whether
    to do the rest. It returns the gradients' peaks.
    """
    (plan, narrow, wide, total, largest), dtype = _plan(*layouts), arrays[0].dtype
    team, peaks = team_for(total), np.empty(len(layouts), dtype)
    tasks = team[1] if total >= team[1] * largest else 1
    wides = aligned_empty((tasks, wide if averaging.gain else 0), _FLOAT64)
    rooms = aligned_empty((tasks, narrow), dtype), wides, np.zeros(1, np.int64), peaks
    settings = averaging[:3], tuple(history), flags
    _take_matrices(tasks, total, team, id(arrays), plan, settings, rooms)
    return peaks
