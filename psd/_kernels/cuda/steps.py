"""The passes of an optimizer step, on flat arrays. Each returns a number left on the device."""

from typing import Any

import cupy

from ..._backend import Array, cast
from ..formulas import History
from .launch import blocks_for, blocks_for_packs, launch, launch_reduction
from .program import TILE_COLUMNS, TILE_ROWS


def _over_entries(name: str, like: Array, *args: Any) -> Array:
    return launch_reduction(name, like.dtype, blocks_for_packs(like), *args, like.size)


def largest_magnitude(x: Array) -> Array:
    """The peak of ``x``."""
    return _over_entries("largest_magnitude", x, x)


def diagonal_step(param: Array, *args: Any) -> Array:
    """Fill the three outputs and return the new parameter's peak."""
    return _over_entries("diagonal_step", param, param, *args)


def precondition(
    gradient: Array,
    momentum: Array | None,
    square: Array | None,
    history: History,
    *outputs: Any,
    unit: Array | None = None,
    gradient_peak: Array | None = None,
    new_unit: Array | None = None,
) -> Array:
    """Fill the four outputs, and ``new_unit`` if there is a unit. Return the first's peak."""
    roots, zeros, units = None, None, (unit, gradient_peak)
    if history.relative_damping:
        roots = _over_entries("sum_roots", gradient, gradient, square, history, *units)
        zeros = _over_entries("count_zeros", gradient, gradient)
    inputs = gradient, momentum, square, history, roots, zeros, *units, new_unit
    return _over_entries("precondition", gradient, *inputs, *outputs)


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
) -> Array:
    """Fill ``out``. Return its peak or, without a parameter, its sum of squares in float64."""
    on_device = isinstance(weight, cupy.ndarray)
    weights = (0.0, cast(weight, dense.dtype)) if on_device else (weight, None)
    squares = cupy.empty((), cupy.float64) if param is None else None
    args = param, dense, scale, *weights, keep, rate, out, squares
    if left is None or right is None:
        peak = _over_entries("descend", dense, *args)
    else:
        rows, columns = len(left), len(right)
        tiles = blocks_for(rows, TILE_ROWS) * blocks_for(columns, TILE_COLUMNS)
        factors = left, right, rows, columns, rank
        peak = launch_reduction("descend_low_rank", dense.dtype, tiles, *args, *factors)
    return peak if squares is None else squares


def inverse_length(squares: Array, fade: Array | None, dtype: Any) -> Array:
    """``fade / sqrt(squares)``; 0 for 0, and NaN if ``squares`` is not finite."""
    out = cupy.empty((), dtype)
    launch("inverse_length", dtype, 1, squares, fade, out)
    return out


def fading(gradient_peak: Array, peaks: Array, *coefficients: float) -> tuple[Array, Array]:
    """The factor for a step's length, and the new ``peaks``."""
    outputs = cupy.empty((), peaks.dtype), cupy.empty(2, peaks.dtype)
    launch("fading", peaks.dtype, 1, gradient_peak, peaks, *coefficients, *outputs)
    return outputs
