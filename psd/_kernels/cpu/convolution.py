"""Convolution whose patches are never copied, and a backward pass over nonzero entries alone."""

import functools
import math
from typing import Any

import numpy as np

from ..._backend import Array
from ..dispatch import aligned_empty
from ..windows import Axis, Window
from . import simd, small
from .jit import inline, subroutine
from .memory import full, item, lanes, load, load_like, own_registers, scratch, store
from .products import ceil_div, pack
from .team import parallel
from .tiles import TILE_ROWS, dense_tile, put, row_starts
from .windows import NO_WINNERS, clear, contest, copy_run, reach

# The backward pass keeps this many vectors of a filter in registers.
_GROUP = 5
# Positions whose nonzero entries are listed at once; their patches should share the cache.
_POSITIONS = 256
# Each task sums its own gradient for the filters. Their number depends on the shapes alone.
_MAX_TASKS, _MAX_PARTIAL_ENTRIES = 12, 2**22


@subroutine
def _filtered(
    images: Array,
    first_image: int,
    y: int,
    x: int,
    window: Window,
    panels: Array,
    at: int,
    bias: Any,
) -> Any:
    """One pixel of six images. They share its border, so taps in the padding are left out."""
    own_registers()
    (count, height, width, channels), lane_count = images.shape, lanes(images)
    top, first_row, last_row = reach(window.rows, y)
    left, first, last = reach(window.columns, x)
    sums = bias, bias, bias, bias, bias, bias
    for row in range(first_row, last_row):
        pixel = (first_image * height + top + row) * width + left + first
        starts = row_starts(pixel * channels, height * width * channels, count - first_image)
        tap = at + (row * window.columns.size + first) * channels * lane_count
        run = range((last - first) * channels)
        sums = dense_tile(sums, images, starts, 1, panels, tap, lane_count, run)
    return sums


@parallel
def _convolve(
    task: int,
    images: Array,
    panels: Array,
    bias: Array,
    window: Window,
    pooling: Window,
    out: Array,
    winners: Array,
) -> None:
    count, height, width, channels = out.shape
    first_image, y, vector = task // height * TILE_ROWS, task % height, lanes(out)
    depth = window.rows.size * window.columns.size * images.shape[3]
    # Up to 32 lanes for each of six images.
    maxima, taps = scratch(out, 192), scratch(winners, 192)
    top, first_row, last_row = reach(pooling.rows, y)
    for channel in range(0, channels, vector):
        offsets = load(bias, channel, channels - channel)
        for x in range(width):
            left, first, last = reach(pooling.columns, x)
            for i in range(0, TILE_ROWS * vector, vector):
                first_tap = first_row * pooling.columns.size + first
                store(maxima, i, vector, full(out, -math.inf))
                store(taps, i, vector, simd.lane_numbers(offsets) * 0 + first_tap)
            for row in range(first_row, last_row):
                for column in range(first, last):
                    sums = _filtered(
                        images,
                        first_image,
                        top + row,
                        left + column,
                        window,
                        panels,
                        channel * depth,
                        offsets,
                    )
                    for i in range(TILE_ROWS):
                        at, tap = i * vector, row * pooling.columns.size + column
                        best, winner = (
                            load(maxima, at, vector),
                            load_like(taps, at, vector, offsets),
                        )
                        best, winner = contest(best, winner, sums[i], tap)
                        store(maxima, at, vector, best)
                        store(taps, at, vector, winner)
            for i in range(min(TILE_ROWS, count - first_image)):
                to = (((first_image + i) * height + y) * width + x) * channels + channel
                store(out, to, channels - channel, load(maxima, i * vector, vector))
                if winners.size:
                    store(
                        winners,
                        to,
                        channels - channel,
                        load_like(taps, i * vector, vector, offsets),
                    )


def _no_pooling(window: Window) -> Window:
    return Window(*(Axis(axis.positions, 1, 1, 0, axis.positions) for axis in window))


def convolve(
    images: Array,
    weight: Array,
    bias: Array,
    window: Window,
    pooling: Window | None,
    out: Array,
    winners: Array | None,
) -> None:
    """Fill ``out`` and, with pooling, ``winners``."""
    panels = pack(weight.reshape(len(weight), -1).T).entries
    tasks, work = ceil_div(len(out), TILE_ROWS) * out.shape[1], out.size * weight[0].size // 16
    winners = NO_WINNERS if winners is None else winners
    _convolve(
        tasks, work, images, panels, bias, window, pooling or _no_pooling(window), out, winners
    )


@inline
def _group(offsets: Array, first: int) -> Any:
    o = offsets[first:]
    return item(o, 0), item(o, 1), item(o, 2), item(o, 3), item(o, 4)


@subroutine
def _add_patches(
    padded: Array, offsets: Array, places: Array, values: Array, count: int, sums: Array, at: int
) -> None:
    """Add to one filter's gradient the listed multiples of patches."""
    own_registers()
    width = lanes(padded)
    for first in range(0, len(offsets), _GROUP):
        o0, o1, o2, o3, o4 = _group(offsets, first)
        s0 = s1 = s2 = s3 = s4 = full(padded, 0)
        for entry in range(count):
            place, value = item(places, entry), item(values, entry)
            s0 += value * load(padded, place + o0, width)
            s1 += value * load(padded, place + o1, width)
            s2 += value * load(padded, place + o2, width)
            s3 += value * load(padded, place + o3, width)
            s4 += value * load(padded, place + o4, width)
        totals = s0, s1, s2, s3, s4
        for i in range(_GROUP):
            put(sums, at + (first + i) * width, width, totals[i], True)


