"""Dense matrix products on the thread team.

BLAS has threads of its own, which spin and starve the team, and it spends much of a thin product
on copying the large factor.
"""

import functools

import numpy as np

from ..._backend import Array
from ..allocation import aligned_empty
from .compiler import inline, subroutine
from .memory import (
    SQUARE,
    in_workspace,
    item,
    lanes,
    load,
    never_inline,
    store,
    transpose_square,
)
from .simd import VECTOR_BYTES
from .team import parallel, thread_count
from .tiles import (
    BLOCK_SIZE,
    DEPTH,
    MAX_COLUMNS,
    MAX_ROWS,
    TILE_ROWS,
    Block,
    Panels,
    clear,
    dense_tile,
    multiply_block,
    put_tile,
    row_starts,
    zero_tile,
)

_STRIP, _PACKED_ROWS = 64, 1024
_MIN_ROWS = 48
# Not a power of two, which would crowd the cache.
_HELD_PITCH = MAX_COLUMNS + 16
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
    _pack(
        ceil_div(columns, _STRIP) * ceil_div(inner, _PACKED_ROWS),
        right.size,
        *row_major(right),
        inner,
        flat,
    )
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
    stored, transposed = row_major(matrix)
    if not transposed:
        return stored
    flat = np.empty(matrix.size, matrix.dtype)
    _transpose(ceil_div(matrix.shape[0], _STRIP), matrix.size, stored, flat)
    return flat.reshape(matrix.shape)


@inline
def share(number: int, pieces: int, total: int, unit: int) -> tuple[int, int]:
    """Where one of several nearly equal pieces starts and stops, in whole units."""
    units = (total + unit - 1) // unit
    return number * units // pieces * unit, min((number + 1) * units // pieces * unit, total)


