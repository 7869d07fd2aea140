"""The last pass of a step: a direction is formed, one tile at a time, and the parameter moves."""

from typing import Any

import numpy as np

from ..._backend import Array
from .. import formulas
from . import simd
from .compiler import inline
from .memory import full, lanes, load, prefetch, store
from .products import ceil_div, pack
from .steps import CHUNK, NOTHING, combined, flat, place_of, summaries_for
from .team import parallel
from .tiles import TILE_ROWS, dense_tile, row_starts, zero_tile


@inline
def _finish(arrays: Any, numbers: Any, at: int, count: int, low_rank: Any, summary: Any) -> Any:
    """Write one vector of the result, and enter it into the summary."""
    (param, dense, scale, out), (weight, factor, keep, rate) = arrays, numbers
    entries = weight * load(dense, at, count) + low_rank
    if scale.size:
        entries *= load(scale, at, count)
    if param.size:
        entries = formulas.moved(load(param, at, count), factor * entries, keep, rate)
    store(out, at, count, entries)
    return simd.larger_magnitude(summary, entries) if param.size else summary + entries * entries


@parallel
def _descend(
    task: int,
    stacks: Any,
    coefficients: tuple[float, float, float],
    fades: Array,
    squares: Array,
    left: Array,
    panels: Array,
    shape: tuple[int, int, int, int],
    summaries: Array,
) -> None:
    member, part, own = place_of(task, stacks[1], summaries)
    param, dense, scale, out = stacks[0][own], stacks[1][own], stacks[2][own], stacks[3][own]
    factor = formulas.step_factor(
        fades[member] if fades.size else 1.0, squares[member] if squares.size else 1.0
    )
    weight, keep, rate = coefficients
    arrays, numbers = (param, dense, scale, out), (weight, factor, keep, rate)
    (height, columns, rank, pitch), width = shape, lanes(dense)
    rows, summary = (dense.size + columns - 1) // columns, full(dense, 0)
    second, third = scale if scale.size else out, param if param.size else out
    for i in range(part * height, min(part * height + height, rows), TILE_ROWS):
        starts = row_starts(i * pitch, pitch, rows - i)
        for j in range(0, columns, width):
            # The next six rows arrive while these are multiplied.
            ahead = (i + TILE_ROWS) * columns + j * TILE_ROWS
            for at in range(ahead, ahead + TILE_ROWS * width, width):
                prefetch(dense, at)
                prefetch(second, at)
                prefetch(third, at)
            sums = dense_tile(zero_tile(out), left, starts, 1, panels, j * rank, width, range(rank))
            at = i * columns + j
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
    summaries[member, part] = simd.max(summary) if param.size else simd.sum(summary)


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
    stack: tuple[int, ...] = (),
    fades: list[float] | None = None,
    squares: Array | None = None,
) -> Array:
    """Fill ``out``. Return its peak or, without a parameter, its sum of squares.

    The directions of a stack must be dense.
    """
    if left is None or right is None:
        left = panels = NOTHING[dense.itemsize]
        columns, pitch = simd.VECTOR_BYTES // dense.itemsize, 0
    else:
        columns, pitch = len(right), left.shape[1]
        left, panels = left.ravel(), pack(right.T, rank).entries
    height = TILE_ROWS * ceil_div(CHUNK, TILE_ROWS * columns)
    summaries = summaries_for(dense, stack, height * columns)
    inputs = flat(dense, param, dense, scale, out), (float(weight), keep, rate)
    factors = np.array(fades) if fades else NOTHING[8], *flat(dense, squares)
    low_rank = left, panels, (height, columns, rank, pitch)
    work = dense.size * (1 + rank // 16)
    _descend(summaries.size, work, *inputs, *factors, *low_rank, summaries)
    return combined(np.add if param is None else np.maximum, summaries, stack)
