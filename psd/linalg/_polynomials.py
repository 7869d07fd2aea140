"""Odd quintics that push singular values towards 1, applied through the Gram matrix."""

import functools
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from .. import _kernels
from .._backend import Array

# (a, b, c) stands for a s + b s^3 + c s^5.
Quintic: TypeAlias = tuple[float, float, float]

# Flat to second order at 1, so it cubes a small error.
TAYLOR: Quintic = (15 / 8, -10 / 8, 3 / 8)


def _minimax(low: float, high: float) -> tuple[Quintic, float]:
    """The odd quintic nearest to 1 on ``[low, high]`` and its error, by Remez's exchange."""
    if high - low < 1e-3:
        return TAYLOR, 2.6 * max(1 - low, high - 1) ** 3
    points = np.linspace(low, high, 4)
    for _ in range(12):
        system = np.stack([points, points**3, points**5, [1, -1, 1, -1]], axis=1)
        a, b, c, error = np.linalg.solve(system, np.ones(4)).tolist()
        points[1:3] = np.sqrt(np.sort(np.roots([5 * c, 3 * b, a]).real))
    return (a, b, c), abs(error)


@functools.lru_cache(maxsize=256)
def minimax_quintics(low: float, steps: int) -> tuple[tuple[Quintic, float], ...]:
    """The best quintic for each step, from ``[low, 1]``, with the distance from 1 that it leaves.

    This is Polar Express (Amsel et al. 2025). Each is fitted a little past the top of its range,
    where a quintic is steep and would blow up a rounding error.
    """
    high, fitted = 1.0, []
    for _ in range(steps):
        quintic, error = _minimax(low, high + 0.003 * (high - low))
        fitted.append((quintic, error))
        low, high = 1 - error, 1 + error
    return tuple(fitted)


def commuting_product(left: Array, right: Array | _kernels.Factor) -> Array:
    """The product of two polynomials in one symmetric matrix, at half the cost."""
    return _kernels.matmul(left, right, symmetric=True)


def multiplier(gram: Array, quintic: Quintic) -> Array:
    """``M`` such that ``X @ M`` is the quintic of ``X``, given ``X.T @ X``."""
    a, b, c = quintic
    return _kernels.combine(a, b, gram, c, commuting_product(gram, gram))


def advance(gram: Array, total: Array | None, step: Array) -> tuple[Array, Array]:
    """The Gram matrix and the product of all multipliers, after one more multiplier."""
    factor = _kernels.factor(step)
    gram = commuting_product(commuting_product(gram, factor), factor)
    return gram, step if total is None else commuting_product(total, factor)


def composed_multiplier(gram: Array, quintics: Iterable[Quintic]) -> Array:
    """The `multiplier` of several quintics in turn."""
    *early, last = quintics
    total = None
    for quintic in early:
        gram, total = advance(gram, total, multiplier(gram, quintic))
    step = multiplier(gram, last)
    return step if total is None else commuting_product(total, step)