@parallel
def _multiply(
    task: int,
    workspace: int,
    left: Array,
    shape: tuple[int, int, int],
    options: tuple[bool, bool],
    right: Panels,
    out: Array,
) -> None:
    (rows, down, across), (transposed, upper) = shape, options
    columns = right.columns
    top, bottom = share(task % down, down, rows, TILE_ROWS)
    first, last = share(task // down, across, columns, 4 * lanes(out))
    if upper:
        first = max(first, top - top % lanes(out))
    if first >= last or top >= bottom:
        return
    # Partial sums stay private: cache lines on a block's edge would bounce between cores.
    held, holds = in_workspace(workspace, 1, out, BLOCK_SIZE), right.inner > DEPTH
    target, origin, pitch = (
        (held, -top * _HELD_PITCH - first, _HELD_PITCH) if holds else (out, 0, columns)
    )
    block = Block(top, bottom, first, last, target, origin, pitch)
    multiply_block(workspace, left, transposed, right, block)
    if holds:
        for i in range(top, bottom):
            for j in range(first, last, lanes(out)):
                entries = load(held, (i - top) * _HELD_PITCH + j - first, lanes(out))
                store(out, i * columns + j, last - j, entries)


@parallel
def _mirror(task: int, square: Array, flat: Array) -> None:
    """Copy the upper triangle over the lower."""
    side = len(square)
    first, last = task * _STRIP, min(task * _STRIP + _STRIP, side)
    for top in range(0, first, _STRIP):
        to = first * side + top
        copy_transposed(square, top * side + first, side, _STRIP, last - first, flat, to, side)
    for i in range(first, last):
        for j in range(first, i):
            square[i, j] = square[j, i]


@functools.lru_cache(maxsize=1024)
def _grid(rows: int, columns: int, max_rows: int, threads: int) -> tuple[int, int]:
    """Blocks down and across: large ones, but enough that a slow thread can pass some on."""
    down, across = ceil_div(rows, max_rows), ceil_div(columns, MAX_COLUMNS)
    while threads > 1 and down * across < 4 * threads and rows > down * _MIN_ROWS:
        down += 1
    return down + (down * across < 8 * threads and down * across % 2 and threads > 1), across


def multiply(left: Array, right: Panels, symmetric: bool) -> Array:
    """``left @ right``, row-major."""
    rows, columns = len(left), right.columns
    out = aligned_empty((rows * columns,), left.dtype)
    stored, transposed = row_major(left)
    down, across = _grid(rows, columns, _MIN_ROWS if symmetric else MAX_ROWS, thread_count())
    shape, options = (rows, down, across), (transposed, symmetric)
    work = out.size * right.inner // MULTIPLY_ADDS_PER_ENTRY
    _multiply(down * across, work, stored.ravel(), shape, options, right, out)
    if symmetric:
        _mirror(ceil_div(rows, _STRIP), out.size, out.reshape(rows, rows), out)
    return out.reshape(rows, columns)


_THIN_VECTORS = 4
# In bytes. It stays in the second-level cache.
_SMALL_RESULT = 2**17
# Inner indices per pass. Down columns each is a stream of its own, and few can be followed.
_DEPTH_ALONG, _DEPTH_DOWN = 1024, 64
# Columns that are copied at once: whole tiles, and whole vectors.
_GATHERED = 3 * max(VECTOR_BYTES // 4, 16)
_GATHERED_SIZE = _GATHERED * _DEPTH_DOWN
_MAX_BLOCKS = 8


@parallel
def _multiply_thin(
    task: int,
    workspace: int,
    left: Array,
    transposed: bool,
    strips: int,
    thin: Panels,
    parts: Array,
) -> None:
    (blocks, rows, columns), block, width = parts.shape, task // strips, lanes(left)
    first, last = share(block, blocks, thin.inner, 1)
    top, bottom = share(task % strips, strips, rows, TILE_ROWS)
    depth = _DEPTH_DOWN if transposed else _DEPTH_ALONG
    gathered = in_workspace(workspace, 0, left, _GATHERED_SIZE)
    for k in range(first, last, depth):
        inner = range(min(depth, last - k))
        for i in range(top, bottom, TILE_ROWS):
            source, start, stride, step = left, i * thin.inner + k, thin.inner, 1
            if transposed:
                # In place, a tile's rows would often compete for the same few cache sets.
                source, start, stride, step = gathered, (i - top) % _GATHERED, 1, _GATHERED
                for index in range(0 if start else len(inner)):
                    for j in range(0, _GATHERED, width):
                        entries = load(left, (k + index) * rows + i + j, bottom - i - j)
                        store(gathered, index * _GATHERED + j, width, entries)
            starts = row_starts(start, stride, bottom - i)
            for j in range(0, columns, width):
                at, to = j * thin.across + k * thin.down, (block * rows + i) * columns + j
                sums = dense_tile(
                    zero_tile(left), source, starts, step, thin.entries, at, thin.down, inner
                )
                put_tile(parts, to, columns, bottom - i, columns - j, sums, k > first)


def is_thin(left: Array, right: Array) -> bool:
    """Whether the right factor is a few vectors wide, or the result a small sum over many rows."""
    (rows, inner), row_bytes = left.shape, right.shape[1] * right.itemsize
    is_long_sum = left.flags.f_contiguous and inner > 8 * rows and rows * row_bytes <= _SMALL_RESULT
    return is_long_sum or row_bytes <= _THIN_VECTORS * VECTOR_BYTES


def thin_product(left: Array, thin: Array, packed: Panels | None) -> Array:
    """``left @ thin``, for a large matrix or its transpose and a thin one such as a sketch.

    Either way threads split the rows of the stored matrix, so each finds its own in its cache.
    For the transpose, the price is a partial sum for each block of those rows.
    """
    (rows, inner), columns, (stored, transposed) = left.shape, thin.shape[1], row_major(left)
    if packed is None:
        fits = thin.flags.c_contiguous and not columns * thin.itemsize % VECTOR_BYTES
        packed = in_place(thin)[0] if fits else pack(thin)
    # Blocks depend on the shape alone, so sums do not depend on the number of threads.
    has_blocks = transposed and inner > 4 * _DEPTH_DOWN
    blocks = min(2 * ceil_div(inner, 4 * rows), _MAX_BLOCKS) if has_blocks else 1
    tasks, least = (2, 32) if transposed else (4, 4)
    strips = min(ceil_div(tasks * thread_count(), blocks), ceil_div(rows, least * TILE_ROWS))
    parts = aligned_empty((blocks, rows, columns), left.dtype)
    work = left.size * columns // MULTIPLY_ADDS_PER_ENTRY
    _multiply_thin(blocks * strips, work, stored.ravel(), transposed, strips, packed, parts)
    total = parts[0]
    for block in range(1, blocks):
        np.add(total, parts[block], out=total)
    return total
