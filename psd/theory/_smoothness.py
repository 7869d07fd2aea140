"""Measuring a function's smoothness from its gradient, to see which geometry suits it."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .. import _checks, _keys, _tree
from .._backend import Array, asarray_like, cast, namespace
from .._keys import Rng
from .._tree import Leaves, Tree
from ..linalg._exact import _order
from ..models._model import finite_leaves
from ._arguments import finite, positive
from ._norms import dual_norm, norm, steepest_direction

Gradient = Callable[[Tree], Tree]
# Outside the 2-norm the iteration has local maxima, so it starts more than once.
_STARTS = 3
_TOLERANCE = 1e-6


def _on_leaves(gradient: Gradient, params: Tree) -> tuple[Gradient, Leaves]:
    """The gradient as a checked function of named arrays, and the parameters in float64."""
    if not callable(gradient):
        raise TypeError(f"gradient must be a function of the parameters, not {gradient!r}")

    def checked(leaves: Leaves) -> Leaves:
        grads = _tree.flatten_gradients(gradient(_tree.unflatten(params, leaves)), leaves)
        # Copies, in case the function returns the same buffer every time.
        return {name: finite(f"grads[{name!r}]", g) * 1 for name, g in grads.items()}

    leaves = finite_leaves(params)
    return checked, {name: cast(x, namespace(x).float64) for name, x in leaves.items()}


def _operator_norm(product: Callable[[Array], Array], start: Array, p: float, steps: int) -> float:
    """The power method in any norm. For a symmetric operator its estimates only rise."""
    direction, best = steepest_direction(start, p), 0.0
    for _ in range(steps):
        image = product(direction / norm(direction, p))
        previous, best = best, max(best, dual_norm(image, p))
        if best <= previous * (1 + _TOLERANCE):
            break
        direction = steepest_direction(image, p)
    return best


def _estimates(
    gradient: Gradient, leaves: Leaves, p: float, radius: float, steps: int, rng: Rng
) -> dict[str, float]:
    """`local_smoothness` by name."""
    p, radius, steps = _order(p), positive("radius", radius), _checks.count("steps", steps)
    generator, estimates = np.random.default_rng(_keys.key_of(rng)), {}

    def hessian_times(name: str, direction: Array) -> Array:
        x = leaves[name]
        step = radius * max(norm(x, 2), 1.0) / norm(direction, 2)
        ahead, behind = (gradient(leaves | {name: x + s * direction}) for s in (step, -step))
        return (ahead[name] - behind[name]) / (2 * step)

    for name, x in leaves.items():
        product = functools.partial(hessian_times, name)
        noise = (generator.standard_normal(x.shape) for _ in range(1 if p == 2 else _STARTS))
        estimates[name] = max(_operator_norm(product, asarray_like(n, x), p, steps) for n in noise)
    return estimates


def local_smoothness(
    gradient: Gradient,
    params: Tree,
    p: float = math.inf,
    *,
    radius: float = 1e-3,
    steps: int = 50,
    rng: Rng = 0,
) -> Tree:
    """Estimate each parameter's smoothness near a point, with the others held still.

    That is the largest ``dual_norm(H d) / norm(d)``, for the parameter's block ``H`` of the
    Hessian. The power method approaches it from below, and unless ``p`` is 2 may stop short.

    Parameters
    ----------
    gradient : function
        From parameters, in float64, to their gradients. Fix its batch and its random numbers.
    params : array, or nested dicts, lists and tuples of arrays
    p : float, at least 1
        Infinity is the spectral norm (for vectors, the max norm), and 2 the Frobenius norm.
    radius : float
        How far to probe, as a fraction of the parameter's Frobenius norm, or of 1 if that is more.
    steps : int
        The most iterations from one start, of two gradients each. There are three starts for each
        parameter, or one if ``p`` is 2.
    rng : int, numpy.random.Generator or None

    Returns
    -------
    tree of floats
        In the structure of ``params``.

    Examples
    --------
    >>> w = np.ones((3, 5))
    >>> [round(psd.theory.local_smoothness(lambda w: 2 * w, w, p), 6) for p in (2, np.inf)]
    [2.0, 6.0]
    """
    return _tree.unflatten(params, _estimates(*_on_leaves(gradient, params), p, radius, steps, rng))


class Comparison(NamedTuple):
    """One parameter in both geometries.

    Attributes
    ----------
    frobenius, spectral : float
        The `local_smoothness` in each norm. For a vector they are the 2-norm and the max norm.
    advantage : float
        The `guaranteed_decrease` of the best spectral step over that of the best gradient step.
        Above 1 favours spectral descent. NaN where there is no gradient or no curvature.
    """

    frobenius: float
    spectral: float
    advantage: float


def compare_geometries(
    gradient: Gradient, params: Tree, *, radius: float = 1e-3, steps: int = 50, rng: Rng = 0
) -> Tree:
    """Whether spectral descent promises more than gradient descent at this point.

    Parameters
    ----------
    gradient : function
        From parameters, in float64, to their gradients. Fix its batch and its random numbers.
    params : array, or nested dicts, lists and tuples of arrays
    radius, steps, rng
        As for `local_smoothness`.

    Returns
    -------
    tree of Comparison
        In the structure of ``params``.

    Examples
    --------
    One entry curves far more than the rest, and holds gradient descent back:

    >>> curvature = np.diag([99.0, 0, 0, 0]) + 1
    >>> result = psd.theory.compare_geometries(lambda w: curvature * w, np.eye(4) / curvature)
    >>> np.round(result, 1)
    array([100. , 103. ,   3.9])
    """
    (checked, leaves), results = _on_leaves(gradient, params), {}
    both = [_estimates(checked, leaves, p, radius, steps, rng) for p in (2, math.inf)]
    for name, g in checked(leaves).items():
        frobenius, spectral, length = both[0][name], both[1][name], norm(g, 2)
        is_defined = min(frobenius, spectral, length) > 0
        ratio = (dual_norm(g) / length) ** 2 * frobenius / spectral if is_defined else math.nan
        results[name] = Comparison(frobenius, spectral, ratio)
    return _tree.unflatten(params, results)
