"""Gradient descent on ``x @ a @ x / 2``, which is how it behaves near any minimum.

A step multiplies the component of ``x`` along each eigenvector by ``1 - learning_rate * λ``.
"""

import math
from typing import Any

from .. import _checks
from .._backend import namespace
from ..linalg._symmetric import symmetric_spectrum
from ._arguments import finite, positive


def _extremes(a: Any) -> tuple[float, float]:
    """The least and the greatest eigenvalue."""
    a = finite("a", a)
    values, xp = a if a.ndim == 1 else symmetric_spectrum("a", a)[0], namespace(a)
    least, greatest = float(xp.min(values)), float(xp.max(values))
    if least < 0:
        raise ValueError(f"a must be positive semidefinite, but has the eigenvalue {least:.3g}")
    if greatest == 0:
        raise ValueError("a is zero, so there is no curvature")
    return least, greatest


def _progress(least: float, greatest: float, learning_rate: float | None) -> float:
    """One minus the contraction, computed directly because it may be too small to add to 1."""
    rate = 1 / (2 * greatest) if learning_rate is None else learning_rate
    rate = _checks.number("learning_rate", rate)
    return min(rate * least, 2 - rate * greatest)


def condition_number(a: Any) -> float:
    """The greatest eigenvalue over the least; infinite if ``a`` is singular to rounding.

    Parameters
    ----------
    a : array of shape (n, n) or (n,)
        A symmetric positive semidefinite matrix, or its eigenvalues.

    Examples
    --------
    >>> psd.theory.condition_number([[2, 1], [1, 2]])
    3.0
    """
    least, greatest = _extremes(a)
    return greatest / least if least else math.inf


def stable_step(a: Any) -> float:
    """The step size above which gradient descent diverges: 2 over the greatest eigenvalue.

    Parameters
    ----------
    a : array of shape (n, n) or (n,)
        A symmetric positive semidefinite matrix, or its eigenvalues.

    Examples
    --------
    >>> psd.theory.stable_step([1, 10])
    0.2
    """
    return 2 / _extremes(a)[1]


def best_step(a: Any) -> float:
    """The step size that converges fastest: 2 over the sum of the extreme eigenvalues.

    Parameters
    ----------
    a : array of shape (n, n) or (n,)
        A symmetric positive semidefinite matrix, or its eigenvalues.

    Examples
    --------
    >>> psd.theory.best_step([1, 9])
    0.2
    """
    return 2 / sum(_extremes(a))


def contraction(a: Any, learning_rate: float | None = None) -> float:
    """The factor by which a step multiplies the distance to the minimum, at worst.

    Parameters
    ----------
    a : array of shape (n, n) or (n,)
        A symmetric positive semidefinite matrix, or its eigenvalues.
    learning_rate : float or None
        None is ``1 / (2 λ)`` for the greatest eigenvalue ``λ``.

    Examples
    --------
    >>> psd.theory.contraction([1, 10])
    0.95
    """
    return 1 - _progress(*_extremes(a), learning_rate)


def step_count(a: Any, tolerance: float, learning_rate: float | None = None) -> int:
    """The fewest steps that shrink the distance to the minimum by ``tolerance``, from any start.

    At the default step size it is about ``2 * condition_number(a) * log(1 / tolerance)``.

    Parameters
    ----------
    a : array of shape (n, n) or (n,)
        A symmetric positive semidefinite matrix, or its eigenvalues.
    tolerance : float in (0, 1)
        The final distance, as a fraction of the first.
    learning_rate : float or None
        None is ``1 / (2 λ)`` for the greatest eigenvalue ``λ``.

    Raises
    ------
    ValueError
        If no number of steps is enough.

    Examples
    --------
    >>> psd.theory.step_count([1, 10], 1e-6), psd.theory.step_count([1, 100], 1e-6)
    (270, 2757)
    """
    (least, greatest), tolerance = _extremes(a), positive("tolerance", tolerance, below=1)
    if least == 0:
        raise ValueError("a is singular, so some components never shrink")
    if (progress := _progress(least, greatest, learning_rate)) <= 0:
        raise ValueError(
            f"learning_rate must be above 0 and below the stable step, {2 / greatest:g}, "
            f"not {learning_rate!r}"
        )
    return 1 if progress >= 1 else math.ceil(math.log(tolerance) / math.log1p(-progress))
