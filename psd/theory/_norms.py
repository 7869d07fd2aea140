"""Norms, and the quadratic upper bound that a norm gives a smooth function.

As in the optimizers, a parameter of three or more axes is one ``out x rest`` matrix.
"""

import math
from typing import Any

from .. import _checks, _kernels
from .._backend import Array, cast, namespace
from ..linalg import flat, sharp
from ..linalg._exact import _order
from ..optim._geometries import as_matrix
from ._arguments import alike, finite, positive, real


def norm(x: Any, p: float = math.inf) -> float:
    """The p-norm of a vector's entries, or of a matrix's singular values.

    Parameters
    ----------
    x : array of shape (n,) or (out, ...)
        With three or more axes it is one ``out × rest`` matrix.
    p : float, at least 1
        Infinity is the max norm or the spectral norm, and 2 the Euclidean or the Frobenius norm.

    Examples
    --------
    >>> psd.theory.norm([3, -4]), psd.theory.norm([[3, 0], [0, -4]], p=2)
    (4.0, 5.0)
    """
    x, p = as_matrix(finite("x", x)), _order(p)
    xp = namespace(x)
    x = cast(x, xp.float64)
    values = xp.abs(x) if x.ndim == 1 or p == 2 else _kernels.svd(x)[1]
    if (largest := float(xp.max(values))) == 0 or p == math.inf:
        return largest
    # Ratios, since a high power of the values would overflow.
    return largest * float(xp.sum((values / largest) ** p)) ** (1 / p)


def dual_norm(x: Any, p: float = math.inf) -> float:
    """The largest ``<x, d>`` over ``norm(d, p) <= 1``: the norm in which to measure gradients.

    Parameters
    ----------
    x : array of shape (n,) or (out, ...)
    p : float, at least 1
        The order of the `norm`. Infinity is the max norm or the spectral norm.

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
    return namespace(x).reshape(operator(as_matrix(x), p), x.shape)


def inner(x: Array, y: Array) -> float:
    """The sum of the entries' products, in float64."""
    xp = namespace(x)
    return float(xp.sum(cast(x, xp.float64) * cast(y, xp.float64)))


def _checked_preconditioner(gradient: Array, preconditioner: Any) -> Array | float:
    if preconditioner is None:
        return 1.0
    scale = alike(gradient=gradient, preconditioner=preconditioner)[1]
    if (least := float(namespace(scale).min(scale))) <= 0:
        raise ValueError(f"preconditioner must be positive, but holds {least:g}")
    return cast(scale, gradient.dtype)


def majorization(
    value: float,
    gradient: Any,
    step: Any,
    smoothness: float,
    p: float = math.inf,
    preconditioner: Any = None,
) -> float:
    """The bound ``f(x + step) <= value + <gradient, step> + smoothness / 2 * ‖P * step‖²``.

    Parameters
    ----------
    value : float
        ``f(x)``.
    gradient, step : arrays of shape (n,) or (out, ...)
    smoothness : float
        The Lipschitz constant ``L`` of the gradient, in this norm.
    p : float, at least 1
        The order of the `norm`. Infinity is the max norm or the spectral norm.
    preconditioner : array or None
        ``P``, of the gradient's shape: a positive weight for each entry. None is all ones.

    Examples
    --------
    >>> psd.theory.majorization(10, [3, -4], [-1, 1], smoothness=2)
    4.0
    """
    (gradient, step), value = alike(gradient=gradient, step=step), real("value", value)
    length = norm(_checked_preconditioner(gradient, preconditioner) * step, p)
    return value + inner(gradient, step) + _checks.number("smoothness", smoothness) / 2 * length**2


def minimizing_step(
    gradient: Any, smoothness: float, p: float = math.inf, preconditioner: Any = None
) -> Array:
    """The step that minimises `majorization`: ``-sharp(gradient / P, p) / P / smoothness``.

    Vectors take `psd.flat` in place of `psd.sharp`.

    Parameters
    ----------
    gradient : array of shape (n,) or (out, ...)
    smoothness, p, preconditioner
        As for `majorization`.

    Examples
    --------
    >>> psd.theory.minimizing_step([3, -4], smoothness=2)
    array([-3.5,  3.5])
    >>> psd.theory.minimizing_step([3, -4], smoothness=2, preconditioner=[1, 4])
    array([-2. ,  0.5])
    """
    gradient, smoothness = finite("gradient", gradient), positive("smoothness", smoothness)
    scale = _checked_preconditioner(gradient, preconditioner)
    return steepest_direction(gradient / scale, p) / scale / -smoothness


def guaranteed_decrease(
    gradient: Any,
    smoothness: float,
    learning_rate: float | None = None,
    p: float = math.inf,
    preconditioner: Any = None,
) -> float:
    """The descent lemma: how far one step of steepest descent must lower a smooth function.

    It is ``η (1 - η L / 2)`` times the squared `dual_norm` of ``gradient / P``. For ``η <= 1 / L``
    that is at least ``η / 2`` times the square. Beyond ``2 / L`` it is negative: the function may
    rise by that much.

    Parameters
    ----------
    gradient : array of shape (n,) or (out, ...)
    learning_rate : float or None
        ``η``. None is the best one, ``1 / smoothness``.
    smoothness, p, preconditioner
        As for `majorization`. Gradient descent is ``p=2``.

    Examples
    --------
    >>> psd.theory.guaranteed_decrease([3, -4], smoothness=2, p=2)
    6.25
    """
    gradient, smoothness = finite("gradient", gradient), positive("smoothness", smoothness)
    rate = 1 / smoothness if learning_rate is None else learning_rate
    rate = _checks.number("learning_rate", rate)
    slope = dual_norm(gradient / _checked_preconditioner(gradient, preconditioner), p)
    return rate * (1 - rate * smoothness / 2) * slope**2
