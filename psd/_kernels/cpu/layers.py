"""The passes of a network's layers and loss, for each of which NumPy would take several.

Those over channels run along *lines*: as many whole pixels as fill several vectors, so that few
channels waste no lanes.
"""

import functools
import math
from typing import Any

import numpy as np

from ..._backend import Array
from .. import formulas
from ..layers import ADD, BACKWARD, FORWARD, KINDS, MOMENTS, tail_series
from ..products import column_sums
from . import simd
from .compiler import inline
from .memory import full, item, lanes, load, load_like, on_stack, store
from .products import MULTIPLY_ADDS_PER_ENTRY, ceil_div
from .team import parallel
from .tiles import clear, copy_run, put, row_starts
from .units import over_rows

_LINE = 256
# A task sums so few lines that the precision of x is enough.
_LINES = 48
_DOUBLES = np.zeros(1)
# In a matrix product's multiply-adds, a dot product costs twice its length, and this for adding up
# its lanes. A matrix product costs so many more rows for its packing, and this for a second launch.
_SUM_COST, _PACKED_ROWS, _LAUNCH_COST = 100, 32, 400_000


@inline
def _repeated(vector: Array, room: Array, width: int) -> Array:
    """A vector of the channels, or an empty one, for a whole line."""
    if vector.size in (0, width):
        return vector
    for at in range(0, width, vector.size):
        copy_run(vector, 0, room, at, vector.size, False)
    return room


