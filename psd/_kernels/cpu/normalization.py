"""Batch normalisation and activations, on flat arrays.

A *line* is as many whole pixels as fill several vectors, so that few channels waste no lanes.
``table`` has a row for each of the channels' vectors, repeated to the length of a line.
"""

from typing import Any

import numpy as np

from ..._backend import Array
from .. import formulas
from ..allocation import aligned_empty
from . import simd
from .compiler import inline
from .memory import lanes, load, store
from .products import ceil_div
from .team import parallel
from .tiles import clear, put

# The usual numbers of channels divide this one.
_LINE = 384
# A task sums so few lines that the precision of x is enough.
_LINES = 64


def _over_lines(kernel: Any, x: Array, vectors: tuple[Array, ...], *args: Any) -> Array:
    """Run a kernel, whose last argument has room for each task's two sums."""
    channels = len(vectors[0])
    table = np.empty((len(vectors), ceil_div(_LINE, channels), channels), x.dtype)
    table[...] = np.array(vectors)[:, None]
    tasks = ceil_div(x.size, _LINES * table[0].size)
    partials = aligned_empty((tasks, 2, *table.shape[1:]), x.dtype)
    kernel(tasks, 2 * x.size, x, table.reshape(len(vectors), -1), *args, partials)
    return partials


def _total(partials: Array) -> Array:
    return np.add.reduce(np.add.reduce(partials, dtype=np.float64), axis=1)


@inline
def _lines(task: int, x: Array, width: int) -> range:
    return range(task * _LINES * width, min((task + 1) * _LINES * width, x.size), width)


@inline
def _affine(x: Array, at: int, count: int, table: Array, j: int) -> tuple[Any, Any]:
    """``x - center``, and that times a factor plus an offset: the table's first three rows."""
    width = table.shape[1]
    deviation = load(x, at, count) - load(table, j, count)
    return deviation, deviation * load(table, width + j, count) + load(table, 2 * width + j, count)


@parallel
def _deviation_sums(task: int, x: Array, table: Array, partials: Array) -> None:
    width = table.shape[1]
    clear(partials, 2 * task * width, 2 * width)
    for line in _lines(task, x, width):
        size = min(width, x.size - line)
        for j in range(0, size, lanes(x)):
            deviation = load(x, line + j, size - j) - load(table, j, size - j)
            put(partials, 2 * task * width + j, size - j, deviation, True)
            put(partials, (2 * task + 1) * width + j, size - j, deviation * deviation, True)


def deviation_sums(x: Array, center: Array) -> Array:
    """The sums of ``x - center`` and of its squares."""
    return _total(_over_lines(_deviation_sums, x, (center,)))


@parallel
def _normalize(
    task: int, x: Array, table: Array, kind: int, series: Any, out: Array, _: Array
) -> None:
    for line in _lines(task, x, table.shape[1]):
        size = min(table.shape[1], x.size - line)
        for j in range(0, size, lanes(x)):
            value = _affine(x, line + j, size - j, table, j)[1]
            store(out, line + j, size - j, formulas.activated(simd, value, kind, series)[0])


def normalize(x: Array, vectors: tuple[Array, ...], kind: int, series: Any, out: Array) -> None:
    """Fill ``out`` with the activations."""
    _over_lines(_normalize, x, vectors, kind, series, out.ravel())


@parallel
def _normalize_backward(
    task: int,
    x: Array,
    table: Array,
    gradient: Array,
    kind: int,
    series: Any,
    out: Array,
    partials: Array,
) -> None:
    width = table.shape[1]
    clear(partials, 2 * task * width, 2 * width)
    for line in _lines(task, x, width):
        size = min(width, x.size - line)
        for j in range(0, size, lanes(x)):
            at, count = line + j, size - j
            deviation, value = _affine(x, at, count, table, j)
            inner = load(gradient, at, count) * formulas.activated(simd, value, kind, series)[1]
            store(out, at, count, inner)
            put(partials, 2 * task * width + j, count, inner, True)
            put(partials, (2 * task + 1) * width + j, count, inner * deviation, True)


def normalize_backward(
    x: Array, gradient: Array, vectors: tuple[Array, ...], kind: int, series: Any, out: Array
) -> Array:
    """Fill ``out`` with the gradient before the activation, and return its two sums."""
    return _total(_over_lines(_normalize_backward, x, vectors, gradient, kind, series, out.ravel()))


@parallel
def _centered_sum(task: int, x: Array, table: Array, inner: Array, _: Array) -> None:
    width = table.shape[1]
    for line in _lines(task, x, width):
        size = min(width, x.size - line)
        for j in range(0, size, lanes(x)):
            at, count = line + j, size - j
            scaled = load(inner, at, count) * load(table, 3 * width + j, count)
            store(inner, at, count, scaled + _affine(x, at, count, table, j)[1])


def centered_sum(x: Array, vectors: tuple[Array, ...], inner: Array) -> None:
    """Multiply ``inner`` by the fourth vector, and add the affine function of ``x``."""
    _over_lines(_centered_sum, x, vectors, inner)
