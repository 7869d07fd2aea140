"""Matrix algebra that a kernel calls, with no Python between one operation and the next.

Each function shares its work among a team, unless that is busy. The order of a sum depends on the
shapes alone, and so not on the number of threads.
"""

from typing import NamedTuple

from ..._backend import Array
from . import simd, small
from .compiler import inline, subroutine
from .memory import full, in_workspace, item, lanes, load, never_inline, store
from .products import copy_transposed, share
from .team import Team, job
from .tiles import TILE_ROWS, clear, dense_tile, put, row_starts, zero_tile

# A block of a product has up to this many rows, columns, and inner indices in each pass.
_BLOCK = 192
# Not a power of two, which would crowd the cache.
_PITCH = _BLOCK + 16
_GATHERED_SIZE, _PANEL_SIZE = _BLOCK * _PITCH, _BLOCK * simd.VECTOR_BYTES // 4
_TASK_ENTRIES, _TASK_MULTIPLY_ADDS = 2**14, 2**19
MAX_PARTS = 32


class Matrix(NamedTuple):
    """A view of a flat array, in which the rows, or else the columns, start ``pitch`` apart."""

    entries: Array
    rows: int
    columns: int
    pitch: int
    is_transposed: bool


@inline
def matrix(entries: Array, rows: int, columns: int, is_transposed: bool) -> Matrix:
    """A matrix without gaps."""
    return Matrix(entries, rows, columns, rows if is_transposed else columns, is_transposed)


@inline
def turned(x: Matrix, turns: bool) -> Matrix:
    """The transpose, if it ``turns``."""
    return Matrix(x.entries, x.columns, x.rows, x.pitch, not x.is_transposed) if turns else x


