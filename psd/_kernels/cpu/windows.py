"""Patches and pooling. A task is one image, and vectors run along the channels."""

import math
from typing import Any

import numpy as np

from ..._backend import Array
from ..windows import Axis, Window
from . import simd
from .compiler import inline
from .memory import full, lanes, load, load_like, store
from .team import parallel
from .tiles import clear, copy_run, put

NO_WINNERS = np.empty((0, 0, 0, 0), np.uint32)


@inline
def taps_inside(axis: Axis, position: int) -> tuple[int, int, int]:
    """The pixel under tap 0, and the range of taps that fall inside the image."""
    origin = position * axis.stride - axis.padding
    return origin, max(-origin, 0), min(axis.size, axis.length - origin)


@inline
def running_max(best: Any, winner: Any, entries: Any, tap: int) -> Any:
    """The running maximum and its tap. A tie keeps the earlier tap, and a NaN stays."""
    keeps = entries <= best
    larger = simd.where(keeps, best, entries)
    return simd.where(best == best, larger, best), simd.where(keeps, winner, tap)


@parallel
def _im2col(image: int, images: Array, window: Window, patches: Array) -> None:
    (_, height, width, channels), (rows, columns) = images.shape, window
    size = rows.size * columns.size * channels
    for position in range(rows.positions * columns.positions):
        top, first_row, last_row = taps_inside(rows, position // columns.positions)
        left, first, last = taps_inside(columns, position % columns.positions)
        patch = (image * rows.positions * columns.positions + position) * size
        if last_row - first_row < rows.size or last - first < columns.size:
            clear(patches, patch, size)
        for row in range(first_row, last_row):
            pixel = ((image * height + top + row) * width + left + first) * channels
            tap = patch + (row * columns.size + first) * channels
            copy_run(images, pixel, patches, tap, (last - first) * channels, False)


def im2col(images: Array, window: Window, out: Array) -> None:
    """Fill ``out`` with the patches."""
    _im2col(len(images), out.size, images, window, out)


@parallel
def _pool(image: int, images: Array, window: Window, out: Array, winners: Array) -> None:
    (_, height, width, channels), (rows, columns) = images.shape, window
    for position in range(rows.positions * columns.positions):
        top, first_row, last_row = taps_inside(rows, position // columns.positions)
        left, first, last = taps_inside(columns, position % columns.positions)
        for channel in range(0, channels, lanes(images)):
            count, total, best = channels - channel, full(images, 0), full(images, -math.inf)
            winner = simd.lane_numbers(best) * 0 + (first_row * columns.size + first)
            for row in range(first_row, last_row):
                for column in range(first, last):
                    pixel = (image * height + top + row) * width + left + column
                    entries = load(images, pixel * channels + channel, count)
                    best, winner = running_max(best, winner, entries, row * columns.size + column)
                    total += entries
            to = (image * rows.positions * columns.positions + position) * channels + channel
            if winners.size:
                store(out, to, count, best)
                store(winners, to, count, winner)
            else:
                store(out, to, count, total / ((last_row - first_row) * (last - first)))


def pool(images: Array, window: Window, out: Array, winners: Array | None) -> None:
    """Fill ``out`` with maxima, and ``winners`` with their taps; without those, with means."""
    _pool(len(images), images.size, images, window, out, NO_WINNERS if winners is None else winners)


@parallel
def _unpool(image: int, gradient: Array, window: Window, winners: Array, out: Array) -> None:
    (_, height, width, channels), (rows, columns) = out.shape, window
    clear(out, image * height * width * channels, height * width * channels)
    for position in range(rows.positions * columns.positions):
        top, first_row, last_row = taps_inside(rows, position // columns.positions)
        left, first, last = taps_inside(columns, position % columns.positions)
        for channel in range(0, channels, lanes(out)):
            at = (image * rows.positions * columns.positions + position) * channels + channel
            count = channels - channel
            entries = load(gradient, at, count)
            mean = entries / ((last_row - first_row) * (last - first))
            taps = load_like(winners, at, count if winners.size else 0, entries)
            for row in range(first_row, last_row):
                for column in range(first, last):
                    pixel = (image * height + top + row) * width + left + column
                    won = simd.where(taps == row * columns.size + column, entries, 0.0)
                    put(out, pixel * channels + channel, count, won if winners.size else mean, True)


def unpool(gradient: Array, window: Window, winners: Array | None, out: Array) -> None:
    """Fill ``out`` with the gradient for the input of `pool`."""
    _unpool(len(out), out.size, gradient, window, NO_WINNERS if winners is None else winners, out)
