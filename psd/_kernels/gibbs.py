"""A small RBM's products and draws in one CPU kernel. Each entry gives None for any other RBM.

The portable definitions are `matmul`, followed by `activate` or `add_normal`.
"""

from collections.abc import Sequence

import numpy as np

from .._backend import Array
from .._keys import derive
from .dispatch import cpu_kernels
from .products import Factor, factor

# What becomes of a layer's field: nothing, the means or draws of two states, or normal draws.
FIELD, MEANS, DRAWS, NORMAL = range(4)
# So many vectors of weights fit the workspace.
MOST_INPUTS = 1024
# In multiply-adds. Beyond the first, threads are faster, and beyond the second, so are products
# that make use of the two values.
_SMALL_LAYER, _SMALL_HALF_SWEEP = 2**19, 2**22
# Packing the weights takes as long as the products of so many rows.
_FEW_ROWS = 16
# Python must regain control now and then, to see an interrupt.
_HALVES_PER_CALL = 512


def small_layer(
    other: Array, weight: Array, bias: Array, rule: int, off: float, key: int, first_row: int
) -> Array | None:
    """What the rule makes of the field ``other @ weight``, for units that are 1 or ``off``."""
    (rows, inner), (depth, columns), dtype = other.shape, weight.shape, weight.dtype
    if (
        max(rows, _FEW_ROWS) * inner * columns > _SMALL_LAYER
        or inner > MOST_INPUTS
        or not (cpu := cpu_kernels(other))
        or not (inner == depth and columns == bias.size and other.dtype == dtype == bias.dtype)
    ):
        return None
    out, flips = np.empty((rows, columns), dtype), weight.flags.fnc
    other, weight, bias = np.ascontiguousarray(other), weight.ravel("A"), bias.ravel()
    key, workspace = key - (key >> 63 << 64), cpu.team_for(0)[2]
    cpu.small_layer(workspace, other, weight, flips, bias, rule, off, key, first_row, out)
    return out


def small_sweeps(
    visible: Array,
    layers: Sequence[tuple[Array, Factor | None, Array, int, float]],
    key: int,
    halves: range,
    first_row: int,
) -> Array | None:
    """Draw hidden and visible units in turn, with a key for each half sweep.

    ``layers`` has the visible units and then the hidden ones, each as its weights, their `factor`
    or None, and the bias, rule and ``off`` of `small_layer`.
    """
    (down, _, visible_bias, *_), (up, _, hidden_bias, *_) = layers
    if not (cpu := cpu_kernels(visible)) or len(visible) * down.size > _SMALL_HALF_SWEEP:
        return None
    shape = hidden_bias.size, visible.shape[1]
    fits = down.shape == shape == up.shape[::-1] and visible_bias.size == shape[1]
    if not (fits and visible.dtype == down.dtype == visible_bias.dtype == hidden_bias.dtype):
        raise ValueError(f"the layers do not fit {visible.dtype} states of shape {visible.shape}")
    packed = tuple(
        ((ready or factor(weight)).packed.entries, bias.ravel(), rule, off)
        for weight, ready, bias, rule, off in layers
    )
    visible = visible.copy()
    for start in range(0, len(halves), _HALVES_PER_CALL):
        keys = [derive(key, half) for half in halves[start : start + _HALVES_PER_CALL]]
        cpu.sweep(visible, packed, keys, first_row)
    return visible
