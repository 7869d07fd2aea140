"""Noticing that a run of the default length has ended far from a minimum.

The loss cannot tell: a schedule that falls to 0 flattens any curve, and an RBM has none. The
evidence is the way that the parameters went in the second half of the run.
"""

import math
import statistics
import warnings

import numpy as np

from .._backend import detached, namespace
from .._tree import Leaves
from ..optim._automatic import AutomaticState
from ._loop import Loop
from ._progress import Progress
from ._run import RunState

# A run is unsettled if its parameters have at least this share of their norm still to go.
_TOLERANCE = 0.01
# Slopes are averaged over so many batches, and count when they are so many errors below 0.
_BATCHES, _STANDARD_ERRORS = 8, 4


class ConvergenceWarning(UserWarning):
    """A run whose length `psd.fit` chose has ended far from a minimum."""


def _dot(one: Leaves, other: Leaves) -> float:
    pairs = ((detached(x), other[name]) for name, x in one.items())
    return sum(float(namespace(x).sum(x * detached(y))) for x, y in pairs)


def _norm(arrays: Leaves) -> float:
    return math.sqrt(_dot(arrays, arrays))


def _plus(one: Leaves, factor: float, other: Leaves) -> Leaves:
    """New arrays, since a tensor that has been in a graph would add up its gradients."""
    sums = {name: detached(x) + factor * detached(other[name]) for name, x in one.items()}
    return {name: namespace(x).asarray(x) for name, x in sums.items()}


def _slope(loop: Loop, params: Leaves, state: RunState, way: Leaves) -> float:
    """The loss's slope along ``way``, or 0 unless it is clearly downhill."""
    try:
        states = (state._replace(step=state.step + i) for i in range(_BATCHES))
        slopes = [_dot(loop.gradient(_plus(params, 0, way), at)[1], way) for at in states]
        mean, error = statistics.fmean(slopes), float(np.std(slopes)) / math.sqrt(_BATCHES - 1)
    # The point may lie outside the function's domain.
    except Exception:
        return 0.0
    return mean if mean < -_STANDARD_ERRORS * error else 0.0


def _is_unsettled(loop: Loop, progress: Progress) -> bool:
    (quarter, half), (end, state) = progress.waypoints, progress.sound
    way = _plus(end, -1, half)
    travel, size = _norm(way), _norm(end)
    rounding = 10 * size * max(float(namespace(x).finfo(x.dtype).eps) for x in end.values())
    if not math.isfinite(size):
        return True
    # A run that has come to rest may do so on a slope, held by a constraint or by weight decay.
    if travel <= rounding + _norm(_plus(half, -1, quarter)) / 10:
        return False
    if isinstance(state.optimizer, AutomaticState) and state.optimizer.memory:
        # L-BFGS leaves no slope along its own way, but would have handed over at a minimum.
        # A network's matrices never come to rest, and need not.
        return travel > _TOLERANCE * size and all(x.ndim < 2 for x in end.values())
    ahead = _plus(end, max(2, _TOLERANCE * size / travel), way)
    slope_ahead = _slope(loop, ahead, state, way)
    return slope_ahead < 0 and slope_ahead < _slope(loop, end, state, way) / 4


def warn_if_unsettled(loop: Loop, progress: Progress) -> None:
    """Warn if the run is still under way, and the loss falls steeply on along that way.

    It takes at most 16 gradients. A run that was resumed late, or ended early, is not judged.
    """
    if progress.step < loop.last_step or len(progress.waypoints) < 2:
        return
    with np.errstate(all="ignore"):
        is_unsettled = _is_unsettled(loop, progress)
    if is_unsettled:
        warnings.warn(
            f"the run is far from settled after its default {progress.step - progress.first_step} "
            "steps: its parameters are still moving downhill. Give more steps= or epochs=, or a "
            "larger step size if you chose the optimizer. If that does not help, check that the "
            "loss has a minimum, and rescale the problem",
            ConvergenceWarning,
            stacklevel=4,
        )
