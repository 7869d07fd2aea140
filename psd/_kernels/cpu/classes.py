"""Softmax over the classes of many sites, and products with one-hot rows.

A site has too few classes to fill a vector. So a vector's worth of sites is transposed in the
workspace, and each lane follows one site through its classes.
"""

import math
from typing import Any

from ..._backend import Array
from .. import formulas
from ..classes import MOST_CLASSES
from . import simd
from .compiler import inline
from .memory import SQUARE, full, in_workspace, item, lanes, load, store, transpose_square
from .products import ceil_div, copy_transposed
from .team import parallel
from .tiles import clear
from .units import odds_at, over_rows, row_stream

# In entries of the narrower dtype, with room for whole squares.
_ROOM = (MOST_CLASSES + SQUARE) * simd.VECTOR_BYTES // 4
# So many rows share a task, and with it the columns of the weights that are in the cache.
_STRIP = 32


@inline
def _exponentials(
    workspace: int, field: Array, bias: Array, q: int, gain: float, row: int, first: int
) -> tuple[Array, Any, Any]:
    """A vector of ``exp(logit - peak)`` for each class of the sites from ``first``; peaks; sums."""
    logits = in_workspace(workspace, 0, field, _ROOM)
    terms = in_workspace(workspace, 1, field, _ROOM)
    width, columns, start = lanes(field), field.shape[1], first * q
    for j in range(0, (q + 1) * width, width):
        count = columns - start - j
        sums = load(field, row * columns + start + j, count) + load(bias, start + j, count)
        store(logits, j, width, gain * sums)
    for k in range(0, q, SQUARE):
        for site in range(0, width, SQUARE):
            transpose_square(logits, site * q + k, q, terms, k * width + site, width)
    peak, total = load(terms, 0, width), full(field, 0)
    for at in range(width, q * width, width):
        logit = load(terms, at, width)
        peak = simd.where(logit > peak, logit, peak)
    for at in range(0, q * width, width):
        term = simd.exp(load(terms, at, width) - peak)
        store(terms, at, width, term)
        total += term
    return terms, peak, total


@over_rows
def softmax(
    i: int, workspace: int, field: Array, bias: Array, q: int, gain: float, out: Array
) -> None:
    """Fill ``out``, which is flat, with the probabilities."""
    width, sites = lanes(field), field.shape[1] // q
    for first in range(0, sites, width):
        terms, _, total = _exponentials(workspace, field, bias, q, gain, i, first)
        for at in range(0, q * width, width):
            store(terms, at, width, load(terms, at, width) * (1.0 / total))
        count = min(width, sites - first)
        copy_transposed(terms, 0, width, q, count, out, (i * sites + first) * q, q)


@over_rows
def draw_classes(
    i: int, workspace: int, field: Array, bias: Array, q: int, gain: float, noise: Any, out: Array
) -> None:
    """A site's class is the number of running sums that stay below a random level."""
    width, sites, zero = lanes(field), field.shape[1] // q, full(field, 0)
    stream = row_stream(zero, i, noise)
    for first in range(0, sites, width):
        terms, _, total = _exponentials(workspace, field, bias, q, gain, i, first)
        level = formulas.part_of(odds_at(zero, first, stream), total)
        running = below = zero
        for at in range(0, q * width, width):
            running += load(terms, at, width)
            below = simd.where(level > running, below + 1.0, below)
        store(terms, 0, width, below)
        for site in range(min(width, sites - first)):
            out[i, first + site] = item(terms, site)


@over_rows
def log_softmax_sums(i: int, workspace: int, field: Array, bias: Array, q: int, out: Array) -> None:
    """One logarithm of a product serves a vector of sites."""
    sites, out[i] = field.shape[1] // q, 0.0
    for first in range(0, sites, lanes(field)):
        _, peak, total = _exponentials(workspace, field, bias, q, 1.0, i, first)
        total = simd.where(simd.first_lanes(total, sites - first), total, 1.0)
        logarithm = math.log(simd.prod(simd.convert(total, out)))
        out[i] += simd.sum(simd.convert(peak, out)) + logarithm


@inline
def _class_at(classes: Array, q: int, row: int, site: int) -> int:
    """Clipped, so that unchecked data cannot lead outside an array."""
    return min(max(item(classes, row * classes.shape[1] + site), 0), q - 1)


@over_rows
def one_hot(i: int, out: Array, classes: Array, q: int) -> None:
    """Fill ``out`` with the one-hot rows."""
    clear(out, i * out.shape[1], out.shape[1])
    for site in range(classes.shape[1]):
        out[i, site * q + _class_at(classes, q, i, site)] = 1


@parallel
def _gather_sums(task: int, classes: Array, q: int, matrix: Array, out: Array) -> None:
    columns, width = out.shape[1], lanes(out)
    for j in range(0, columns, 2 * width):
        for i in range(task * _STRIP, min(task * _STRIP + _STRIP, len(out))):
            left = right = full(out, 0)
            for site in range(classes.shape[1]):
                at = (site * q + _class_at(classes, q, i, site)) * columns + j
                left += load(matrix, at, columns - j)
                right += load(matrix, at + width, columns - j - width)
            store(out, i * columns + j, columns - j, left)
            store(out, i * columns + j + width, columns - j - width, right)


def gather_sums(classes: Array, q: int, matrix: Array, out: Array) -> None:
    """Fill ``out`` with the sums of the rows of ``matrix`` that the classes pick."""
    work = classes.size * out.shape[1] // 4
    _gather_sums(ceil_div(len(out), _STRIP), work, classes, q, matrix, out)
