"""3 x 3 convolution by Winograd's F(4 x 4, 3 x 3), with 36 products where the plain way has 144.

A *tile* is 4 x 4 outputs and the 6 x 6 pixels under them. Tiles and filters are transformed to 36
*points*, at each of which the convolution is one matrix product over the channels. The backward
pass is the same steps, transposed. Vectors run along the channels throughout.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from ..._backend import Array
from ..allocation import aligned_empty
from ..windows import Window
from . import simd
from .compiler import inline, subroutine
from .convolution import finished
from .memory import full, lanes, load, load_like, never_inline, prefetch, store
from .products import MULTIPLY_ADDS_PER_ENTRY, ceil_div, contiguous, multiply, pack, share
from .small import padded
from .team import parallel, thread_count
from .tiles import TILE_ROWS, Panels, dense_tile, put, put_tile, row_starts, zero_tile
from .windows import NO_WINNERS, running_max

# With infinity, these are where the polynomials are evaluated. They round less than 0, ±1, ±2.
_NODES = np.array([0, 1, -1, 0.5, -2])
_LAGRANGE = np.polyval(np.polyder(np.poly(_NODES)), _NODES)
_FROM_ROW = np.vstack([np.vander(_NODES, 3, increasing=True) / _LAGRANGE[:, None], [0, 0, 1]])
_FROM_TAPS = np.kron(_FROM_ROW, _FROM_ROW)
# A block of tiles and a slab of channels are taken at once, to stay in the second-level cache.
_BLOCK, _SLAB = 4 * TILE_ROWS, 64
# Each task sums its own gradient for the filters, which only so many tiles repay.
_MAX_TASKS, _TILES_PER_SUM = 16, 192


class _Tiling(NamedTuple):
    """How tiles cover an image."""

    down: int
    across: int
    side: int  # of a tile, after any pooling
    top: int  # the padding
    left: int
    reach: int  # the most outputs that are used along an axis


class _Matrices(NamedTuple):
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
def _corners(tiling: _Tiling, tile: int, channel: int) -> Any:
    """Where a tile starts among the pixels, and among the outputs."""
    image, row = divmod(tile // tiling.across, tiling.down)
    column = tile % tiling.across
    among_pixels = image, 4 * row - tiling.top, 4 * column - tiling.left, channel
    return among_pixels, (image, tiling.side * row, tiling.side * column, channel)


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


# The next four move one vector of one tile. Its first point is entry `at` of the block, and
# `square` holds 36 vectors between the transforms of the rows and of the columns.


@subroutine
def _read_pixels(images: Array, corner: Any, square: Array, block: _Matrices, at: int) -> None:
    never_inline()
    n, step = lanes(square), block.to_point
    for i in range(6):
        row = _pixels(images, corner, i, 0) + _pixels(images, corner, i, 2)
        _store_all(square, 6 * i * n, n, _from_pixels(row + _pixels(images, corner, i, 4)))
    for j in range(6):
        column = _from_pixels(_load_six(square, j * n, 6 * n))
        _store_all(block.entries, at + j * step, 6 * step, column)


@subroutine
def _add_pixels(out: Array, corner: Any, square: Array, block: _Matrices, at: int) -> None:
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
def _read_outputs(
    gradient: Array, winners: Array, corner: Any, square: Array, block: _Matrices, at: int
) -> None:
    never_inline()
    n, step = lanes(square), block.to_point
    for i in range(4):
        if winners.size:
            left = _unpooled(gradient, winners, corner, i, 0)
            row = left + _unpooled(gradient, winners, corner, i, 2)
        else:
            row = _pixels(gradient, corner, i, 0) + _pixels(gradient, corner, i, 2)
        _store_all(square, 6 * i * n, n, _from_outputs(row))
    for j in range(6):
        column = _from_outputs(_load_six(square, j * n, 6 * n))
        _store_all(block.entries, at + j * step, 6 * step, column)


@subroutine
def _write_outputs(results: Any, corner: Any, square: Array, block: _Matrices, at: int) -> None:
    never_inline()
    (biases, rectifies, out, winners), n, step = results, lanes(square), block.to_point
    bias = load(biases, corner[3], len(biases) - corner[3])
    for j in range(6):
        column = _load_six(block.entries, at + j * step, 6 * step)
        _store_all(square, j * n, 6 * n, _to_outputs(column))
    for i in range(0 if winners.size else 4):
        row = _to_outputs(_load_six(square, 6 * i * n, n))
        for j in range(4):
            to, count = _place(out, corner, i, j)
            put(out, to, count, finished(row[j] + bias, rectifies), False)
    for i in range(2 if winners.size else 0):
        upper = _to_outputs(_load_six(square, 12 * i * n, n))
        lower = _to_outputs(_load_six(square, (12 * i + 6) * n, n))
        for j in range(2):
            best, tap = running_max(upper[2 * j], simd.lane_numbers(bias) * 0, upper[2 * j + 1], 1)
            best, tap = running_max(best, tap, lower[2 * j], 2)
            best, tap = running_max(best, tap, lower[2 * j + 1], 3)
            to, count = _place(out, corner, i, j)
            if count:
                store(out, to, count, finished(best + bias, rectifies))
                store(winners, to, count, tap)


@inline
def _fetch(array: Array, first: float, span: float) -> None:
    vectors = array.size // lanes(array)
    for vector in range(int(first * vectors), int((first + span) * vectors)):
        prefetch(array, vector * lanes(array))


@subroutine
def _products(
    left: _Matrices, right: _Matrices, out: _Matrices, shape: Any, adds: bool, ahead: Any
) -> None:
    """``left @ right`` at each point.

    The transforms would wait for memory, while these products leave it idle. So they fetch the
    arrays ``ahead``, each from some fraction of its size on, for a common span.
    """
    never_inline()
    (rows, inner, columns, reach), (span, winners, others), n = shape, ahead, lanes(out.entries)
    for point in range(36):
        _fetch(winners[0], winners[1] + point * span / 36, span / 36)
        for array, first in others:
            _fetch(array, first + point * span / 36, span / 36)
        # The node at infinity serves only a tile's fourth row and column.
        terms = range(0 if reach < 4 and (point >= 30 or point % 6 == 5) else inner)
        for j in range(0, columns, n):
            at, to = (
                point * right.to_point + j * right.to_column,
                point * out.to_point + j * out.to_column,
            )
            for i in range(0, rows, TILE_ROWS):
                starts = row_starts(point * left.to_point + i * left.to_row, left.to_row, rows - i)
                sums = dense_tile(
                    zero_tile(out.entries),
                    left.entries,
                    starts,
                    left.to_column,
                    right.entries,
                    at,
                    right.to_row,
                    terms,
                )
                put_tile(out.entries, to + i * out.to_row, out.to_row, rows - i, n, sums, adds)


@inline
def _block(buffer: Array, channels: int) -> tuple[_Matrices, Array]:
    """Room for the points of a block, with a row for each tile; and the rest of the buffer."""
    n = lanes(buffer)
    pitch = (channels + n - 1) // n * n
    # One vector more, or the points would compete for the same cache sets.
    size = _BLOCK * pitch + n
    return _Matrices(buffer, size, pitch, 1), buffer[36 * size :]


def _buffers(tasks: int, channels: int, dtype: np.dtype) -> Array:
    """For each task, a block for a slab, one for all these channels, and a square."""
    room = _BLOCK * (_SLAB + padded(channels, dtype.itemsize)) + 3 * padded(1, dtype.itemsize)
    return aligned_empty((tasks, 36 * room), dtype)


def _tiling(window: Window, pooling: Window | None) -> _Tiling:
    side, outputs = 2 if pooling else 4, [axis.positions for axis in pooling or window]
    down, across = (ceil_div(count, side) for count in outputs)
    paddings = window.rows.padding, window.columns.padding
    return _Tiling(down, across, side, *paddings, max(outputs) * 4 // side)


@functools.cache
def _to_taps(groups: int) -> Array:
    """The transpose of the filters' transform, which also adds up the groups."""
    return np.tile(_FROM_TAPS.T, groups)


