"""Convolution by im2col, with the max pooling that may follow it.

The general way forms the patches of a few images at a time and multiplies. The CPU has kernels
that read each patch where it lies, pool in registers, and skip the zeros of a sparse gradient.
"""

import math
from collections.abc import Iterator

from .._backend import Array, namespace, on_host
from .dispatch import empty_like
from .products import column_sums, cpu_kernels, matmul
from .windows import Window, col2im, contiguous_as, im2col, pool, unpool

# Entries of patches at a time: few enough for a CPU's cache, or enough to fill a GPU.
_HOST_PATCHES, _DEVICE_PATCHES = 2**20, 2**25
# Above this share of nonzero entries in a gradient, dense products are faster.
_SPARSE_SHARE = 0.3
# The dense kernels take six images at a time, and would waste too much on fewer than these.
_FEWEST_IMAGES = 4


def _image_slices(images: Array, window: Window) -> Iterator[slice]:
    per_image = math.prod(window.output_shape(images)[1:]) * window.taps
    size = max((_HOST_PATCHES if on_host(images) else _DEVICE_PATCHES) // per_image, 1)
    total = images.shape[0]
    return (slice(start, min(start + size, total)) for start in range(0, total, size))


def _as_rows(array: Array, columns: int) -> Array:
    return namespace(array).reshape(array, (-1, columns))


def _joined(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else namespace(parts[0]).concat(parts)


def _checked(images: Array, weight: Array, window: Window) -> tuple[Array, Array]:
    if weight.dtype != images.dtype:
        raise TypeError(f"{weight.dtype} filters do not fit {images.dtype} images")
    filters = weight.shape[0], window.rows.size, window.columns.size, images.shape[3]
    return contiguous_as(images, window.input_shape(images)), contiguous_as(weight, filters)


def convolve(
    images: Array, weight: Array, bias: Array, window: Window, pooling: Window | None
) -> tuple[Array, Array | None]:
    """Filter images with ``weight`` (out, kh, kw, in), add the bias, and `pool` if asked."""
    xp, channels = namespace(images), weight.shape[0]
    if images.shape[0] >= _FEWEST_IMAGES and (cpu := cpu_kernels(images)):
        out = empty_like(images, (*(pooling or window).output_shape(images)[:3], channels))
        winners = xp.empty(out.shape, dtype=xp.uint32) if pooling else None
        bias = contiguous_as(bias, (channels,))
        cpu.convolve(*_checked(images, weight, window), bias, window, pooling, out, winners)
        return out, winners
    filters, parts = xp.reshape(weight, (channels, -1)), []
    for some in _image_slices(images, window):
        patches = im2col(images[some, ...], window)
        rows = matmul(_as_rows(patches, filters.shape[1]), filters.T)
        rows += bias
        parts.append(xp.reshape(rows, (*patches.shape[:3], channels)))
    return pool(_joined(parts), pooling, True) if pooling else (_joined(parts), None)


def convolve_backward(
    images: Array,
    weight: Array,
    gradient: Array,
    window: Window,
    pooling: Window | None,
    winners: Array | None,
    wants_images: bool,
) -> tuple[Array | None, Array, Array]:
    """The gradients for the images, if wanted, the filters and the bias of `convolve`."""
    xp, channels, cpu = namespace(images), weight.shape[0], cpu_kernels(images)
    is_sparse = cpu and (
        pooling or xp.count_nonzero(gradient[0]) < _SPARSE_SHARE * gradient[0].size
    )
    if is_sparse or (cpu and len(images) >= _FEWEST_IMAGES):
        shape = (*(pooling or window).output_shape(images)[:3], channels)
        arrays = *_checked(images, weight, window), contiguous_as(gradient, shape)
        out = empty_like(images, images.shape) if wants_images else None
        if is_sparse:
            winners = contiguous_as(winners, shape) if pooling else None
            for_weight, for_bias = cpu.sparse_backward(*arrays, window, pooling, winners, out)
        else:
            for_weight, for_bias = cpu.dense_backward(*arrays, window, out)
        return out, for_weight, for_bias
    for_bias = column_sums(_as_rows(gradient, channels))
    if pooling:
        gradient = unpool(gradient, pooling, winners)
    filters, for_filters, parts = xp.reshape(weight, (channels, -1)), None, []
    for some in _image_slices(images, window):
        patches, rows = im2col(images[some, ...], window), _as_rows(gradient[some, ...], channels)
        part = matmul(rows.T, _as_rows(patches, filters.shape[1]))
        for_filters = part if for_filters is None else for_filters + part
        if wants_images:
            parts.append(col2im(xp.reshape(matmul(rows, filters), patches.shape), window))
    return _joined(parts) if parts else None, xp.reshape(for_filters, weight.shape), for_bias
