"""Launches of the passes that fill their outputs entry by entry: units, windows and spectra."""

import math
from typing import Any

from ..._backend import Array
from ..windows import Window
from .launch import blocks_for, blocks_for_packs, blocks_for_warps, launch


def _over_matrix(name: str, matrix: Array, *args: Any) -> None:
    sizes = matrix.size, matrix.shape[1]
    launch(name, matrix.dtype, blocks_for_packs(matrix), matrix, *args, *sizes)


def channel_pass(mode: int, x: Array, *args: Any) -> None:
    """Fill the last argument with the activations or, given a gradient, that times their slopes."""
    _over_images("activation", x, x, *args)


def cross_entropy(logits: Array, classes: Array, losses: Array, out: Array) -> None:
    """Fill in the rows' losses, and ``out`` with the gradient."""
    blocks = blocks_for_warps(len(out))
    launch("cross_entropy", out.dtype, blocks, logits, classes, losses, out, *out.shape)


def add_noise(matrix: Array, *args: Any) -> None:
    """Add uniform noise in place."""
    _over_matrix("add_noise", matrix, *args)


def add_normal(field: Array, *args: Any) -> None:
    """Fill the last argument with draws."""
    _over_matrix("add_normal", field, *args)


def activate(field: Array, *args: Any) -> None:
    """Fill the last argument with draws or means."""
    _over_matrix("activate", field, *args)


def draw_classes(field: Array, *args: Any) -> None:
    """Fill the last argument with class numbers."""
    out: Array = args[-1]
    launch("draw_classes", field.dtype, blocks_for(out.size), field, *args, out.size, out.shape[1])


def softplus_sums(field: Array, *args: Any) -> None:
    """Fill the last argument with each row's sum."""
    launch("softplus_sums", field.dtype, blocks_for_warps(len(field)), field, *args, *field.shape)


def _over_images(name: str, out: Array, *args: Any) -> None:
    launch(name, out.dtype, blocks_for(out.size), *args, out.size, out.shape[-1])


def im2col(images: Array, window: Window, out: Array) -> None:
    """Fill ``out`` with the patches."""
    count, channels = math.prod(out.shape[:3]), out.shape[-1]
    launch("im2col", out.dtype, blocks_for_warps(count), images, window, out, count, channels)


def col2im(patches: Array, window: Window, out: Array) -> None:
    """Fill ``out`` with the sums of the patches."""
    _over_images("col2im", out, patches, window, out)


def pool(
    images: Array,
    window: Window,
    out: Array,
    winners: Array | None,
    bias: Array | None = None,
    rectifies: bool = False,
) -> None:
    """Fill ``out`` with maxima, and ``winners`` with their taps; without those, with means."""
    _over_images("pool", out, images, window, out, winners, bias, rectifies)


def unpool(gradient: Array, window: Window, winners: Array | None, out: Array) -> None:
    """Fill ``out`` with the gradient for the input of `pool`."""
    _over_images("unpool", out, gradient, window, winners, out)


def _over_factors(name: str, *args: Any) -> None:
    out: Array = args[-1]
    rows, width = out.shape[-2:]
    launch(
        name, out.dtype, blocks_for(rows * width), *args, rows * width, width, stack=out.shape[:-2]
    )


def drop_noise(*args: Any) -> None:
    """Fill the last two arguments with the values and vectors that are kept."""
    _over_factors("drop_noise", *args)


def low_rank_term(*args: Any) -> None:
    """Fill the last two arguments with the weight and the factor."""
    _over_factors("low_rank_term", *args)
