"""Early stopping: which report of a run was the best, and how long ago that was."""

import bisect
import math
import statistics
from collections.abc import Mapping, Sequence

from .._tree import Leaves
from ._run import Best
from ._validation import Validation

History = Mapping[str, Sequence[float]]


def reported_loss(scores: Mapping[str, float]) -> float:
    """The entry of a report by which it is compared with the others."""
    loss = scores.get("validation_loss", scores.get("validation_score"))
    if loss is None:
        raise ValueError('patience= needs validation to give a number, or a dict with a "loss"')
    return loss


def reports_since(best: Best | None, history: History) -> int:
    """How many reports have followed the best one. All of them, if none had a finite loss."""
    steps = history.get("step", ())
    return len(steps) - (bisect.bisect(steps, best.state.step) if best else 0)


def require_loss(validation: Validation, start: Leaves, history: History) -> None:
    """Refuse a run with no finite loss, or with a bare score that learning raises.

    Overfitting raises a true loss too, but only after some report has improved on the start.
    """
    scores, losses = history.get("validation_score", ()), history["loss"]
    if not any(loss < math.inf for loss in history.get("validation_loss", scores)):
        raise ValueError("patience= found no best report: no validation loss was finite")
    if not (scores and statistics.median(scores) > scores[0] and losses[-1] < losses[0]):
        return
    if (first := reported_loss(validation(start, math.inf))) < min(scores):
        raise ValueError(
            "patience= needs a loss, where lower is better, but learning raised validation's "
            f"number from {first:.4g} to {scores[-1]:.4g}. For an accuracy or a likelihood, return "
            'minus its value. If it is a loss, return {"loss": value}'
        )
