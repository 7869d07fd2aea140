"""Convolution whose patches are never copied, with pooling and ReLU in registers."""

import math
from typing import Any

from ..._backend import Array
from .. import formulas
from ..windows import Window
from . import simd
from .compiler import inline, subroutine
from .memory import full, lanes, load, load_like, never_inline, on_stack, prefetch, store
from .products import ceil_div, pack
from .team import parallel
from .tiles import TILE_ROWS, dense_tile, row_starts
from .windows import NO_WINNERS, running_max, taps_inside

# With few input channels, stores would wait for memory. So it is fetched this many pixels before.
_AHEAD = 8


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
    never_inline()
    (count, height, width, channels), lane_count = images.shape, lanes(images)
    top, first_row, last_row = taps_inside(window.rows, y)
    left, first, last = taps_inside(window.columns, x)
    sums = bias, bias, bias, bias, bias, bias
    for row in range(first_row, last_row):
        pixel = (first_image * height + top + row) * width + left + first
        starts = row_starts(pixel * channels, height * width * channels, count - first_image)
        tap = at + (row * window.columns.size + first) * channels * lane_count
        run = range((last - first) * channels)
        sums = dense_tile(sums, images, starts, 1, panels, tap, lane_count, run)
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
    window: Window,
    pooling: Window,
    rectifies: bool,
    out: Array,
    winners: Array,
) -> None:
    count, height, width, channels = out.shape
    first_image, y, vector = task // height * TILE_ROWS, task % height, lanes(out)
    depth = window.rows.size * window.columns.size * images.shape[3]
    task_row = first_image * height + y
    # Up to 32 lanes for each of six images.
    maxima, taps = on_stack(out, 192), on_stack(winners, 192)
    top, first_row, last_row = taps_inside(pooling.rows, y)
    for channel in range(0, channels, vector):
        offsets = load(bias, channel, channels - channel)
        for x in range(width):
            if not winners.size:
                sums = _filtered(
                    images, first_image, y, x, window, panels, channel * depth, offsets
                )
                to, apart = (task_row * width + x) * channels + channel, height * width * channels
                for i in range(TILE_ROWS):
                    if first_image + i < count:
                        pixel = finished(sums[i], rectifies)
                        store(out, to + i * apart, channels - channel, pixel)
                        prefetch(out, to + i * apart + _AHEAD * channels)
                continue
            left, first, last = taps_inside(pooling.columns, x)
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
                        best, winner = running_max(best, winner, sums[i], tap)
                        store(maxima, at, vector, best)
                        store(taps, at, vector, winner)
            for i in range(min(TILE_ROWS, count - first_image)):
                to = (((first_image + i) * height + y) * width + x) * channels + channel
                pixel = finished(load(maxima, i * vector, vector), rectifies)
                store(out, to, channels - channel, pixel)
                store(winners, to, channels - channel, load_like(taps, i * vector, vector, offsets))
                prefetch(out, to + _AHEAD * channels)
                prefetch(winners, to + _AHEAD * channels)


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
    panels = pack(weight.reshape(len(weight), -1).T).entries
    tasks, work = ceil_div(len(out), TILE_ROWS) * out.shape[1], out.size * weight[0].size // 16
    pooling, winners = pooling or window.unpooled, NO_WINNERS if winners is None else winners
    _convolve(tasks, work, images, panels, bias, window, pooling, rectifies, out, winners)
