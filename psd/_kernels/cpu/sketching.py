"""The product of a large matrix, or its transpose, with a thin one such as a sketch.

Either way threads split the rows of the stored matrix, so each finds its own
in its cache. For the transpose, the price is a partial sum for each block of those rows.
"""

import numpy as np

from ..._backend import Array
from ..allocation import aligned_empty
from .blocks import Panels
from .memory import lanes, load, scratch, store
from .products import MULTIPLY_ADDS_PER_ENTRY, ceil_div, pack, row_major, share
from .simd import VECTOR_BYTES
from .team import parallel, thread_count
from .tiles import TILE_ROWS, dense_tile, put_tile, row_starts, zero_tile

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
def _multiply(
    task: int, left: Array, transposed: bool, strips: int, thin: Panels, parts: Array
) -> None:
    (blocks, rows, columns), block, width = parts.shape, task // strips, lanes(left)
    first, last = share(block, blocks, thin.inner, 1)
    top, bottom = share(task % strips, strips, rows, TILE_ROWS)
    depth, gathered = _DEPTH_DOWN if transposed else _DEPTH_ALONG, scratch(left, _GATHERED_SIZE)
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
    """``left @ thin``."""
    (rows, inner), columns, (stored, transposed) = left.shape, thin.shape[1], row_major(left)
    if packed is None:
        in_place = thin.flags.c_contiguous and not columns * thin.itemsize % VECTOR_BYTES
        packed = Panels(thin.ravel(), 1, columns, inner, columns) if in_place else pack(thin)
    # Blocks depend on the shape alone, so sums do not depend on the number of threads.
    has_blocks = transposed and inner > 4 * _DEPTH_DOWN
    blocks = min(2 * ceil_div(inner, 4 * rows), _MAX_BLOCKS) if has_blocks else 1
    tasks, least = (2, 32) if transposed else (4, 4)
    strips = min(ceil_div(tasks * thread_count(), blocks), ceil_div(rows, least * TILE_ROWS))
    parts = aligned_empty((blocks, rows, columns), left.dtype)
    work = left.size * columns // MULTIPLY_ADDS_PER_ENTRY
    _multiply(blocks * strips, work, stored.ravel(), transposed, strips, packed, parts)
    total = parts[0]
    for block in range(1, blocks):
        np.add(total, parts[block], out=total)
    return total
