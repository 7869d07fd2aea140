"""The passes of an optimizer step, on contiguous arrays. Their results stay on the device."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._backend import Array, cast, on_host
from ..formulas import History
from ..steps import Stack
from . import program
from .launch import blocks_for, blocks_for_packs, empty, launch, launch_reduction
from .queues import current_queue


def _over_entries(name: str, like: Array, stack: Stack, *args: Any, results: Stack = ()) -> Array:
    blocks, size = blocks_for_packs(like, stack), like.size // math.prod(stack)
    return launch_reduction(name, like.dtype, blocks, *args, size, stack=stack, results=results)


def largest_magnitude(x: Array, stack: Stack = ()) -> Array:
    """The peak of ``x``."""
    return _over_entries("largest_magnitude", x, stack, x)


def concatenate(arrays: Sequence[Array], out: Array) -> None:
    """Fill ``out`` with the entries of contiguous arrays. CuPy would upload their addresses."""
    starts = [0, *itertools.accumulate(x.size for x in arrays)]
    blocks = blocks_for_packs(max(arrays, key=lambda x: x.size))
    for first in range(0, len(arrays), program.PARTS):
        some = arrays[first : first + program.PARTS]
        parts = [*zip([*some, None], starts[first:], strict=False)]
        launch("concatenate", out.dtype, blocks, parts, out, stack=(len(some),))


def diagonal_step(
    arrays: list[Array], sizes: list[int], kept: tuple[bool, bool], *coefficients: Any
) -> Array:
    """Fill the new arrays, which follow the gradients and the old ones. Return the peaks."""
    count, dtype, most = len(sizes), arrays[0].dtype, min(program.TABLE_ROWS, program.MAX_BLOCKS)
    peaks, is_there = empty(count, dtype), (True, True, *kept, True, *kept)
    for start in range(0, count, most):
        wanted = [blocks_for_packs(x) for x in arrays[start : min(start + most, count)]]
        # Each parameter gets one block, and its share of the rest of the grid.
        share, table, blocks = min((program.MAX_BLOCKS - len(wanted)) / sum(wanted), 1), [], 0
        for i, need in enumerate(wanted, start):
            own, granted = iter(arrays[i::count]), 1 + int(share * (need - 1))
            table.append((*[next(own) if x else None for x in is_there], sizes[i], blocks, granted))
            blocks += granted
        outputs = current_queue().partials, peaks[start:]
        launch("diagonal_step", dtype, blocks, table, *coefficients, *outputs)
    return peaks


def precondition(
    stack: Stack,
    gradient: Array,
    momentum: Array | None,
    square: Array | None,
    unit: Array | None,
    gradient_peak: Array | None,
    history: History,
    *outputs: Array | None,
) -> Array:
    """Fill ``blend / P``, ``1 / P`` and the three new moments. Return the peak of the first."""
    sums, inputs = None, (square, unit, gradient_peak, history)
    if history.relative_damping:
        sums = _over_entries("sum_roots", gradient, stack, gradient, *inputs, results=(2,))
    return _over_entries(
        "precondition", gradient, stack, gradient, momentum, *inputs, sums, *outputs
    )


def descend(
    param: Array | None,
    dense: Array,
    scale: Array | None,
    weight: Any,
    left: Array | None,
    right: Array | None,
    rank: int,
    keep: float,
    rate: float,
    out: Array,
    stack: Stack = (),
    fade: Array | None = None,
    squares: Array | None = None,
) -> Array:
    """Fill ``out``. Return its peak or, without a parameter, its sum of squares in float64."""
    weights = (weight, None) if on_host(weight) else (0.0, cast(weight, dense.dtype))
    new_squares = empty(stack, np.float64) if param is None else None
    args = param, dense, scale, *weights, fade, squares, keep, rate, out, new_squares
    if left is None or right is None:
        peak = _over_entries("descend", dense, stack, *args)
    else:
        rows, columns = left.shape[-2], right.shape[-2]
        tiles = blocks_for(rows, program.TILE_ROWS) * blocks_for(columns, program.TILE_COLUMNS)
        factors = left, right, rows, columns, rank
        peak = launch_reduction(
            "descend_low_rank", dense.dtype, tiles, *args, *factors, stack=stack
        )
    return peak if new_squares is None else new_squares


def fading(gradient_peak: Array, peaks: Array, *coefficients: float) -> tuple[Array, Array]:
    """The factor for a step's length, and the new ``peaks``."""
    stack, dtype = peaks.shape[:-1], peaks.dtype
    outputs = empty(stack, dtype), empty(peaks.shape, dtype)
    launch("fading", dtype, 1, gradient_peak, peaks, *coefficients, *outputs, stack=stack)
    return outputs
