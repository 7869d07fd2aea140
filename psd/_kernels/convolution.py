"""Convolution by im2col, with the max pooling and the ReLU that may follow it.

The general way forms the patches of a few images at a time and multiplies. The CPU has kernels
that read each patch where it lies, pool in registers, and skip the zeros of a sparse gradient.
"""

import math
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from .._backend import Array, namespace, on_host, zeros_like
from .dispatch import cpu_kernels, cuda_kernels, empty_like
from .layers import activation
from .products import column_sums
from .windows import TAPS, Axis, Window, col2im, contiguous_as, im2col, pool, unpool

Gradients: TypeAlias = tuple[Array | None, Array, Array]

# Entries of patches at a time: few enough for a CPU's cache, or enough to fill a GPU.
_HOST_PATCHES, _DEVICE_PATCHES = 2**20, 2**26
# Above this share of nonzero entries in a gradient, dense products are faster.
_SPARSE_SHARE = 0.3
# The dense kernels take six images at a time. Fewer than these are cut into strips first.
_FEWEST_IMAGES = 4
# With fewer channels, Winograd's transforms cost more than they save. With them, a tile costs as
# much as so many plain products, and transforming the filters as much as so many tiles.
_WINOGRAD_CHANNELS, _TILE_COST, _FILTER_TILES = 8, 50, 16
# The sparse pass takes as long for a pooled position as the dense one for so many.
_POOLED_COST = 2.8


