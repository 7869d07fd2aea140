"""The norms of a parameter: p-norms of a vector, and Schatten norms of a matrix.

As in the optimizers, a parameter of three or more axes is one ``out x rest`` matrix.
"""

import math
from typing import Any

from .._backend import Array, cast, namespace
from ..linalg import flat, sharp
from ..linalg._exact import _order
from ..optim._steepest import geometry_shape
from ._arguments import finite


def _vector_or_matrix(x: Array) -> Array:
    return namespace(x).reshape(x, geometry_shape(x.shape))


def norm(x: Any, p: float = math.inf) -> float:
    """The p-norm of a vector's entries, or of a matrix's singular values.

    Parameters
    ----------
    x : array
    p : float, at least 1
        Infinity is the max norm or the spectral norm, and 2 the Euclidean or the Frobenius norm.

    Examples
    --------
    >>> psd.theory.norm([3, -4]), psd.theory.norm([[3, 0], [0, -4]], p=2)
    (4.0, 5.0)
    """
    x, p = _vector_or_matrix(finite("x", x)), _order(p)
    xp = namespace(x)
    x = cast(x, xp.float64)
    values = xp.abs(x) if x.ndim == 1 or p == 2 else xp.linalg.svd(x, full_matrices=False)[1]
    if (largest := float(xp.max(values))) == 0 or p == math.inf:
        return largest
    # Ratios, since a high power of the values would overflow.
    return largest * float(xp.sum((values / largest) ** p)) ** (1 / p)


def dual_norm(x: Any, p: float = math.inf) -> float:
    """The largest ``<x, d>`` over ``norm(d, p) <= 1``: the norm in which to measure gradients.

    Examples
    --------
    >>> psd.theory.dual_norm([[3, 0], [0, -4]])
    7.0
    """
    p = _order(p)
    return norm(x, math.inf if p == 1 else 1 + 1 / (p - 1))


def steepest_direction(x: Array, p: float) -> Array:
    """`psd.sharp` of a matrix or `psd.flat` of a vector, in the shape of ``x``."""
    operator = sharp if x.ndim > 1 else flat
    return namespace(x).reshape(operator(_vector_or_matrix(x), p), x.shape)


def inner(x: Array, y: Array) -> float:
    """The sum of the entries' products, in float64."""
    xp = namespace(x)
    return float(xp.sum(cast(x, xp.float64) * cast(y, xp.float64)))
