"""The last pass of a step: a direction is formed, one tile at a time, and the parameter moves."""

from typing import Any

import numpy as np

from ..._backend import Array
from .. import formulas
from . import simd
from .compiler import inline
from .memory import full, lanes, load, prefetch, store
from .products import ceil_div, pack
from .steps import CHUNK, NOTHING, largest
from .team import parallel
from .tiles import TILE_ROWS, dense_tile, row_starts, zero_tile


@inline
def _finish(arrays: Any, numbers: Any, at: int, count: int, low_rank: Any, summary: Any) -> Any:
    """Write one vector of the result, and enter it into the summary."""
    (param, dense, scale, out), (weight, keep, rate) = arrays, numbers
    entries = weight * load(dense, at, count) + low_rank
    if scale.size:
        entries *= load(scale, at, count)
    if param.size:
        entries = formulas.moved(load(param, at, count), entries, keep, rate)
    store(out, at, count, entries)
    return simd.larger_magnitude(summary, entries) if param.size else summary + entries * entries


@parallel
def _descend(
    task: int,
    param: Array,
    dense: Array,
    scale: Array,
    weight: float,
    left: Array,
    panels: Array,
    shape: tuple[int, int, int, int],
    keep: float,
    rate: float,
    out: Array,
    summaries: Array,
) -> None:
    (height, columns, rank, pitch), width = shape, lanes(dense)
    rows, summary = (dense.size + columns - 1) // columns, full(dense, 0)
    second, third = scale if scale.size else out, param if param.size else out
    for i in range(task * height, min(task * height + height, rows), TILE_ROWS):
        starts = row_starts(i * pitch, pitch, rows - i)
        for j in range(0, columns, width):
            # The next six rows arrive while these are multiplied.
            ahead = (i + TILE_ROWS) * columns + j * TILE_ROWS
            for at in range(ahead, ahead + TILE_ROWS * width, width):
                prefetch(dense, at)
                prefetch(second, at)
                prefetch(third, at)
            sums = dense_tile(zero_tile(out), left, starts, 1, panels, j * rank, width, range(rank))
            at, arrays, numbers = i * columns + j, (param, dense, scale, out), (weight, keep, rate)
            if j + width <= columns and (i + TILE_ROWS) * columns <= dense.size:
                # A whole tile needs no masks, and its sums stay in their registers.
                for row in range(TILE_ROWS):
                    to = at + row * columns
                    summary = _finish(arrays, numbers, to, width, sums[row], summary)
                continue
            for row in range(min(TILE_ROWS, rows - i)):
                to = at + row * columns
                count = min(columns - j, dense.size - to)
                summary = _finish(arrays, numbers, to, count, sums[row], summary)
    summaries[task] = simd.max(summary) if param.size else simd.sum(summary)


def descend(
    param: Array | None,
    dense: Array,
    scale: Array | None,
    weight: Any,
    left: Array | None,
    right: Array | None,
    rank: int,
    keep: float,
    rate: float,
    out: Array,
) -> Array:
    """Fill ``out``. Return its peak or, without a parameter, its sum of squares."""
    nothing = NOTHING[dense.itemsize]
    if left is None or right is None:
        left, panels = nothing, nothing
        columns, pitch = simd.VECTOR_BYTES // dense.itemsize, 0
    else:
        columns, pitch = len(right), left.shape[1]
        left, panels = left.ravel(), pack(right.T, rank).entries
    height = TILE_ROWS * ceil_div(CHUNK, TILE_ROWS * columns)
    summaries = np.empty(ceil_div(dense.size, height * columns), dense.dtype)
    arrays = nothing if param is None else param, dense, nothing if scale is None else scale
    low_rank = left, panels, (height, columns, rank, pitch)
    work = dense.size * (1 + rank // 16)
    _descend(len(summaries), work, *arrays, float(weight), *low_rank, keep, rate, out, summaries)
    return np.add.reduce(summaries) if param is None else largest(summaries)
