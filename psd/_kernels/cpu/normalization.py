"""Batch normalisation and activations: one kernel for the four passes.

It runs along *lines*: as many whole pixels as fill several vectors, so that few channels waste no
lanes. Each of the channels' vectors is repeated to the length of a line.
"""

from typing import Any

import numpy as np

from ..._backend import Array
from .. import formulas
from ..allocation import aligned_empty
from ..normalization import BACKWARD, COMBINE, FORWARD, MOMENTS
from . import simd
from .compiler import inline
from .memory import item, lanes, load, store
from .products import ceil_div
from .team import parallel
from .tiles import clear, copy_run, put

# The usual numbers of channels divide this length.
_LINE = 384
# A task sums so few lines that the precision of x is enough.
_LINES = 96


@inline
def _line(mode: int, arrays: Any, formula: Any, weight: Any, start: int, size: int) -> None:
    x, gradient, out, table = arrays
    width = table.shape[1]
    for j in range(0, size, lanes(x)):
        at, count = start + j, size - j
        deviation = load(x, at, count) - load(table, j, count)
        value = deviation * load(table, width + j, count) + load(table, 2 * width + j, count)
        if mode == FORWARD:
            store(out, at, count, formulas.activated(simd, value, *formula)[0])
        elif mode == COMBINE:
            scaled = load(out, at, count) * load(table, 3 * width + j, count)
            store(out, at, count, scaled + weight * value)
        else:
            term = weight * deviation
            if mode == BACKWARD:
                term = load(gradient, at, count) * formulas.activated(simd, value, *formula)[1]
                store(out, at, count, term)
            put(table, 4 * width + j, count, term, True)
            put(table, 5 * width + j, count, term * deviation, True)


@parallel
def _pass(
    task: int,
    mode: int,
    arrays: Any,
    vectors: Array,
    formula: Any,
    weights: Array,
    layout: tuple[int, int],
    tables: Array,
    sums: Array,
) -> None:
    """A table has four rows for the vectors, and two for sums. A segment has one weight."""
    (x, gradient, out), (segment, span), table = arrays, layout, tables[task]
    channels, width = vectors.shape[1], table.shape[1]
    clear(table, 0, table.size)
    for row in range(len(vectors)):
        for j in range(0, width, channels):
            copy_run(vectors, row * channels, table, row * width + j, channels, False)
    for first in range(task * span, min(task * span + span, x.size), segment):
        weight = item(weights, first // segment if weights.size > 1 else 0)
        last = min(first + segment, x.size)
        for start in range(first, last, width):
            _line(mode, (x, gradient, out, table), formula, weight, start, min(width, last - start))
    for row in range(2 if mode in (MOMENTS, BACKWARD) else 0):
        for channel in range(channels):
            total = 0.0
            for j in range(channel, width, channels):
                total += item(table, (4 + row) * width + j)
            sums[task, row, channel] = total


def channel_pass(
    mode: int,
    x: Array,
    vectors: tuple[Array, ...],
    formula: Any,
    weights: Array | None = None,
    gradient: Array | None = None,
    out: Array | None = None,
) -> Array:
    """Fill or change ``out``, and return the two sums, for the passes that have them."""
    flat, channels = x.ravel(), x.shape[-1]
    width = ceil_div(_LINE, channels) * channels
    segment = _LINES * width if weights is None else x.size // len(weights)
    span = ceil_div(_LINES * width, segment) * segment
    tasks, weights = ceil_div(x.size, span), np.ones(1, x.dtype) if weights is None else weights
    arrays = flat, flat if gradient is None else gradient, flat if out is None else out.ravel()
    tables, sums = aligned_empty((tasks, 6, width), x.dtype), np.empty((tasks, 2, channels))
    arguments = arrays, np.array(vectors), formula, weights.ravel(), (segment, span), tables, sums
    _pass(tasks, 2 * x.size, mode, *arguments)
    return np.add.reduce(sums) if mode in (MOMENTS, BACKWARD) else None
