"""A convolution's backward pass over the nonzero entries of its gradient alone."""

import functools
from typing import Any

import numpy as np

from ..._backend import Array
from ..allocation import aligned_empty
from ..windows import Window
from . import simd, small
from .convolution import copy_padded, no_pooling, padding_of
from .jit import inline, subroutine
from .memory import full, item, lanes, load, own_registers, scratch
from .team import parallel
from .tiles import clear, copy_run, put
from .windows import NO_WINNERS

# The backward pass keeps this many vectors of a filter in registers.
_GROUP = 5
# Positions whose nonzero entries are listed at once; their patches should share the cache.
_POSITIONS = 256
# Each task sums its own gradient for the filters. Their number depends on the shapes alone.
_MAX_TASKS, _MAX_PARTIAL_ENTRIES = 12, 2**22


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
        copy_padded(images, image, padded, padding)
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


def sparse_backward(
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
    tables = _tables(window, pooling or no_pooling(window), depth, width)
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
        padding_of(window, depth),
        buffers,
        partials,
        np.empty((0, 0, 0, 0), dtype) if out is None else out,
    )
    total = np.add.reduce(partials)
    return real_part(total).reshape(weight.shape), total[size : size + channels].copy()
