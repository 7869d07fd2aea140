"""A small RBM's products and draws in one CPU kernel. Each entry gives None for any other RBM.

The portable definitions are `matmul`, followed by `activate` or `add_normal`.
"""

from collections.abc import Sequence

import numpy as np

from .._backend import Array
from .._keys import derive
from .dispatch import cpu_kernels
from .products import Factor, factor
from .units import key_words

# What becomes of a layer's field: nothing, the means or draws of two states, or normal draws.
FIELD, MEANS, DRAWS, NORMAL = range(4)
# The entries that fit the workspace, once rows are padded to whole vectors.
MOST_PACKED, _MOST_LANES = 2**15, 32
# In multiply-adds. Beyond the first, threads are faster, and beyond the second, so are products
# that make use of the two values.
_SMALL_LAYER, _SMALL_HALF_SWEEP = 2**19, 2**22
# Python must regain control now and then, to see an interrupt.
_HALVES_PER_CALL = 512


def small_layer(
    other: Array, weight: Array, bias: Array, rule: int, off: float, key: int, first_row: int
) -> Array | None:
    """What the rule makes of the field ``other @ weight``, for units that are 1 or ``off``."""
    if not (cpu := cpu_kernels(other)):
        return None
    (rows, inner), columns, dtype = other.shape, len(bias), other.dtype
    is_small = rows * weight.size <= _SMALL_LAYER and inner * (columns + _MOST_LANES) <= MOST_PACKED
    if not (is_small and weight.shape == (inner, columns) and weight.dtype == dtype == bias.dtype):
        return None
    out = np.empty((rows, columns), dtype)
    options = weight.flags.fnc, rule, off, *key_words(key), first_row
    weight = (weight.T if options[0] else weight).ravel()
    cpu.small_layer(1, 0, np.ascontiguousarray(other), weight, options, bias.ravel(), out)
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
