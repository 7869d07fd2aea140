"""Operators that take one CPU kernel each, for a finite small matrix or a stack of them.

Their portable definitions are the general methods in `psd.linalg`.
"""

from collections.abc import Sequence

import numpy as np

from .._backend import Array
from .dispatch import cpu_kernels, empty_flat
from .spectrum import noise_levels

# One matrix gets one thread, so the limit is the size at which all threads would do better.
_MAX_SIDE, _MAX_MULTIPLY_ADDS = 160, 140**3
_MAX_STACKED_ENTRIES = 2**17


def has_small_kernel(x: Array) -> bool:
    """Whether the functions here serve this matrix or stack."""
    (rows, columns), side = x.shape[-2:], min(x.shape[-2:])
    if side > _MAX_SIDE or cpu_kernels(x) is None:
        return False
    is_stack = x.size > rows * columns
    return rows * columns <= (
        _MAX_STACKED_ENTRIES if is_stack else _MAX_MULTIPLY_ADDS // max(side, 64)
    )


def _as_stack(x: Array) -> Array:
    return x.ravel().reshape(-1, *x.shape[-2:])


def small_truncated_sharp(x: Array, rank: int, scales: bool) -> tuple[Array, Array]:
    """Algorithm 5 with an exact SVD, from a float64 Gram matrix, and the singular values.

    The first ``rank`` values become their sum, or 1 unless it ``scales``, and the rest keep their
    ratios to the next. Those that are rounding noise become 0.
    """
    out = empty_flat(x)
    # Equal terms round the same way, so the Gram matrix's error can grow as fast as its sums.
    noise = max(noise_levels(x)[0], (2.0**-53 * max(x.shape[-2:])) ** 0.5)
    values = cpu_kernels(x).truncated_sharp(_as_stack(x), rank, scales, noise, out)
    return out.reshape(x.shape), values.reshape(*x.shape[:-2], -1)


def small_spectral_norm(x: Array) -> Array:
    """Each matrix's largest singular value; infinite where it overflows."""
    out = np.empty(x.shape[:-2], x.dtype)
    cpu_kernels(x).spectral_norm(_as_stack(x), out.reshape(-1))
    return out


def small_newton_schulz(x: Array, quintics: Sequence[tuple[float, float, float]]) -> Array:
    """The odd quintics applied in turn to the singular values of ``x / ‖x‖_F``."""
    out = empty_flat(x)
    cpu_kernels(x).newton_schulz(_as_stack(x), np.array(quintics), out)
    return out.reshape(x.shape)
