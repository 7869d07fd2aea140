"""Sliding windows over images of shape (N, H, W, C): patches, their adjoint, and pooling."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._backend import Array, asarray_like, cast, device_of, namespace, zeros_like
from .dispatch import cuda_kernels, empty_like, kernels_for

# The dtype of the taps' numbers.
TAPS = np.dtype(np.uint32)


class Axis(NamedTuple):
    """How a window slides along one axis of an image."""

    length: int  # of the image
    size: int  # of the window
    stride: int
    padding: int  # before the image
    positions: int

    @property
    def padded(self) -> int:
        """The length that holds the image and every position of the window."""
        return max(self.padding + self.length, (self.positions - 1) * self.stride + self.size)


class Window(NamedTuple):
    """A window's way down and across an image. Its taps are numbered row by row."""

    rows: Axis
    columns: Axis

    @property
    def taps(self) -> int:
        """How many pixels the window covers."""
        return self.rows.size * self.columns.size

    @property
    def unpooled(self) -> "Window":
        """The pooling that leaves this window's output as it is."""
        return Window(*(Axis(axis.positions, 1, 1, 0, axis.positions) for axis in self))

    def input_shape(self, like: Array) -> tuple[int, ...]:
        """The shape of as many images and channels as ``like`` has."""
        return like.shape[0], self.rows.length, self.columns.length, like.shape[-1]

    def output_shape(self, like: Array) -> tuple[int, ...]:
        """As `input_shape`, with one pixel for each position."""
        return like.shape[0], self.rows.positions, self.columns.positions, like.shape[-1]


def contiguous_as(array: Array, shape: tuple[int, ...]) -> Array:
    """An array for a kernel that takes its shape on trust."""
    if array.shape != shape:
        raise ValueError(f"expected an array of shape {shape}, not {array.shape}")
    return array if array.flags.c_contiguous else array.copy()


def _padded(window: Window, like: Array, fill: float) -> tuple[Array, Any]:
    """Padded images that hold only ``fill``, and the index of the real pixels in them."""
    shape = like.shape[0], window.rows.padded, window.columns.padded, like.shape[-1]
    inside = (slice(axis.padding, axis.padding + axis.length) for axis in window)
    images = namespace(like).full(shape, fill, dtype=like.dtype, device=device_of(like))
    return images, (slice(None), *inside, slice(None))


def _tap_indices(window: Window) -> Iterator[Any]:
    """For each tap, the index of the padded pixels that it visits."""
    down, across = (
        [
            slice(at, at + (axis.positions - 1) * axis.stride + 1, axis.stride)
            for at in range(axis.size)
        ]
        for axis in window
    )
    return ((slice(None), rows, columns, slice(None)) for rows in down for columns in across)


def _gather(images: Array, window: Window, fill: float) -> Array:
    padded, inside = _padded(window, images, fill)
    padded[inside] = images
    return namespace(images).stack([padded[index] for index in _tap_indices(window)], axis=3)


def im2col(images: Array, window: Window) -> Array:
    """The patches, of shape (N, rows, columns, taps, C), with zeros for padding."""
    if kernels := kernels_for(images):
        *positions, channels = window.output_shape(images)
        out = empty_like(images, (*positions, window.taps, channels))
        kernels.im2col(contiguous_as(images, window.input_shape(images)), window, out)
        return out
    return _gather(images, window, 0.0)


def col2im(patches: Array, window: Window) -> Array:
    """The adjoint of `im2col`: each pixel gets the sum of its copies."""
    if cuda := cuda_kernels(patches):
        *positions, channels = window.output_shape(patches)
        out = empty_like(patches, window.input_shape(patches))
        cuda.col2im(contiguous_as(patches, (*positions, window.taps, channels)), window, out)
        return out
    padded, inside = _padded(window, patches, 0.0)
    for tap, index in enumerate(_tap_indices(window)):
        padded[index] += patches[:, :, :, tap, :]
    return padded[inside]


def _real_pixels(window: Window, like: Array) -> Array:
    ones = zeros_like(like, (1, window.rows.length, window.columns.length, 1)) + 1
    return namespace(like).sum(_gather(ones, window, 0.0), axis=3)


def pool(images: Array, window: Window, takes_max: bool) -> tuple[Array, Array | None]:
    """Each window's maximum and the first tap that has it, as uint32; or its mean and None.

    Padding takes no part in either.
    """
    xp = namespace(images)
    if kernels := kernels_for(images):
        out = empty_like(images, window.output_shape(images))
        winners = empty_like(out, out.shape, TAPS) if takes_max else None
        kernels.pool(contiguous_as(images, window.input_shape(images)), window, out, winners)
        return out, winners
    if not takes_max:
        return xp.sum(_gather(images, window, 0.0), axis=3) / _real_pixels(window, images), None
    patches = _gather(images, window, -math.inf)
    return xp.max(patches, axis=3), cast(xp.argmax(patches, axis=3), xp.uint32)


def unpool(gradient: Array, window: Window, winners: Array | None) -> Array:
    """The gradient for the input of `pool`."""
    xp = namespace(gradient)
    if kernels := kernels_for(gradient):
        out, shape = (
            empty_like(gradient, window.input_shape(gradient)),
            window.output_shape(gradient),
        )
        winners = None if winners is None else contiguous_as(winners, shape)
        kernels.unpool(contiguous_as(gradient, shape), window, winners, out)
        return out
    if winners is None:
        return col2im(
            xp.stack([gradient / _real_pixels(window, gradient)] * window.taps, axis=3), window
        )
    taps = asarray_like([[tap] for tap in range(window.taps)], gradient, xp.uint32)
    return col2im(xp.where(winners[..., None, :] == taps, gradient[..., None, :], 0.0), window)
