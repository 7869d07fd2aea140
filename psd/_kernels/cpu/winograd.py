"""Convolution by Winograd's algorithm, with 36 products where the plain way has 100 to 144.

A *tile* is 6 x 6 pixels and the outputs over them: 4 x 4 for a filter of 3 x 3, down to 2 x 2 for
one of 5 x 5. Tiles and filters are transformed to 36 *points*, at each of which the convolution is
one matrix product over the channels. The backward pass is the same steps, transposed. Vectors run
along the channels, and hold float32.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from ..._backend import Array
from ..allocation import aligned_empty
from ..windows import Window
from .compiler import inline, subroutine
from .memory import full, lanes, load, never_inline, prefetch, store
from .products import MULTIPLY_ADDS_PER_ENTRY, ceil_div, copy_transposed, pack, share
from .small import padded
from .team import parallel, thread_count
from .tiles import TILE_ROWS, dense_tile, put, put_tile, row_starts, zero_tile
from .windows import NO_WINNERS
from .winograd_transforms import (
    Matrices,
    add_pixels,
    from_taps,
    read_outputs,
    read_pixels,
    write_outputs,
)

# A block of tiles and a slab of channels are taken at once, to stay in the second-level cache.
_BLOCK, _SLAB = 4 * TILE_ROWS, 64
# Each task sums its own gradient for the filters, which only so many tiles repay.
_MAX_TASKS, _TILES_PER_SUM = 16, 384


class _Tiling(NamedTuple):
    """How tiles cover an image."""

    down: int
    across: int
    side: int  # of a tile's outputs
    pooled_side: int
    top: int  # the padding
    left: int
    reach: int  # the most outputs that are used along an axis


@inline
def _corners(tiling: _Tiling, tile: int, channel: int) -> Any:
    """Where a tile starts among the pixels, and among the outputs."""
    image, row = divmod(tile // tiling.across, tiling.down)
    column = tile % tiling.across
    among_pixels = (
        image,
        tiling.side * row - tiling.top,
        tiling.side * column - tiling.left,
        channel,
    )
    return among_pixels, (image, tiling.pooled_side * row, tiling.pooled_side * column, channel)


@inline
def _fetch(array: Array, first: float, span: float) -> None:
    vectors = array.size // lanes(array)
    for vector in range(int(first * vectors), int((first + span) * vectors)):
        prefetch(array, vector * lanes(array))


@subroutine
def _products(
    left: Matrices, right: Matrices, out: Matrices, shape: Any, adds: bool, ahead: Any
) -> None:
    """``left @ right`` at each point.

    The transforms would wait for memory, while these products leave it idle. So they fetch the
    arrays ``ahead``, each from some fraction of its size on, for a common span.
    """
    never_inline()
    (rows, inner, columns, is_whole), (span, winners, others), n = shape, ahead, lanes(out.entries)
    zero, step = zero_tile(out.entries), left.to_column
    for point in range(36):
        _fetch(winners[0], winners[1] + point * span / 36, span / 36)
        for array, first in others:
            _fetch(array, first + point * span / 36, span / 36)
        # The node at infinity serves only a tile's last row and column.
        terms = range(inner if is_whole or (point < 30 and point % 6 < 5) else 0)
        for j in range(0, columns, n):
            at = point * right.to_point + j * right.to_column
            to = point * out.to_point + j * out.to_column
            for i in range(0, rows, TILE_ROWS):
                starts = row_starts(point * left.to_point + i * left.to_row, left.to_row, rows - i)
                sums = dense_tile(
                    zero, left.entries, starts, step, right.entries, at, right.to_row, terms
                )
                put_tile(out.entries, to + i * out.to_row, out.to_row, rows - i, n, sums, adds)


@inline
def _carve(buffer: Array, rows: int, channels: int) -> tuple[Matrices, Array]:
    """Room for a matrix at each point, and the rest of the buffer."""
    n = lanes(buffer)
    pitch = (channels + n - 1) // n * n
    # One vector more, or the points would compete for the same cache sets.
    size = rows * pitch + n
    return Matrices(buffer, size, pitch, 1), buffer[36 * size :]


def _buffers(tasks: int, *shapes: tuple[int, int]) -> Array:
    """For each task, what `_carve` takes for these shapes, and a square."""
    room = sum(rows * padded(channels, 4) + padded(1, 4) for rows, channels in shapes)
    return aligned_empty((tasks, 36 * (room + padded(1, 4))), np.dtype(np.float32))


@functools.lru_cache(maxsize=256)
def _tiling(window: Window, pooling: Window | None) -> _Tiling:
    side, outputs = 7 - window.rows.size, [axis.positions for axis in pooling or window]
    pooled = side // 2 if pooling else side
    down, across = (ceil_div(count, pooled) for count in outputs)
    top, left = (axis.padding for axis in window)
    return _Tiling(down, across, side, pooled, top, left, max(outputs) * side // pooled)


@parallel
def _transform_filters(
    task: int, transform: Array, taps: Array, to_tap: int, to_row: int, inner: int, out: Array
) -> None:
    n, zero, step, size = lanes(out), zero_tile(out), out.size // 36, transform.shape[1]
    for row in range(inner):
        at, to = size * task * inner * n + row * to_row, (task * inner + row) * n
        for i in range(0, 36, TILE_ROWS):
            starts = row_starts(size * i, size, 36)
            tile = dense_tile(zero, transform, starts, 1, taps, at, to_tap, range(size))
            put_tile(out, i * step + to, step, TILE_ROWS, n, tile, False)


def _filter_points(weight: Array, is_forward: bool) -> Array:
    """For each point, the right factor of a pass's products, in panels that are one vector wide."""
    channels, size, _, depth = weight.shape
    taps = pack(weight.reshape(channels, -1).T if is_forward else weight.reshape(-1, depth))
    n, inner = taps.down, depth if is_forward else channels
    out = aligned_empty((36 * (taps.entries.size // size**2 + n),), weight.dtype)
    steps = (inner * n, n) if is_forward else (n, size**2 * n)
    arguments = from_taps(size), taps.entries, *steps, inner, out
    _transform_filters(ceil_div(taps.columns, n), out.size, *arguments)
    return out


@parallel
def _forward(
    task: int, images: Array, filters: Array, tiling: _Tiling, buffers: Array, results: Any
) -> None:
    (_, _, _, out, winners), depth, n = results, images.shape[3], lanes(images)
    channels, total = out.shape[3], len(images) * tiling.down * tiling.across
    pixels, rest = _carve(buffers[task], _BLOCK, depth)
    outputs, square = _carve(rest, _BLOCK, min(channels, _SLAB))
    first, last = share(task, len(buffers), total, TILE_ROWS)
    for start in range(first, last, _BLOCK):
        tiles = min(_BLOCK, last - start)
        for t in range(tiles):
            for c in range(0, depth, n):
                corner = _corners(tiling, start + t, c)[0]
                read_pixels(images, corner, square, pixels, t * pixels.to_row + c)
        for slab in range(0, channels, _SLAB):
            size = min(_SLAB, channels - slab)
            now = (start + tiling.across + _BLOCK * slab / channels) / total
            # Three arrays, as in the backward pass, so that one compiled version serves both.
            arrays = (images, now + _BLOCK / total), (out, now), (out[:0], now)
            ahead = _BLOCK * size / channels / total, (winners, now), arrays
            right = Matrices(filters[slab * depth :], filters.size // 36, n, depth)
            _products(
                pixels,
                right,
                outputs,
                (tiles, depth, size, tiling.reach >= tiling.side),
                False,
                ahead,
            )
            for t in range(tiles):
                for k in range(0, size, n):
                    corner = _corners(tiling, start + t, slab + k)[1]
                    write_outputs(results, corner, square, outputs, t * outputs.to_row + k)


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
    filters = _filter_points(weight, is_forward=True)
    tasks = min(4 * thread_count(), ceil_div(tiles, _BLOCK))
    buffers = _buffers(tasks, (_BLOCK, images.shape[3]), (_BLOCK, min(len(weight), _SLAB)))
    results = tiling.side, bias, rectifies, out, winners if pooling else NO_WINNERS
    work = tiles * filters.size // MULTIPLY_ADDS_PER_ENTRY
    _forward(tasks, work, images, filters, tiling, buffers, results)


@inline
def _write_taps(
    transform: Array, sums: Matrices, shape: Any, spare: Array, out: Array, at: int
) -> None:
    """Transform a slab's sums back, and write them to the filters' gradient from ``at`` on."""
    (size, depth, channels), n, zero, step = shape, lanes(out), zero_tile(out), sums.to_point
    taps = transform.shape[1]
    for k in range(0, channels, n):
        for c in range(size):
            for i in range(0, taps, TILE_ROWS):
                starts, to = row_starts(i, 1, taps - i), k * size + c * n
                tile = dense_tile(zero, transform, starts, taps, sums.entries, to, step, range(36))
                put_tile(spare, (i * size + c) * n, size * n, taps - i, n, tile, False)
        for tap in range(taps):
            to, count = at + (taps * k + tap) * depth, min(n, channels - k)
            copy_transposed(spare, tap * size * n, n, size, count, out, to, taps * depth)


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
    (transform, out, for_weight, for_bias), per_image = results, tiling.down * tiling.across
    # A thread takes neighbouring tasks. Two that wrote to the same pixels would slow each other.
    slabs = len(buffers) // len(for_weight)
    group, slab = task // slabs, task % slabs * _SLAB
    size, total = min(_SLAB, depth - slab), count * per_image
    pixels, rest = _carve(buffers[task], _BLOCK, size)
    outputs, rest = _carve(rest, _BLOCK, channels)
    room, square = _carve(rest, size, channels)
    transposed = Matrices(pixels.entries, pixels.to_point, 1, pixels.to_row)
    sums = Matrices(room.entries, room.to_point, n, size)
    right = Matrices(filters[slab * channels :], filters.size // 36, n, channels)
    first, last = share(group, len(for_weight), total, per_image)
    for start in range(first, last, _BLOCK):
        tiles = min(_BLOCK, last - start)
        for t in range(tiles):
            for c in range(0, size, n):
                corner = _corners(tiling, start + t, slab + c)[0]
                read_pixels(images, corner, square, pixels, t * pixels.to_row + c)
            for k in range(0, channels, n):
                corner, at = _corners(tiling, start + t, k)[1], t * outputs.to_row + k
                read_outputs((tiling.side, gradient, winners), corner, square, outputs, at)
                # At the node 1 of both axes, the point is the sum of the tile.
                plain_sum = load(outputs.entries, 7 * outputs.to_point + at, n)
                put(for_bias, task * channels + k, channels - k, plain_sum, True)
        now, span = (start + tiling.across) / total, _BLOCK / total
        wanted = (winners, now + span), ((images, now + span), (gradient, now + span), (out, now))
        shape, ahead = (
            (size, tiles, channels, tiling.reach >= tiling.side),
            (0.0 if out.size else span, *wanted),
        )
        _products(transposed, outputs, sums, shape, start > first, ahead)
        if not out.size:
            continue
        shape = tiles, channels, size, tiling.reach >= tiling.side
        _products(outputs, right, pixels, shape, False, (span, *wanted))
        for t in range(tiles):
            for c in range(0, size, n):
                corner = _corners(tiling, start + t, slab + c)[0]
                # Tiles overlap, so they add to an image, which its first tile clears.
                for pixel in range(0 if (start + t) % per_image else height * width):
                    at = (corner[0] * height * width + pixel) * depth + slab + c
                    store(out, at, size - c, full(out, 0))
                add_pixels(out, corner, square, pixels, t * pixels.to_row + c)
    _write_taps(transform, sums, (size, depth, channels), pixels.entries, for_weight[group], slab)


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
    # Groups depend on the shapes alone. A power of two is easier to share among threads.
    repaid = max(tiles // _TILES_PER_SUM, 2)
    groups = 2 ** (min(ceil_div(_MAX_TASKS, slabs), len(images), repaid).bit_length() - 1)
    if out is None:
        filters, out = np.empty(0, dtype), np.empty((0, 0, 0, 0), dtype)
    else:
        filters = _filter_points(weight, is_forward=False)
    tasks, size = groups * slabs, min(depth, _SLAB)
    buffers = _buffers(tasks, (_BLOCK, size), (_BLOCK, channels), (size, channels))
    for_weight = aligned_empty((groups, weight.size), dtype)
    for_bias = np.zeros((tasks, channels), dtype)
    arrays = images, filters, gradient, winners if pooling else NO_WINNERS, tiling, buffers
    work = tiles * 4 * weight.size // MULTIPLY_ADDS_PER_ENTRY
    _backward(tasks, work, *arrays, (from_taps(weight.shape[1]), out, for_weight, for_bias))
    return np.add.reduce(for_weight).reshape(weight.shape), np.add.reduce(for_bias[::slabs])
