"""How a model is judged on held-out data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._tree import Leaves
from ..datasets import binarize
from ..models import RBM
from ..models._partition import MAX_EXACT_UNITS

# Exact log Z sums this many terms at most: a fraction of a second, at every point of every curve.
_EXACT_TERMS = 2**27
_TEMPERATURES = 6000


class Score(NamedTuple):
    """A measure of parameters."""

    name: str
    unit: str
    sign: int  # 1 if higher is better, and -1 if lower is
    measure: Callable[[Leaves], float]
    note: str
    remark: Callable[[Leaves], str] = lambda params: ""  # on a run's final parameters


def choose_score(model: Any, x: np.ndarray, y: np.ndarray) -> Score:
    """The most telling score that is cheap enough for a curve."""
    if not isinstance(model, RBM):
        return Score("accuracy", "%", 1, lambda p: 100 * np.mean(model.predict(p, x) == y), "")
    # One draw whatever the seed, so that the scores of all runs can be compared.
    x, (small, large) = binarize(x, rng=0), sorted((model.n_visible, model.n_hidden))
    if 2**small * large <= _EXACT_TERMS:
        note = "The log-likelihood is exact, on rows binarized once; higher is better."
        return Score("log-likelihood", "nats", 1, lambda p: model.log_likelihood(p, x).value, note)
    final = (
        "the exact likelihood of the final model follows"
        if small <= MAX_EXACT_UNITS
        else "bounds on that, from a short annealing run each way, follow"
    )
    note = (
        f"The exact likelihood is too slow for a curve (2^{small} states), so the score is "
        "reconstruction\nerror on rows binarized once. Lower is better, but it need not rank "
        f"models as the likelihood does;\n{final} it."
    )

    def bounds(params: Leaves) -> str:
        estimate = model.log_likelihood(params, x, max_temperatures=_TEMPERATURES)
        if small <= MAX_EXACT_UNITS:
            return f"  log p {estimate.value:.2f}"
        return f"  log p {estimate.lower:.1f} to {estimate.upper:.1f}"

    return Score(
        "reconstruction error", "", -1, lambda p: model.reconstruction_error(p, x), note, bounds
    )
