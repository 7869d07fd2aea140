"""The product of a large matrix, or its transpose, with a thin one such as a sketch.

Either way threads split the rows of the stored matrix and read them in place, so each finds its
own in its cache. For the transpose, the price is a partial sum for each block of those rows.
"""

import numpy as np

from ..._backend import Array
from ..allocation import aligned_empty
from .blocks import Panels
from .memory import lanes
from .products import MULTIPLY_ADDS_PER_ENTRY, ceil_div, pack, row_major, share
from .simd import VECTOR_BYTES
from .team import parallel, thread_count
from .tiles import TILE_ROWS, dense_tile, put_tile, row_starts, zero_tile

_THIN_VECTORS = 4
# In bytes. It stays in the second-level cache.
_SMALL_RESULT = 2**17
# Inner indices per pass. Down columns each is a stream of its own, and few can be followed.
_DEPTH_ALONG_ROWS, _DEPTH_DOWN_COLUMNS = 1024, 64
_MAX_BLOCKS = 8


@parallel
def _multiply(
    task: int, left: Array, layout: tuple[int, int, int], strips: int, thin: Panels, parts: Array
) -> None:
    (stride, step, depth), (blocks, rows, columns), block = layout, parts.shape, task // strips
    first, last = share(block, blocks, thin.inner, 1)
    top, bottom = share(task % strips, strips, rows, TILE_ROWS)
    for k in range(first, last, depth):
        inner = range(min(depth, last - k))
        for i in range(top, bottom, TILE_ROWS):
            starts = row_starts(i * stride + k * step, stride, bottom - i)
            for j in range(0, columns, lanes(left)):
                at, to = j * thin.across + k * thin.down, (block * rows + i) * columns + j
                sums = dense_tile(
                    zero_tile(left), left, starts, step, thin.entries, at, thin.down, inner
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
    blocks, layout = 1, (inner, 1, _DEPTH_ALONG_ROWS)
    if transposed:
        layout = 1, rows, _DEPTH_DOWN_COLUMNS
        # Blocks depend on the shape alone, so sums do not depend on the number of threads.
        if inner > 4 * _DEPTH_DOWN_COLUMNS:
            blocks = min(2 * ceil_div(inner, 4 * rows), _MAX_BLOCKS)
    tasks, least = (2, 32) if transposed else (4, 4)
    strips = min(ceil_div(tasks * thread_count(), blocks), ceil_div(rows, least * TILE_ROWS))
    parts = aligned_empty((blocks, rows, columns), left.dtype)
    work = left.size * columns // MULTIPLY_ADDS_PER_ENTRY
    _multiply(blocks * strips, work, stored.ravel(), layout, strips, packed, parts)
    total = parts[0]
    for block in range(1, blocks):
        np.add(total, parts[block], out=total)
    return total