@inline
def _parts(x: Matrix) -> int:
    return max(min(x.rows * x.columns // _TASK_ENTRIES, x.rows // 16, MAX_PARTS), 1)


@job
def _scale(
    task: int, out: Array, x: Matrix, weight: float, by_row: Array, by_column: Array, offset: float
) -> None:
    top, bottom = share(task, _parts(x), x.rows, 1)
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
    _scale(team, _parts(stored), (out, stored, weight, first, second, offset))
    return Matrix(out, x.rows, x.columns, x.pitch, x.is_transposed)


@job
def _measure(task: int, x: Matrix, weight: float, sums: Array, parts: Array) -> None:
    (top, bottom), own = share(task, _parts(x), x.rows, 1), task * (x.columns + 1)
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
    _measure(team, _parts(x), (x, weight, sums, parts))
    peak, total = full(sums, 0), 0.0
    for own in range(0, _parts(x) * (x.columns + 1), x.columns + 1):
        peak = simd.larger_magnitude(peak, full(sums, item(parts, own + x.columns)))
        for j in range(0, x.columns, lanes(sums)):
            put(sums, x.rows + j, x.columns - j, load(parts, own + j, x.columns - j), own > 0)
    for i in range(x.rows):
        total += item(sums, i)
    return float(simd.max(peak)), total


@inline
def _copy_block(x: Matrix, i: int, j: int, rows: int, columns: int, out: Array, pitch: int) -> None:
    """In whole vectors, which end in zeros."""
    width = lanes(out)
    if x.is_transposed:
        clear(out, 0, rows * pitch * (columns < width))
        copy_transposed(x.entries, j * x.pitch + i, x.pitch, columns, rows, out, 0, pitch)
        return
    for row in range(rows):
        for at in range(0, columns, width):
            entries = load(x.entries, (i + row) * x.pitch + j + at, columns - at)
            store(out, row * pitch + at, width, entries)


@job
def _multiply(
    task: int,
    workspace: int,
    grid: tuple[int, int],
    out: Matrix,
    left: Matrix,
    right: Matrix,
    options: tuple[float, bool, bool],
) -> None:
    (weight, adds, is_symmetric), like, width = options, out.entries, lanes(out.entries)
    top, bottom = share(task % grid[0], grid[0], out.rows, TILE_ROWS)
    first, last = share(task // grid[0], grid[1], out.columns, width)
    first = max(first, top - top % width) if is_symmetric else first
    gathered = in_workspace(workspace, 0, like, _GATHERED_SIZE)
    panel = in_workspace(workspace, 1, like, _PANEL_SIZE)
    for k in range(0, left.columns if first < last else 0, _BLOCK):
        depth = min(_BLOCK, left.columns - k)
        source, start, stride, step = left.entries, top * left.pitch + k, left.pitch, 1
        if left.is_transposed:
            # Walking down columns in place would use a fraction of each cache line.
            source, start, stride, step = gathered, 0, 1, _PITCH
            _copy_block(turned(left, True), k, top, depth, bottom - top, gathered, _PITCH)
        for j in range(first, last, width):
            _copy_block(right, k, j, depth, min(width, last - j), panel, width)
            stop = min(bottom, j + width) if is_symmetric else bottom
            for i in range(top, stop, TILE_ROWS):
                starts = row_starts(start + (i - top) * stride, stride, stop - i)
                sums = dense_tile(
                    zero_tile(like), source, starts, step, panel, 0, width, range(depth)
                )
                for row in range(TILE_ROWS):
                    if i + row < stop:
                        at = (i + row) * out.pitch + j
                        put(like, at, last - j, weight * sums[row], adds or k > 0)
    for j in range(first, last if is_symmetric else 0, width):
        rows, columns, pitch = min(bottom, j) - top, min(width, last - j), out.pitch
        copy_transposed(like, top * pitch + j, pitch, rows, columns, like, j * pitch + top, pitch)


@subroutine
def multiply(
    team: Team,
    out: Matrix,
    weight: float,
    left: Matrix,
    right: Matrix,
    adds: bool,
    is_symmetric: bool,
) -> None:
    """Fill ``out`` with ``weight * left @ right``, or add that to it."""
    never_inline()
    if out.is_transposed:
        out, left, right = turned(out, True), turned(right, True), turned(left, True)
    down, across = (out.rows + _BLOCK - 1) // _BLOCK, (out.columns + _BLOCK - 1) // _BLOCK
    work = out.rows * out.columns * left.columns
    wanted = min(4 * team[1] if team[1] > 1 else 1, work // _TASK_MULTIPLY_ADDS)
    # The longer side of a block is cut, as long as there is a vector to share.
    while down * across < wanted:
        is_wide = out.columns // across > max(out.rows // down, lanes(out.entries))
        down, across = down + (not is_wide), across + is_wide
    _multiply(
        team,
        down * across,
        ((down, across), out, left, right, (weight, bool(adds), bool(is_symmetric))),
    )


@inline
def _convert(source: Array, target: Array, size: int) -> None:
    for at in range(0, size, lanes(source)):
        store(target, at, size - at, simd.convert(load(source, at, size - at), target))


def svd_room(rows: int, columns: int) -> int:
    """How many float64 numbers `left_singular` needs."""
    return 2 * rows * columns + 3 * small.square_side(columns) ** 2 + small.square_side(columns)


@subroutine
def left_singular(team: Team, tall: Matrix, room: Array) -> None:
    """Replace a matrix by its ``U``, from a float64 Gram matrix. Its ``s`` then starts the room."""
    never_inline()
    rows, columns, side = tall.rows, tall.columns, small.square_side(tall.columns)
    size, area = rows * columns, side * side
    values, room = room[:columns], room[side:]
    squares = room[: 3 * area].reshape(3, side, side)
    wide = matrix(room[3 * area :], rows, columns, tall.is_transposed)
    left = matrix(wide.entries[size:], rows, columns, tall.is_transposed)
    _convert(tall.entries, wide.entries, size)
    clear(room, 0, 3 * area)
    gram = Matrix(room, columns, columns, side, tall.is_transposed)
    multiply(team, gram, 1.0, turned(wide, True), wide, False, True)
    small.gram_factors(squares[0], columns, 3e-8, squares[1:], values)
    multiply(
        team,
        left,
        1.0,
        wide,
        Matrix(room[2 * area :], columns, columns, side, tall.is_transposed),
        False,
        False,
    )
    _convert(left.entries, tall.entries, size)
