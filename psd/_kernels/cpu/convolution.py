"""Convolution whose patches are never copied, with pooling and ReLU in the same pass.

A *tile* is six outputs whose patches meet the image with the same taps, so that those in the
padding can be left out. Tables, which are made once for each shape, say where tiles read and write.
The gradient for the images is the same sum with other tables.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from ..._backend import Array
from .. import formulas
from ..windows import Axis, Window
from . import simd
from .compiler import inline
from .memory import lanes, load, load_like, prefetch, store
from .products import MULTIPLY_ADDS_PER_ENTRY, ceil_div, pack
from .team import parallel
from .tiles import TILE_ROWS, dense_tile
from .windows import NO_WINNERS, running_max, taps_inside

# With few input channels, stores would wait for memory. So it is fetched this many pixels before.
_AHEAD = 12


class _Span(NamedTuple):
    """Along one axis, the consecutive taps and pixels of a sum, and the output that it is for."""

    pool_tap: int
    is_first: bool  # of the sums from which pooling chooses
    tap: int
    count: int
    pixel: int
    output: int


def _forward_spans(axis: Axis, pooling: Axis) -> list[_Span]:
    spans = []
    for output in range(pooling.positions):
        start, *pool_taps = taps_inside(pooling, output)
        for pool_tap in range(*pool_taps):
            origin, tap, end = taps_inside(axis, start + pool_tap)
            is_first, count = pool_tap == pool_taps[0], max(end - tap, 0)
            spans.append(_Span(pool_tap, is_first, tap, count, origin + tap, output))
    return spans


def _backward_taps(axis: Axis) -> list[int]:
    """An order in which the taps that meet one pixel, at consecutive positions, are consecutive."""
    return sorted(range(axis.size), key=lambda tap: (tap % axis.stride, -tap))


def _backward_spans(axis: Axis) -> list[_Span]:
    spans, order = [], _backward_taps(axis)
    for pixel in range(axis.length):
        first = max((pixel + axis.padding - axis.size) // axis.stride + 1, 0)
        count = max(min((pixel + axis.padding) // axis.stride + 1, axis.positions) - first, 0)
        tap = order.index(pixel + axis.padding - first * axis.stride) if count else 0
        spans.append(_Span(0, True, tap, count, first, pixel))
    return spans


def _tiles(spans: list[_Span], images: int, source: Any, target: Any) -> Array:
    """For one row of so many images: each tile's first four fields, its starts and its outputs."""
    tiles, (height, width, depth), (rows, columns, channels) = [], source, target
    for shared, alike in itertools.groupby(sorted(spans), lambda span: span[:4]):
        places = [*itertools.product(range(images), alike)]
        places += places[-1:] * (-len(places) % TILE_ROWS)
        starts = [(image * height * width + span.pixel) * depth for image, span in places]
        outputs = [(image * rows * columns + span.output) * channels for image, span in places]
        for at in range(0, len(places), TILE_ROWS):
            tiles.append((*shared, *starts[at : at + TILE_ROWS], *outputs[at : at + TILE_ROWS]))
    return np.array(tiles, np.int64).reshape(-1, 4 + 2 * TILE_ROWS)


@functools.lru_cache(maxsize=256)
def _tables(
    window: Window, pooling: Window | None, is_forward: bool, source: Any, target: Any
) -> tuple[Any, ...]:
    """The rows' spans, each row's first, tiles for six images and for the last few, and sizes."""
    pooling = pooling or window.unpooled
    down, across = (
        map(_forward_spans, window, pooling) if is_forward else map(_backward_spans, window)
    )
    firsts = np.flatnonzero([*(span.is_first for span in down), True])
    groups = TILE_ROWS, source[0] % TILE_ROWS
    tiles = (_tiles(across, images, source[1:], target[1:]) for images in groups)
    sizes = *source[1:], window.rows.size, window.columns.size, pooling.columns.size
    return np.array(down, np.int64), firsts, *tiles, sizes


