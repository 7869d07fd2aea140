"""Filters and samples, as grids of images."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import _checks
from .._backend import to_numpy
from ._graphs import Axes, axes_or_new

# For grey and for colour. A white gap would merge with the white pixels of a grey image.
_GAP_COLOURS = {1: (0.75, 0.85, 0.95), 3: (1.0, 1.0, 1.0)}


def filters(
    weight: Any,
    shape: Sequence[int] | None = None,
    *,
    limit: int = 64,
    columns: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each unit's weights as an image, at full contrast, with 0 as mid-grey.

    Parameters
    ----------
    weight : array of shape (out, in) or (out, kh, kw, channels), or a model's parameters
        Given parameters, it draws the first layer's weight. Three channels are drawn as colour.
        With any other number, a filter is a row of grey images, one for each channel.
    shape : (height, width), (height, width, channels) or None
        The image that a row stands for. By default a flat row is a grey square, and one of
        shape (channels, k, k) is in PyTorch's order.
    limit : int
        The largest number of filters to draw. The title says how many there are in all.
    columns : int or None
        The number of filters side by side. By default the grid is about square.
    ax : matplotlib Axes or None
        By default that of a new pyplot figure.

    Examples
    --------
    >>> psd.plotting.filters(psd.models.RBM(784, 500).init(rng=0)).get_title()
    '64 of 500 filters'
    """
    images, count = _first_images("weight", first_weight(weight), shape, limit)
    peaks = np.abs(images).max(axis=(1, 2, 3), keepdims=True)
    return _show((1 + images / np.where(peaks, peaks, 1)) / 2, count, "filter", columns, ax)


def samples(
    x: Any,
    shape: Sequence[int] | None = None,
    *,
    limit: int = 64,
    columns: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw rows of data, or a model's samples, as images on one scale.

    Parameters
    ----------
    x : array of shape (N, pixels), (N, H, W) or (N, H, W, channels)
        0 is black and 1 white. If some values lie outside, as with spins or pixels up to 255, the
        scale widens to hold them.
    shape, limit, columns, ax
        As for `filters`.

    Examples
    --------
    >>> psd.plotting.samples(np.ones((20, 6)), shape=(2, 3), columns=10).get_title()
    '20 samples'
    """
    images, count = _first_images("x", x, shape, limit)
    black, white = min(images.min(), 0), max(images.max(), 1)
    return _show((images - black) / (white - black), count, "sample", columns, ax)


def first_weight(params: Any) -> Any:
    """An array itself, an RBM's weight, or that of the first layer of a network that has one."""
    if not isinstance(params, Mapping):
        return params
    if names := [name for name in params if re.fullmatch(r"(\d+\.)*weight", str(name))]:
        return params[min(names)]
    raise ValueError(f"weight must be an array: give one of the entries {list(params)}")


def _first_images(name: str, rows: Any, shape: Any, limit: int) -> tuple[np.ndarray, int]:
    """Up to ``limit`` rows as ``(N, H, W, C)`` on the host, and how many rows there are."""
    rows = _checks.numeric(name, rows)
    if not 2 <= rows.ndim <= 4 or 0 in rows.shape:
        raise ValueError(f"{name} must hold rows or images, not have shape {tuple(rows.shape)}")
    image = _image_shape(name, tuple(rows.shape[1:]), shape)
    shown = min(_checks.count("limit", limit), rows.shape[0])
    images = to_numpy(rows[:shown, ...]).astype(np.float64).reshape(shown, *image[:2], -1)
    # Such an image is square only in PyTorch's order, (C, H, W).
    if shape is None and len(image) == 3 and image[0] != image[1] == image[2] > 1:
        images = np.moveaxis(images, 1, -1)
    _checks.require_finite(name, np.abs(images).max())
    return images, rows.shape[0]


def _image_shape(name: str, row: tuple[int, ...], shape: Any) -> tuple[int, ...]:
    size = math.prod(row)
    if shape is None:
        if len(row) == 1 and math.isqrt(size) ** 2 != size:
            raise ValueError(f"{name} has rows of {size}, which is not a square; give shape=")
        return row if len(row) > 1 else (math.isqrt(size),) * 2
    if not isinstance(shape, Sequence) or len(shape) not in (2, 3):
        raise TypeError(f"shape must be (height, width[, channels]), not {shape!r}")
    image = tuple(_checks.count("shape", side) for side in shape)
    # (C, H, W) must not pass for (H, W, C).
    if math.prod(image) != size or (len(row) > 1 and row[:2] != image[:2]):
        raise ValueError(f"shape {image} does not fit the rows of {name}, of shape {row}")
    return image


def _show(images: np.ndarray, count: int, noun: str, columns: int | None, ax: Axes | None) -> Axes:
    title = f"{count:,} {noun}{'s' * (count > 1)}"
    if len(images) < count:
        title = f"{len(images):,} of {title}"
    gap = 1 + min(images.shape[1:3]) // 24
    if (channels := images.shape[-1]) not in _GAP_COLOURS:
        strips = (np.moveaxis(image, -1, 0)[..., None] for image in images)
        images, gap = np.stack([_mosaic(strip, channels, gap) for strip in strips]), 2 * gap
        title += f", each a row of {channels} channels"
    if columns is None:
        columns = _even_columns(len(images)) if channels in _GAP_COLOURS else 1
    image = _mosaic(images, min(_checks.count("columns", columns), len(images)), gap)
    ax = axes_or_new(ax)
    # "antialiased" keeps pixels square when they are enlarged, and averages them when shrunk.
    ax.imshow(image, origin="upper", aspect="equal", interpolation="antialiased")
    ax.set_title(title)
    ax.set_axis_off()
    return ax


def _even_columns(count: int) -> int:
    """For a grid that is about square, with a full last row if a slightly wider one has that."""
    least = math.ceil(math.sqrt(count))
    return next((n for n in range(least, 3 * least // 2 + 1) if count % n == 0), least)


def _mosaic(images: np.ndarray, columns: int, gap: int) -> np.ndarray:
    """One RGB image of grey or RGB ones, row by row."""
    count, height, width, channels = images.shape
    rows = math.ceil(count / columns)
    grid = np.full((rows * (height + gap), columns * (width + gap), 3), _GAP_COLOURS[channels])
    for i, image in enumerate(images):
        top, left = i // columns * (height + gap), i % columns * (width + gap)
        grid[top : top + height, left : left + width] = image
    return grid[:-gap, :-gap]
