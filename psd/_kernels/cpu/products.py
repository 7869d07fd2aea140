"""Dense matrix products on the thread team.

BLAS has threads of its own, which spin and starve the team, and it spends much of a thin product
on copying the large factor. The order of a sum depends on the shapes alone, and so not on the
number of threads.
"""

from typing import NamedTuple

import numpy as np

from ..._backend import Array
from ..allocation import aligned_empty
from .compiler import compiled, inline, subroutine
from .memory import SQUARE, in_workspace, item, lanes, load, never_inline, store, transpose_square
from .simd import VECTOR_BYTES
from .team import Team, job, parallel, team_for
from .tiles import TILE_ROWS, Panels, clear, dense_tile, put, row_starts, zero_tile

_STRIP, _PACKED_ROWS = 64, 1024
# A block of a product has up to this many rows, columns, and inner indices in each pass.
_BLOCK = 192
# A product up to this many vectors wide waits for memory, so it reads longer pieces of the rows.
_THIN, _THIN_DEPTH = 4, 1024
# Not a power of two, which would crowd the cache.
_PITCH = _BLOCK + 16
_GATHERED_SIZE, _PANEL_SIZE = _BLOCK * _PITCH, _THIN_DEPTH * VECTOR_BYTES // 4
_TASK_MULTIPLY_ADDS = 2**19
# A long sum whose result has up to this many bytes is cut into up to this many parts.
_SMALL_RESULT, _MAX_PARTS = 2**17, 8
# A multiply-add in a tile costs about this fraction of an entry of an elementwise pass.
MULTIPLY_ADDS_PER_ENTRY = 16


