"""A small RBM's layers. Each few rows go through the product and the draw without a pause."""

from typing import Any

import numpy as np

from ..._backend import Array
from ..gibbs import DRAWS, FIELD, MOST_PACKED, NORMAL
from .compiler import inline, subroutine
from .memory import full, in_workspace, lanes, load, never_inline, store
from .products import MULTIPLY_ADDS_PER_ENTRY, ceil_div, copy_transposed, share
from .team import parallel, thread_count
from .tiles import TILE_ROWS, clear, dense_tile, put_tile, row_starts, zero_tile
from .units import activate_row, normal_row, row_stream


@inline
def _fields(top: int, rows: int, other: Array, packed: Array, own: Array) -> None:
    inner, columns, width = other.shape[1], own.shape[1], lanes(own)
    starts = row_starts(top * inner, inner, rows)
    for j in range(0, columns, width):
        sums = dense_tile(zero_tile(own), other, starts, 1, packed, j * inner, width, range(inner))
        put_tile(own, top * columns + j, columns, rows, columns - j, sums, False)


@subroutine
def _tile(span: tuple[int, int], other: Array, layer: Any, noise: Any, own: Array) -> None:
    """A tile's rows of a layer, given the other layer's. ``noise`` is a key and the first row."""
    never_inline()
    (top, bottom), (packed, bias, rule, off), (key_low, key_high, first_row) = span, layer, noise
    if bottom - top == TILE_ROWS:
        _fields(top, TILE_ROWS, other, packed, own)
    else:
        # The compiler sees that the last row's sums are not wanted, and leaves them out.
        _fields(top, min(bottom - top, TILE_ROWS - 1), other, packed, own)
    for i in range(top, top if rule == FIELD else bottom):
        stream = row_stream(full(own, 0), first_row + i, key_low, key_high)
        if rule == NORMAL:
            normal_row(i, own, bias, 1.0, stream, own)
        else:
            activate_row(i, own, bias, (1 - off, off, rule == DRAWS), stream, own)


@parallel
def small_layer(
    task: int, workspace: int, other: Array, weight: Array, options: Any, bias: Array, own: Array
) -> None:
    """One task for all rows, which first packs the weights for them."""
    transposed, rule, off, key_low, key_high, first_row = options
    (rows, inner), columns, width = other.shape, own.shape[1], lanes(own)
    packed = in_workspace(workspace, 0, own, MOST_PACKED)
    for j in range(0, columns, width):
        count, at = min(width, columns - j), j * inner
        if transposed:
            clear(packed, at, inner * width * (count < width))
            copy_transposed(weight, at, inner, count, inner, packed, at, width)
        for k in range(0 if transposed else inner):
            store(packed, at + k * width, width, load(weight, k * columns + j, count))
    tiles, noise = (rows + TILE_ROWS - 1) // TILE_ROWS, (key_low, key_high, first_row)
    for tile in range(tiles):
        _tile(share(tile, tiles, rows, 1), other, (packed, bias, rule, off), noise, own)


@parallel
def _sweep(
    task: int, tiles: int, visible: Array, hidden: Array, layers: Any, keys: Array, first_row: int
) -> None:
    span = share(task, tiles, len(visible), 1)
    for half in range(len(keys)):
        noise = keys[half] & 0xFFFFFFFF, keys[half] >> 32 & 0xFFFFFFFF, first_row
        other, own = (hidden, visible) if half % 2 else (visible, hidden)
        _tile(span, other, layers[1 - half % 2], noise, own)


def sweep(visible: Array, layers: Any, keys: list[int], first_row: int) -> None:
    """In place. A task takes a tile of chains through all the half sweeps, each with its key."""
    hidden, threads = np.empty((len(visible), len(layers[1][1])), visible.dtype), thread_count()
    work = len(keys) * visible.size * (hidden.shape[1] // MULTIPLY_ADDS_PER_ENTRY + 2)
    # Every thread gets as many tiles, even if that makes them lower.
    tiles = min(ceil_div(len(visible), TILE_ROWS * threads) * threads, len(visible))
    words = np.array(keys, np.uint64).view(np.int64)
    _sweep(tiles, work, tiles, visible, hidden, layers, words, first_row)
