"""Many Gibbs sweeps in one CPU kernel. Its portable definition is a loop of `activate`."""

from collections.abc import Sequence

from .._backend import Array
from .._keys import derive
from .dispatch import cpu_kernels
from .products import Factor

# In a half sweep. Beyond this, products that make use of the two values are faster.
_MAX_MULTIPLY_ADDS = 2**22
# Python must regain control now and then, to see an interrupt.
_HALVES_PER_CALL = 512


def has_sweep_kernel(visible: Array, weight: Array) -> bool:
    """Whether `sweep` serves these chains."""
    is_served = cpu_kernels(visible) is not None and visible.dtype == weight.dtype
    return is_served and len(visible) * weight.size <= _MAX_MULTIPLY_ADDS


def sweep(
    visible: Array,
    layers: Sequence[tuple[Factor, Array]],
    off: float,
    key: int,
    halves: range,
    first_row: int,
) -> Array:
    """Draw hidden and visible units in turn, each 1 or ``off``, with a key for each half sweep.

    ``layers`` has the visible units' weights and bias, and then the hidden units'.
    """
    (down, visible_bias), (up, hidden_bias) = layers
    shape = hidden_bias.size, visible.shape[1]
    fits = down.matrix.shape == shape == up.matrix.shape[::-1] and visible_bias.size == shape[1]
    if not (fits and visible.dtype == down.matrix.dtype == visible_bias.dtype == hidden_bias.dtype):
        raise ValueError(f"the layers do not fit {visible.dtype} states of shape {visible.shape}")
    packed, visible = tuple((x.packed.entries, bias.ravel()) for x, bias in layers), visible.copy()
    for start in range(0, len(halves), _HALVES_PER_CALL):
        keys = [derive(key, half) for half in halves[start : start + _HALVES_PER_CALL]]
        cpu_kernels(visible).sweep(visible, packed, off, keys, first_row)
    return visible
