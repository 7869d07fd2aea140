"""The Kronecker preconditioner's pass, line by line as its portable definition, which explains it.

Where there are enough matrices, each thread takes whole ones, which then stay in its cache.
"""

import functools
import math
from collections.abc import Sequence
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
from . import atomics, simd
from .algebra import MAX_PARTS, left_singular, measure, scale, svd_room
from .compiler import inline, subroutine
from .lists import listed
from .memory import full, item, lanes, load, never_inline, store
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
    thin: tuple[Array, Array]  # each for a factor's vectors
    sums: Array
    parts: Array
    wide: Array
    ones: Array  # empty


@subroutine
def _whitened(room: _Room, factor: _Factor, x: Matrix, out: Array) -> Matrix:
    """A full factor writes to ``out``, and one of low rank over ``x``."""
    never_inline()
    team, x = room.team, turned(x, factor.axis)
    if not factor.rank:
        result = matrix(out, x.rows, x.columns, x.is_transposed)
        multiply(
            team,
            result,
            1.0,
            matrix(factor.values, x.rows, x.rows, x.is_transposed),
            x,
            False,
            False,
        )
        return turned(result, factor.axis)
    vectors = matrix(factor.vectors, x.rows, factor.rank, False)
    along = matrix(room.thin[0], factor.rank, x.columns, x.is_transposed)
    multiply(team, along, 1.0, turned(vectors, True), x, False, False)
    scale(team, along.entries, along, 1.0, factor.shrinking, room.ones, 0.0)
    multiply(team, x, 1.0, vectors, along, True, False)
    return turned(x, factor.axis)


@inline
def _add_noise(vectors: Matrix, amplitude: float, step: int, out: Array) -> None:
    zero, rank = full(out, 0), vectors.columns
    for i in range(vectors.rows):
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
    never_inline()
    team, ones, rank, x = room.team, room.ones, factor.rank, turned(x, factor.axis)
    side, total = x.rows, measure(team, x, 1.0, room.sums, room.parts)[1]
    vectors = matrix(factor.vectors, side, rank if rank else side, False)
    if not rank:
        scale(team, factor.vectors, vectors, 1 - gain, ones, ones, TINY)
        multiply(team, vectors, gain * side / (total + TINY), x, turned(x, True), True, True)
        return
    mean, busy = total / side + TINY, 0.0
    for i in range(side):
        square = item(room.sums, i + factor.axis * x.columns) + TINY
        busy += square / (square + IDLE * mean)
    probe, along = (
        matrix(room.thin[0], side, rank, False),
        matrix(room.thin[1], x.columns, rank, False),
    )
    _add_noise(vectors, REFRESH * math.sqrt(3 / side), step, probe.entries)
    if not step:
        multiply(team, along, 1.0, turned(x, True), probe, False, False)
        left_singular(team, along, room.wide)
        multiply(team, probe, 1.0, x, along, False, False)
        left_singular(team, probe, room.wide)
    multiply(team, along, 1.0 if step else REFRESH, turned(x, True), probe, False, False)
    weights = room.sums[:rank]
    for k in range(rank):
        weights[k] = 1.0 if factor.values[k] > 0 else 1 / REFRESH
    scale(team, along.entries, along, gain / mean, ones, weights, 0.0)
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
def _push(
    task: int, tasks: int, gradient: Array, weights: Any, momentum: Array, numbers: Any, out: Array
) -> None:
    history = History(*numbers)
    first, last = share(task, tasks, gradient.size, lanes(out))
    for at in range(first, last, lanes(out)):
        entries = load(gradient, at, last - at) * weights[0] * weights[1]
        pushed, blend = formulas.push_momentum(
            simd, entries, load(momentum, at, last - at), history
        )
        store(momentum, at, last - at, pushed)
        store(out, at, last - at, blend)


@inline
def _factor(arrays: int, start: int, axis: int, rank: int, like: Array) -> _Factor:
    vectors, values = listed(arrays, start, like), listed(arrays, start + 1, like)
    return _Factor(axis > 0, rank, vectors, values, listed(arrays, start + 2, like))


