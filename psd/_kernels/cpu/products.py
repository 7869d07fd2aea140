"""Matrix products on the thread team.

BLAS has threads of its own, which spin and starve the team; it cannot skip zeros; and it spends
much of a thin product on copying the large factor.
"""

import functools
from ctypes import addressof, c_char
from typing import NamedTuple

import numpy as np

from ..._backend import Array
from .memory import full, lanes, load, store
from .simd import VECTOR_BYTES
from .team import parallel, thread_count
from .tiles import MAX_ROWS, SPARSE_PANELS, TILE_ROWS, copy_transposed, multiply_block

# A task's slice of the right factor should stay in the second-level cache.
_MAX_COLUMNS = 256
_STRIP = 64
# A multiply-add in a tile costs about this fraction of an entry of an elementwise pass.
_MULTIPLY_ADDS_PER_ENTRY = 16


class Packed(NamedTuple):
    """A right factor in the layout that the tiles read."""

    panels: Array  # (panel, inner index, lane), padded with zeros
    columns: int


def ceil_div(total: int, size: int) -> int:
    """How many pieces of ``size`` cover ``total``."""
    return -(-total // size)


def _row_major(matrix: Array) -> tuple[Array, bool]:
    """A C-contiguous array that holds ``matrix`` or its transpose, and which of the two."""
    if matrix.flags.f_contiguous and not matrix.flags.c_contiguous:
        return matrix.T, True
    return np.ascontiguousarray(matrix), False


@parallel
def _pack(task: int, right: Array, transposed: bool, flat: Array) -> None:
    width, stride = lanes(flat), right.shape[1]
    inner, columns = (stride, right.shape[0]) if transposed else right.shape
    first, last = task * _STRIP, min(task * _STRIP + _STRIP, columns)
    if not transposed:
        for k in range(inner):
            for j in range(first, last, width):
                store(flat, j * inner + k * width, width, load(right, k * stride + j, last - j))
        return
    for j in range(first, last, width):
        if last - j < width:
            for k in range(inner):
                store(flat, j * inner + k * width, width, full(flat, 0))
        copy_transposed(right, j * stride, stride, min(width, last - j), inner, flat, j * inner, width)


def aligned_empty(size: int, dtype: np.dtype) -> Array:
    """A flat array on a vector boundary: a load across two cache lines costs double."""
    spare = np.empty(size + VECTOR_BYTES // dtype.itemsize, dtype)
    start = -addressof(c_char.from_buffer(spare)) % VECTOR_BYTES // dtype.itemsize
    return spare[start : start + size]


def pack(right: Array) -> Packed:
    """Lay out a right factor for any number of products."""
    inner, columns = right.shape
    width = VECTOR_BYTES // right.itemsize
    count = ceil_div(columns, width)
    flat = aligned_empty(count * inner * width, right.dtype)
    _pack(ceil_div(columns, _STRIP), right.size, *_row_major(right), flat)
    return Packed(flat.reshape(count, inner, width), columns)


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
    stored, transposed = _row_major(matrix)
    if not transposed:
        return stored
    flat = np.empty(matrix.size, matrix.dtype)
    _transpose(ceil_div(matrix.shape[0], _STRIP), matrix.size, stored, flat)
    return flat.reshape(matrix.shape)


@parallel
def _multiply(
    task: int, left: Array, transposed: bool, sparse: bool, upper: bool, panels: Array,
    out: Array, height: int, breadth: int,
) -> None:  # fmt: skip
    rows, columns = out.shape
    down = (rows + height - 1) // height
    top, first = task % down * height, task // down * breadth
    bottom, last = min(top + height, rows), min(first + breadth, columns)
    if upper:
        first = max(first, top - top % lanes(out))
    if first < last:
        multiply_block(left, transposed, sparse, panels, out, (top, bottom, first, last))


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


def _even_share(total: int, pieces: int, multiple: int) -> int:
    return ceil_div(total, pieces * multiple) * multiple


@functools.lru_cache(maxsize=1024)
def _blocks(rows: int, columns: int, width: int, max_rows: int, threads: int) -> tuple[int, ...]:
    """The number, height and breadth of blocks: large, but shared evenly by the threads."""
    breadth = _even_share(columns, ceil_div(columns, _MAX_COLUMNS), SPARSE_PANELS * width)
    across, down = ceil_div(columns, breadth), ceil_div(rows, max_rows)
    while across * down % threads and across * down < 8 * threads:
        down += 1
    height = _even_share(rows, down, TILE_ROWS)
    return ceil_div(rows, height) * across, height, breadth


def multiply(left: Array, right: Packed, sparse: bool = False, symmetric: bool = False) -> Array:
    """``left @ right``."""
    rows, inner = left.shape
    out = np.empty((rows, right.columns), left.dtype)
    stored, transposed = _row_major(contiguous(left) if sparse else left)
    max_rows = 48 if symmetric else MAX_ROWS
    tasks, height, breadth = _blocks(*out.shape, right.panels.shape[2], max_rows, thread_count())
    work = out.size * inner // _MULTIPLY_ADDS_PER_ENTRY
    _multiply(tasks, work, stored, transposed, sparse, symmetric, right.panels, out, height, breadth)
    if symmetric:
        _mirror(ceil_div(rows, _STRIP), out.size, out, out.reshape(-1))
    return out
