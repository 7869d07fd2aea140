"""The register tiles of a matrix product, and the layout of its right factor.

The right factor is packed into panels, each one vector wide and contiguous, so a tile reads it
in order. The left factor is read where it lies.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from ..._backend import Array
from . import simd
from .jit import inline, subroutine
from .memory import SQUARE, full, item, lanes, load, scratch, store, transpose_square

# Six rows of two registers, and their operands, fill the 16 registers of AVX2.
TILE_ROWS = 6
# A sparse tile is one row, so it needs this many panels to keep the adders busy.
SPARSE_PANELS = 4
# Inner indices per pass. They must fit a byte, and short sums also keep rounding errors small.
DEPTH = 256
MAX_ROWS = 120
_BLOCK_SIZE = 128 * DEPTH  # MAX_ROWS, rounded up to whole vectors
# Per entry that it visits, a sparse tile costs this many times what a dense one does.
_SPARSE_COST = 2.2


@subroutine
def copy_transposed(
    source: Array, start: int, stride: int, rows: int, columns: int, target: Array, to: int,
    to_stride: int,
) -> None:  # fmt: skip
    """Write the transpose of a block of ``source`` into the flat array ``target``."""
    for i in range(0, rows, SQUARE):
        for j in range(0, columns, SQUARE):
            at, to_at = start + i * stride + j, to + j * to_stride + i
            if i + SQUARE <= rows and j + SQUARE <= columns:
                transpose_square(source, at, stride, target, to_at, to_stride)
                continue
            for row in range(min(SQUARE, rows - i)):
                for column in range(min(SQUARE, columns - j)):
                    target[to_at + column * to_stride + row] = item(
                        source, at + row * stride + column
                    )


@inline
def zero_tile(like: Array) -> Any:
    """The sums of a dense tile before its first product."""
    zero = full(like, 0)
    return zero, zero, zero, zero, zero, zero


@inline
def dense_tile(
    sums: Any, left: Array, starts: Any, step: int, right: Array, at: int, stride: int, depth: int
) -> Any:
    """Add to ``sums`` six rows of ``left`` times ``depth`` vectors of ``right``."""
    s0, s1, s2, s3, s4, s5 = sums
    for k in range(depth):
        row = load(right, at + k * stride, lanes(right))
        s0 += item(left, starts[0] + k * step) * row
        s1 += item(left, starts[1] + k * step) * row
        s2 += item(left, starts[2] + k * step) * row
        s3 += item(left, starts[3] + k * step) * row
        s4 += item(left, starts[4] + k * step) * row
        s5 += item(left, starts[5] + k * step) * row
    return s0, s1, s2, s3, s4, s5


@inline
def row_starts(first: int, stride: int, rows: int) -> Any:
    """Where a tile's six rows start. Past the edge the last row repeats."""
    last = first + (rows - 1) * stride
    return (
        first, min(first + stride, last), min(first + 2 * stride, last),
        min(first + 3 * stride, last), min(first + 4 * stride, last), min(first + 5 * stride, last),
    )  # fmt: skip


@inline
def put(out: Array, at: int, count: int, value: Any, adds: bool) -> None:
    """Store a vector, or add it to what is there."""
    if adds:
        value += load(out, at, count)
    store(out, at, count, value)


@inline
def put_tile(out: Array, at: int, stride: int, rows: int, count: int, sums: Any, adds: bool) -> None:
    """`put` the first ``rows`` rows of a dense tile."""
    for i in range(TILE_ROWS):
        if i < rows:
            put(out, at + i * stride, count, sums[i], adds)


@subroutine
def _dense_block(
    left: Array, start: int, stride: int, step: int, panels: Array, k: int, depth: int,
    out: Array, block: Any,
) -> None:  # fmt: skip
    top, bottom, first, last = block
    width, inner, columns = lanes(out), panels.shape[1], out.shape[1]
    for i in range(top, bottom, TILE_ROWS):
        starts = row_starts(start + (i - top) * stride, stride, bottom - i)
        for j in range(first, last, width):
            at = j * inner + k * width
            sums = dense_tile(zero_tile(out), left, starts, step, panels, at, width, depth)
            put_tile(out, i * columns + j, columns, bottom - i, last - j, sums, k > 0)


