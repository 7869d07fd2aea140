"""``matrix.T @ thin``, the product that a sketch takes on its way back.

Threads split the rows of ``matrix``, as they did for ``matrix @ sketch``, so each reads in place
what it has in its cache. The price is a partial sum for each block of rows.
"""

import numpy as np

from ..._backend import Array
from ..dispatch import aligned_empty
from .blocks import Panels
from .memory import lanes
from .products import MULTIPLY_ADDS_PER_ENTRY, ceil_div, panels_for_one_product, share
from .team import parallel, thread_count
from .tiles import TILE_ROWS, dense_tile, put_tile, row_starts, zero_tile

# Rows that are read at once: few enough for the processor to follow them all.
_DEPTH = 64
# Blocks depend on the shape alone, so sums do not depend on the number of threads.
_BLOCK_ROWS, _MAX_BLOCKS = 512, 8
_MIN_STRIP = 32 * TILE_ROWS


@parallel
def _partial_products(task: int, matrix: Array, strips: int, thin: Panels, parts: Array) -> None:
    (rows, columns), block = matrix.shape, task // strips
    top, bottom = share(block, len(parts), rows, 1)
    first, last = share(task % strips, strips, columns, TILE_ROWS)
    for k in range(top, bottom, _DEPTH):
        inner = range(min(_DEPTH, bottom - k))
        for i in range(first, last, TILE_ROWS):
            starts = row_starts(k * columns + i, 1, last - i)
            for j in range(0, thin.columns, lanes(matrix)):
                panel = j * thin.across + k * thin.down
                sums = dense_tile(
                    zero_tile(matrix),
                    matrix,
                    starts,
                    columns,
                    thin.entries,
                    panel,
                    thin.down,
                    inner,
                )
                to = (block * columns + i) * thin.columns + j
                put_tile(parts, to, thin.columns, last - i, thin.columns - j, sums, k > top)


def transposed_product(matrix: Array, thin: Array) -> Array:
    """``matrix.T @ thin``, for a C-contiguous matrix."""
    rows, columns = matrix.shape
    blocks = min(2 * ceil_div(rows, 2 * _BLOCK_ROWS), _MAX_BLOCKS) if rows > 4 * _DEPTH else 1
    strips = min(ceil_div(2 * thread_count(), blocks), ceil_div(columns, _MIN_STRIP))
    parts = aligned_empty((blocks, columns, thin.shape[1]), matrix.dtype)
    work = matrix.size * thin.shape[1] // MULTIPLY_ADDS_PER_ENTRY
    panels = panels_for_one_product(thin)
    _partial_products(blocks * strips, work, matrix, strips, panels, parts)
    if blocks == 1:
        return parts[0]
    return np.add.reduce(parts, out=aligned_empty(parts.shape[1:], matrix.dtype))
