"""A small RBM's layers. Each few rows go through the product and the draw without a pause."""

from typing import Any

import numpy as np

from ..._backend import Array
from ..gibbs import DRAWS, FIELD, MOST_INPUTS, NORMAL
from .compiler import compiled, inline, subroutine
from .memory import in_workspace, lanes, load, never_inline, store
from .products import MULTIPLY_ADDS_PER_ENTRY, ceil_div, copy_transposed, share
from .simd import VECTOR_BYTES
from .team import parallel, thread_count
from .tiles import TILE_ROWS, clear, dense_tile, put_tile, row_starts, zero_tile
from .units import activate_row, normal_row

# In entries of the narrower dtype.
_PANEL_SIZE = MOST_INPUTS * VECTOR_BYTES // 4


@inline
def _tile(top: int, rows: int, other: Array, packed: Array, at: int, j: int, own: Array) -> None:
    inner, columns = other.shape[1], own.shape[1]
    starts = row_starts(top * inner, inner, rows)
    sums = dense_tile(zero_tile(own), other, starts, 1, packed, at, lanes(own), range(inner))
    put_tile(own, top * columns + j, columns, rows, columns - j, sums, False)


@inline
def _fields(span: Any, other: Array, packed: Array, at: int, j: int, own: Array) -> None:
    """Those of a tile's rows from column ``j`` on, whose panel of weights starts ``at``."""
    if span[1] - span[0] == TILE_ROWS:
        _tile(span[0], TILE_ROWS, other, packed, at, j, own)
    else:
        # The compiler sees that the last row's sums are not wanted, and leaves them out.
        _tile(span[0], min(span[1] - span[0], TILE_ROWS - 1), other, packed, at, j, own)


@subroutine
def _apply(span: Any, bias: Array, rule: int, off: float, key: int, first: int, own: Array) -> None:
    """Turn some rows' fields into what the rule says. The key's 64 bits come as an int64."""
    never_inline()
    noise = key & 0xFFFFFFFF, key >> 32 & 0xFFFFFFFF, first
    for i in range(span[0], span[1]):
        if rule == NORMAL:
            normal_row(i, own, bias, 1.0, noise, own)
        else:
            activate_row(i, own, bias, 1 - off, off, rule == DRAWS, noise, own)


@compiled
def small_layer(
    workspace: int,
    other: Array,
    weight: Array,
    transposed: bool,
    bias: Array,
    rule: int,
    off: float,
    key: int,
    first_row: int,
    own: Array,
) -> None:
    """Fill ``own`` on this thread. Each panel of weights is packed once, and stays in the cache."""
    (rows, inner), columns, width = other.shape, own.shape[1], lanes(own)
    panel, tiles = in_workspace(workspace, 0, own, _PANEL_SIZE), (rows - 1) // TILE_ROWS + 1
    for j in range(0, columns, width):
        count = min(width, columns - j)
        if transposed:
            clear(panel, 0, inner * width * (count < width))
            copy_transposed(weight, j * inner, inner, count, inner, panel, 0, width)
        for k in range(0 if transposed else inner):
            store(panel, k * width, width, load(weight, k * columns + j, count))
        for tile in range(tiles):
            _fields(share(tile, tiles, rows, 1), other, panel, 0, j, own)
    if rule != FIELD:
        _apply((0, rows), bias, rule, off, key, first_row, own)


@parallel
def _sweep(
    task: int, tiles: int, visible: Array, hidden: Array, layers: Any, keys: Array, first_row: int
) -> None:
    span = share(task, tiles, len(visible), 1)
    for half in range(len(keys)):
        other, own = (hidden, visible) if half % 2 else (visible, hidden)
        packed, bias, rule, off = layers[1 - half % 2]
        for j in range(0, own.shape[1], lanes(own)):
            _fields(span, other, packed, j * other.shape[1], j, own)
        _apply(span, bias, rule, off, keys[half], first_row, own)


def sweep(visible: Array, layers: Any, keys: list[int], first_row: int) -> None:
    """In place. A task takes a tile of chains through all the half sweeps, each with its key."""
    hidden, threads = np.empty((len(visible), len(layers[1][1])), visible.dtype), thread_count()
    work = len(keys) * visible.size * (hidden.shape[1] // MULTIPLY_ADDS_PER_ENTRY + 2)
    # Every thread gets as many tiles, even if that makes them lower.
    tiles = min(ceil_div(len(visible), TILE_ROWS * threads) * threads, len(visible))
    words = np.array(keys, np.uint64).view(np.int64)
    _sweep(tiles, work, tiles, visible, hidden, layers, words, first_row)
