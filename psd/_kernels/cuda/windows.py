"""Patches and pooling."""

import math

from ..._backend import Array
from ..windows import Window
from .launch import blocks_for, blocks_for_warps, launch


def _over_entries(name: str, out: Array, *args: Array | Window | None) -> None:
    launch(name, out.dtype, blocks_for(out.size), *args, out.size, out.shape[-1])


def im2col(images: Array, window: Window, out: Array) -> None:
    """Fill ``out`` with the patches."""
    count, channels = math.prod(out.shape[:3]), out.shape[-1]
    launch("im2col", out.dtype, blocks_for_warps(count), images, window, out, count, channels)


def col2im(patches: Array, window: Window, out: Array) -> None:
    """Fill ``out`` with the sums of the patches."""
    _over_entries("col2im", out, patches, window, out)


def pool(images: Array, window: Window, out: Array, winners: Array | None) -> None:
    """Fill ``out`` with maxima, and ``winners`` with their taps; without those, with means."""
    _over_entries("pool", out, images, window, out, winners)


def unpool(gradient: Array, window: Window, winners: Array | None, out: Array) -> None:
    """Fill ``out`` with the gradient for the input of `pool`."""
    _over_entries("unpool", out, gradient, window, winners, out)
