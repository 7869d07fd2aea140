"""3 x 3 convolution by Winograd's F(4 x 4, 3 x 3), with 36 products where the plain way has 144.

A *tile* is 4 x 4 outputs and the 6 x 6 pixels under them. Tiles and filters are transformed to 36
*points*, at each of which the convolution is one matrix product over the channels. The backward
pass is the same steps, transposed. Vectors run along the channels throughout.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._backend import Array
from ..allocation import aligned_empty
from ..windows import Window
from . import simd
from .compiler import inline, subroutine
from .convolution import finished
from .memory import full, lanes, load, load_like, never_inline, prefetch, store
from .products import MULTIPLY_ADDS_PER_ENTRY, ceil_div, multiply, pack, share
from .team import parallel, thread_count
from .tiles import TILE_ROWS, Panels, dense_tile, put, put_tile, row_starts, zero_tile
from .windows import NO_WINNERS, running_max

# With infinity, these are where the polynomials are evaluated. They round less than 0, ±1, ±2.
_NODES = np.array([0, 1, -1, 0.5, -2])
_LAGRANGE = np.polyval(np.polyder(np.poly(_NODES)), _NODES)
_FROM_ROW = np.vstack([np.vander(_NODES, 3, increasing=True) / _LAGRANGE[:, None], [0, 0, 1]])
_FROM_TAPS = np.kron(_FROM_ROW, _FROM_ROW)
# Tiles that are transformed at once. They stay in the second-level cache.
_BLOCK = 4 * TILE_ROWS
# Each task sums its own gradient for the filters, which only so many tiles repay.
_MAX_TASKS, _TILES_PER_SUM = 16, 192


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
def _to_outputs(m: Any) -> Any:
    plus, minus = m[1] + m[2], m[1] - m[2]
    return (
        m[0] + plus + m[3] + m[4],
        minus + 0.5 * m[3] - 2.0 * m[4],
        plus + 0.25 * m[3] + 4.0 * m[4],
        minus + 0.125 * m[3] - 8.0 * m[4] + m[5],
    )


@inline
def _from_outputs(g: Any) -> Any:
    """The transpose of `_to_outputs`."""
    even, odd = g[0] + g[2], g[1] + g[3]
    at_half = g[0] + 0.5 * g[1] + 0.25 * g[2] + 0.125 * g[3]
    return g[0], even + odd, even - odd, at_half, g[0] - 2.0 * g[1] + 4.0 * g[2] - 8.0 * g[3], g[3]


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


# In the next four, a tile's points are `step` apart from `at` on, and `square` holds 36 vectors
# between the transforms of rows and of columns.


@subroutine
def _read_pixels(
    images: Array, corner: Any, square: Array, points: Array, at: int, step: int
) -> None:
    never_inline()
    n = lanes(points)
    for i in range(6):
        row = _pixels(images, corner, i, 0) + _pixels(images, corner, i, 2)
        _store_all(square, 6 * i * n, n, _from_pixels(row + _pixels(images, corner, i, 4)))
    for j in range(6):
        _store_all(points, at + j * step, 6 * step, _from_pixels(_load_six(square, j * n, 6 * n)))


@subroutine
def _add_pixels(out: Array, corner: Any, square: Array, points: Array, at: int, step: int) -> None:
    never_inline()
    n = lanes(points)
    for j in range(6):
        _store_all(square, j * n, 6 * n, _to_pixels(_load_six(points, at + j * step, 6 * step)))
    for i in range(6):
        row = _to_pixels(_load_six(square, 6 * i * n, n))
        for j in range(6):
            to, count = _place(out, corner, i, j)
            put(out, to, count, row[j], True)


@subroutine
def _read_outputs(
    gradient: Array, winners: Array, corner: Any, square: Array, points: Array, at: int, step: int
) -> None:
    never_inline()
    n = lanes(points)
    for i in range(4):
        if winners.size:
            left = _unpooled(gradient, winners, corner, i, 0)
            row = left + _unpooled(gradient, winners, corner, i, 2)
        else:
            row = _pixels(gradient, corner, i, 0) + _pixels(gradient, corner, i, 2)
        _store_all(square, 6 * i * n, n, _from_outputs(row))
    for j in range(6):
        _store_all(points, at + j * step, 6 * step, _from_outputs(_load_six(square, j * n, 6 * n)))


@subroutine
def _write_outputs(
    out: Array,
    winners: Array,
    corner: Any,
    finish: tuple[Array, bool],
    square: Array,
    points: Array,
    at: int,
    step: int,
) -> None:
    never_inline()
    n, bias = lanes(points), load(finish[0], corner[3], out.shape[3] - corner[3])
    for j in range(6):
        _store_all(square, j * n, 6 * n, _to_outputs(_load_six(points, at + j * step, 6 * step)))
    for i in range(0 if winners.size else 4):
        row = _to_outputs(_load_six(square, 6 * i * n, n))
        for j in range(4):
            to, count = _place(out, corner, i, j)
            put(out, to, count, finished(row[j] + bias, finish[1]), False)
    for i in range(2 if winners.size else 0):
        upper = _to_outputs(_load_six(square, 12 * i * n, n))
        lower = _to_outputs(_load_six(square, (12 * i + 6) * n, n))
        for j in range(2):
            best, tap = running_max(upper[2 * j], simd.lane_numbers(bias) * 0, upper[2 * j + 1], 1)
            best, tap = running_max(best, tap, lower[2 * j], 2)
            best, tap = running_max(best, tap, lower[2 * j + 1], 3)
            to, count = _place(out, corner, i, j)
            if count:
                store(out, to, count, finished(best + bias, finish[1]))
                store(winners, to, count, tap)


@subroutine
def _products(
    left: Array,
    steps: tuple[int, int, int],
    shape: tuple[int, int],
    right: tuple[Array, int, int],
    out: tuple[Array, int, int],
    adds: bool,
    ahead: tuple[Array, Any, float, float],
) -> None:
    """At each point, ``left`` times a panel that is one vector wide.

    ``steps`` lead to the next point, row and column of ``left``. The panels are each an array, a
    start, and the step to the next point. The transforms would wait for memory, while these
    products leave it idle: so they fetch ``ahead`` the part of some arrays between two fractions.
    """
    never_inline()
    (rows, inner), (winners, arrays, first, last), n = shape, ahead, lanes(left)
    for point in range(36):
        part = first + (last - first) * point / 36, first + (last - first) * (point + 1) / 36
        _fetch(winners, part)
        for array in arrays:
            _fetch(array, part)
        at, to = right[1] + point * right[2], out[1] + point * out[2]
        for i in range(0, rows, TILE_ROWS):
            starts = row_starts(point * steps[0] + i * steps[1], steps[1], rows - i)
            sums = dense_tile(
                zero_tile(left), left, starts, steps[2], right[0], at, n, range(inner)
            )
            put_tile(out[0], to + i * n, n, rows - i, n, sums, adds)


@inline
def _fetch(array: Array, part: tuple[float, float]) -> None:
    vectors = array.size // lanes(array)
    for vector in range(int(part[0] * vectors), int(part[1] * vectors)):
        prefetch(array, vector * lanes(array))


class Tiling(NamedTuple):
    """How many tiles cover an image, the outputs along a tile's side, and the padding."""

    down: int
    across: int
    side: int
    top: int
    left: int


