"""The scores that ``validation=`` adds to the history, and which of them is a loss."""

import functools
import inspect
import time
from collections.abc import Callable, Mapping
from typing import Any

from .. import _tree
from .._backend import Array
from .._tree import Leaves, Tree
from ..models import Model

# Slow scores may take this multiple of the training time, which is a third of the whole.
_TIME_SHARE = 0.5
# A score this quick is in every report, whatever the clock says.
_LEAST_SECONDS = 1e-3


@functools.cache
def _takes_seconds(kind: type[Model]) -> bool:
    return "seconds" in inspect.signature(kind.scores).parameters


def scores_within(
    model: Any, params: Tree, data: tuple[Array, ...], seconds: float
) -> Mapping[str, Any]:
    """`Model.scores`, with a limit on its time if it takes one."""
    kind: type = type(model)
    scores = model.scores(params, data, **{"seconds": seconds} if _takes_seconds(kind) else {})
    if not isinstance(scores, Mapping):
        raise TypeError(f'scores must return a dict, such as {{"loss": 0.5}}, not {scores!r}')
    return scores


def checked_validation(model: Model, given: Any) -> Any:
    """A function or None as it is, and data as a tuple that the model has checked."""
    if given is None or callable(given):
        return given
    try:
        return model.check_data(given if isinstance(given, tuple) else (given,))
    except (TypeError, ValueError) as error:
        raise type(error)(f"validation: {error}") from None


def reported_loss(scores: Mapping[str, Any]) -> Any:
    """The entry of a report, or the column of a history, by which runs and reports are compared."""
    if (loss := scores.get("validation_loss", scores.get("validation_score"))) is None:
        raise ValueError('validation must return a number, or a dict with a "loss"')
    return loss


def require_loss(score: Callable[[Leaves], float], start: Leaves, end: Leaves) -> None:
    """Refuse a score that learning has raised from ``start`` to ``end``: the worst would win.

    Overfitting raises a true loss too. But that still falls over the first part of the way.
    """

    def score_at(share: float) -> float:
        return score({name: x + share * (end[name] - x) for name, x in start.items()})

    try:
        rises = (first := score(start)) < (last := score(end)) and score_at(-0.2) < score_at(0.2)
    # A point may lie outside the function's domain.
    except Exception:
        return
    if rises:
        raise ValueError(
            "validation must return a loss, where lower is better, but learning raised it from "
            f"{first:.4g} to {last:.4g}. For an accuracy or a likelihood, return minus its value. "
            'If it is a loss, return {"loss": value}'
        )


class Validation:
    """Scores parameters, in the structure of ``tree``, on held-out data or by a user's function."""

    def __init__(self, model: Model, given: Any, tree: Tree) -> None:
        self._model, self._given, self._tree, self._spent = model, given, tree, 0.0
        self.is_given = given is not None

    def __call__(self, params: Leaves, training_seconds: float) -> dict[str, float]:
        """The history's entries. Slow scores are left out while they have had their time."""
        if self._given is None:
            return {}
        tree, began = _tree.unflatten(self._tree, params), time.perf_counter()
        if callable(self._given):
            result = self._given(tree)
            scores = result if isinstance(result, Mapping) else {"score": result}
        else:
            seconds = max(_TIME_SHARE * training_seconds - self._spent, _LEAST_SECONDS)
            scores = scores_within(self._model, tree, self._given, seconds)
        self._spent += time.perf_counter() - began
        return {f"validation_{name}": float(score) for name, score in scores.items()}
