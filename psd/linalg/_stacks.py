"""`polar`, `sharp` and `approx_sharp` of small matrices, a whole stack at once and exactly."""

import functools

import numpy as np

from .. import _checks, _kernels
from .._backend import Array, namespace
from ._common import SURELY_FINITE, representable
from ._polar import FLOAT64_GRAM_CONDITION, MIN_GRAM_SIDE, by_svd


def is_stack_of_small(x: Array) -> bool:
    """Whether one call of the library's SVD beats a loop over the stack."""
    return x.ndim > 2 and min(x.shape[-2:]) < 2 * MIN_GRAM_SIDE


def is_small(x: Array) -> bool:
    """Whether `levelled` is the fastest way."""
    return _kernels.runs_whole(x) or is_stack_of_small(x)


def _levelled_values(rank: int, weighs: bool, values: Array) -> Array:
    xp = namespace(values)
    floor = values[..., rank : rank + 1] if rank < values.shape[-1] else 0 * values
    ratios = values / xp.where(values > 0, xp.maximum(values, floor), 1.0)
    return ratios * xp.sum(values[..., :rank], axis=-1, keepdims=True) if weighs else ratios


def _by_svd(x: Array, rank: int, weighs: bool) -> Array:
    if not weighs:
        xp = namespace(x)
        # Singular values can overflow where the entries do not.
        x = xp.where(xp.max(xp.abs(x), axis=(-2, -1), keepdims=True) > 1e30, x * 2.0**-64, x)
    with np.errstate(over="ignore", invalid="ignore"):
        return by_svd(x, functools.partial(_levelled_values, rank, weighs))[0]


def levelled_whole(x: Array, rank: int, weighs: bool = True) -> Array:
    """`levelled` without checks, for a finite ``x`` that `_kernels.runs_whole`."""
    result, values = _kernels.levelled(x, rank, weighs)
    if x.itemsize == 8:
        # The Gram matrix resolves all of float32, but not of float64.
        is_hard = ~(values[..., 0] / FLOAT64_GRAM_CONDITION < values[..., -1])
        if is_hard.any():
            result[is_hard] = _by_svd(x[is_hard], rank, weighs)
    return result


def levelled(x: Array, rank: int, weighs: bool = True) -> Array:
    """See `_kernels.levelled`. With a rank that covers ``x`` it is `sharp`, or else `polar`."""
    peak = _checks.require_finite("x", _kernels.largest_magnitude(x))
    rank = min(rank, *x.shape[-2:])
    if not _kernels.runs_whole(x):
        return representable(_by_svd(x, rank, weighs))
    result = levelled_whole(x, rank, weighs)
    return result if peak * x.size < SURELY_FINITE else representable(result)