def _times(matrix: Array, rows: Array) -> Array:
    """``matrix @ rows``, for flat rows that are whole vectors long."""
    inner, columns = matrix.shape[1], rows.size // matrix.shape[1]
    return multiply(matrix.astype(rows.dtype), Panels(rows, 1, columns, inner, columns), False)


def _filter_points(taps: Array) -> Array:
    """From (9, inner, columns) to a panel for each point and each vector of columns."""
    panels = pack(taps.reshape(-1, taps.shape[2]))
    by_tap = panels.entries.reshape(-1, 9, taps.shape[1] * panels.down).transpose(1, 0, 2)
    return _times(_FROM_TAPS, by_tap.ravel()).ravel()


@parallel
def _forward(
    task: int, images: Array, filters: Array, tiling: _Tiling, buffers: Array, results: Any
) -> None:
    (_, _, out, winners), depth, n = results, images.shape[3], lanes(images)
    channels, total = out.shape[3], len(images) * tiling.down * tiling.across
    pixels, rest = _block(buffers[task], depth)
    outputs, square = _block(rest, min(channels, _SLAB))
    first, last = share(task, len(buffers), total, TILE_ROWS)
    for start in range(first, last, _BLOCK):
        tiles = min(_BLOCK, last - start)
        for t in range(tiles):
            for c in range(0, depth, n):
                corner = _corners(tiling, start + t, c)[0]
                _read_pixels(images, corner, square, pixels, t * pixels.to_row + c)
        for slab in range(0, channels, _SLAB):
            size = min(_SLAB, channels - slab)
            now = (start + tiling.across + _BLOCK * slab / channels) / total
            arrays = (images, now + _BLOCK / total), (out, now), (out[:0], now)
            ahead = _BLOCK * size / channels / total, (winners, now), arrays
            right = _Matrices(filters[slab * depth :], filters.size // 36, n, depth)
            _products(pixels, right, outputs, (tiles, depth, size, tiling.reach), False, ahead)
            for t in range(tiles):
                for k in range(0, size, n):
                    corner = _corners(tiling, start + t, slab + k)[1]
                    _write_outputs(results, corner, square, outputs, t * outputs.to_row + k)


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
    tiling = _tiling(window, pooling)
    tiles = len(images) * tiling.down * tiling.across
    filters = _filter_points(weight.reshape(len(weight), 9, -1).transpose(1, 2, 0))
    tasks = min(4 * thread_count(), ceil_div(tiles, _BLOCK))
    buffers, work = _buffers(tasks, images.shape[3], out.dtype), tiles * filters.size
    results = bias, rectifies, out, winners if pooling else NO_WINNERS
    _forward(tasks, work // MULTIPLY_ADDS_PER_ENTRY, images, filters, tiling, buffers, results)


@parallel
def _backward(
    task: int,
    images: Array,
    filters: Array,
    gradient: Array,
    winners: Array,
    tiling: _Tiling,
    buffers: Array,
    results: Any,
) -> None:
    """One slab of the input's channels, in one group of images."""
    (count, height, width, depth), channels, n = images.shape, gradient.shape[3], lanes(images)
    (out, partials, for_bias), per_image = results, tiling.down * tiling.across
    group, slab = task % len(partials), task // len(partials) * _SLAB
    size, total = min(_SLAB, depth - slab), count * per_image
    pixels, rest = _block(buffers[task], size)
    outputs, square = _block(rest, channels)
    transposed = _Matrices(pixels.entries, pixels.to_point, 1, pixels.to_row)
    sums = _Matrices(partials[group][slab * n :], partials.shape[1] // 36, n, depth)
    right = _Matrices(filters[slab * channels :], filters.size // 36, n, channels)
    first, last = share(group, len(partials), total, per_image)
    for start in range(first, last, _BLOCK):
        tiles = min(_BLOCK, last - start)
        for t in range(tiles):
            for c in range(0, size, n):
                corner = _corners(tiling, start + t, slab + c)[0]
                _read_pixels(images, corner, square, pixels, t * pixels.to_row + c)
            for k in range(0, channels, n):
                corner, at = _corners(tiling, start + t, k)[1], t * outputs.to_row + k
                _read_outputs(gradient, winners, corner, square, outputs, at)
                # At the node 1 of both axes, the point is the sum of the tile.
                plain_sum = load(outputs.entries, 7 * outputs.to_point + at, n)
                put(for_bias, task * channels + k, channels - k, plain_sum, True)
        now, span = (start + tiling.across) / total, _BLOCK / total
        wanted = (winners, now + span), ((images, now + span), (gradient, now + span), (out, now))
        shape, ahead = (size, tiles, channels, tiling.reach), (0.0 if out.size else span, *wanted)
        _products(transposed, outputs, sums, shape, start > first, ahead)
        if not out.size:
            continue
        shape = tiles, channels, size, tiling.reach
        _products(outputs, right, pixels, shape, False, (span, *wanted))
        for t in range(tiles):
            for c in range(0, size, n):
                corner = _corners(tiling, start + t, slab + c)[0]
                # Tiles overlap, so they add to an image, which its first tile clears.
                for pixel in range(0 if (start + t) % per_image else height * width):
                    at = (corner[0] * height * width + pixel) * depth + slab + c
                    store(out, at, size - c, full(out, 0))
                _add_pixels(out, corner, square, pixels, t * pixels.to_row + c)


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
    (channels, _, _, depth), dtype, tiling = weight.shape, weight.dtype, _tiling(window, pooling)
    slabs, tiles = ceil_div(depth, _SLAB), len(images) * tiling.down * tiling.across
    # Groups depend on the shapes alone. An even number of tasks is easier to share.
    repaid = max(tiles // _TILES_PER_SUM, 1 + slabs % 2)
    groups = 2 ** (min(ceil_div(_MAX_TASKS, slabs), len(images), repaid).bit_length() - 1)
    partials = aligned_empty((groups, 36 * depth * padded(channels, dtype.itemsize)), dtype)
    if out is None:
        filters, out = np.empty(0, dtype), np.empty((0, 0, 0, 0), dtype)
    else:
        filters = _filter_points(weight.reshape(channels, 9, depth).transpose(1, 0, 2))
    tasks, work = groups * slabs, tiles * partials.shape[1] // MULTIPLY_ADDS_PER_ENTRY
    arrays = images, filters, gradient, winners if pooling else NO_WINNERS
    for_bias = np.zeros((tasks, channels), dtype)
    _backward(
        tasks, work, *arrays, tiling, _buffers(tasks, channels, dtype), (out, partials, for_bias)
    )
    n = padded(1, dtype.itemsize)
    taps = _times(_to_taps(groups), partials.ravel()).reshape(9, -1, depth, n).transpose(0, 2, 1, 3)
    for_weight = contiguous(taps.reshape(9 * depth, -1).T)[:channels]
    return for_weight.reshape(weight.shape), np.add.reduce(for_bias[:groups])
