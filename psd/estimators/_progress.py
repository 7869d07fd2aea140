"""The record of a perceptron's training, and scikit-learn's rule for when it has stalled."""

import math
from collections.abc import Callable
from typing import Any

from .._tree import Leaves
from ._inputs import is_auto

_USUAL_TOLERANCE = 1e-4


class Progress:
    """Writes each iteration into the estimator's attributes, and holds the weights to keep."""

    def __init__(
        self,
        mlp: Any,
        layers: list[Leaves],
        validate: Callable[[list[Leaves]], float] | None,
        loss_unit: float,
    ) -> None:
        self.mlp, self.layers, self.validate = mlp, layers, validate
        unit = 1.0 if validate else loss_unit
        self.tolerance = _USUAL_TOLERANCE * unit if is_auto(mlp.tol) else mlp.tol
        # A warm start may bring other data, so the old records are not the ones to beat.
        self.best, self.stalled, mlp.n_iter_ = -math.inf, 0, 0
        mlp.validation_scores_ = list(mlp.validation_scores_ or ()) if validate else None
        mlp.best_loss_ = mlp.best_validation_score_ = None

    @property
    def has_stalled(self) -> bool:
        """Whether more than ``n_iter_no_change`` iterations in a row have gained under ``tol``."""
        return self.stalled > self.mlp.n_iter_no_change

    def note(self, layers: list[Leaves], loss: float, rows: int) -> None:
        """Record an iteration over this many rows."""
        mlp = self.mlp
        mlp.n_iter_, mlp.t_, mlp.loss_ = mlp.n_iter_ + 1, mlp.t_ + rows, loss
        mlp.loss_curve_.append(loss)
        self.say(f"Iteration {mlp.n_iter_}, loss = {loss:.8f}")
        score = self.validate(layers) if self.validate else -loss
        self.stalled = self.stalled + 1 if score < self.best + self.tolerance else 0
        # A small validation set has many ties, and the later weights have learnt more.
        if score >= self.best or not self.validate:
            self.layers = layers
        self.best = max(self.best, score)
        if self.validate:
            mlp.validation_scores_.append(score)
            mlp.best_validation_score_ = self.best
            self.say(f"Validation score: {score:f}")
        else:
            mlp.best_loss_ = -self.best

    def say(self, line: str) -> None:
        """Print, if the estimator is verbose."""
        if self.mlp.verbose:
            print(line)

    def say_stalled(self, consequence: str) -> None:
        """Explain what a stall leads to."""
        measure = "Validation score" if self.validate else "Training loss"
        self.say(
            f"{measure} did not improve more than tol={self.tolerance:f} for "
            f"{self.mlp.n_iter_no_change} consecutive epochs. {consequence}"
        )
