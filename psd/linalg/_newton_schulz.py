"""Newton-Schulz iteration: an approximate polar factor from matrix products alone."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from .. import _checks, _kernels
from .._backend import Array, namespace
from .._foreign import any_library
from ._common import (
    checked_matrices,
    each_matrix,
    normalized,
    representable,
    tall,
    times_on_short_side,
)

# (a, b, c) stands for a s + b s^3 + c s^5.
Quintic: TypeAlias = tuple[float, float, float]

POLYNOMIALS = ("minimax", "muon")
# From Jordan et al. (2024).
_MUON: Quintic = (3.4445, -4.7750, 2.0315)
# Flat to second order at 1, so it cubes a small error.
_TAYLOR: Quintic = (15 / 8, -10 / 8, 3 / 8)
# The minimax quintics cover singular values from this multiple of the Frobenius norm.
_LOWEST = 1e-3
# By then even the rounding noise of float64 has grown to 1.
_MAX_STEPS = 100


def checked_steps(steps: Any) -> int:
    """A number of steps that is of use."""
    if (steps := _checks.count("steps", steps)) > _MAX_STEPS:
        raise ValueError(f"steps must be at most {_MAX_STEPS}, not {steps}")
    return steps


def _minimax(low: float, high: float) -> tuple[Quintic, float]:
    """The odd quintic nearest to 1 on ``[low, high]`` and its error, by Remez's exchange."""
    if high - low < 1e-3:
        return _TAYLOR, 2.6 * max(1 - low, high - 1) ** 3
    points = np.linspace(low, high, 4)
    for _ in range(12):
        system = np.stack([points, points**3, points**5, [1, -1, 1, -1]], axis=1)
        a, b, c, error = np.linalg.solve(system, np.ones(4)).tolist()
        points[1:3] = np.sqrt(np.sort(np.roots([5 * c, 3 * b, a]).real))
    return (a, b, c), abs(error)


@functools.cache
def quintics(polynomial: str, steps: int) -> tuple[Quintic, ...]:
    """The polynomial of each step. The minimax ones are Polar Express (Amsel et al. 2025)."""
    if polynomial == "muon":
        return (_MUON,) * steps
    low, high, fitted = _LOWEST, 1.0, []
    for _ in range(steps):
        # A little past the top, where a quintic is steep and would blow up a rounding error.
        quintic, error = _minimax(low, high + 0.003 * (high - low))
        fitted.append(quintic)
        low, high = 1 - error, 1 + error
    return tuple(fitted)


def _multiplier(gram: Array, polynomials: Sequence[Quintic]) -> Array:
    """``M`` such that ``X @ M`` is ``X`` after the polynomials, given ``X.T @ X``."""
    # Polynomials in one symmetric matrix commute, so their products are symmetric too.
    times = functools.partial(_kernels.matmul, symmetric=True)
    (a, b, c), *later = polynomials
    step = _kernels.combine(a, b, gram, c, times(gram, gram))
    if not later:
        return step
    return times(_multiplier(times(times(gram, step), step), later), step)


def iterate(matrix: Array, polynomials: Sequence[Quintic]) -> Array:
    """Apply the polynomials to the singular values of ``matrix / ‖matrix‖_F``, with no wait.

    It takes a stack of small matrices, and on a GPU any stack.
    """
    if _kernels.has_small_kernel(matrix):
        return _kernels.small_newton_schulz(matrix, polynomials)
    xp = namespace(matrix)
    tiny = float(xp.finfo(matrix.dtype).smallest_normal)
    peak = _kernels.largest_magnitude(matrix, matrix.shape[:-2])
    matrix = matrix / (peak + tiny)[..., None, None]
    gram = _kernels.gram(tall(matrix))
    # The trace is at least 1 by now, unless the matrix is zero or subnormal.
    scale = 1 / (xp.linalg.trace(gram) + tiny)[..., None, None]
    # Steps on the small Gram matrix are cheap, but they amplify its rounding errors, most of all
    # at the start. So it is rebuilt after two steps, and then after every three.
    multiplier = _multiplier(gram * scale, polynomials[:2]) * xp.sqrt(scale)
    matrix = times_on_short_side(matrix, multiplier)
    cuts = {*range(2, len(polynomials), 3), max(len(polynomials), 2)}
    if len(polynomials) > 5:
        # Near convergence, a last step of its own removes the rounding that the others left.
        cuts.add(len(polynomials) - 1)
    for first, last in itertools.pairwise(sorted(cuts)):
        multiplier = _multiplier(_kernels.gram(tall(matrix)), polynomials[first:last])
        matrix = times_on_short_side(matrix, multiplier)
    return matrix


@any_library
def newton_schulz(x: Any, steps: int = 5, *, polynomial: str = "minimax") -> Array:
    """Approximate `polar` by applying odd quintics to the singular values.

    Parameters
    ----------
    x : array of shape (..., m, n)
        Real and finite.
    steps : int
    polynomial : {"minimax", "muon"}
        The minimax quintics are refitted for each step (Amsel et al. 2025). They take singular
        values above ``1e-3 ‖x‖_F`` to within 0.12 of 1 in 5 steps, and to 1e-6 in 7. Muon's
        one quintic takes those above ``1.5e-3 ‖x‖_F`` to about 0.7 to 1.2, and never converges.

    Examples
    --------
    >>> np.diag(psd.newton_schulz(np.diag([30.0, -1.0]), steps=8)).round(6)
    array([ 1., -1.])
    """
    x, steps = checked_matrices(x), checked_steps(steps)
    polynomials = quintics(_checks.choice("polynomial", polynomial, POLYNOMIALS), steps)
    if 0 in x.shape:
        return namespace(x).zeros_like(x)
    if _kernels.has_small_kernel(x):
        return representable(_kernels.small_newton_schulz(x, polynomials), x)
    return each_matrix(lambda matrix: (iterate(normalized(matrix)[0], polynomials),), x)[0]