@subroutine
def _add_filters(
    padded: Array, offsets: Array, places: Array, values: Array, count: int, filters: Array, at: int
) -> None:
    """Add to an image's gradient the listed multiples of one filter."""
    own_registers()
    width = lanes(padded)
    for first in range(0, len(offsets), _GROUP):
        o0, o1, o2, o3, o4 = _group(offsets, first)
        start = at + first * width
        f0, f1 = load(filters, start, width), load(filters, start + width, width)
        f2, f3 = load(filters, start + 2 * width, width), load(filters, start + 3 * width, width)
        f4 = load(filters, start + 4 * width, width)
        for entry in range(count):
            place, value = item(places, entry), item(values, entry)
            put(padded, place + o0, width, value * f0, True)
            put(padded, place + o1, width, value * f1, True)
            put(padded, place + o2, width, value * f2, True)
            put(padded, place + o3, width, value * f3, True)
            put(padded, place + o4, width, value * f4, True)


@parallel
def _backward(
    task: int,
    images: Array,
    filters: Array,
    gradient: Array,
    winners: Array,
    tables: Any,
    padding: tuple[int, int],
    buffers: Array,
    partials: Array,
    out: Array,
) -> None:
    (total, height, width, depth), channels = images.shape, gradient.shape[3]
    (origins, shifts, offsets), (inside, pitch), run = tables, padding, width * depth
    padded, padded_out, sums = buffers[task, 0], buffers[task, 1], partials[task]
    places, values = scratch(origins, _POSITIONS), scratch(images, _POSITIONS)
    filter_size = len(offsets) * lanes(images)
    clear(padded, 0, padded.size)
    clear(sums, 0, sums.size)
    for image in range(task * total // len(partials), (task + 1) * total // len(partials)):
        for y in range(height):
            copy_run(images, (image * height + y) * run, padded, inside + y * pitch, run, False)
        clear(padded_out, 0, padded_out.size if out.size else 0)
        for first in range(0, len(origins), _POSITIONS):
            for channel in range(channels):
                count, bias = 0, 0.0
                for position in range(first, min(first + _POSITIONS, len(origins))):
                    at = (image * len(origins) + position) * channels + channel
                    value, tap = item(gradient, at), item(winners, at) if winners.size else 0
                    places[np.uint64(count)] = item(origins, position) + item(shifts, tap)
                    values[np.uint64(count)] = value
                    count, bias = count + (value != 0), bias + value
                sums[channels * filter_size + channel] += bias
                at = channel * filter_size
                if count:
                    _add_patches(padded, offsets, places, values, count, sums, at)
                if count and out.size:
                    _add_filters(padded_out, offsets, places, values, count, filters, at)
        for y in range(height if out.size else 0):
            copy_run(padded_out, inside + y * pitch, out, (image * height + y) * run, run, False)


@functools.lru_cache(maxsize=64)
def _tables(window: Window, pooling: Window, depth: int, width: int) -> tuple[Array, ...]:
    """Offsets in a padded image: of each pooling window, its taps, and a patch's vectors."""
    pitch = window.columns.padded * depth

    def grid(down: Array, across: Array) -> Array:
        return np.add.outer(
            down * window.rows.stride * pitch, across * window.columns.stride * depth
        )

    origins = grid(*(np.arange(axis.positions) * axis.stride - axis.padding for axis in pooling))
    shifts = grid(*(np.arange(axis.size) for axis in pooling))
    along = np.arange(0, window.columns.size * depth, width)
    offsets = np.add.outer(np.arange(window.rows.size) * pitch, along).ravel()
    tables = origins.ravel(), shifts.ravel(), np.pad(offsets, (0, -len(offsets) % _GROUP))
    return tuple(table.astype(np.int64) for table in tables)


def convolve_backward(
    images: Array,
    weight: Array,
    gradient: Array,
    window: Window,
    pooling: Window | None,
    winners: Array | None,
    out: Array | None,
) -> tuple[Array, Array]:
    """Fill ``out``, if given, for the images. Return the gradients for the filters and the bias."""
    (channels, rows, columns, depth), dtype = weight.shape, weight.dtype
    width, pitch = simd.VECTOR_BYTES // dtype.itemsize, window.columns.padded * depth
    tables = _tables(window, pooling or _no_pooling(window), depth, width)
    size = channels * len(tables[2]) * width

    def real_part(flat: Array) -> Array:
        """The weights, within filters whose rows are padded to whole vectors."""
        run = small.padded(columns * depth, dtype.itemsize)
        by_rows = flat[:size].reshape(channels, -1)[:, : rows * run].reshape(channels, rows, run)
        return by_rows[:, :, : columns * depth]

    filters = np.zeros(0 if out is None else size, dtype)
    if out is not None:
        real_part(filters)[...] = weight.reshape(channels, rows, -1)
    tasks = min(len(images), max(min(_MAX_TASKS, _MAX_PARTIAL_ENTRIES // size), 2))
    # A vector may run past the end of its row, so the last row has one to spare.
    image_size = small.padded(window.rows.padded * pitch + width, dtype.itemsize)
    buffers = aligned_empty((tasks, 2, image_size), dtype)
    partials = aligned_empty((tasks * (size + small.padded(channels, dtype.itemsize)),), dtype)
    partials = partials.reshape(tasks, -1)
    _backward(
        tasks,
        gradient.size * weight[0].size // 8,
        images,
        filters,
        gradient,
        NO_WINNERS if winners is None else winners,
        tables,
        (window.rows.padding * pitch + window.columns.padding * depth, pitch),
        buffers,
        partials,
        np.empty((0, 0, 0, 0), dtype) if out is None else out,
    )
    total = np.add.reduce(partials)
    return real_part(total).reshape(weight.shape), total[size : size + channels].copy()