@inline
def _list_nonzeros(
    left: Array, start: int, rows: int, depth: int, indices: Array, ends: Array, limit: float
) -> bool:
    """List each row's nonzero columns, unless rows have more than ``limit`` on average."""
    width, count = lanes(left), 0
    ends[0] = 0
    for i in range(rows):
        for group in range(0, depth, 64):
            bits = 0
            for k in range(0, 64, width):
                entries = load(left, start + i * left.shape[1] + group + k, depth - group - k)
                bits |= simd.nonzero_lanes(entries) << k
            while bits:
                indices[np.uint64(count)] = group + trailing_zeros(bits)
                bits &= bits - 1
                count += 1
        ends[i + 1] = count
        if count > (i + 3) * limit:
            return False
    return True


@subroutine
def _sparse_block(
    left: Array, panels: Array, k: int, depth: int, out: Array, block: Any
) -> bool:
    """Multiply by the nonzero entries alone; do nothing and say so if they are too many."""
    top, bottom, first, last = block
    width, inner, columns = lanes(out), panels.shape[1], out.shape[1]
    indices, ends = scratch(np.uint8, _BLOCK_SIZE), scratch(np.int64, DEPTH)
    span = SPARSE_PANELS * width
    padded = (last - first + span - 1) // span * span
    limit = depth * max(last - first, width) / (padded * _SPARSE_COST)
    if not _list_nonzeros(left, top * inner + k, bottom - top, depth, indices, ends, limit):
        return False
    for j in range(first, last, span):
        p0, p1, p2, p3, _, _ = row_starts(
            j * inner + k * width, inner * width, (last - j + width - 1) // width
        )
        for i in range(top, bottom):
            s0 = s1 = s2 = s3 = full(out, 0)
            for entry in range(item(ends, i - top), item(ends, i - top + 1)):
                index = np.int64(item(indices, entry))
                value = item(left, i * inner + k + index)
                s0 += value * load(panels, p0 + index * width, width)
                s1 += value * load(panels, p1 + index * width, width)
                s2 += value * load(panels, p2 + index * width, width)
                s3 += value * load(panels, p3 + index * width, width)
            at = i * columns + j
            put(out, at, last - j, s0, k > 0)
            put(out, at + width, last - j - width, s1, k > 0)
            put(out, at + 2 * width, last - j - 2 * width, s2, k > 0)
            put(out, at + 3 * width, last - j - 3 * width, s3, k > 0)
    return True


@subroutine
def multiply_block(
    left: Array, transposed: bool, sparse: bool, panels: Array, out: Array, block: Any
) -> None:
    """Fill ``out[top:bottom, first:last]``, at most ``MAX_ROWS`` rows, with the product.

    Dense and sparse tiles add the same terms in the same order, so they agree to the bit.
    """
    top, bottom, _, _ = block
    inner, stride, width = panels.shape[1], left.shape[1], lanes(out)
    gathered = scratch(out, _BLOCK_SIZE)
    for k in range(0, inner, DEPTH):
        depth = min(DEPTH, inner - k)
        if transposed:
            # Walking down columns in place would use a fraction of each cache line.
            step = (bottom - top + width - 1) // width * width
            for row in range(depth):
                for i in range(0, bottom - top, width):
                    entries = load(left, (k + row) * stride + top + i, bottom - top - i)
                    store(gathered, row * step + i, width, entries)
            _dense_block(gathered, 0, 1, step, panels, k, depth, out, block)
        elif not (sparse and _sparse_block(left, panels, k, depth, out, block)):
            _dense_block(left, top * stride + k, stride, 1, panels, k, depth, out, block)