def tiling_of(window: Window, pooling: Window | None) -> Tiling:
    """The tiles for the outputs that are used."""
    side = 2 if pooling else 4
    down, across = (ceil_div(axis.positions, side) for axis in pooling or window)
    return Tiling(down, across, side, window.rows.padding, window.columns.padding)


@inline
def _corners(tiling: Tiling, tile: int, channel: int) -> Any:
    """Where a tile starts among the pixels, and among the outputs."""
    image, row = divmod(tile // tiling.across, tiling.down)
    column = tile % tiling.across
    for_pixels = image, 4 * row - tiling.top, 4 * column - tiling.left, channel
    return for_pixels, (image, tiling.side * row, tiling.side * column, channel)


@inline
def _parts(buffer: Array, channels: int) -> Any:
    """A square, a block's points for one vector and for all channels, and their steps."""
    n = lanes(buffer)
    pitch = (channels + n - 1) // n * n
    # One vector more, or the points would compete for the same cache sets.
    steps = (_BLOCK + 1) * n, _BLOCK * pitch + n, pitch
    return buffer, buffer[36 * n :], buffer[36 * (n + steps[0]) :], steps


def _buffers(tasks: int, channels: int, dtype: np.dtype) -> Array:
    n = simd.VECTOR_BYTES // dtype.itemsize
    return aligned_empty((tasks, 36 * n * (3 + _BLOCK + _BLOCK * ceil_div(channels, n))), dtype)


def _times(matrix: Array, rows: Array) -> Array:
    """``matrix @ rows``, for flat rows that are whole vectors long."""
    inner, columns = matrix.shape[1], rows.size // matrix.shape[1]
    return multiply(matrix.astype(rows.dtype), Panels(rows, 1, columns, inner, columns), False)


def _filter_points(taps: Array) -> Array:
    """From (9, inner, columns) to one panel for each point and each vector of columns."""
    panels = pack(taps.reshape(-1, taps.shape[2]))
    by_tap = panels.entries.reshape(-1, 9, taps.shape[1] * panels.down).transpose(1, 0, 2)
    return _times(_FROM_TAPS, by_tap.ravel()).ravel()


@parallel
def _forward(
    task: int,
    images: Array,
    filters: Array,
    finish: tuple[Array, bool],
    tiling: Tiling,
    buffers: Array,
    out: Array,
    winners: Array,
) -> None:
    depth, channels, n = images.shape[3], out.shape[3], lanes(out)
    square, sums, pixels, (narrow, wide, pitch) = _parts(buffers[task], depth)
    total = len(images) * tiling.down * tiling.across
    first, last = share(task, len(buffers), total, TILE_ROWS)
    for start in range(first, last, _BLOCK):
        tiles, soon = min(_BLOCK, last - start), start + _BLOCK + tiling.across
        for t in range(tiles):
            for c in range(0, depth, n):
                corner = _corners(tiling, start + t, c)[0]
                _read_pixels(images, corner, square, pixels, t * pitch + c, wide)
        for k in range(0, channels, n):
            done, due = _BLOCK * k / channels, _BLOCK * min(k + n, channels) / channels
            ahead = winners, (images, out, out[:0]), (soon + done) / total, (soon + due) / total
            right, shape = (filters, k * depth, filters.size // 36), (tiles, depth)
            _products(pixels, (wide, pitch, 1), shape, right, (sums, 0, narrow), False, ahead)
            for t in range(tiles):
                corner = _corners(tiling, start + t, k)[1]
                _write_outputs(out, winners, corner, finish, square, sums, t * n, narrow)


def winograd(
    images: Array,
    weight: Array,
    bias: Array,
    window: Window,
    pooling: Window | None,
    rectifies: bool,
    out: Array,
    winners: Array | None,
) -> None:
    """As `convolve`. Pooling takes whole windows of 2 x 2."""
    tiling = tiling_of(window, pooling)
    tiles = len(images) * tiling.down * tiling.across
    filters = _filter_points(weight.reshape(len(weight), 9, -1).transpose(1, 2, 0))
    tasks = min(4 * thread_count(), ceil_div(tiles, _BLOCK))
    buffers, work = _buffers(tasks, images.shape[3], out.dtype), tiles * filters.size
    arguments = images, filters, (bias, rectifies), tiling, buffers, out
    _forward(tasks, work // MULTIPLY_ADDS_PER_ENTRY, *arguments, winners if pooling else NO_WINNERS)


@parallel
def _backward(
    task: int,
    images: Array,
    filters: Array,
    gradient: Array,
    winners: Array,
    tiling: Tiling,
    buffers: Array,
    partials: Array,
    for_bias: Array,
    out: Array,
) -> None:
    """One vector of input channels, in one group of images."""
    (count, height, width, depth), channels, n = images.shape, gradient.shape[3], lanes(images)
    square, pixels, outputs, (narrow, wide, pitch) = _parts(buffers[task], channels)
    group, c, size = task % len(partials), task // len(partials) * n, partials.shape[1] // 36
    per_image = tiling.down * tiling.across
    first, last = share(group, len(partials), count * per_image, per_image)
    for start in range(first, last, _BLOCK):
        tiles, soon = min(_BLOCK, last - start), start + _BLOCK + tiling.across
        for t in range(tiles):
            _read_pixels(images, _corners(tiling, start + t, c)[0], square, pixels, t * n, narrow)
            for k in range(0, channels, n):
                corner = _corners(tiling, start + t, k)[1]
                _read_outputs(gradient, winners, corner, square, outputs, t * pitch + k, wide)
                # At the node 1 of both axes, the point is the sum of the tile.
                plain_sum = load(outputs, 7 * wide + t * pitch + k, n)
                put(for_bias, task * channels + k, channels - k, plain_sum, True)
        arrays, total = (images, gradient, out), count * per_image
        ahead = winners, arrays, soon / total, (soon + _BLOCK) / total
        panel, sums = (pixels, 0, narrow), (partials[group], c * channels, size)
        _products(outputs, (wide, 1, pitch), (channels, tiles), panel, sums, start > first, ahead)
        if not out.size:
            continue
        right, ahead = (filters, c * channels, size), (winners, arrays, 0.0, 0.0)
        _products(outputs, (wide, pitch, 1), (tiles, channels), right, panel, False, ahead)
        for t in range(tiles):
            corner = _corners(tiling, start + t, c)[0]
            # Tiles overlap, so they add to an image, which its first tile clears.
            for pixel in range(0 if (start + t) % per_image else height * width):
                at = (corner[0] * height * width + pixel) * depth + c
                store(out, at, depth - c, full(out, 0))
            _add_pixels(out, corner, square, pixels, t * n, narrow)


def winograd_backward(
    images: Array,
    weight: Array,
    gradient: Array,
    window: Window,
    pooling: Window | None,
    winners: Array | None,
    out: Array | None,
) -> tuple[Array, Array]:
    """Fill ``out``, if given, for the images. Return the gradients for the filters and the bias."""
    (channels, _, _, depth), dtype, tiling = weight.shape, weight.dtype, tiling_of(window, pooling)
    n, tiles = simd.VECTOR_BYTES // dtype.itemsize, len(images) * tiling.down * tiling.across
    vectors = ceil_div(depth, n)
    # Groups depend on the shapes alone. An even number of tasks is easier to share.
    most = min(
        ceil_div(_MAX_TASKS, vectors), len(images), max(tiles // _TILES_PER_SUM, 1 + vectors % 2)
    )
    groups = 2 ** (most.bit_length() - 1)
    partials = aligned_empty((groups, 36 * vectors * channels * n), dtype)
    if out is None:
        filters, out = np.empty(0, dtype), np.empty((0, 0, 0, 0), dtype)
    else:
        filters = _filter_points(weight.reshape(channels, 9, depth).transpose(1, 0, 2))
    tasks, work = groups * vectors, tiles * partials.shape[1] // MULTIPLY_ADDS_PER_ENTRY
    for_bias = np.zeros((tasks, channels), dtype)
    arguments = images, filters, gradient, winners if pooling else NO_WINNERS, tiling
    _backward(tasks, work, *arguments, _buffers(tasks, channels, dtype), partials, for_bias, out)
    taps = _times(np.tile(_FROM_TAPS.T, groups), partials.ravel()).reshape(9, vectors, channels, n)
    for_weight = taps.transpose(2, 0, 1, 3).reshape(channels, 3, 3, -1)[..., :depth]
    return np.ascontiguousarray(for_weight), np.add.reduce(for_bias[:groups])