@parallel
def _channel_pass(
    task: int,
    mode: int,
    width: int,
    x: Array,
    kind: int,
    series: Any,
    shift: Array,
    scale: Array,
    center: Array,
    other: Array,
    out: Array,
    sums: Array,
) -> None:
    first, last = task * _LINES * width, min((task + 1) * _LINES * width, x.size)
    size, half = min(width, last - first), sums.size // 2
    shift = _repeated(shift, on_stack(x, _LINE), size)
    scale = _repeated(scale, on_stack(x, _LINE), size)
    center = _repeated(center, on_stack(x, _LINE), size)
    for start in range(first, last, width):
        size, is_weighted = min(width, last - start), mode != BACKWARD and other.size > 0
        weight = full(x, item(other, start // (x.size // other.size)) if is_weighted else 1)
        for j in range(0, size, lanes(x)):
            at, count = start + j, size - j
            deviation = load(x, at, count) - (load(center, j, count) if center.size else full(x, 0))
            gain = load(scale, j, count) if scale.size else full(x, 1)
            value = deviation * gain + (load(shift, j, count) if shift.size else full(x, 0))
            if mode == FORWARD:
                store(out, at, count, formulas.activated(simd, value, kind, series)[0])
            elif mode == ADD:
                put(out, at, count, weight * value, True)
            else:
                term = weight * deviation
                if mode == BACKWARD:
                    term = load(other, at, count) * formulas.activated(simd, value, kind, series)[1]
                    store(out, at, count, term * gain)
                if half:
                    put(sums, task * width + j, count, term, start > first)
                    put(sums, half + task * width + j, count, term * deviation, start > first)


@functools.lru_cache(maxsize=256)
def _plan(size: int, channels: int, dtype: np.dtype, is_weighted: bool) -> tuple[Any, ...]:
    """The tasks, the length of a line, the series, and what stands for an absent array."""
    # A line has one weight, so it must not run into the next row.
    width = channels if is_weighted else min(max(_LINE // channels, 1) * channels, size)
    return ceil_div(size, _LINES * width), width, tail_series(dtype == "f"), np.empty(0, dtype)


def channel_pass(
    mode: int,
    x: Array,
    kind: int,
    shift: Array,
    scale: Array,
    center: Array,
    other: Array,
    out: Array,
) -> tuple[Array, Array]:
    """Fill or change ``out``, and return the two sums, or Nones in a pass without them.

    ``other`` is the gradient in the backward pass, and else the rows' weights.
    """
    channels, is_weighted = x.shape[-1], mode != BACKWARD and other is not None
    tasks, width, series, absent = _plan(x.size, channels, x.dtype, is_weighted)
    vectors = [
        absent if each is None else np.ascontiguousarray(each.reshape(channels), x.dtype)
        for each in (shift, scale, center)
    ]
    has_sums = mode == MOMENTS or (mode == BACKWARD and not (shift is scale is None))
    sums = np.zeros(2 * tasks * width, x.dtype) if has_sums else absent
    arrays = *vectors, absent if other is None else other.ravel(), out.ravel(), sums
    _channel_pass(tasks, 2 * x.size, mode, width, x.ravel(), kind, series, *arrays)
    if not has_sums:
        return None, None
    sums = sums.reshape(2, -1, channels)
    return column_sums(sums[0]), column_sums(sums[1])


activation = functools.partial(channel_pass, FORWARD)


@inline
def _four(array: Array, starts: Any, k: int, count: int) -> Any:
    """Vectors with float64's number of lanes, so that one register holds each of float32."""
    like = full(_DOUBLES, 0)
    return (
        load_like(array, starts[0] + k, count, like),
        load_like(array, starts[1] + k, count, like),
        load_like(array, starts[2] + k, count, like),
        load_like(array, starts[3] + k, count, like),
    )


@inline
def _plus(sums: Any, x: Any, w: Any) -> Any:
    return sums[0] + x * w[0], sums[1] + x * w[1], sums[2] + x * w[2], sums[3] + x * w[3]


@inline
def _dots(sums: Any, x: Array, rows: Any, weight: Array, units: Any, k: int, count: int) -> Any:
    """Three rows by four units, whose twelve sums fit in AVX2's registers."""
    w, (a, b, c, _) = _four(weight, units, k, count), _four(x, rows, k, count)
    return _plus(sums[0], a, w), _plus(sums[1], b, w), _plus(sums[2], c, w)


@parallel
def _dense(
    task: int, kind: int, series: Any, x: Array, weight: Array, bias: Array, sums: Array, out: Array
) -> None:
    """Three rows' dot products with one vector's worth of units, and then their activations."""
    (height, inner), n, zeros = x.shape, lanes(x), _four(x, (0, 0, 0, 0), 0, 0)
    top, first = task % ((height + 2) // 3) * 3, task // ((height + 2) // 3) * n
    rows, count = row_starts(top * inner, inner, height - top), min(n, len(weight) - first)
    totals, whole = on_stack(x, 96), inner - inner % lanes(_DOUBLES)
    clear(totals, 0, 3 * n)
    for j in range(0, count, 4):
        units, tile = row_starts((first + j) * inner, inner, count - j), (zeros, zeros, zeros)
        for k in range(0, whole, lanes(_DOUBLES)):
            tile = _dots(tile, x, rows, weight, units, k, lanes(_DOUBLES))
        if whole < inner:
            tile = _dots(tile, x, rows, weight, units, whole, inner % lanes(_DOUBLES))
        for at, four in (j, tile[0]), (n + j, tile[1]), (2 * n + j, tile[2]):
            totals[at], totals[at + 1] = simd.sum(four[0]), simd.sum(four[1])
            totals[at + 2], totals[at + 3] = simd.sum(four[2]), simd.sum(four[3])
    for i in range(min(3, height - top)):
        row, to = load(totals, i * n, n), (top + i) * len(weight) + first
        store(sums, to, count, row)
        value = formulas.activated(simd, row + load(bias, first, count), kind, series)[0]
        store(out, to, count, value)


@functools.lru_cache(maxsize=256)
def dense_for(x: Any, weight: Any, bias: Any, itemsize: int, name: str | None) -> Any:
    """The kernel for arrays of these shapes, or None if a matrix product is faster.

    It takes those three arrays, and fills two more: the sums and their activations.
    """
    (rows, inner), units, n = x, weight[0], simd.VECTOR_BYTES // itemsize
    blocks = ceil_div(units, n)
    work = rows * ceil_div(units, 4) * 4 * (2 * inner + _SUM_COST)
    is_faster = work < (rows + _PACKED_ROWS) * blocks * n * inner + _LAUNCH_COST
    if not is_faster or (weight, bias) != ((units, inner), (units,)):
        return None
    options = ceil_div(rows, 3) * blocks, work // MULTIPLY_ADDS_PER_ENTRY
    return functools.partial(_dense, *options, KINDS[name], tail_series(itemsize == 4))


@over_rows
def _standardize(i: int, x: Array, epsilon: float, gains: Array, out: Array) -> None:
    columns, width = x.shape[1], lanes(x)
    start, sums, gaps, squares = i * columns, full(x, 0), full(x, 0), full(x, 0)
    for j in range(0, columns, width):
        sums += load(x, start + j, columns - j)
    center = full(x, simd.sum(sums) / columns)
    for j in range(0, columns, width):
        gap = load(x, start + j, columns - j) - center
        gap = simd.where(simd.first_lanes(gap, columns - j), gap, 0.0)
        gaps, squares = gaps + gap, squares + gap * gap
    excess = simd.sum(gaps) / columns
    gain = gains[i] = 1 / math.sqrt(abs(simd.sum(squares) / columns - excess**2) + epsilon)
    for j in range(0, columns, width):
        gap = load(x, start + j, columns - j) - center
        store(out, start + j, columns - j, (gap - excess) * gain)


def standardize(x: Array, epsilon: float, gains: Array, out: Array) -> None:
    """Fill ``gains`` and ``out``."""
    _standardize(x.reshape(gains.size, -1), epsilon, gains.ravel(), out.ravel())


@over_rows
def _standardize_backward(i: int, gradient: Array, z: Array, gains: Array) -> None:
    columns, width = gradient.shape[1], lanes(z)
    start, sums, products = i * columns, full(z, 0), full(z, 0)
    for j in range(0, columns, width):
        entries = load(gradient, start + j, columns - j)
        sums, products = sums + entries, products + entries * load(z, start + j, columns - j)
    mean, slope = simd.sum(sums) / columns, simd.sum(products) / columns
    for j in range(0, columns, width):
        at, count = start + j, columns - j
        entries = load(gradient, at, count) - mean - slope * load(z, at, count)
        store(gradient, at, count, entries * item(gains, i))


def standardize_backward(gradient: Array, z: Array, gains: Array) -> None:
    """Change ``gradient`` in place."""
    _standardize_backward(gradient.reshape(gains.size, -1), z.ravel(), gains.ravel())


@over_rows
def cross_entropy(i: int, logits: Array, classes: Array, losses: Array, out: Array) -> None:
    columns, width = logits.shape[1], lanes(logits)
    start, peaks, sums = i * columns, full(logits, -math.inf), full(logits, 0)
    for j in range(0, columns, width):
        entries = load(logits, start + j, columns - j)
        real = simd.where(simd.first_lanes(entries, columns - j), entries, peaks)
        peaks = simd.where(real <= peaks, peaks, real)
    # A label that a caller failed to check must not reach other memory.
    peak, label = simd.max(peaks), min(max(item(classes, i), 0), columns - 1)
    for j in range(0, columns, width):
        odds = simd.exp(load(logits, start + j, columns - j) - peak)
        odds = simd.where(simd.lane_numbers(odds) + j == label, 0.0, odds)
        sums += simd.where(simd.first_lanes(odds, columns - j), odds, 0.0)
    others, margin = simd.sum(sums), item(logits, start + label) - peak
    total = others + math.exp(margin)
    for j in range(0, columns, width):
        odds = simd.exp(load(logits, start + j, columns - j) - peak)
        store(out, start + j, columns - j, odds * (1 / total))
    out[i, label], losses[i] = -others / total, math.log(total) - margin


@over_rows
def argmax(i: int, x: Array, out: Array) -> None:
    """Fill in the first place of each row's largest entry."""
    start, place = i * x.shape[1], 0
    best = item(x, start)
    for j in range(1, x.shape[1]):
        entry = item(x, start + j)
        best, place = max(best, entry), j if entry > best else place
    out[i] = place
