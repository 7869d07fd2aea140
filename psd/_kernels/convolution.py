"""Convolution by im2col, with the max pooling and the ReLU that may follow it.

The general way forms the patches of a few images at a time and multiplies. The CPU has kernels
that read each patch where it lies, pool as they go, and skip the zeros of a sparse gradient.
"""

import functools
import math
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from .._backend import Array, joined_rows, namespace, on_host
from .dispatch import cpu_kernels, cuda_kernels, empty_like
from .layers import activation
from .products import column_sums, matmul
from .windows import TAPS, Axis, Window, col2im, contiguous_as, im2col, pool, unpool

Gradients: TypeAlias = tuple[Array | None, Array, Array]

# Entries of patches at a time: few enough for a CPU's cache, or enough to fill a GPU.
_HOST_PATCHES, _DEVICE_PATCHES = 2**20, 2**26
# With fewer channels, Winograd's transforms cost more than they save. With them, a tile costs as
# much as so many plain products, and transforming the filters as much as so many tiles.
_WINOGRAD_CHANNELS, _TILE_COST, _FILTER_TILES = 8, 50, 16
# In the forward pass, its further launches take as long as so many multiply-adds.
_WINOGRAD_LAUNCHES = 2_000_000
# The sparse pass takes as long for a nonzero entry of the gradient as the dense one for so many.
_SPARSE_COST = 2.4


