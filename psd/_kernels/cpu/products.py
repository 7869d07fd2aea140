"""Dense matrix products on the thread team.

BLAS has threads of its own, which spin and starve the team, and it spends much of a thin product
on copying the large factor.
"""

import functools

import numpy as np

from ..._backend import Array
from ..allocation import aligned_empty
from .compiler import inline, subroutine
from .memory import SQUARE, in_workspace, item, lanes, load, never_inline, store, transpose_square
from .simd import VECTOR_BYTES
from .team import parallel, thread_count
from .tiles import TILE_ROWS, Panels, clear, copy_run, dense_tile, put_tile, row_starts, zero_tile

_STRIP, _PACKED_ROWS = 64, 1024
# A task's block of the result. Its slice of the right factor should stay in the second-level cache.
_MIN_ROWS, _MAX_ROWS, _MAX_COLUMNS, _SLICE_BYTES = 48, 120, 256, 2**19
# Inner indices per pass, along the left factor's rows and down its columns. A thin product waits
# for memory, where each index down a column is a stream of its own, and few can be followed.
_DEPTH_ALONG, _DEPTH_DOWN, _THIN_DEPTH_DOWN = 1024, 384, 64
# A thin factor has at most this many bytes in a row, and a long sum's result this many in all.
_THIN_ROW, _SMALL_RESULT = 4 * VECTOR_BYTES, 2**17
_MAX_PARTS = 8
# Columns that are copied at once: whole tiles, and whole vectors.
_BAND = 3 * max(VECTOR_BYTES // 4, 16)
_BAND_SIZE = _BAND * _DEPTH_DOWN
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


@parallel
def _multiply(
    task: int, workspace: int, left: Array, plan: tuple[int, ...], right: Panels, parts: Array
) -> None:
    """Fill one block of one of the ``parts``, which divide the inner indices among them."""
    (down, across, depth, transposed, upper), (_, rows, columns) = plan, parts.shape
    part, width = task // (down * across), lanes(left)
    top, bottom = share(task % down, down, rows, TILE_ROWS)
    first, last = share(task // down % across, across, columns, 4 * width)
    begin, end = share(part, len(parts), right.inner, 1)
    band = in_workspace(workspace, 0, left, _BAND_SIZE)
    if upper:
        bottom = min(bottom, last)
    for k in range(begin, end, depth):
        inner = range(min(depth, end - k))
        for i in range(top, bottom, TILE_ROWS):
            source, start, stride, step = left, i * right.inner + k, right.inner, 1
            if transposed:
                # In place, a tile's rows would often compete for the same few cache sets.
                source, start, stride, step = band, (i - top) % _BAND, 1, _BAND
                for index in range(0 if start else len(inner)):
                    for j in range(0, _BAND, width):
                        entries = load(left, (k + index) * rows + i + j, bottom - i - j)
                        store(band, index * _BAND + j, width, entries)
            starts = row_starts(start, stride, bottom - i)
            for j in range(max(first, i - i % width) if upper else first, last, width):
                at, to = j * right.across + k * right.down, (part * rows + i) * columns + j
                sums = dense_tile(
                    zero_tile(left), source, starts, step, right.entries, at, right.down, inner
                )
                put_tile(parts, to, columns, bottom - i, last - j, sums, k > begin)


@parallel
def _finish(task: int, symmetric: bool, parts: Array, flat: Array) -> None:
    """Add some rows of the other parts to the first, and mirror them if it is ``symmetric``."""
    (count, rows, columns), top = parts.shape, task * _STRIP
    bottom = min(top + _STRIP, rows)
    for part in range(1, count):
        for i in range(top, bottom):
            first = i if symmetric else 0
            at = i * columns + first
            copy_run(flat, part * rows * columns + at, flat, at, columns - first, True)
    if symmetric:
        for i in range(top, bottom):
            for j in range(top, i):
                flat[i * rows + j] = item(flat, j * rows + i)
        for j in range(bottom, rows, _STRIP):
            width = min(_STRIP, rows - j)
            copy_transposed(flat, top * rows + j, rows, _STRIP, width, flat, j * rows + top, rows)


@functools.lru_cache(maxsize=1024)
def _plan(
    rows: int, inner: int, columns: int, itemsize: int, transposed: bool, upper: bool, threads: int
) -> tuple[int, int, int, int]:
    """The number of parts, their blocks down and across, and the depth of a pass.

    Parts and depth depend on the shape alone, so sums do not depend on the number of threads.
    """
    is_long_sum = transposed and inner > 8 * rows and rows * columns * itemsize <= _SMALL_RESULT
    if is_long_sum or (columns * itemsize <= _THIN_ROW and not upper):
        # Threads split the rows of the stored matrix, so that each finds its own in its cache.
        if not transposed:
            return 1, min(4 * threads, ceil_div(rows, 4 * TILE_ROWS)), 1, _DEPTH_ALONG
        parts = (
            min(2 * ceil_div(inner, 4 * rows), _MAX_PARTS) if inner > 4 * _THIN_DEPTH_DOWN else 1
        )
        down = min(ceil_div(2 * threads, parts), ceil_div(rows, 32 * TILE_ROWS))
        return parts, down, 1, _THIN_DEPTH_DOWN
    depth = min(inner, _DEPTH_DOWN if transposed else _DEPTH_ALONG)
    across = ceil_div(columns, min(_MAX_COLUMNS, _SLICE_BYTES // (depth * itemsize)))
    # Large blocks, but enough that a slow thread can pass some on.
    down = ceil_div(rows, _MIN_ROWS if upper else _MAX_ROWS)
    while threads > 1 and down * across < 4 * threads and rows > down * _MIN_ROWS:
        down += 1
    down += threads > 1 and down * across < 8 * threads and down * across % 2
    return 1, down, across, depth


def multiply(left: Array, right: Array, packed: Panels | None, symmetric: bool = False) -> Array:
    """``left @ right``, row-major."""
    (rows, inner), columns, (stored, transposed) = left.shape, right.shape[1], row_major(left)
    if packed is None:
        row = columns * right.itemsize
        fits = row <= _THIN_ROW and not row % VECTOR_BYTES and right.flags.c_contiguous
        packed = in_place(right)[0] if fits else pack(right)
    count, down, across, depth = _plan(
        rows, inner, columns, left.itemsize, transposed, symmetric, thread_count()
    )
    parts = aligned_empty((count, rows, columns), left.dtype)
    plan = down, across, depth, int(transposed), int(symmetric)
    work = left.size * columns // MULTIPLY_ADDS_PER_ENTRY
    _multiply(count * down * across, work, stored.ravel(), plan, packed, parts)
    if count > 1 or symmetric:
        _finish(ceil_div(rows, _STRIP), rows * columns, symmetric, parts, parts.ravel())
    return parts[0]
