"""Checking a hand-written gradient against finite differences."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _checks, _keys
from .._backend import asarray_like, cast, namespace
from .._keys import Rng
from .._tree import Tree
from ..models import Model
from ._objectives import as_model, starting_params

_DIRECTIONS = 4
# A short step is less likely to cross a kink, and a long one suffers less from rounding.
_STEPS = (1e-6, 1e-8, 1e-4)


def check_grad(
    model: Model | Callable[..., tuple[Any, Tree]],
    *data: Any,
    params: Tree = None,
    tolerance: float = 1e-5,
    rng: Rng = 0,
) -> dict[str, float]:
    """Compare a gradient with central differences along random directions, in float64.

    Parameters
    ----------
    model, *data, params
        As for `fit`. All of the data is one batch, and every call gets the same random numbers.
        Choose a point where the loss is smooth: a ReLU whose input is exactly 0 has no gradient.
    tolerance : float
        The largest relative error that passes.
    rng : int, numpy.random.Generator or None

    Returns
    -------
    dict
        Each parameter's relative error, beyond what the rounding of the loss explains.

    Raises
    ------
    AssertionError
        It names the parameters whose gradients are wrong.

    Examples
    --------
    >>> def cubic(w, batch, rng):
    ...     return (w**3).sum(), 2 * w**2
    >>> psd.check_grad(cubic, params=np.array([1.0, 2.0]))
    Traceback (most recent call last):
    AssertionError: the gradient disagrees with finite differences: 'params' by 0.33
    """
    model, key = as_model(model, params), _keys.key_of(rng)
    data, generator = model._checked_data(*data), np.random.default_rng(key)
    tolerance = math.inf if tolerance == math.inf else _checks.number("tolerance", tolerance)
    leaves = model._checked_params(starting_params(model, params, key, data))
    xp = namespace(next(iter(leaves.values())))
    leaves = {name: cast(leaf, xp.float64) for name, leaf in leaves.items()}
    loss, grads, _ = model._gradient(leaves, data, key, None)
    if loss is None:
        raise TypeError(f"{type(model).__name__} estimates its gradient by sampling, with no loss")

    def slope(name: str, direction: Any, step: float) -> float:
        ends = (leaves | {name: leaves[name] + sign * step * direction} for sign in (1, -1))
        losses: list[Any] = [model._gradient(end, data, key, None)[0] for end in ends]
        return (float(losses[0]) - float(losses[1])) / (2 * step)

    def error(name: str, step: float) -> float:
        leaf = leaves[name]
        directions = [
            asarray_like(generator.standard_normal(leaf.shape), leaf) for _ in range(_DIRECTIONS)
        ]
        claimed = np.array([float(xp.sum(grads[name] * direction)) for direction in directions])
        measured = np.array([slope(name, direction, step) for direction in directions])
        size = max(np.abs(claimed).max(), np.abs(measured).max())
        # Slopes that the loss cannot resolve at the longest step pass for zero.
        rounding = 8 * np.finfo(float).eps * abs(float(loss)) / max(_STEPS)
        miss = np.abs(claimed - measured).max()
        return float(np.maximum(miss - rounding, 0) / size) if size != 0 else 0.0

    errors = {}
    for name in leaves:
        errors[name] = math.inf
        for step in _STEPS:
            if errors[name] > tolerance or errors[name] == math.inf:
                errors[name] = float(np.fmin(errors[name], error(name, step)))
    if wrong := [f"{name!r} by {error:.2g}" for name, error in errors.items() if error > tolerance]:
        raise AssertionError(f"the gradient disagrees with finite differences: {', '.join(wrong)}")
    return errors
