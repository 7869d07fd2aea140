"""The last pass of a step: a direction is formed, one tile at a time, and the parameter moves."""

from typing import Any

import numpy as np

from ..._backend import Array
from .. import formulas
from . import simd
from .compiler import inline
from .lists import listed
from .memory import full, lanes, load, prefetch, store
from .products import pack
from .steps import CHUNK, place_of, raise_peak
from .team import parallel
from .tiles import TILE_ROWS, dense_tile, row_starts, zero_tile


@inline
def _finish(streams: Any, numbers: Any, at: int, count: int, low_rank: Any, summary: Any) -> Any:
    """Write one vector of the result, and enter it into the summary."""
    (param, dense, scale, out), (weight, factor, keep, rate) = streams, numbers
    entries = weight * load(dense, at, count) + low_rank
    if scale.size:
        entries *= load(scale, at, count)
    if param.size:
        entries = formulas.moved(load(param, at, count), factor * entries, keep, rate)
    store(out, at, count, entries)
    return simd.larger_magnitude(summary, entries) if param.size else summary + entries * entries


@parallel
def _descend(
    task: int, arrays: int, shape: Any, coefficients: Any, sums: Array, peaks: Array
) -> None:
    """``arrays`` is the list that `descend` makes. ``sums`` has an entry for each task."""
    member, part, own = place_of(task, arrays, sums.shape[1], peaks)
    dense, param = listed(arrays, 0, peaks)[own], listed(arrays, 1, peaks)[own]
    scale, out = listed(arrays, 2, peaks)[own], listed(arrays, 3, peaks)[own]
    left, panels = listed(arrays, 4, peaks), listed(arrays, 5, peaks)
    factors = listed(arrays, 6, sums)
    factor = factors[member] if factors.size else 1.0
    weight, keep, rate = coefficients
    streams, numbers = (param, dense, scale, out), (weight, factor, keep, rate)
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
            tile = dense_tile(zero_tile(out), left, starts, 1, panels, j * rank, width, range(rank))
            at = i * columns + j
            if j + width <= columns and (i + TILE_ROWS) * columns <= dense.size:
                # A whole tile needs no masks, and its sums stay in their registers.
                for row in range(TILE_ROWS):
                    to = at + row * columns
                    summary = _finish(streams, numbers, to, width, tile[row], summary)
                continue
            for row in range(min(TILE_ROWS, rows - i)):
                to = at + row * columns
                count = min(columns - j, dense.size - to)
                summary = _finish(streams, numbers, to, count, tile[row], summary)
    if param.size:
        raise_peak(peaks, member, simd.max(summary))
    else:
        sums[member, part] = simd.sum(summary)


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
    factors: list[float] | None = None,
) -> Array:
    """Fill ``out``. Return its peak or, without a parameter, its sum of squares in float64.

    The directions of a stack must be dense. Each is multiplied by its one of the ``factors``.
    """
    if left is None or right is None:
        panels, columns, pitch = None, simd.VECTOR_BYTES // dense.itemsize, 0
    else:
        columns, pitch = len(right), left.shape[1]
        left, panels = left.ravel(), pack(right.T, rank).entries
    height, peaks = TILE_ROWS * -(-CHUNK // (TILE_ROWS * columns)), np.zeros(stack or 1, out.dtype)
    sums = np.empty((peaks.size, -(-dense.size // (peaks.size * height * columns))))
    arrays = [dense, param, scale, out, left, panels, factors and np.array(factors)]
    shape, work = (height, columns, rank, pitch), dense.size * (1 + rank // 16)
    _descend(sums.size, work, id(arrays), shape, (float(weight), keep, rate), sums, peaks)
    if param is None:
        return sums[:, 0] if sums.size == peaks.size else np.add.reduce(sums, axis=1)
    return peaks if stack else peaks[0]
