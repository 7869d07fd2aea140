"""The scores that ``validation=`` adds to the history."""

import functools
import inspect
import time
from collections.abc import Mapping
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