def _image_slices(images: Array, window: Window) -> Iterator[slice]:
    per_image = math.prod(window.output_shape(images)[1:]) * window.taps
    size = max((_HOST_PATCHES if on_host(images) else _DEVICE_PATCHES) // per_image, 1)
    total = images.shape[0]
    return (slice(start, min(start + size, total)) for start in range(0, total, size))


def _joined(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else namespace(parts[0]).concat(parts)


def _checked(images: Array, weight: Array, window: Window) -> tuple[Array, Array]:
    if weight.dtype != images.dtype:
        raise TypeError(f"{weight.dtype} filters do not fit {images.dtype} images")
    filters = weight.shape[0], window.rows.size, window.columns.size, images.shape[3]
    return contiguous_as(images, window.input_shape(images)), contiguous_as(weight, filters)


def _output_shape(images: Array, weight: Array, window: Window) -> tuple[int, ...]:
    return *window.output_shape(images)[:3], weight.shape[0]


def _needs_strips(images: Array, window: Window) -> bool:
    return len(images) < _FEWEST_IMAGES and window.rows.positions > 1


def _suits_winograd(images: Array, window: Window, pooling: Window | None, cost: float) -> bool:
    """Whether it beats a way that costs so many products of channels for each image.

    Its errors are a few times larger, so float64 stays with the plain sums.
    """
    if images.dtype != np.float32 or images.shape[3] < _WINOGRAD_CHANNELS:
        return False
    if any((axis.size, axis.stride) != (3, 1) for axis in window):
        return False
    if pooling and any(axis != Axis(axis.length, 2, 2, 0, axis.length // 2) for axis in pooling):
        return False
    tiles = math.prod(
        math.ceil(axis.positions / (2 if pooling else 4)) for axis in pooling or window
    )
    return _TILE_COST * (len(images) * tiles + _FILTER_TILES) < len(images) * cost


def _strips(images: Array, window: Window) -> tuple[Array, Window, Window]:
    """A low image for each row of positions, the window that cut them, and the one along them."""
    height, width = window.rows.size, window.columns.length
    cut = Window(window.rows, Axis(width, width, 1, 0, 1))
    strips = im2col(images, cut).reshape(-1, height, width, images.shape[3])
    return strips, cut, Window(Axis(height, height, 1, 0, 1), window.columns)


def convolve(
    images: Array,
    weight: Array,
    bias: Array | None,
    window: Window,
    pooling: Window | None,
    rectifies: bool = False,
) -> tuple[Array, Array | None]:
    """Filter with ``weight`` (out, kh, kw, in) and add the bias; then `pool` and ReLU, if asked."""
    cpu, cuda = cpu_kernels(images), cuda_kernels(images)
    if not (cpu or cuda):
        out = _joined([filtered for _, filtered in _by_patches(images, weight, window)])
        return _finished(out if bias is None else out + bias, pooling, rectifies)
    bias = zeros_like(weight, weight.shape[:1]) if bias is None else bias
    out = empty_like(images, _output_shape(images, weight, pooling or window))
    winners = empty_like(out, out.shape, TAPS) if pooling else None
    arrays = *_checked(images, weight, window), contiguous_as(bias, weight.shape[:1])
    # The CPU's plain kernel leaves out the taps in the padding.
    cost = math.prod(axis.size * axis.positions - 2 * axis.padding for axis in window)
    if cuda:
        for some, filtered in _by_patches(images, weight, window):
            results = out[some], None if winners is None else winners[some]
            cuda.pool(filtered, pooling or window.unpooled, *results, bias, rectifies)
    elif _suits_winograd(images, window, pooling, cost):
        cpu.winograd(*arrays, window, pooling, rectifies, out, winners)
    elif _needs_strips(images, window):
        strips, _, along = _strips(images, window)
        rows, _ = convolve(strips, weight, bias, along, None)
        return _finished(rows.reshape(_output_shape(images, weight, window)), pooling, rectifies)
    else:
        cpu.convolve(*arrays, window, pooling, rectifies, out, winners)
    return out, winners


def _finished(out: Array, pooling: Window | None, rectifies: bool) -> tuple[Array, Array | None]:
    out, winners = pool(out, pooling, True) if pooling else (out, None)
    return activation(out, "relu") if rectifies else out, winners


def convolve_backward(
    images: Array,
    weight: Array,
    gradient: Array,
    window: Window,
    pooling: Window | None,
    winners: Array | None,
    wants_images: bool,
) -> Gradients:
    """The gradients for the images, if wanted, the filters and the bias of `convolve`."""
    if (cpu := cpu_kernels(images)) is None:
        gradient = unpool(gradient, pooling, winners) if pooling else gradient
        return _backward_by_patches(images, weight, gradient, window, wants_images)
    gradient = contiguous_as(gradient, _output_shape(images, weight, pooling or window))
    is_sparse = pooling or np.count_nonzero(gradient[0]) < _SPARSE_SHARE * gradient[0].size
    cost = window.taps * math.prod(gradient.shape[1:3]) * (_POOLED_COST if pooling else 1)
    tiled = _suits_winograd(images, window, pooling, cost)
    if not (tiled or is_sparse) and _needs_strips(images, window):
        return _backward_by_strips(images, weight, gradient, window, wants_images)
    arrays = *_checked(images, weight, window), gradient
    out = empty_like(images, images.shape) if wants_images else None
    if tiled or is_sparse:
        winners = contiguous_as(winners, gradient.shape) if pooling else None
        kernel = cpu.winograd_backward if tiled else cpu.sparse_backward
        for_weight, for_bias = kernel(*arrays, window, pooling, winners, out)
    else:
        for_weight, for_bias = cpu.dense_backward(*arrays, window, out)
    return out, for_weight, for_bias


def _backward_by_strips(
    images: Array, weight: Array, gradient: Array, window: Window, wants_images: bool
) -> Gradients:
    strips, cut, along = _strips(images, window)
    rows = gradient.reshape(_output_shape(strips, weight, along))
    out, for_weight, for_bias = convolve_backward(
        strips, weight, rows, along, None, None, wants_images
    )
    if out is not None:
        out = col2im(out.reshape(*cut.output_shape(images)[:3], cut.taps, -1), cut)
    return out, for_weight, for_bias


def _by_patches(images: Array, weight: Array, window: Window) -> Iterator[tuple[slice, Array]]:
    """A few images at a time, filtered."""
    xp, channels = namespace(images), weight.shape[0]
    filters = xp.reshape(weight, (channels, -1)).T
    for some in _image_slices(images, window):
        patches = im2col(images[some, ...], window)
        rows = xp.reshape(patches, (-1, filters.shape[0])) @ filters
        yield some, xp.reshape(rows, (*patches.shape[:3], channels))


def _backward_by_patches(
    images: Array, weight: Array, gradient: Array, window: Window, wants_images: bool
) -> Gradients:
    xp, channels = namespace(images), weight.shape[0]
    filters, for_filters, parts = xp.reshape(weight, (channels, -1)), None, []
    for some in _image_slices(images, window):
        patches = im2col(images[some, ...], window)
        rows = xp.reshape(gradient[some, ...], (-1, channels))
        part = rows.T @ xp.reshape(patches, (-1, filters.shape[1]))
        for_filters = part if for_filters is None else for_filters + part
        if wants_images:
            parts.append(col2im(xp.reshape(rows @ filters, patches.shape), window))
    for_bias = column_sums(xp.reshape(gradient, (-1, channels)))
    return _joined(parts) if parts else None, xp.reshape(for_filters, weight.shape), for_bias
