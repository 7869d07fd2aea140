"""Operators that take one CPU kernel each, for a small matrix or a stack of them.

The portable definitions of the ``small`` ones are the general methods in `psd.linalg`. They work
from the Gram matrix. A matrix that is not finite, or too ill-conditioned for that, gets NaN.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._backend import Array, namespace
from .allocation import aligned_empty
from .dispatch import cpu_kernels

_as_array = functools.lru_cache(maxsize=64)(np.array)


def has_small_kernel(x: Array) -> bool:
    """Whether the functions here serve this matrix or stack."""
    return (cpu := cpu_kernels(x)) is not None and cpu.plan_stack(x.shape, x.itemsize) is not None


def _launch(name: str, x: Array, *arguments: Any) -> None:
    cpu, shape = cpu_kernels(x), x.shape
    getattr(cpu, name)(*cpu.plan_stack(shape, x.itemsize), x.ravel(), shape[-2:], *arguments)


def small_truncated_sharp(x: Array, rank: int, scales: bool) -> Array:
    """Algorithm 5 with an exact SVD. No float32 matrix is too ill-conditioned for it.

    The first ``rank`` singular values become their sum, or 1 unless it ``scales``, and the rest
    keep their ratios to the next. Those that are rounding noise become 0.
    """
    out = aligned_empty(x.shape, x.dtype)
    _launch("truncated_sharp", x, rank, scales, out.ravel())
    return out


def small_svd(x: Array, rank: int) -> tuple[Array, Array, Array]:
    """The leading ``U, s, Vh``, to the precision of float32. Only ``s`` need show NaN."""
    leading, (rows, columns) = x.shape[:-2], x.shape[-2:]
    left = np.empty((*leading, rows, rank), x.dtype)
    right = np.empty((*leading, columns, rank), x.dtype)
    long, short = (right, left) if rows < columns else (left, right)
    values = np.empty((*leading, rank), x.dtype)
    _launch("svd", x, long.ravel(), values.reshape(-1, rank), short.ravel())
    return left, values, right.mT


def small_spectral_norm(x: Array) -> Array:
    """Each matrix's largest singular value; infinite where it overflows."""
    out = np.empty(x.shape[:-2], x.dtype)
    _launch("spectral_norm", x, out.ravel())
    return out


def small_newton_schulz(x: Array, quintics: Sequence[tuple[float, float, float]]) -> Array:
    """The odd quintics applied in turn to the singular values of ``x / ‖x‖_F``."""
    out = aligned_empty(x.shape, x.dtype)
    _launch("newton_schulz", x, _as_array(tuple(quintics)), out.ravel())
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
