"""A small RBM's products and draws in one CPU kernel. Each entry gives None for any other RBM.

The portable definitions are `matmul`, followed by `activate` or `add_normal`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._backend import Array
from .._keys import derive
from .dispatch import cpu_kernels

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
    # Numba would compile again for a key that does not fit int64.
    key, workspace = key - (key >> 63 << 64), cpu.team_for(0)[2]
    cpu.small_layer(workspace, other, weight, flips, bias, rule, off, key, first_row, out)
    return out


def small_sweeps(
    visible: Array, layers: Sequence[tuple[Any, ...]], key: int, halves: range, first_row: int
) -> Array | None:
    """Draw hidden and visible units in turn, with a key for each half sweep.

    Each layer, the visible one first, is its weights' `factor`, its bias, its rule and its ``off``.
    """
    (down, visible_bias, *_), (up, hidden_bias, *_) = layers
    if not (cpu := cpu_kernels(visible)) or len(visible) * up.matrix.size > _SMALL_HALF_SWEEP:
        return None
    shape = hidden_bias.size, visible.shape[1]
    fits = down.matrix.shape == shape == up.matrix.shape[::-1] and visible_bias.size == shape[1]
    if not (fits and visible.dtype == up.matrix.dtype == visible_bias.dtype == hidden_bias.dtype):
        raise ValueError(f"the layers do not fit {visible.dtype} states of shape {visible.shape}")
    packed = tuple((weight.packed.entries, bias.ravel(), *rest) for weight, bias, *rest in layers)
    visible = visible.copy()
    for start in range(0, len(halves), _HALVES_PER_CALL):
        keys = [derive(key, half) for half in halves[start : start + _HALVES_PER_CALL]]
        cpu.sweep(visible, packed, keys, first_row)
    return visible
