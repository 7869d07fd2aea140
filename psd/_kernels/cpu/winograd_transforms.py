"""Between a tile's pixels or outputs and its 36 points, for one vector of channels.

A ``corner`` is the tile's image, first row, first column and first channel. Its first point is
entry ``at`` of the ``block``. ``square`` holds 36 vectors between the transforms of the two axes.
A tile has ``side`` outputs along each axis: 4, 3 or 2, for filters of 3, 4 or 5 taps.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from ..._backend import Array
from . import simd
from .compiler import inline, subroutine
from .convolution import finished
from .memory import full, lanes, load, load_like, never_inline, store
from .tiles import put
from .windows import running_max

# With infinity, these are where the polynomials are evaluated. They round less than 0, ±1, ±2.
_NODES = np.array([0, 1, -1, 0.5, -2])
_LAGRANGE = np.polyval(np.polyder(np.poly(_NODES)), _NODES)


@functools.cache
def from_taps(size: int) -> Array:
    """The matrix from the taps of a square filter to its 36 points."""
    finite = np.vander(_NODES, size, increasing=True) / _LAGRANGE[:, None]
    row = np.vstack([finite, np.eye(size)[-1]])
    return np.kron(row, row).astype(np.float32)


class Matrices(NamedTuple):
    """A matrix for each point, with the steps along each axis."""

    entries: Array
    to_point: int
    to_row: int
    to_column: int  # in a right factor or a result, only to the columns that start a vector


@inline
def _from_pixels(d: Any) -> Any:
    odd, even = d[3] - d[1], d[4] - d[2]
    return (
        d[0] - d[2] + even + 1.5 * odd,
        even + odd + 1.5 * (d[3] + d[2]),
        even - odd + 1.5 * (d[3] - d[2]),
        even + 2.0 * odd,
        even - 0.5 * odd,
        d[5] - d[3] - odd + 1.5 * even,
    )


@inline
def _to_pixels(v: Any) -> Any:
    """The transpose of `_from_pixels`."""
    plus, minus = v[1] + v[2], v[1] - v[2]
    odd = minus - v[5] + 1.5 * v[0] + 2.0 * v[3] - 0.5 * v[4]
    even = plus + v[0] + v[3] + v[4] + 1.5 * v[5]
    return v[0], 0.0 - odd, 1.5 * minus - even - v[0], odd - v[5] + 1.5 * plus, even, v[5]


@inline
def _to_outputs(m: Any, side: int) -> Any:
    """Of which the first ``side`` count. The node at infinity serves only the last of those."""
    plus, minus = m[1] + m[2], m[1] - m[2]
    second, third = minus + 0.5 * m[3] - 2.0 * m[4], plus + 0.25 * m[3] + 4.0 * m[4]
    return (
        m[0] + plus + m[3] + m[4],
        second + m[5] if side == 2 else second,
        third + m[5] if side == 3 else third,
        minus + 0.125 * m[3] - 8.0 * m[4] + m[5],
    )


@inline
def _from_outputs(g: Any, side: int, zero: Any) -> Any:
    """The transpose of `_to_outputs`."""
    third, fourth = g[2] if side > 2 else zero, g[3] if side > 3 else zero
    even, odd = g[0] + third, g[1] + fourth
    at_half = g[0] + 0.5 * g[1] + 0.25 * third + 0.125 * fourth
    at_two = g[0] - 2.0 * g[1] + 4.0 * third - 8.0 * fourth
    last = g[1] if side == 2 else third if side == 3 else fourth
    return g[0], even + odd, even - odd, at_half, at_two, last


@inline
def _load_six(array: Array, at: int, step: int) -> Any:
    n = lanes(array)
    a, b, c = load(array, at, n), load(array, at + step, n), load(array, at + 2 * step, n)
    at += 3 * step
    return a, b, c, load(array, at, n), load(array, at + step, n), load(array, at + 2 * step, n)


@inline
def _store_all(array: Array, at: int, step: int, vectors: Any) -> None:
    for i in range(len(vectors)):
        store(array, at + i * step, lanes(array), vectors[i])


@inline
def _place(images: Array, corner: Any, i: int, j: int) -> tuple[int, int]:
    """The offset and the number of the channels at a pixel near a corner; none if it is outside."""
    (_, height, width, depth), (image, top, left, channel) = images.shape, corner
    is_inside = 0 <= top + i < height and 0 <= left + j < width
    at = ((image * height + top + i) * width + left + j) * depth + channel
    return at, depth - channel if is_inside else 0


@inline
def _pixels(images: Array, corner: Any, i: int, j: int) -> Any:
    """Two neighbours in a row."""
    (at, count), (after, next_count) = (
        _place(images, corner, i, j),
        _place(images, corner, i, j + 1),
    )
    first = load(images, at, count) if count else full(images, 0)
    return first, load(images, after, next_count) if next_count else full(images, 0)


@inline
def _unpooled(gradient: Array, winners: Array, corner: Any, i: int, j: int) -> Any:
    """As `_pixels`, for the gradient before pooling."""
    at, count = _place(gradient, corner, i // 2, j // 2)
    if not count:
        return full(gradient, 0), full(gradient, 0)
    value = load(gradient, at, count)
    column = load_like(winners, at, count, value) - i % 2 * 2
    return simd.where(column == 0, value, 0.0), simd.where(column == 1, value, 0.0)


@subroutine
def read_pixels(images: Array, corner: Any, square: Array, block: Matrices, at: int) -> None:
    """Transform the pixels under a tile."""
    never_inline()
    n, step = lanes(square), block.to_point
    for i in range(6):
        row = _pixels(images, corner, i, 0) + _pixels(images, corner, i, 2)
        _store_all(square, 6 * i * n, n, _from_pixels(row + _pixels(images, corner, i, 4)))
    for j in range(6):
        column = _from_pixels(_load_six(square, j * n, 6 * n))
        _store_all(block.entries, at + j * step, 6 * step, column)


@subroutine
def add_pixels(out: Array, corner: Any, square: Array, block: Matrices, at: int) -> None:
    """The transpose of `read_pixels`, which adds to ``out``."""
    never_inline()
    n, step = lanes(square), block.to_point
    for j in range(6):
        column = _load_six(block.entries, at + j * step, 6 * step)
        _store_all(square, j * n, 6 * n, _to_pixels(column))
    for i in range(6):
        row = _to_pixels(_load_six(square, 6 * i * n, n))
        for j in range(6):
            to, count = _place(out, corner, i, j)
            put(out, to, count, row[j], True)


@subroutine
def read_outputs(source: Any, corner: Any, square: Array, block: Matrices, at: int) -> None:
    """The transpose of `write_outputs`, for a gradient."""
    never_inline()
    (side, gradient, winners), n, step, zero = (
        source,
        lanes(square),
        block.to_point,
        full(square, 0),
    )
    for i in range(side):
        if winners.size:
            left = _unpooled(gradient, winners, corner, i, 0)
            row = left + _unpooled(gradient, winners, corner, i, 2)
        else:
            row = _pixels(gradient, corner, i, 0) + _pixels(gradient, corner, i, 2)
        _store_all(square, 6 * i * n, n, _from_outputs(row, side, zero))
    for j in range(6):
        column = _from_outputs(_load_six(square, j * n, 6 * n), side, zero)
        _store_all(block.entries, at + j * step, 6 * step, column)


@subroutine
def write_outputs(results: Any, corner: Any, square: Array, block: Matrices, at: int) -> None:
    """Transform a tile's sums to outputs, with their bias, pooling and ReLU."""
    never_inline()
    (side, biases, rectifies, out, winners), n, step = results, lanes(square), block.to_point
    bias = load(biases, corner[3], len(biases) - corner[3])
    for j in range(6):
        column = _load_six(block.entries, at + j * step, 6 * step)
        _store_all(square, j * n, 6 * n, _to_outputs(column, side))
    for i in range(0 if winners.size else side):
        row = _to_outputs(_load_six(square, 6 * i * n, n), side)
        for j in range(4):
            to, count = _place(out, corner, i, j)
            put(out, to, count * (j < side), finished(row[j] + bias, rectifies), False)
    for i in range(side // 2 if winners.size else 0):
        upper = _to_outputs(_load_six(square, 12 * i * n, n), side)
        lower = _to_outputs(_load_six(square, (12 * i + 6) * n, n), side)
        for j in range(2):
            best, tap = running_max(upper[2 * j], simd.lane_numbers(bias) * 0, upper[2 * j + 1], 1)
            best, tap = running_max(best, tap, lower[2 * j], 2)
            best, tap = running_max(best, tap, lower[2 * j + 1], 3)
            to, count = _place(out, corner, i, j)
            if count and 2 * j < side:
                store(out, to, count, finished(best + bias, rectifies))
                store(winners, to, count, tap)
