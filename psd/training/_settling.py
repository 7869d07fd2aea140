"""Noticing that a run of the default length has ended far from a minimum.

The history cannot tell: a schedule that falls to 0 flattens any curve, and an RBM has no loss. The
evidence is the way that the parameters went in the second half of the run, and for a user's own
problem, what a few steps of L-BFGS can still gain.
"""

import math
import statistics
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _tree
from .._backend import Array, cast, detached, namespace
from .._tree import Leaves, Tree
from ..models import Model
from ..models._trust_region import TrustRegion
from ..optim import _lbfgs
from ..optim._automatic import Automatic, AutomaticState, Layout
from ..optim._lbfgs import Objective, Point
from ..optim._stepping import is_built_in
from ._loop import Loop
from ._progress import Progress
from ._run import RunState

# A run is unsettled if its parameters have at least this share of their norm still to go.
_TOLERANCE = 0.01
# A better point must also save this share of the loss.
_GAIN = 0.02
# Slopes and gains are averaged over so many batches, and count when they are so many errors from 0.
_BATCHES, _STANDARD_ERRORS = 8, 4
# A search's steps, times the batches in each.
_SEARCH_WORK = 120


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


def _clear_fall(changes: Sequence[float]) -> float:
    """Their mean, or 0 unless it is clearly negative."""
    mean, error = float(np.mean(changes)), float(np.std(changes)) / math.sqrt(_BATCHES - 1)
    return mean if mean < -_STANDARD_ERRORS * error else 0.0


def _slope(loop: Loop, params: Leaves, state: RunState, way: Leaves) -> float:
    """The loss's slope along ``way``, or 0 unless it is clearly downhill."""
    try:
        states = (state._replace(step=state.step + i) for i in range(_BATCHES))
        return _clear_fall(
            [_dot(loop.gradient(_plus(params, 0, way), at)[1], way) for at in states]
        )
    # The point may lie outside the function's domain.
    except Exception:
        return 0.0


def _objective(loop: Loop, layout: Layout, state: RunState, step: int) -> Objective:
    """That of a step's batch and noise, weighted by its rows."""
    weight = loop.batches.size_at(step) / loop.batches.size

    def objective(params: Tree) -> tuple[Any, Tree]:
        leaves = _tree.flatten("params", params)
        loss, grads, _ = loop.gradient(leaves, state._replace(step=step))
        return loss, dict.fromkeys(leaves) | grads

    def weighted(x: Array) -> tuple[float, Array]:
        loss, gradient = layout.on_vectors(objective)(x)
        return weight * loss, weight * gradient

    return weighted


def _searched(batches: Sequence[Objective], x: Array, is_free: Array) -> Array:
    """The point after a few steps of L-BFGS on the sum of some batches."""

    def objective(x: Array) -> tuple[float, Array]:
        losses, gradients = zip(*(batch(x) for batch in batches), strict=True)
        return sum(losses), sum(gradients[1:], gradients[0]) * is_free

    here, memory = Point(x, *objective(x)), None
    for _ in range(_SEARCH_WORK // len(batches)):
        if not (found := _lbfgs.step(objective, here, memory, is_free)):
            break
        here, memory = found
    return here.x


def _is_much_better(batches: Sequence[Objective], new: Array, old: Array) -> bool:
    if not float((new - old) @ (new - old)) > _TOLERANCE**2 * float(old @ old):
        return False
    losses = [batch(old)[0] for batch in batches]
    changes = [batch(new)[0] - loss for batch, loss in zip(batches, losses, strict=True)]
    return _clear_fall(changes) < -_GAIN * abs(statistics.fmean(losses))


def _seeks_minimum(model: Model, optimizer: Any, params: Leaves) -> bool:
    """Whether the run is meant to reach the minimum of its loss.

    A network need not, and a constraint or weight decay holds a run away from it.
    """
    is_plain = type(model).after_step is Model.after_step
    is_plain &= type(model).default_optimizer is Model.default_optimizer
    if not is_plain or sum(x.ndim > 1 for x in params.values()) > 1:
        return False
    if not is_built_in(optimizer):
        return isinstance(optimizer, Automatic)
    return not any(group.rule.weight_decay for group in optimizer._plan(params).groups)


def _can_gain(loop: Loop, progress: Progress, is_searching: bool) -> bool:
    """Whether the loss is clearly above its minimum, as in a valley too narrow for the steps."""
    end, state = progress.sound
    layout = Layout(end, is_diagonal=True)
    # From the start of an epoch, so that a small table is searched whole.
    first = state.step - state.step % (per_epoch := loop.batches.per_epoch)
    steps = range(first, first + min(per_epoch, _BATCHES) + _BATCHES)
    batches = [_objective(loop, layout, state, step) for step in steps]
    x, judges = layout.pack(end), batches[-_BATCHES:]
    if is_searching:
        # A fresh search cannot match one that is under way, so that one's own gain counts.
        return _is_much_better(judges, x, layout.pack(progress.waypoints[1]))
    # What has never moved may be frozen.
    is_free = cast(x != layout.pack(progress.start), x.dtype)
    return _is_much_better(judges, _searched(batches[:-_BATCHES], x, is_free), x)


def _is_unsettled(loop: Loop, progress: Progress, optimizer: Any) -> bool:
    (quarter, half), (end, state) = progress.waypoints, progress.sound
    way = _plus(end, -1, half)
    travel, size = _norm(way), _norm(end)
    rounding = 10 * size * max(float(namespace(x).finfo(x.dtype).eps) for x in end.values())
    if not math.isfinite(size):
        return True
    is_searching = isinstance(state.optimizer, AutomaticState) and bool(state.optimizer.memory)
    if _seeks_minimum(loop.model, optimizer, end) and _can_gain(loop, progress, is_searching):
        return True
    # L-BFGS leaves no slope along its own way.
    if is_searching:
        return False
    # A run that has come to rest may do so on a slope, held by a constraint or by weight decay.
    # An RBM's priors hold it on one too, while its chains' noise keeps it from resting.
    rests = travel <= rounding + _norm(_plus(half, -1, quarter)) / 10
    if rests or isinstance(optimizer, TrustRegion):
        return False
    ahead = _plus(end, max(2, _TOLERANCE * size / travel), way)
    slope_ahead = _slope(loop, ahead, state, way)
    return slope_ahead < 0 and slope_ahead < _slope(loop, end, state, way) / 4


def warn_if_unsettled(loop: Loop, progress: Progress, optimizer: Any) -> None:
    """Warn if the loss falls steeply on along the run's way, or a short search lowers it much.

    A run that was resumed late, or ended early, is not judged.
    """
    if progress.step < loop.last_step or len(progress.waypoints) < 2:
        return
    with np.errstate(all="ignore"):
        is_unsettled = _is_unsettled(loop, progress, optimizer)
    if is_unsettled:
        warnings.warn(
            f"the run is far from settled after its default {progress.step - progress.first_step} "
            "steps: its loss can still fall. Give more steps= or epochs=, larger batches, or a "
            "larger step size if you chose the optimizer. If that does not help, check that the "
            "loss has a minimum, and rescale the problem",
            ConvergenceWarning,
            stacklevel=4,
        )
