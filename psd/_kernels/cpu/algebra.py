"""Matrix algebra that a kernel calls, with no Python between one operation and the next.

Each function shares its work among a team, unless that is busy. The order of a sum depends on the
shapes alone, and so not on the number of threads.
"""

from ..._backend import Array
from . import simd, small
from .compiler import inline, subroutine
from .memory import full, item, lanes, load, never_inline, store
from .products import Matrix, matrix, multiply, share, turned
from .team import Team, job
from .tiles import clear, copy_run, put

_TASK_ENTRIES = 2**14
MAX_PARTS = 32
# Relative to the largest, singular values below this are noise of the Gram matrix's rounding.
_RESOLUTION = 3e-8


@inline
def part_count(x: Matrix) -> int:
    """How many tasks share the rows in a pass over the entries."""
    return max(min(x.rows * x.columns // _TASK_ENTRIES, x.rows // 16, MAX_PARTS), 1)


@job
def _scale(
    task: int, out: Array, x: Matrix, weight: float, by_row: Array, by_column: Array, offset: float
) -> None:
    top, bottom = share(task, part_count(x), x.rows, 1)
    for i in range(top, bottom):
        factor = full(out, weight * item(by_row, i) if by_row.size else weight)
        for j in range(0, x.columns, lanes(out)):
            at, count = i * x.pitch + j, x.columns - j
            entries = load(x.entries, at, count) * factor
            if by_column.size:
                entries *= load(by_column, j, count)
            store(out, at, count, entries + offset)


@subroutine
def scale(
    team: Team, out: Array, x: Matrix, weight: float, by_row: Array, by_column: Array, offset: float
) -> Matrix:
    """``weight * outer(by_row, by_column) * x + offset``. An empty vector counts as ones."""
    never_inline()
    stored = turned(x, x.is_transposed)
    first, second = (by_column, by_row) if x.is_transposed else (by_row, by_column)
    _scale(team, part_count(stored), (out, stored, weight, first, second, offset))
    return Matrix(out, x.rows, x.columns, x.pitch, x.is_transposed)


@job
def _measure(task: int, x: Matrix, weight: float, sums: Array, parts: Array) -> None:
    (top, bottom), own = share(task, part_count(x), x.rows, 1), task * (x.columns + 1)
    peak = full(sums, 0)
    clear(parts, own, x.columns)
    for i in range(top, bottom):
        total = full(sums, 0)
        for j in range(0, x.columns, lanes(sums)):
            entries, count = load(x.entries, i * x.pitch + j, x.columns - j), x.columns - j
            peak, entries = simd.larger_magnitude(peak, entries), weight * entries
            total += entries * entries
            put(parts, own + j, count, entries * entries, True)
        sums[i] = simd.sum(total)
    parts[own + x.columns] = simd.max(peak)


@subroutine
def measure(team: Team, x: Matrix, weight: float, sums: Array, parts: Array) -> tuple[float, float]:
    """The peak of ``x``, and the sum of the squares of ``weight * x``.

    ``sums`` gets that sum for each row as it is stored, and then for each column.
    """
    never_inline()
    x = turned(x, x.is_transposed)
    _measure(team, part_count(x), (x, weight, sums, parts))
    peak, total = full(sums, 0), 0.0
    for own in range(0, part_count(x) * (x.columns + 1), x.columns + 1):
        peak = simd.larger_magnitude(peak, full(sums, item(parts, own + x.columns)))
        for j in range(0, x.columns, lanes(sums)):
            put(sums, x.rows + j, x.columns - j, load(parts, own + j, x.columns - j), own > 0)
    for i in range(x.rows):
        total += item(sums, i)
    return float(simd.max(peak)), total


@subroutine
def long_product(
    team: Team,
    out: Matrix,
    weight: float,
    left: Matrix,
    right: Matrix,
    adds: bool,
    is_symmetric: bool,
    room: Array,
) -> None:
    """`multiply`, for a sum that may run down many rows of both factors.

    Threads then split those rows, and find their own in their caches. Their parts go to ``room``.
    """
    never_inline()
    stored = turned(out, out.is_transposed)
    size, is_down = stored.rows * stored.pitch, left.is_transposed and not right.is_transposed
    parts = 2 * min(left.columns // 2048, MAX_PARTS * left.columns // (2 * size), 4) * is_down
    first = Matrix(
        room if parts else out.entries, out.rows, out.columns, out.pitch, out.is_transposed
    )
    multiply(team, first, weight, left, right, adds and not parts, is_symmetric, max(parts, 1))
    for at in range(0, parts * size, stored.pitch):
        copy_run(room, at, out.entries, at % size, stored.columns, adds or at >= size)


@job
def _convert(task: int, x: Matrix, out: Array) -> None:
    first, last = share(task, part_count(x), x.rows * x.columns, lanes(x.entries))
    for at in range(first, last, lanes(x.entries)):
        store(out, at, last - at, simd.convert(load(x.entries, at, last - at), out))


def svd_room(rows: int, columns: int) -> int:
    """How many float64 numbers `left_singular` needs."""
    return 2 * rows * columns + 3 * small.square_side(columns) ** 2 + small.square_side(columns)


@subroutine
def left_singular(team: Team, tall: Matrix, room: Array) -> None:
    """Replace a row-major matrix by its ``U``. Its singular values then start the float64 room."""
    never_inline()
    rows, columns, side = tall.rows, tall.columns, small.square_side(tall.columns)
    size, area = rows * columns, side * side
    values, room = room[:columns], room[side:]
    squares = room[: 3 * area].reshape(3, side, side)
    wide = matrix(room[3 * area :], rows, columns, False)
    left = matrix(wide.entries[size:], rows, columns, False)
    _convert(team, part_count(tall), (tall, wide.entries))
    clear(room, 0, 3 * area)
    gram = Matrix(room, columns, columns, side, tall.is_transposed)
    long_product(team, gram, 1.0, turned(wide, True), wide, False, True, left.entries)
    small.gram_factors(squares[0], columns, _RESOLUTION, squares[1:], values)
    factor = Matrix(room[2 * area :], columns, columns, side, tall.is_transposed)
    multiply(team, left, 1.0, wide, factor, False, False)
    _convert(team, part_count(left), (left, tall.entries))
