"""Operators that take one CPU kernel each, for a finite small matrix or a stack of them.

The portable definitions of the ``small`` ones are the general methods in `psd.linalg`.
"""

import math
from collections.abc import Sequence

import numpy as np

from .._backend import Array, namespace
from .allocation import aligned_empty
from .dispatch import cpu_kernels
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
    out = aligned_empty(x.shape, x.dtype)
    # Equal terms round the same way, so the Gram matrix's error can grow as fast as its sums.
    noise = max(noise_levels(x)[0], (2.0**-53 * max(x.shape[-2:])) ** 0.5)
    values = cpu_kernels(x).truncated_sharp(_as_stack(x), rank, scales, noise, out.ravel())
    return out, values.reshape(*x.shape[:-2], -1)


def small_svd(x: Array, rank: int) -> tuple[Array, Array, Array]:
    """The leading ``U, s, Vh``, from a float64 Gram matrix.

    The vectors on the longer side lose accuracy with the square of ``s[0] / s[-1]``.
    """
    stack, (*leading, rows, columns) = _as_stack(x), x.shape
    long = np.empty((*leading, max(rows, columns), rank), x.dtype)
    short = np.empty((*leading, min(rows, columns), rank), x.dtype)
    values = np.empty((*leading, rank), x.dtype)
    cpu_kernels(x).svd(stack, long.ravel(), values.reshape(-1, rank), short.ravel())
    return (short, values, long.mT) if rows < columns else (long, values, short.mT)


def small_spectral_norm(x: Array) -> Array:
    """Each matrix's largest singular value; infinite where it overflows."""
    out = np.empty(x.shape[:-2], x.dtype)
    cpu_kernels(x).spectral_norm(_as_stack(x), out.reshape(-1))
    return out


def small_newton_schulz(x: Array, quintics: Sequence[tuple[float, float, float]]) -> Array:
    """The odd quintics applied in turn to the singular values of ``x / ‖x‖_F``."""
    out = aligned_empty(x.shape, x.dtype)
    cpu_kernels(x).newton_schulz(_as_stack(x), np.array(quintics), out.ravel())
    return out


def weighted_signs(x: Array) -> tuple[Array, bool]:
    """The signs times the sum of the magnitudes along the last axis, and whether all are finite."""
    if cpu := cpu_kernels(x):
        out = aligned_empty(x.shape, x.dtype)
        return out, cpu.weighted_signs(x.ravel(), x.shape[-1], out.ravel())
    xp = namespace(x)
    with np.errstate(over="ignore", invalid="ignore"):
        sums = xp.sum(xp.abs(x), axis=-1, keepdims=True)
        return sums * xp.sign(x), math.isfinite(xp.max(sums))