def _image_slices(images: Array, window: Window) -> Iterator[slice]:
    per_image = math.prod(window.output_shape(images)[1:]) * window.taps
    size = max((_HOST_PATCHES if on_host(images) else _DEVICE_PATCHES) // per_image, 1)
    total = images.shape[0]
    return (slice(start, min(start + size, total)) for start in range(0, total, size))


def _checked(images: Array, weight: Array, window: Window) -> tuple[Array, Array]:
    if weight.dtype != images.dtype:
        raise TypeError(f"{weight.dtype} filters do not fit {images.dtype} images")
    filters = weight.shape[0], window.rows.size, window.columns.size, images.shape[3]
    return contiguous_as(images, window.input_shape(images)), contiguous_as(weight, filters)


def _output_shape(images: Array, weight: Array, window: Window) -> tuple[int, ...]:
    return *window.output_shape(images)[:3], weight.shape[0]


@functools.lru_cache(maxsize=256)
def _winograd_cost(images: int, window: Window, pooling: Window | None) -> float:
    """In products of channels for each image. It is infinite for a window that it cannot take."""
    side = 7 - window.rows.size
    fits = side in (2, 3, 4) and all((axis.size, axis.stride) == (7 - side, 1) for axis in window)
    is_halved = all(axis[1:] == (2, 2, 0, axis.length // 2) for axis in pooling or ())
    if not (fits and is_halved) or (pooling and side % 2):
        return math.inf
    side //= 2 if pooling else 1
    tiles = math.prod(math.ceil(axis.positions / side) for axis in pooling or window)
    return _TILE_COST * (tiles + _FILTER_TILES / images)


def _suits_winograd(images: Array, window: Window, pooling: Window | None, cost: float) -> bool:
    """Whether it beats a way of this cost. Its errors are larger, so float64 goes without it."""
    is_allowed = images.dtype == np.float32 and images.shape[3] >= _WINOGRAD_CHANNELS
    return is_allowed and _winograd_cost(len(images), window, pooling) < cost


@functools.lru_cache(maxsize=256)
def _in_blocks(window: Window) -> tuple[Window, Window, Window, float]:
    """The same convolution with a stride of 1, on pixels that are blocks of a stride's size.

    Returns the windows that cut the images and the filters into blocks, the window over the blocks,
    and the cost of the plain kernel, which leaves out the taps in the padding.
    """
    axes, cost = [], 1.0
    for axis in window:
        length, size, stride, padding, positions = axis
        blocks = positions + (taps := math.ceil(size / stride)) - 1
        cuts = Axis(length, stride, stride, padding, blocks), Axis(size, stride, stride, 0, taps)
        axes.append((*cuts, Axis(blocks, taps, 1, 0, positions)))
        cost *= (size * positions - 2 * padding) / stride
    cut_images, cut_filters, over_blocks = map(Window, *axes)
    return cut_images, cut_filters, over_blocks if cut_images.taps > 1 else window, cost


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
        out = joined_rows([filtered for _, filtered in _by_patches(images, weight, window)])
        out, winners = pool(out, pooling, True) if pooling else (out, None)
        return activation(out, "relu" if rectifies else None, bias), winners
    out = empty_like(images, _output_shape(images, weight, pooling or window))
    winners = empty_like(out, out.shape, TAPS) if pooling else None
    images, weight = _checked(images, weight, window)
    if cuda:
        for some, filtered in _by_patches(images, weight, window):
            results = out[some], None if winners is None else winners[some]
            cuda.pool(filtered, pooling or window.unpooled, *results, bias, rectifies)
        return out, winners
    bias = np.zeros(len(weight), out.dtype) if bias is None else contiguous_as(bias, (len(weight),))
    cut_images, cut_filters, over_blocks, cost = _in_blocks(window)
    cost -= _WINOGRAD_LAUNCHES / (len(images) * len(weight) * images.shape[3] * cut_images.taps)
    if not _suits_winograd(images, over_blocks, pooling, cost):
        cpu.convolve(images, weight, bias, window, pooling, rectifies, out, winners)
        return out, winners
    if cut_images.taps > 1:
        images, weight = _blocks(images, cut_images), _blocks(weight, cut_filters)
    cpu.winograd(images, weight, bias, over_blocks, pooling, rectifies, out, winners)
    return out, winners


def _blocks(images: Array, cut: Window) -> Array:
    return im2col(images, cut).reshape(*cut.output_shape(images)[:3], -1)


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
    winners = contiguous_as(winners, gradient.shape) if pooling else None
    arrays = *_checked(images, weight, window), gradient
    out = empty_like(images, images.shape) if wants_images else None
    sparse = _SPARSE_COST * np.count_nonzero(gradient[0]) / len(weight)
    dense = math.inf if pooling else gradient.shape[1] * gradient.shape[2]
    if _suits_winograd(images, window, pooling, window.taps * min(sparse, dense)):
        for_weight, for_bias = cpu.winograd_backward(*arrays, window, pooling, winners, out)
    elif sparse < dense:
        for_weight, for_bias = cpu.sparse_backward(*arrays, window, pooling, winners, out)
    else:
        for_weight, for_bias = cpu.dense_backward(*arrays, window, out)
    return out, for_weight, for_bias


def _by_patches(images: Array, weight: Array, window: Window) -> Iterator[tuple[slice, Array]]:
    """A few images at a time, filtered."""
    xp, channels = namespace(images), weight.shape[0]
    filters = xp.reshape(weight, (channels, -1)).T
    for some in _image_slices(images, window):
        patches = im2col(images[some, ...], window)
        rows = matmul(xp.reshape(patches, (-1, filters.shape[0])), filters)
        yield some, xp.reshape(rows, (*patches.shape[:3], channels))


def _backward_by_patches(
    images: Array, weight: Array, gradient: Array, window: Window, wants_images: bool
) -> Gradients:
    xp, channels = namespace(images), weight.shape[0]
    filters, for_filters, parts = xp.reshape(weight, (channels, -1)), None, []
    for some in _image_slices(images, window):
        patches = im2col(images[some, ...], window)
        rows = xp.reshape(gradient[some, ...], (-1, channels))
        part = matmul(rows.T, xp.reshape(patches, (-1, filters.shape[1])))
        for_filters = part if for_filters is None else for_filters + part
        if wants_images:
            parts.append(col2im(xp.reshape(matmul(rows, filters), patches.shape), window))
    for_bias = column_sums(xp.reshape(gradient, (-1, channels)))
    return joined_rows(parts) if parts else None, xp.reshape(for_filters, weight.shape), for_bias