def ceil_div(total: int, size: int) -> int:
    """How many pieces of ``size`` cover ``total``."""
    return -(-total // size)


def row_major(matrix: Array) -> tuple[Array, bool]:
    """A C-contiguous array that holds ``matrix`` or its transpose, and which of the two."""
    flags = matrix.flags
    if flags.c_contiguous:
        return matrix, False
    return (matrix.T, True) if flags.f_contiguous else (matrix.copy(), False)


@subroutine
def copy_transposed(
    source: Array,
    start: int,
    stride: int,
    rows: int,
    columns: int,
    target: Array,
    to: int,
    to_stride: int,
) -> None:
    """Write the transpose of a block of ``source`` into the flat array ``target``."""
    never_inline()
    if min(rows, columns) < SQUARE:
        for i in range(rows):
            for j in range(columns):
                target[to + j * to_stride + i] = item(source, start + i * stride + j)
        return
    # The last square each way overlaps the one before it.
    for first in range(0, columns, SQUARE):
        for top in range(0, rows, SQUARE):
            i, j = min(top, rows - SQUARE), min(first, columns - SQUARE)
            at, to_at = start + i * stride + j, to + j * to_stride + i
            transpose_square(source, at, stride, target, to_at, to_stride)


@parallel
def _pack(task: int, right: Array, transposed: bool, inner: int, flat: Array) -> None:
    width, stride = lanes(flat), right.shape[1]
    columns = len(right) if transposed else stride
    block, strip = divmod(task, (columns + _STRIP - 1) // _STRIP)
    first, last = strip * _STRIP, min(strip * _STRIP + _STRIP, columns)
    top, bottom = block * _PACKED_ROWS, min((block + 1) * _PACKED_ROWS, inner)
    if not transposed:
        for k in range(top, bottom):
            for j in range(first, last, width):
                store(flat, j * inner + k * width, width, load(right, k * stride + j, last - j))
        return
    for j in range(first, last, width):
        count, to = min(width, last - j), j * inner + top * width
        clear(flat, to, (bottom - top) * width * (count < width))
        copy_transposed(right, j * stride + top, stride, count, bottom - top, flat, to, width)


def pack(right: Array, depth: int | None = None) -> Panels:
    """Lay out a right factor, or its first ``depth`` rows, for any number of products."""
    inner, columns = depth or len(right), right.shape[1]
    width = VECTOR_BYTES // right.itemsize
    flat = aligned_empty((ceil_div(columns, width) * width * inner,), right.dtype)
    tasks = ceil_div(columns, _STRIP) * ceil_div(inner, _PACKED_ROWS)
    _pack(tasks, right.size, *row_major(right), inner, flat)
    return Panels(flat, inner, width, inner, columns)


def in_place(right: Array) -> tuple[Panels, bool]:
    """A right factor as it is stored, and whether its reader must transpose it."""
    (inner, columns), (stored, transposed) = right.shape, row_major(right)
    across, down = (inner, 1) if transposed else (1, columns)
    return Panels(stored.ravel(), across, down, inner, columns), transposed


@parallel
def _transpose(task: int, matrix: Array, flat: Array) -> None:
    rows, columns = matrix.shape
    first = task * _STRIP
    for top in range(0, rows, _STRIP):
        height, width = min(_STRIP, rows - top), min(_STRIP, columns - first)
        start, to = top * columns + first, first * rows + top
        copy_transposed(matrix, start, columns, height, width, flat, to, rows)


def contiguous(matrix: Array) -> Array:
    """``np.ascontiguousarray`` for a matrix, several times faster on a transposed one."""
    if matrix.size <= _STRIP**2 or matrix.flags.c_contiguous or not matrix.flags.f_contiguous:
        return np.ascontiguousarray(matrix)
    flat = np.empty(matrix.size, matrix.dtype)
    _transpose(ceil_div(matrix.shape[0], _STRIP), matrix.size, matrix.T, flat)
    return flat.reshape(matrix.shape)


@inline
def share(number: int, pieces: int, total: int, unit: int) -> tuple[int, int]:
    """Where one of several nearly equal pieces starts and stops, in whole units."""
    units = (total + unit - 1) // unit
    return number * units // pieces * unit, min((number + 1) * units // pieces * unit, total)


class Matrix(NamedTuple):
    """A view of a flat array, in which the rows, or else the columns, start ``pitch`` apart.

    A right factor that has been through `pack` has a pitch of 0.
    """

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
    grid: tuple[int, int, int],
    out: Matrix,
    left: Matrix,
    right: Matrix,
    options: tuple[float, bool, bool],
) -> None:
    (weight, adds, is_symmetric), (down, across, parts) = options, grid
    part, width = task // (down * across), lanes(out.entries)
    top, bottom = share(task % down, down, out.rows, TILE_ROWS)
    first, last = share(task // down % across, across, out.columns, width)
    begin, end = share(part, parts, left.columns, 1)
    target = out.entries[part * out.rows * out.pitch :]
    first = max(first, top - top % width) if is_symmetric else first
    gathered = in_workspace(workspace, 0, target, _GATHERED_SIZE)
    most = _BLOCK if left.is_transposed or out.columns > _THIN * width else _THIN_DEPTH
    for k in range(begin, end if first < last else begin, most):
        depth = min(most, end - k)
        source, start, stride, step = left.entries, top * left.pitch + k, left.pitch, 1
        if left.is_transposed:
            # Walking down columns in place would use a fraction of each cache line.
            source, start, stride, step = gathered, 0, 1, _PITCH
            _copy_block(turned(left, True), k, top, depth, bottom - top, gathered, _PITCH)
        for j in range(first, last, width):
            if right.pitch:
                panel = in_workspace(workspace, 1, target, _PANEL_SIZE)
                _copy_block(right, k, j, depth, min(width, last - j), panel, width)
            else:
                panel = right.entries[j * right.rows + k * width :]
            stop = min(bottom, j + width) if is_symmetric else bottom
            for i in range(top, stop, TILE_ROWS):
                starts = row_starts(start + (i - top) * stride, stride, stop - i)
                sums = dense_tile(
                    zero_tile(target), source, starts, step, panel, 0, width, range(depth)
                )
                for row in range(TILE_ROWS):
                    if i + row < stop:
                        at = (i + row) * out.pitch + j
                        put(target, at, last - j, weight * sums[row], adds or k > begin)
    for j in range(first, last if is_symmetric else 0, width):
        rows, columns, pitch = min(bottom, j) - top, min(width, last - j), out.pitch
        above, below = top * pitch + j, j * pitch + top
        copy_transposed(target, above, pitch, rows, columns, target, below, pitch)


@subroutine
def multiply(
    team: Team,
    out: Matrix,
    weight: float,
    left: Matrix,
    right: Matrix,
    adds: bool,
    is_symmetric: bool,
    parts: int = 1,
) -> None:
    """Fill ``out`` with ``weight * left @ right``, or add that to it. Kernels may call this.

    Several ``parts`` divide the inner indices, and each fills its own matrix, one after another.
    """
    never_inline()
    if out.is_transposed:
        out, left, right = turned(out, True), turned(right, True), turned(left, True)
    down, across = (out.rows + _BLOCK - 1) // _BLOCK, (out.columns + _BLOCK - 1) // _BLOCK
    work = out.rows * out.columns * left.columns
    wanted = min(4 * team[1] if team[1] > 1 else 1, work // _TASK_MULTIPLY_ADDS)
    # The longer side of a block is cut, as long as there is a vector to share.
    while down * across * parts < wanted:
        is_wide = out.columns // across > max(out.rows // down, lanes(out.entries))
        down, across = down + (not is_wide), across + is_wide
    options = weight, bool(adds), bool(is_symmetric)
    _multiply(team, down * across * parts, ((down, across, parts), out, left, right, options))


@compiled
def _product(team: Team, out: Array, left: Array, right: Array, layout: tuple[int, ...]) -> None:
    rows, inner, columns, pitch, parts, left_turns, right_turns, is_symmetric = layout
    result, first = matrix(out, rows, columns, False), matrix(left, rows, inner, bool(left_turns))
    second = Matrix(right, inner, columns, pitch, bool(right_turns))
    multiply(team, result, 1.0, first, second, False, is_symmetric, parts)


def dense_product(left: Array, right: Array, packed: Panels | None, is_symmetric: bool) -> Array:
    """``left @ right``, row-major."""
    (rows, inner), columns, parts = left.shape, right.shape[1], 1
    (left, left_turns), row_bytes = row_major(left), columns * left.itemsize
    right, right_turns = (packed.entries, False) if packed else row_major(right)
    is_long_sum = inner > 8 * rows and rows * row_bytes <= _SMALL_RESULT
    if left_turns and inner > _BLOCK and (is_long_sum or row_bytes <= _THIN * VECTOR_BYTES):
        # Threads split the rows of the stored matrix, so that each finds its own in its cache.
        parts = min(2 * ceil_div(inner, 4 * rows), _MAX_PARTS)
    out, pitch = aligned_empty((parts, rows, columns), left.dtype), 0 if packed else right.shape[1]
    # Numba is quickest to take a tuple of one type.
    layout = rows, inner, columns, pitch, parts, *map(int, (left_turns, right_turns, is_symmetric))
    team = team_for(left.size * columns // MULTIPLY_ADDS_PER_ENTRY)
    _product(team, out.ravel(), left.ravel(), right.ravel(), layout)
    return np.add.reduce(out) if parts > 1 else out[0]