@inline
def _filtered(images: Array, tile: Array, panel: Array, shape: Any, bias: Any) -> Any:
    (rows, depth, pitch, patch_pitch), n = shape, lanes(images)
    sums = bias, bias, bias, bias, bias, bias
    starts = tile[4], tile[5], tile[6], tile[7], tile[8], tile[9]
    for row in range(rows):
        at, run = row * (patch_pitch - pitch) + tile[2] * depth, tile[3] * depth
        entries = range(row * pitch, row * pitch + run)
        sums = dense_tile(sums, images, starts, 1, panel, at * n, n, entries)
    return sums


@inline
def finished(sums: Any, rectifies: bool) -> Any:
    """The sums, after the ReLU if there is one."""
    return formulas.gated(simd, sums, sums) if rectifies else sums


@parallel
def _convolve(
    task: int,
    images: Array,
    panels: Array,
    bias: Array,
    tables: Any,
    rectifies: bool,
    out: Array,
    winners: Array,
) -> None:
    """One row of the output for six images, and all the sums that it pools."""
    (total, height, width, channels), (spans, firsts, whole, rest, sizes) = out.shape, tables
    image_height, image_width, depth, filter_height, filter_width, pool_width = sizes
    image, y = task // height * TILE_ROWS, task % height
    tiles, row = whole if image + TILE_ROWS <= total else rest, (image * height + y) * width
    pitch, patch_pitch, n = image_width * depth, filter_width * depth, lanes(out)
    for channel in range(0, channels, n):
        count, offsets = channels - channel, load(bias, channel, channels - channel)
        for span in spans[firsts[y] : firsts[y + 1]]:
            pool_row, is_first, tap, rows, pixel = span[0], span[1], span[2], span[3], span[4]
            source = images[(image * image_height + pixel) * pitch :]
            panel = panels[(channel * filter_height + tap * n) * patch_pitch :]
            for tile in tiles:
                sums = _filtered(source, tile, panel, (rows, depth, pitch, patch_pitch), offsets)
                for i in range(TILE_ROWS):
                    to, best = row * channels + channel + tile[10 + i], finished(sums[i], rectifies)
                    prefetch(out, to + _AHEAD * channels)
                    if winners.size:
                        prefetch(winners, to + _AHEAD * channels)
                        pool_tap = pool_row * pool_width + tile[0]
                        winner = simd.lane_numbers(best) * 0 + pool_tap
                        if not (is_first and tile[1]):
                            before = load(out, to, count), load_like(winners, to, count, best)
                            best, winner = running_max(before[0], before[1], best, pool_tap)
                        store(winners, to, count, winner)
                    store(out, to, count, best)


def _launch(images: Array, filters: Array, *arguments: Any) -> None:
    out = arguments[-2]
    tasks, work = ceil_div(len(out), TILE_ROWS) * out.shape[1], out.size * len(filters)
    arrays = images.ravel(), pack(filters).entries
    _convolve(tasks, work // MULTIPLY_ADDS_PER_ENTRY, *arrays, *arguments)


def convolve(
    images: Array,
    weight: Array,
    bias: Array,
    window: Window,
    pooling: Window | None,
    rectifies: bool,
    out: Array,
    winners: Array | None,
) -> None:
    """Fill ``out`` and, with pooling, ``winners``."""
    tables = _tables(window, pooling, True, images.shape, out.shape)
    filters, winners = weight.reshape(len(weight), -1).T, winners if pooling else NO_WINNERS
    _launch(images, filters, bias, tables, rectifies, out, winners)


def convolve_transposed(gradient: Array, weight: Array, window: Window, out: Array) -> None:
    """Fill ``out`` with the gradient for the images."""
    depth, tables = out.shape[3], _tables(window, None, False, gradient.shape, out.shape)
    filters = weight.transpose(1, 2, 0, 3)[np.ix_(*map(_backward_taps, window))].reshape(-1, depth)
    _launch(gradient, filters, np.zeros(depth, out.dtype), tables, False, out, NO_WINNERS)
