"""The exact operators: `polar`, `sharp` and `flat`."""

import math
from typing import Any

import numpy as np

from .. import _checks, _kernels
from .._backend import Array, cast, namespace
from .._foreign import any_library
from ._common import checked_matrices, each_matrix, finite, normalized, representable, rescaled
from ._polar import MIN_GRAM_SIDE, by_svd, polar_and_nuclear_norm

_MIN_INVERSE_ROOT_SIDE = 40


def is_stack_of_small(x: Array) -> bool:
    """Whether one call of the library's SVD beats a loop over the stack."""
    return x.ndim > 2 and min(x.shape[-2:]) < 2 * MIN_GRAM_SIDE


def levelled(values: Array, rank: int, scales: bool = True) -> Array:
    """What `truncated_sharp` makes of falling singular values."""
    xp = namespace(values)
    floor = values[..., rank : rank + 1] if rank < values.shape[-1] else 0 * values
    ratios = values / xp.where(values > 0, xp.maximum(values, floor), 1.0)
    return ratios * xp.sum(values[..., :rank], axis=-1, keepdims=True) if scales else ratios


def _by_svd(x: Array, rank: int, scales: bool) -> Array:
    if not scales:
        xp = namespace(x)
        # Singular values can overflow where the entries do not.
        x = xp.where(xp.max(xp.abs(x), axis=(-2, -1), keepdims=True) > 1e30, x * 2.0**-64, x)
    with np.errstate(over="ignore", invalid="ignore"):
        return by_svd(x, lambda values: levelled(values, rank, scales))[0]


def small_truncated_sharp(x: Array, rank: int, scales: bool = True) -> Array:
    """`truncated_sharp` of an ``x`` that `_kernels.has_small_kernel`; NaN if it is not finite."""
    result = _kernels.small_truncated_sharp(x, rank, scales)
    if x.itemsize == 8 and not math.isfinite(_kernels.largest_magnitude(result)):
        is_hard = np.isnan(result[..., 0, 0]) & np.isfinite(x).all(axis=(-2, -1))
        result[is_hard] = _by_svd(x[is_hard], rank, scales)
    return result


def truncated_sharp(x: Array, rank: int, scales: bool = True) -> Array:
    """Algorithm 5 with an exact SVD, for small matrices.

    With a rank that covers ``x`` it is `sharp` if it ``scales``, and otherwise `polar`.
    """
    if _kernels.has_small_kernel(x):
        return representable(small_truncated_sharp(x, rank, scales), x)
    return representable(_by_svd(finite(x), rank, scales))


def _exact(x: Array, scales: bool) -> Array:
    """`sharp` if it ``scales``, and otherwise `polar`."""
    if 0 in (shape := x.shape):
        return namespace(x).zeros_like(x)
    is_small = (x.ndim > 2 or min(shape) < _MIN_INVERSE_ROOT_SIDE) and _kernels.has_small_kernel(x)
    if is_small or is_stack_of_small(x):
        return truncated_sharp(x, min(shape[-2:]), scales)

    def solve(matrix: Array) -> tuple[Array]:
        matrix, unit = normalized(matrix)
        factor, norm = polar_and_nuclear_norm(matrix)
        if scales:
            factor *= float(norm)
        return (rescaled(factor, unit) if scales else factor,)

    return each_matrix(solve, x)[0]


@any_library
def polar(x: Any) -> Array:
    """The polar factor ``U V^H`` of ``x = U diag(s) V^H``.

    Singular values at rounding level, below about ``2 eps ‖x‖_F``, count as zero and stay zero.

    Parameters
    ----------
    x : array of shape (..., m, n)
        Real or complex, and finite. Leading axes are a stack of matrices.

    Returns
    -------
    array of shape (..., m, n)

    Examples
    --------
    >>> psd.polar([[3, 0], [0, -4]])
    array([[ 1.,  0.],
           [ 0., -1.]])
    """
    return _exact(checked_matrices(x, allow_complex=True), scales=False)


def _dual_magnitudes(magnitudes: Array, p: float) -> Array:
    """The sharp operator of a finite p-norm, on magnitudes along the last axis."""
    xp = namespace(magnitudes)
    largest = xp.max(magnitudes, axis=-1, keepdims=True)
    ratios = magnitudes / xp.where(largest > 0, largest, 1.0)
    if p == 1:
        ties = cast(ratios == 1, ratios.dtype)
        return largest * ties / xp.clip(xp.sum(ties, axis=-1, keepdims=True), 1.0, None)
    q = p / (p - 1)
    power_sum = xp.clip(xp.sum(ratios**q, axis=-1, keepdims=True), 1.0, None)
    return largest * power_sum ** (2 / q - 1) * ratios ** (q - 1)


def _order(p: Any) -> float:
    is_infinite = p is math.inf or (np.ndim(p) == 0 and p == math.inf)
    return math.inf if is_infinite else _checks.number("p", p, minimum=1)


@any_library
def sharp(x: Any, p: float = math.inf) -> Array:
    """The steepest direction in the spectral norm: ``sum(s) * polar(x)``.

    Here ``s`` holds the singular values of ``x``. The result is the ``D`` that maximises
    ``<x, D> - ‖D‖² / 2``.

    Parameters
    ----------
    x : array of shape (..., m, n)
        Real or complex, and finite. Leading axes are a stack of matrices.
    p : float, at least 1
        The Schatten norm: infinity is the spectral norm, and 2 the Frobenius norm.

    Returns
    -------
    array of shape (..., m, n)

    Examples
    --------
    >>> psd.sharp([[3, 0], [0, -4]])
    array([[ 7.,  0.],
           [ 0., -7.]])
    """
    x, p = checked_matrices(x, allow_complex=True), _order(p)
    if p == math.inf or 0 in x.shape:
        return _exact(x, scales=True)
    with np.errstate(over="ignore", invalid="ignore"):
        return representable(by_svd(finite(x), lambda values: _dual_magnitudes(values, p))[0])


@any_library
def flat(x: Any, p: float = math.inf) -> Array:
    """The steepest direction in the max norm: ``sum(abs(x)) * sign(x)``.

    Parameters
    ----------
    x : array of shape (..., n)
        Real or complex, and finite. Leading axes are a stack of vectors.
    p : float, at least 1
        The vector norm: infinity is the max norm, and 2 the Euclidean norm.

    Returns
    -------
    array of shape (..., n)

    Examples
    --------
    >>> psd.flat([3, 0, -4])
    array([ 7.,  0., -7.])
    """
    x, p = _checks.floats("x", x, allow_complex=True), _order(p)
    if 0 in x.shape or x.ndim == 0:
        return namespace(x).asarray(finite(x), copy=True)
    if p < math.inf:
        xp = namespace(x)
        with np.errstate(over="ignore", invalid="ignore"):
            return representable(_dual_magnitudes(xp.abs(finite(x)), p) * xp.sign(x))
    result, is_finite = _kernels.weighted_signs(x)
    return result if is_finite else representable(result, x)
