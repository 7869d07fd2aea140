"""Factorisations through a Gram matrix, which is kept in float64."""

import numpy as np

from ..._backend import Array
from ..allocation import aligned_empty
from . import small
from .memory import lanes, load, store
from .products import ceil_div, contiguous
from .simd import convert
from .team import parallel
from .tiles import TILE_ROWS, dense_tile, put_tile, row_starts, zero_tile

# Blocks of rows depend on the shape alone, so sums do not depend on the number of threads.
_BLOCK_ROWS = 20 * TILE_ROWS
_BLOCKS_PER_TASK = 4


@parallel
def _gram(task: int, tall: Array, wide: Array, parts: Array) -> None:
    """Copy some rows to ``wide``, padded with zeros, and sum the upper triangle of their Gram."""
    (rows, columns), side, width = tall.shape, wide.shape[1], lanes(wide)
    for top in range(task * _BLOCK_ROWS, rows, len(parts) * _BLOCK_ROWS):
        depth = min(_BLOCK_ROWS, rows - top)
        for i in range(top, top + depth):
            for j in range(0, side, lanes(tall)):
                entries = convert(load(tall, i * columns + j, columns - j), wide)
                store(wide, i * side + j, side - j, entries)
        for i in range(0, columns, TILE_ROWS):
            starts = row_starts(top * side + i, 1, columns - i)
            for j in range(i - i % width, side, width):
                sums = dense_tile(
                    zero_tile(wide), wide, starts, side, wide, top * side + j, side, range(depth)
                )
                put_tile(parts, (task * side + i) * side + j, side, columns - i, width, sums, True)


@parallel
def _transform(task: int, wide: Array, factor: Array, is_upper: bool, out: Array) -> None:
    (rows, columns), side = out.shape, wide.shape[1]
    for i in range(task * _BLOCK_ROWS, min(task * _BLOCK_ROWS + _BLOCK_ROWS, rows), TILE_ROWS):
        starts = row_starts(i * side, side, rows - i)
        for j in range(0, columns, lanes(wide)):
            inner = range(min(j + lanes(wide), columns) if is_upper else columns)
            sums = dense_tile(zero_tile(wide), wide, starts, 1, factor, j, side, inner)
            for row in range(TILE_ROWS):
                if i + row < rows:
                    store(out, (i + row) * columns + j, columns - j, convert(sums[row], out))


def _widened_and_gram(tall: Array) -> tuple[Array, Array]:
    rows, side = len(tall), small.square_side(tall.shape[1])
    tasks = min(2 * ceil_div(rows, 2 * _BLOCKS_PER_TASK * _BLOCK_ROWS), 16)
    wide = aligned_empty((rows, side), np.dtype(float))
    parts = np.zeros((tasks, side, side))
    _gram(tasks, tall.size * side // 8, contiguous(tall), wide, parts)
    return wide, np.add.reduce(parts)


def _transformed(tall: Array, wide: Array, factor: Array, is_upper: bool = False) -> Array:
    out, work = aligned_empty(tall.shape, tall.dtype), tall.size * len(factor) // 8
    _transform(ceil_div(len(out), _BLOCK_ROWS), work, wide, factor, is_upper, out)
    return out


def cholesky_qr(tall: Array, shift: float) -> Array:
    """``tall @ inv(L).T`` for ``L L.T = gram + shift * diag(gram)``."""
    wide, gram = _widened_and_gram(tall)
    inverse = np.zeros(gram.shape)
    small.inverse_cholesky(gram, tall.shape[1], shift, inverse)
    return _transformed(tall, wide, inverse.T.copy(), is_upper=True)


def gram_range(gram: Array, floor: float) -> Array | None:
    """Orthonormal columns outside which ``gram`` is noise, or None if they would be many."""
    # Rows an odd number of vectors apart do not crowd the cache.
    rows = np.zeros((len(gram) // 2, small.padded(len(gram)) | small.padded(1)))
    rank = small.pivoted_cholesky(gram, floor, gram.diagonal().copy(), rows)
    # Pivoting leaves rows that differ in scale, but are far from dependent.
    return cholesky_qr(rows[:rank, : len(gram)].T, 0.0) if rank else None


def gram_svd(tall: Array, resolution: float) -> tuple[Array, Array, Array]:
    """``U, s, V``. ``U`` divides by no less than ``resolution`` times the largest value."""
    size, (wide, gram) = tall.shape[1], _widened_and_gram(tall)
    work, values = np.zeros((2, *gram.shape)), np.empty(size)
    small.gram_factors(gram, size, resolution, work, values)
    right = gram[:size, :size].astype(tall.dtype)
    return _transformed(tall, wide, work[1]), values.astype(tall.dtype), right
