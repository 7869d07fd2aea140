"""Gibbs sweeps of a small RBM. A task runs some chains through all of them, without a pause."""

from typing import Any

import numpy as np

from ..._backend import Array
from .compiler import subroutine
from .memory import full, lanes, never_inline
from .products import MULTIPLY_ADDS_PER_ENTRY, ceil_div
from .team import parallel
from .tiles import TILE_ROWS, dense_tile, put_tile, row_starts, zero_tile
from .units import activate_row, row_stream


@subroutine
def _draw(
    top: int, other: Array, layer: Any, off: float, key: int, first_row: int, own: Array
) -> None:
    """One tile of rows of a layer's states, given the other layer's."""
    never_inline()
    (weight, bias), inner, columns = layer, other.shape[1], own.shape[1]
    rows, width, one = min(TILE_ROWS, len(own) - top), lanes(own), full(own, 1)
    starts = row_starts(top * inner, inner, rows)
    for j in range(0, columns, width):
        sums = dense_tile(zero_tile(own), other, starts, 1, weight, j * inner, width, range(inner))
        put_tile(own, top * columns + j, columns, rows, columns - j, sums, False)
    for i in range(top, top + rows):
        stream = row_stream(one, first_row + i, key & 0xFFFFFFFF, key >> 32 & 0xFFFFFFFF)
        activate_row(i, own, bias, (1 - off, off, True), stream, own)


@parallel
def _sweep(
    task: int, visible: Array, hidden: Array, layers: Any, off: float, keys: Array, first_row: int
) -> None:
    for number in range(0, len(keys), 2):
        _draw(task * TILE_ROWS, visible, layers[1], off, keys[number], first_row, hidden)
        _draw(task * TILE_ROWS, hidden, layers[0], off, keys[number + 1], first_row, visible)


def sweep(visible: Array, layers: Any, off: float, keys: list[int], first_row: int) -> None:
    """In place. Each layer is its packed weights and its bias, and each half sweep has a key."""
    hidden = np.empty((len(visible), len(layers[1][1])), visible.dtype)
    work = len(keys) * visible.size * (hidden.shape[1] // MULTIPLY_ADDS_PER_ENTRY + 2)
    words = np.array(keys, np.uint64).view(np.int64)
    _sweep(ceil_div(len(visible), TILE_ROWS), work, visible, hidden, layers, off, words, first_row)
