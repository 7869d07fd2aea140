"""A convolution's backward pass for a gradient with few zeros. No patch is copied."""

import functools
from typing import Any

import numpy as np

from ..._backend import Array
from ..allocation import aligned_empty
from ..windows import Axis, Window
from . import small
from .convolution import copy_padded, padding_of
from .jit import inline, subroutine
from .memory import full, item, lanes, load, own_registers, store
from .products import MULTIPLY_ADDS_PER_ENTRY, ceil_div, pack, share
from .team import parallel
from .tiles import TILE_ROWS, clear, dense_tile, put, put_tile, row_starts, zero_tile

# Each sums its own part of the gradient for the filters. Their number depends on the shapes alone.
_TASKS = 16
# Rows are summed in bands, which stay in the first-level cache and keep rounding errors small.
_BAND_PIXELS = 384


@inline
def _positions_over(axis: Axis, pixel: int) -> range:
    """The positions of the window that cover a pixel."""
    first = max((pixel + axis.padding - axis.size) // axis.stride + 1, 0)
    return range(first, min((pixel + axis.padding) // axis.stride + 1, axis.positions))


@parallel
def _for_images(task: int, gradient: Array, panels: Array, window: Window, out: Array) -> None:
    """One row of six images. Each pixel gathers from the positions that covered it."""
    (count, height, width, depth), (rows, columns), vector = out.shape, window, lanes(out)
    first_image, y, channels = task // height * TILE_ROWS, task % height, gradient.shape[3]
    apart, images = rows.positions * columns.positions * channels, count - first_image
    for channel in range(0, depth, vector):
        panel = channel * rows.size * columns.size * channels
        for x in range(width):
            sums = zero_tile(out)
            for down in _positions_over(rows, y):
                row = y + rows.padding - down * rows.stride
                for across in _positions_over(columns, x):
                    tap = row * columns.size + x + columns.padding - across * columns.stride
                    start = first_image * apart + (down * columns.positions + across) * channels
                    starts, at = row_starts(start, apart, images), panel + tap * channels * vector
                    sums = dense_tile(
                        sums, gradient, starts, 1, panels, at, vector, range(channels)
                    )
            to = ((first_image * height + y) * width + x) * depth + channel
            put_tile(out, to, height * width * depth, images, depth - channel, sums, False)


@subroutine
def _summed_tile(
    padded: Array, offsets: Array, k: int, steps: Any, panel: Array, height: int, width: int
) -> Any:
    own_registers()
    sums, vector, o = zero_tile(padded), lanes(padded), offsets[k:]
    starts = item(o, 0), item(o, 1), item(o, 2), item(o, 3), item(o, 4), item(o, 5)
    # One loop over the whole band: its rows are too short to keep the multipliers busy.
    at = x = 0
    for pixel in range(height * width):
        sums = dense_tile(sums, padded, starts, 1, panel, pixel * vector, 0, (at,))
        x = x + 1 if x + 1 < width else 0
        at += steps[1] if x else steps[0] - (width - 1) * steps[1]
    return sums


@parallel
def _for_filters(
    task: int,
    images: Array,
    gradient: Array,
    offsets: Array,
    steps: tuple[int, int],
    padding: tuple[int, int],
    buffers: Array,
    partials: Array,
) -> None:
    """Sum, over some images, six entries of each patch times one vector of its gradient."""
    (_, height, width, channels), (blocks, panels, size, _) = gradient.shape, partials.shape
    padded, panel, sums = (
        buffers[task, 0],
        buffers[task, 1],
        partials[task // panels, task % panels],
    )
    vector, channel = lanes(images), task % panels * lanes(images)
    band = max(_BAND_PIXELS // width, 1)
    clear(padded, 0, padded.size)
    clear(sums, 0, sums.size)
    first, last = share(task // panels, blocks, len(images), 1)
    for image in range(first, last):
        copy_padded(images, image, padded, padding)
        for top in range(0, height, band):
            rows, total = min(band, height - top), full(images, 0)
            for pixel in range(rows * width):
                at = ((image * height + top) * width + pixel) * channels + channel
                entries = load(gradient, at, channels - channel)
                store(panel, pixel * vector, vector, entries)
                total += entries
            # The last row is the bias's.
            put(sums, (size - 1) * vector, vector, total, True)
            for k in range(0, size - 1, TILE_ROWS):
                tile = _summed_tile(padded[top * steps[0] :], offsets, k, steps, panel, rows, width)
                put_tile(sums, k * vector, vector, size - 1 - k, vector, tile, True)


@functools.lru_cache(maxsize=64)
def _patch_offsets(window: Window, depth: int) -> Array:
    """Where a patch's entries lie in a padded image, in whole tiles."""
    rows = np.arange(window.rows.size, dtype=np.int64) * window.columns.padded * depth
    offsets = np.add.outer(rows, np.arange(window.columns.size * depth)).ravel()
    return np.pad(offsets, (0, -len(offsets) % TILE_ROWS))


def dense_backward(
    images: Array, weight: Array, gradient: Array, window: Window, out: Array | None
) -> tuple[Array, Array]:
    """Fill ``out``, if given, for the images. Return the gradients for the filters and the bias."""
    channels, depth, size, dtype = len(weight), images.shape[3], weight[0].size, weight.dtype
    work = gradient.size * size // MULTIPLY_ADDS_PER_ENTRY
    if out is not None:
        filters = pack(weight.transpose(1, 2, 0, 3).reshape(-1, depth)).entries
        tasks = ceil_div(len(out), TILE_ROWS) * out.shape[1]
        _for_images(tasks, work, gradient, filters, window, out)
    padding, vector = padding_of(window, depth), small.padded(1, dtype.itemsize)
    panels = ceil_div(channels, vector)
    blocks = min(ceil_div(_TASKS, panels), len(images))
    room = max(window.rows.padded * padding[1], max(_BAND_PIXELS, gradient.shape[2]) * vector)
    buffers = aligned_empty((blocks * panels, 2, small.padded(room, dtype.itemsize)), dtype)
    partials = aligned_empty((blocks, panels, size + 1, vector), dtype)
    steps = window.rows.stride * padding[1], window.columns.stride * depth
    offsets = _patch_offsets(window, depth)
    _for_filters(len(buffers), work, images, gradient, offsets, steps, padding, buffers, partials)
    total = np.add.reduce(partials).transpose(0, 2, 1).reshape(-1, size + 1)[:channels]
    return total[:, :-1].copy().reshape(weight.shape), total[:, -1].copy()
