"""The small passes of a network's layers and loss, which NumPy would run on one thread each."""

import math

from ..._backend import Array
from .. import formulas
from . import simd
from .memory import full, item, lanes, load, store
from .products import ceil_div
from .steps import CHUNK, chunk
from .team import parallel
from .units import over_rows, rows_of


@parallel
def _gate(task: int, values: Array, gates: Array, out: Array) -> None:
    for at in chunk(task, values):
        count = values.size - at
        store(out, at, count, formulas.gated(simd, load(values, at, count), load(gates, at, count)))


def gate(values: Array, gates: Array, out: Array) -> None:
    """Fill ``out`` with the values whose gates are positive."""
    _gate(ceil_div(values.size, CHUNK), values.size, values, gates, out)


@parallel
def _sigmoid_backward(task: int, gradient: Array, output: Array, low: float, out: Array) -> None:
    for at in chunk(task, gradient):
        count = gradient.size - at
        slope = formulas.sigmoid_slope(load(output, at, count), low)
        store(out, at, count, load(gradient, at, count) * slope)


def sigmoid_backward(gradient: Array, output: Array, low: float, out: Array) -> None:
    """Fill ``out`` with the gradient times the slope."""
    _sigmoid_backward(ceil_div(gradient.size, CHUNK), gradient.size, gradient, output, low, out)


@parallel
def _cross_entropy(
    task: int, height: int, logits: Array, classes: Array, losses: Array, out: Array
) -> None:
    columns, width = logits.shape[1], lanes(logits)
    for i in rows_of(task, height, logits):
        start, peaks, sums = i * columns, full(logits, -math.inf), full(logits, 0)
        for j in range(0, columns, width):
            entries = load(logits, start + j, columns - j)
            real = simd.where(simd.first_lanes(entries, columns - j), entries, peaks)
            peaks = simd.where(real <= peaks, peaks, real)
        # A label that a caller failed to check must not reach other memory.
        peak, label = simd.max(peaks), min(max(item(classes, i), 0), columns - 1)
        for j in range(0, columns, width):
            store(
                out, start + j, columns - j, simd.exp(load(logits, start + j, columns - j) - peak)
            )
        own, out[i, label] = out[i, label], 0
        for j in range(0, columns, width):
            weights = load(out, start + j, columns - j)
            sums += simd.where(simd.first_lanes(weights, columns - j), weights, 0.0)
        others = simd.sum(sums)
        total, out[i, label] = others + own, -others
        for j in range(0, columns, width):
            store(out, start + j, columns - j, load(out, start + j, columns - j) / total)
        losses[i] = math.log(total) + (peak - item(logits, start + label))


def cross_entropy(logits: Array, classes: Array, losses: Array, out: Array) -> None:
    """Fill in the rows' losses, and ``out`` with the gradient."""
    over_rows(_cross_entropy, logits, classes, losses, out)
