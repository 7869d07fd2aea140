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
    taps: int
    pixel: int
    output: int


# The fields of a span or a tile, in the tables.
_POOL_TAP, _IS_FIRST, _TAP, _TAPS, _STARTS = range(5)
_OUTPUTS = _STARTS + TILE_ROWS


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
    """For one row of so many images: what each tile's spans share, its starts and its outputs."""
    tiles, (height, width, depth), (rows, columns, channels) = [], source, target
    for shared, alike in itertools.groupby(sorted(spans), lambda span: span[:_STARTS]):
        places = [*itertools.product(range(images), alike)]
        places += places[-1:] * (-len(places) % TILE_ROWS)
        starts = [(image * height * width + span.pixel) * depth for image, span in places]
        outputs = [(image * rows * columns + span.output) * channels for image, span in places]
        for at in range(0, len(places), TILE_ROWS):
            tiles.append((*shared, *starts[at : at + TILE_ROWS], *outputs[at : at + TILE_ROWS]))
    return np.array(tiles, np.int64).reshape(-1, _OUTPUTS + TILE_ROWS)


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
    sums, s = (bias, bias, bias, bias, bias, bias), tile[_STARTS:]
    starts = s[0], s[1], s[2], s[3], s[4], s[5]
    for row in range(rows):
        at, run = row * (patch_pitch - pitch) + tile[_TAP] * depth, tile[_TAPS] * depth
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
    tiles = whole if image + TILE_ROWS <= total else rest
    row = (image * height + y) * width * channels
    pitch, patch_pitch, n = image_width * depth, filter_width * depth, lanes(out)
    for channel in range(0, channels, n):
        count, offsets = channels - channel, load(bias, channel, channels - channel)
        for span in spans[firsts[y] : firsts[y + 1]]:
            source = images[(image * image_height + span[_STARTS]) * pitch :]
            panel = panels[(channel * filter_height + span[_TAP] * n) * patch_pitch :]
            shape = span[_TAPS], depth, pitch, patch_pitch
            for tile in tiles:
                sums = _filtered(source, tile, panel, shape, offsets)
                tap = span[_POOL_TAP] * pool_width + tile[_POOL_TAP]
                is_first = span[_IS_FIRST] and tile[_IS_FIRST]
                for i in range(TILE_ROWS):
                    to, best = row + channel + tile[_OUTPUTS + i], finished(sums[i], rectifies)
                    prefetch(out, to + _AHEAD * channels)
                    if winners.size:
                        prefetch(winners, to + _AHEAD * channels)
                        winner = simd.lane_numbers(best) * 0 + tap
                        if not is_first:
                            winner = load_like(winners, to, count, best)
                            best, winner = running_max(load(out, to, count), winner, best, tap)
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
