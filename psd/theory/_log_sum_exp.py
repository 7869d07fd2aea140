"""Log-sum-exp, and why the max norm suits it better than the 2-norm."""

import math
from typing import Any, NamedTuple

from .. import _checks
from .._backend import Array, cast, namespace
from ..linalg._exact import _order
from ..models import _gibbs
from ._arguments import alike, real
from ._norms import majorization


def _vectors(**values: Any) -> list[Array]:
    arrays = alike(**values)
    if arrays[0].ndim != 1:
        raise ValueError(f"{next(iter(values))} must be a vector, not of shape {arrays[0].shape}")
    return [cast(x, namespace(x).float64) for x in arrays]


def log_sum_exp(x: Any) -> float:
    """``log(sum(exp(x)))`` of a vector, with no overflow.

    Parameters
    ----------
    x : array of shape (n,)

    Examples
    --------
    >>> round(psd.theory.log_sum_exp([1000, 1000]), 4)
    1000.6931
    """
    return float(_gibbs.log_sum_exp(*_vectors(x=x)))


def lse_smoothness(p: float = math.inf) -> float:
    """The smoothness of log-sum-exp in the p-norm, ``4 ** (-1 / p)``, for two or more entries.

    The curvature along ``d`` is the variance of its entries under the softmax. That is largest when
    two entries of opposite sign share all the weight, so no smaller constant holds everywhere.

    Parameters
    ----------
    p : float, at least 1
        The order of the norm. Infinity is the max norm.

    Examples
    --------
    >>> psd.theory.lse_smoothness(2), psd.theory.lse_smoothness(np.inf)
    (0.5, 1.0)
    """
    return 4 ** (-1 / _order(p))


def lse_bound(x: Any, y: Any, p: float = math.inf) -> float:
    """The upper bound on ``log_sum_exp(y)`` from the value and gradient at ``x`` (equation 11).

    Parameters
    ----------
    x, y : arrays of shape (n,)
    p : float, at least 1
        The order of the norm of ``y - x``.

    Examples
    --------
    >>> x, y = np.zeros(100), np.resize([1, -1], 100)
    >>> bounds = psd.theory.lse_bound(x, y), psd.theory.lse_bound(x, y, p=2)
    >>> np.round([psd.theory.log_sum_exp(y), *bounds], 2)
    array([ 5.04,  5.11, 29.61])
    """
    x, y = _vectors(x=x, y=y)
    value = log_sum_exp(x)
    return majorization(value, namespace(x).exp(x - value), y - x, lse_smoothness(p), p)


def composite_majorization(
    g_bound: float, alpha: Any, new_alpha: Any, p: float = math.inf
) -> float:
    """Equation 9: an upper bound on ``g(θ') + log_sum_exp(α(θ'))``.

    Parameters
    ----------
    g_bound : float
        An upper bound on ``g(θ')``, such as a `majorization`, or the tangent of a concave ``g``.
    alpha, new_alpha : arrays of shape (n,)
        ``α(θ)`` and ``α(θ')``.
    p : float, at least 1
        The order of the norm of their difference.

    Examples
    --------
    >>> round(psd.theory.composite_majorization(-1, [0, 0], [1, -1]), 4)
    0.1931
    """
    alpha, new_alpha = _vectors(alpha=alpha, new_alpha=new_alpha)
    return real("g_bound", g_bound) + lse_bound(alpha, new_alpha, p)


def lse_smoothness_floor(n: int) -> float:
    """Equation 13: a lower bound, of order ``1 / log(n)``, on the smoothness in the 2-norm.

    It is the least constant for which `lse_bound` holds from ``(log n, 0, ..., 0)`` to 0.

    Parameters
    ----------
    n : int, at least 2
        The number of entries.

    Examples
    --------
    >>> round(psd.theory.lse_smoothness_floor(1000), 4)
    0.1158
    """
    n = _checks.count("n", n, minimum=2)
    share, distance = n / (2 * n - 1), math.log(n)
    return 2 * (math.log(share) / distance**2 + share / distance)


class Gap(NamedTuple):
    """The expected size of ``L ‖α‖²`` in `lse_bound`, for a random change ``α``.

    Attributes
    ----------
    max_norm : float
        An upper bound in the max norm, ``2 log(2n) + 2``.
    euclidean : float
        Its value in the 2-norm, ``n / 2``.
    euclidean_floor : float
        The theorem's lower bound on that, from `lse_smoothness_floor`.
    """

    max_norm: float
    euclidean: float
    euclidean_floor: float

    @property
    def ratio(self) -> float:
        """How many times larger the term is in the 2-norm, at least."""
        return self.euclidean / self.max_norm


def lse_gap(n: int) -> Gap:
    """Theorem A.1: the max norm's bound loosens as ``log n``, and the 2-norm's almost as ``n``.

    The ``n`` entries of the change have mean 0, variance 1, and tails no heavier than
    ``2 exp(-t² / 2)``, as normal entries and random signs do. They may depend on each other.

    Parameters
    ----------
    n : int, at least 2
        The number of entries.

    Examples
    --------
    >>> [round(psd.theory.lse_gap(n).ratio, 1) for n in (10, 1000, 100_000)]
    [0.6, 29.1, 1893.1]
    """
    floor = lse_smoothness_floor(n)
    # The integral over s of the union bound, min(1, 2 n exp(-s / 2)), on P(max α² > s).
    largest_square = 2 * math.log(2 * n) + 2
    return Gap(lse_smoothness() * largest_square, lse_smoothness(2) * n, floor * n)
