"""The quadratic upper bound on a smooth function, its minimiser, and the descent lemma."""

import math
from typing import Any

from .. import _checks
from .._backend import Array, cast, namespace
from ._arguments import alike, finite, positive, real
from ._norms import dual_norm, inner, norm, steepest_direction


def _scale(gradient: Array, preconditioner: Any) -> Array | float:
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
    gradient, step : vectors or matrices of one shape
    smoothness : float
        The Lipschitz constant of the gradient, in this norm.
    p : float, at least 1
        See `norm`.
    preconditioner : array or None
        ``P``: a positive weight for each entry (equation 15). None is all ones.

    Examples
    --------
    >>> psd.theory.majorization(10, [3, -4], [-1, 1], smoothness=2)
    4.0
    """
    (gradient, step), value = alike(gradient=gradient, step=step), real("value", value)
    length = norm(_scale(gradient, preconditioner) * step, p)
    return value + inner(gradient, step) + _checks.number("smoothness", smoothness) / 2 * length**2


def minimizing_step(
    gradient: Any, smoothness: float, p: float = math.inf, preconditioner: Any = None
) -> Array:
    """The step that minimises `majorization`: ``-sharp(gradient / P, p) / P / smoothness``.

    Vectors take `psd.flat` in place of `psd.sharp`. See `majorization` for the arguments.

    Examples
    --------
    >>> psd.theory.minimizing_step([3, -4], smoothness=2)
    array([-3.5,  3.5])
    >>> psd.theory.minimizing_step([3, -4], smoothness=2, preconditioner=[1, 4])
    array([-2. ,  0.5])
    """
    gradient, smoothness = finite("gradient", gradient), positive("smoothness", smoothness)
    scale = _scale(gradient, preconditioner)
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
    gradient, smoothness, p, preconditioner
        See `majorization`. Gradient descent is ``p=2``.
    learning_rate : float or None
        ``η``. None is the best one, ``1 / smoothness``.

    Examples
    --------
    >>> psd.theory.guaranteed_decrease([3, -4], smoothness=2, p=2)
    6.25
    """
    gradient, smoothness = finite("gradient", gradient), positive("smoothness", smoothness)
    rate = 1 / smoothness if learning_rate is None else learning_rate
    rate = _checks.number("learning_rate", rate)
    slope = dual_norm(gradient / _scale(gradient, preconditioner), p)
    return rate * (1 - rate * smoothness / 2) * slope**2
