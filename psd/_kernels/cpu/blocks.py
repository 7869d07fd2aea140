"""One block of a matrix product, by dense or sparse tiles.

All the ways add the same terms in the same order, so they agree to the bit.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from ..._backend import Array
from . import simd
from .jit import inline, subroutine
from .memory import full, item, lanes, load, own_registers, scratch, store
from .tiles import TILE_ROWS, dense_tile, put, put_tile, row_starts, zero_tile

# Inner indices per pass. They must fit a byte, and short sums also keep rounding errors small.
DEPTH = 256
MAX_ROWS = 120
# A block's slice of the right factor should stay in the second-level cache.
MAX_COLUMNS = 256
# A sparse tile is one row, so it needs this many panels to keep the adders busy.
SPARSE_PANELS = 4
# Per entry that it visits, a sparse tile costs this many times what a dense one does.
_SPARSE_COST = 2.6
# Room for MAX_ROWS and one vector more, and not a power of two, which would crowd the cache.
_PITCH = 160
BLOCK_SIZE = _PITCH * max(DEPTH, MAX_COLUMNS)


class Panels(NamedTuple):
    """A right factor, which tiles read in panels that are one vector wide.

    Row ``k`` of the panel that starts at column ``j`` is at ``j * across + k * down``.
    """

    entries: Array
    across: int
    down: int
    inner: int
    columns: int


class Block(NamedTuple):
    """The part of the product to fill. Entry ``(i, j)`` goes to ``out[origin + i * pitch + j]``."""

    top: int
    bottom: int
    first: int
    last: int
    out: Array
    origin: int
    pitch: int


@inline
def _strip(
    left: Array, starts: Any, step: int, inner: Any, right: Panels, k: int, i: int, block: Block
) -> None:
    for j in range(block.first, block.last, lanes(left)):
        at, to = j * right.across + k * right.down, block.origin + i * block.pitch + j
        sums = dense_tile(zero_tile(left), left, starts, step, right.entries, at, right.down, inner)
        put_tile(block.out, to, block.pitch, block.bottom - i, block.last - j, sums, k > 0)


@subroutine
def _by_rows(left: Array, right: Panels, k: int, depth: int, block: Block) -> None:
    own_registers()
    for i in range(block.top, block.bottom, TILE_ROWS):
        starts = row_starts(i * right.inner + k, right.inner, block.bottom - i)
        _strip(left, starts, 1, range(depth), right, k, i, block)


@subroutine
def _by_columns(left: Array, sparse: bool, right: Panels, k: int, depth: int, block: Block) -> None:
    """For a left factor stored transposed. If sparse, a tile skips indices where it is all zero."""
    own_registers()
    rows, stride, width = block.bottom - block.top, left.size // right.inner, lanes(left)
    gathered, used = scratch(left, BLOCK_SIZE), scratch(np.uint8, DEPTH)
    # Walking down columns in place would use a fraction of each cache line.
    for index in range(depth):
        used[np.uint64(index)] = index
        for i in range(0, rows + TILE_ROWS, width):
            entries = load(left, (k + index) * stride + block.top + i, rows - i)
            store(gathered, index * _PITCH + i, width, entries)
    for i in range(0, rows, TILE_ROWS):
        count = 0 if sparse else depth
        for index in range(depth if sparse else 0):
            bits = 0
            for lane in range(0, TILE_ROWS, width):
                bits |= simd.nonzero_lanes(load(gathered, index * _PITCH + i + lane, width)) << lane
            used[np.uint64(count)] = index
            count += bits & (1 << TILE_ROWS) - 1 != 0
        starts = i, i + 1, i + 2, i + 3, i + 4, i + 5
        _strip(gathered, starts, _PITCH, used[:count], right, k, block.top + i, block)


@inline
def _list_nonzeros(
    left: Array,
    start: int,
    stride: int,
    rows: int,
    depth: int,
    indices: Array,
    ends: Array,
    limit: float,
) -> bool:
    """List each row's nonzero columns, unless rows have more than ``limit`` on average."""
    count = ends[0] = 0
    for i in range(rows):
        for group in range(0, depth, 64):
            bits = 0
            for k in range(0, 64, lanes(left)):
                vector = load(left, start + i * stride + group + k, depth - group - k)
                bits |= simd.nonzero_lanes(vector) << k
            while bits:
                indices[np.uint64(count)] = group + trailing_zeros(bits)
                bits &= bits - 1
                count += 1
        ends[i + 1] = count
        if count > (i + 3) * limit:
            return False
    return True


@subroutine
def _by_nonzeros(left: Array, right: Panels, k: int, depth: int, block: Block) -> bool:
    """Multiply by the nonzero entries alone; do nothing and say so if they are too many."""
    own_registers()
    top, bottom, first, last, out, origin, pitch = block
    indices, ends = scratch(np.uint8, BLOCK_SIZE), scratch(np.int64, _PITCH)
    width, stride, entries = lanes(left), right.inner, right.entries
    span = SPARSE_PANELS * width
    padded = (last - first + span - 1) // span * span
    limit = depth * max(last - first, width) / (padded * _SPARSE_COST)
    if not _list_nonzeros(
        left, top * stride + k, stride, bottom - top, depth, indices, ends, limit
    ):
        return False
    for j in range(first, last, span):
        at, panels = j * right.across + k * right.down, (last - j + width - 1) // width
        p0, p1, p2, p3, _, _ = row_starts(at, width * right.across, panels)
        for i in range(top, bottom):
            s0 = s1 = s2 = s3 = full(left, 0)
            for entry in range(item(ends, i - top), item(ends, i - top + 1)):
                index = np.int64(item(indices, entry))
                value, row = item(left, i * stride + k + index), index * right.down
                s0 += value * load(entries, p0 + row, width)
                s1 += value * load(entries, p1 + row, width)
                s2 += value * load(entries, p2 + row, width)
                s3 += value * load(entries, p3 + row, width)
            to = origin + i * pitch + j
            put(out, to, last - j, s0, k > 0)
            put(out, to + width, last - j - width, s1, k > 0)
            put(out, to + 2 * width, last - j - 2 * width, s2, k > 0)
            put(out, to + 3 * width, last - j - 3 * width, s3, k > 0)
    return True


@inline
def multiply_block(
    left: Array, transposed: bool, sparse: bool, right: Panels, block: Block
) -> None:
    """Fill a block of the product of the flat array ``left`` and ``right``."""
    for k in range(0, right.inner, DEPTH):
        depth = min(DEPTH, right.inner - k)
        if transposed:
            _by_columns(left, sparse, right, k, depth, block)
        elif not (sparse and _by_nonzeros(left, right, k, depth, block)):
            _by_rows(left, right, k, depth, block)