@subroutine
def _whiten(room: _Room, arrays: int, numbers: Array, settings: Any) -> float:
    never_inline()
    (step, decay, gain), history, (pushes, is_euclidean, begins, ends) = settings
    team, like, start, rows, columns = room.team, room.ones, numbers[0], numbers[1], numbers[2]
    size, sides = rows * columns, rows + columns
    out, inverse = listed(arrays, start, like), listed(arrays, start + 1, like)
    gradient = matrix(listed(arrays, start + 2, like), rows, columns, False)
    momentum = matrix(listed(arrays, start + 3, like), rows, columns, False)
    margins, awake = listed(arrays, start + 4, like), listed(arrays, start + 5, like)
    first = _factor(arrays, start + 6, numbers[3], numbers[4], like)
    second = _factor(arrays, start + 8 + (first.rank > 0), not first.axis, numbers[5], like)
    by_row, by_column = inverse[:rows], inverse[rows:]

    peak = measure(team, gradient, 0.0, room.sums, room.parts)[0]
    unit = peak + 16 * np.finfo(like.dtype).tiny
    weight = 1 / math.sqrt(
        measure(team, gradient, 1 / unit, room.sums, room.parts)[1] + (1 - peak / unit)
    )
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

    x = matrix(out if first.rank else room.spare, rows, columns, False)
    if pushes:
        tasks = 1 + min(size // 2**15, MAX_PARTS)
        _push(
            team,
            tasks,
            (tasks, gradient.entries, (1 / unit, weight), momentum.entries, history, x.entries),
        )
    for at in range(0, sides, lanes(like)):
        store(inverse, at, sides - at, simd.sqrt(load(inverse, at, sides - at)))
    scale(team, x.entries, x if pushes else momentum, 1.0, by_row, by_column, 0.0)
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
    (numbers, thin, sums), (narrow, wide, taken, peaks) = plan, rooms
    own, rest = narrow[task], narrow[task][2 * thin :]
    team = team[0], team[1] if len(narrow) == 1 else 1, workspace
    spare, thins = rest[(1 + MAX_PARTS) * sums :], (own, own[thin:])
    room = _Room(team, spare, thins, rest, rest[sums:], wide[task], own[:0])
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
        start += 2 + len(layout.sizes)
    numbers.sort(key=lambda row: -row[1] * row[2])
    sizes = [(x.side * x.rank, 2 * x.side, svd_room(x.side, x.rank)) for x in lasts]
    # Whole vectors keep each temporary aligned.
    thin, sums, wide = (x + -x % 32 for x in map(max, zip(*sizes, strict=True)))
    total, largest = sum(x.sizes[0] for x in layouts), max(x.sizes[0] for x in layouts)
    narrow = 2 * thin + (1 + MAX_PARTS) * sums + largest + -largest % 32
    return (np.array(numbers), thin, sums), narrow, wide, total, largest


def whiten(
    arrays: list[Array],
    layouts: Sequence[Layout],
    averaging: Averaging,
    history: History | None,
    *flags: bool,
) -> Array:
    """Each matrix lists its two results, its gradient, its momentum and then its other slots.

    The flags are ``is_euclidean``, whether to do all up to the first factor's update, and whether
    to do the rest. It returns the gradients' peaks.
    """
    (plan, narrow, wide, total, largest), dtype = _plan(*layouts), arrays[0].dtype
    team, peaks = team_for(total), np.empty(len(layouts), dtype)
    tasks = team[1] if total >= team[1] * largest else 1
    wides = aligned_empty((tasks, wide if averaging.gain else 0), _FLOAT64)
    rooms = aligned_empty((tasks, narrow), dtype), wides, np.zeros(1, np.int64), peaks
    settings = averaging[:3], tuple(history or History()), (history is not None, *flags)
    _take_matrices(tasks, total, team, id(arrays), plan, settings, rooms)
    return peaks
