"""Checking a hand-written gradient against finite differences."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _checks, _kernels, _keys, _tree
from .._backend import Array, asarray_like, cast, namespace
from .._keys import Rng
from .._tree import Leaves, Tree
from ..models import Model
from ..models._model import checked_gradient
from ._function import as_model
from ._setup import starting_params

_DIRECTIONS = 4
# A short step is less likely to cross a kink, and a long one suffers less from rounding.
_STEPS = (1e-6, 1e-8, 1e-4)
_OFFSETS = (1, -1, 2, -2)
_JITTER = 0.01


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
        Without ``params`` it is the model's own start, with a little noise in place of its zeros.
        A gradient of None counts as zeros.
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
    TypeError
        If the loss is not float64 although the parameters are.

    Examples
    --------
    >>> def cubic(w, batch, rng):
    ...     return (w**3).sum(), 2 * w**2
    >>> psd.check_grad(cubic, params=np.array([1.0, 2.0]))
    Traceback (most recent call last):
    AssertionError: the gradient disagrees with finite differences: 'params' by 0.33
    """
    model, key = as_model(model), _keys.key_of(rng)
    data, generator = model.check_data(data), np.random.default_rng(key)
    tolerance = math.inf if tolerance == math.inf else _checks.number("tolerance", tolerance)
    tree = model.check_params(starting_params(model, params, data, key))
    leaves = _tree.flatten("params", tree)
    xp = namespace(next(iter(leaves.values())))
    leaves = {name: cast(leaf, xp.float64) for name, leaf in leaves.items()}

    def noise(like: Array) -> Array:
        return asarray_like(generator.standard_normal(like.shape), like)

    def gradient(point: Leaves) -> Any:
        result = model.batch_gradient(_tree.unflatten(tree, point), data, None, key)
        return checked_gradient(result, point, tree)

    if params is None:
        # Zero biases put ReLUs on their kinks, and a zero factor would hide a mistake.
        leaves = {name: xp.where(p == 0, _JITTER * noise(p), p) for name, p in leaves.items()}
    loss, grads, _ = gradient(leaves)
    if loss is None:
        raise TypeError(f"{type(model).__name__} estimates its gradient by sampling, with no loss")
    if loss.dtype != namespace(loss).float64:
        raise TypeError(f"finite differences need a float64 loss, but the model's is {loss.dtype}")

    def along(name: str, step: float) -> tuple[float, list[float]]:
        """The change that the gradient claims for a random move, and the losses on the way."""
        leaf = leaves[name]
        move = step * max(float(_kernels.largest_magnitude(leaf)), 1.0) * noise(leaf)
        points = (leaves | {name: leaf + offset * move} for offset in _OFFSETS)
        losses = [gradient(point)[0] for point in points]
        return float(xp.sum(grads.get(name, 0.0) * move)), [*map(float, losses)]

    trained = [name for name in model.param_shapes() or leaves if name not in model.state_names]
    errors = dict.fromkeys(trained, math.inf)
    for name, step in itertools.product(errors, _STEPS):
        if errors[name] > tolerance or errors[name] == math.inf:
            with np.errstate(invalid="ignore"):
                claimed, losses = zip(*(along(name, step) for _ in range(_DIRECTIONS)), strict=True)
            errors[name] = min(errors[name], _error(np.array(claimed), np.array(losses), step))
    if wrong := [f"{name!r} by {error:.2g}" for name, error in errors.items() if error > tolerance]:
        raise AssertionError(f"the gradient disagrees with finite differences: {', '.join(wrong)}")
    return errors


def _error(claimed: Array, losses: Array, step: float) -> float:
    """The relative error of the claimed changes; infinite where the losses cannot tell."""
    if not (np.isfinite(claimed).all() and np.isfinite(losses).all()):
        return math.inf
    # Fourth order, so that curvature does not pass for a slope at a minimum.
    measured = (8 * (losses[:, 0] - losses[:, 1]) - (losses[:, 2] - losses[:, 3])) / 12
    size = max(np.abs(claimed).max(), np.abs(measured).max())
    rounding = 8 * np.finfo(float).eps * np.abs(losses).max()
    if size <= rounding:
        # Only slopes that the longest step cannot resolve pass for zero.
        return 0.0 if step == max(_STEPS) else math.inf
    miss = np.abs(claimed - measured).max() - rounding * step / max(_STEPS)
    return float(max(miss, 0) / size)
