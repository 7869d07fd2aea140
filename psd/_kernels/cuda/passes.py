"""Launches of the passes that fill their outputs entry by entry, or with a warp for each row."""

import math
from functools import partial
from typing import Any

from ..._backend import Array
from ..windows import Window
from .launch import blocks_for, blocks_for_packs, blocks_for_warps, launch


def _fill(name: str, *args: Any, by_packs: bool = False, is_stack: bool = False) -> None:
    """Launch a kernel that fills its last argument, and then takes that one's size and width."""
    out: Array = args[-1]
    stack = out.shape[:-2] if is_stack else ()
    size = out.size // math.prod(stack)
    blocks = blocks_for_packs(out) if by_packs else blocks_for(size)
    launch(name, args[0].dtype, blocks, *args, size, out.shape[-1], stack=stack)


def _draw(name: str, *args: Any, by_packs: bool = False) -> None:
    """`_fill`, where the last argument but one holds a key's words and the first row."""
    _fill(name, *args[:-2], *args[-2], args[-1], by_packs=by_packs)


def _by_rows(name: str, matrix: Array, *args: Any) -> None:
    launch(name, matrix.dtype, blocks_for_warps(len(matrix)), matrix, *args, *matrix.shape)


activate = partial(_draw, "activate", by_packs=True)
add_noise = partial(_draw, "add_noise", by_packs=True)
add_normal = partial(_draw, "add_normal")
draw_classes = partial(_draw, "draw_classes")
activation = partial(_fill, "activation")
col2im = partial(_fill, "col2im")
unpool = partial(_fill, "unpool")
drop_noise = partial(_fill, "drop_noise", is_stack=True)
low_rank_term = partial(_fill, "low_rank_term", is_stack=True)
cross_entropy = partial(_by_rows, "cross_entropy")
softplus_sums = partial(_by_rows, "softplus_sums")


def im2col(images: Array, window: Window, out: Array) -> None:
    """Fill ``out`` with the patches."""
    count, channels = math.prod(out.shape[:3]), out.shape[-1]
    launch("im2col", out.dtype, blocks_for_warps(count), images, window, out, count, channels)


def pool(
    images: Array,
    window: Window,
    out: Array,
    winners: Array | None,
    bias: Array | None = None,
    rectifies: bool = False,
) -> None:
    """Fill ``out`` with maxima, and ``winners`` with their taps; without those, with means."""
    _fill("pool", images, window, bias, rectifies, winners, out)
