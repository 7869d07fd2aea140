"""How large a function's parameters are, so that the default steps are in proportion.

The start alone cannot tell: 1e-4 may be a good guess, or noise that only breaks a symmetry. So a
first step is tried, and what that does to the loss decides between the start's size and 1.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import _kernels
from .._backend import Array, detached, namespace, to_numpy
from .._tree import Leaves
from ..models import Model

# A start is large above this, and small below so many steps.
_LARGE, _SMALL = 2.0, 4.0
# A step that multiplies the loss by more than this is too long.
_RISE = 2.0
_SAMPLED_ENTRIES = 4096


def _size(param: Array, step: float) -> float:
    """That of a start which is clearly small or mostly large, and 1 for any other, or zeros."""
    peak = float(_kernels.largest_magnitude(param))
    if peak <= _LARGE:
        return peak if 0 < peak < _SMALL * step else 1.0
    entries = to_numpy(param).flat[:: math.ceil(math.prod(param.shape) / _SAMPLED_ENTRIES)]
    median = float(np.quantile(np.abs(entries), 0.5, method="lower"))
    return median if median > _LARGE else 1.0


def _scale(size: float, step: float, before: float, after: float) -> float:
    """Between ``size`` and 1, from the losses around a step that suits the larger of the two."""
    least, most = sorted([size, 1.0])
    if after - before <= (_RISE - 1) * abs(before):
        return most
    # The distance to the minimum, if the loss were a square.
    distance = step * math.sqrt(abs(before) / (after - before)) if math.isfinite(after) else 0.0
    return min(max(distance, least), most)


def measured_scales(
    model: Model, params: Leaves, batch: tuple[Array, ...], key: int, steps: Mapping[str, float]
) -> dict[str, float]:
    """The scales that are not 1. ``steps`` are how far an entry moves at a scale of 1."""
    sizes = {name: size for name, p in params.items() if (size := _size(p, steps[name])) != 1}
    if not sizes:
        return {}

    def evaluate(point: Leaves) -> Any:
        # A tensor that has been in a graph would add this gradient to its last one.
        return model._gradient({name: detached(p) for name, p in point.items()}, batch, key, None)

    def loss_after(name: str, step: float) -> float:
        xp = namespace(params[name])
        moved = xp.asarray(detached(params[name]) - step * signs[name])
        try:
            return float(evaluate(params | {name: moved})[0])
        # The step may leave the function's domain. Training will meet any other fault again.
        except Exception:
            return math.inf

    with np.errstate(all="ignore"):
        loss, grads, _ = evaluate(params)
        signs = {name: namespace(grads[name]).sign(grads[name]) for name in sizes if name in grads}
        before, scales = float(loss), {}
        for name in signs if math.isfinite(before) else ():
            step = steps[name] * max(sizes[name], 1.0)
            scales[name] = _scale(sizes[name], step, before, loss_after(name, step))
    return {name: scale for name, scale in scales.items() if scale != 1}
