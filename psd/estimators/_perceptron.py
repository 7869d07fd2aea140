"""What the classifier and the regressor share: from data to fitted attributes, and back."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from .._tree import Leaves
from ._inputs import Matrix, checked_weights, dense, undone_on_error, working_dtype
from ._objective import Objective, as_layers, logits
from ._plan import Plan
from ._progress import Progress
from ._scaling import Columns, Scaling, without_guesses
from ._settings import check_settings, hidden_sizes
from ._solvers import Descent, Memory, run_lbfgs


def is_stochastic(mlp: Any) -> bool:
    """Whether there is a ``partial_fit``."""
    if mlp.solver == "lbfgs":
        raise AttributeError("partial_fit needs a stochastic solver, and lbfgs is not one")
    return True


def _only(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weights, with 0 for all other rows."""
    kept = np.zeros_like(weights)
    kept[rows] = weights[rows]
    return kept


class Perceptron(BaseEstimator):
    """A multilayer perceptron, less the meaning of its targets."""

    loss_curve_: list[float]
    coefs_: list[np.ndarray]
    _memory: Memory | None
    _columns: tuple[Columns, Columns]

    def _targets(self, y: np.ndarray, is_new: bool, classes: Any, streams: bool) -> np.ndarray:
        """One column for each output. It also sets ``out_activation_``."""
        raise NotImplementedError

    def _validation_score(self, z: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
        raise NotImplementedError

    def _strata(self, targets: np.ndarray) -> np.ndarray | None:
        """What the validation rows should have a fair share of."""
        return None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train from fresh weights, or with ``warm_start`` from the last ones.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (rows, features)
        y : array of shape (rows,) or (rows, outputs)
        sample_weight : array of shape (rows,), or None
        """
        return self._fit(X, y, sample_weight, streams=False)

    def _fit(self, X: Any, y: Any, sample_weight: Any, streams: bool, classes: Any = None) -> Self:
        check_settings(self)
        if streams and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        is_new = not (hasattr(self, "coefs_") and (streams or self.warm_start))
        with undone_on_error(self):
            x, y = validate_data(self, X, y, accept_sparse="csr", multi_output=True, reset=is_new)
            weights = checked_weights(sample_weight, x.shape[0])
            targets = self._targets(dense(y), is_new, classes, streams)
            self._train(x, targets, weights, is_new, streams)
        return self

    def _train(
        self, x: Matrix, y: np.ndarray, weights: np.ndarray, is_new: bool, streams: bool
    ) -> None:
        sizes = [x.shape[1], *hidden_sizes(self), y.shape[1]]
        if is_new:
            self._forget(sizes)
        elif not streams:
            self.loss_curve_, self._memory = list(self.loss_curve_), None
        layers = self._fresh_layers(sizes, working_dtype(x)) if is_new else self._last_layers(sizes)
        rows, validate = self._split(x, y, weights)
        scaling = None
        if self.solver == "spectral":
            layers, scaling = self._scaled(layers, x, y, _only(rows, weights), is_new)
        progress = Progress(self, layers, validate, scaling.loss_unit if scaling else 1.0)
        plan = Plan(self, sizes, weights[rows], streams)
        objective = Objective(
            x, y, weights, self.activation, self.out_activation_, plan.alpha, scaling
        )
        if self.solver == "lbfgs":
            run_lbfgs(objective, rows, plan.epochs, progress)
        else:
            self._memory = Descent(objective, rows, plan, progress, self._random).run(self._memory)
        self.coefs_ = [own["weight"].T for own in progress.layers]
        self.intercepts_ = [own["bias"] for own in progress.layers]

    def _forget(self, sizes: list[int]) -> None:
        self.n_layers_, self.n_outputs_, self.t_ = len(sizes), sizes[-1], 0
        self.loss_curve_ = []
        self.validation_scores_ = None
        self._random = check_random_state(self.random_state)
        self._columns = Columns(), Columns()
        self._memory = None

    def _fresh_layers(self, sizes: list[int], dtype: np.dtype) -> list[Leaves]:
        """Glorot's weights, as scikit-learn draws them from the same ``random_state``."""
        layers = []
        for inputs, outputs in pairwise(sizes):
            bound = math.sqrt((2 if self.activation == "logistic" else 6) / (inputs + outputs))
            drawn = self._random.uniform(-bound, bound, (inputs + 1, outputs))
            weight, bias = drawn[:-1].T.astype(dtype, order="C"), drawn[-1].astype(dtype)
            layers.append({"weight": weight, "bias": bias})
        return layers

    def _last_layers(self, sizes: list[int]) -> list[Leaves]:
        last = [self.coefs_[0].shape[0], *(coef.shape[1] for coef in self.coefs_)]
        if last != sizes:
            raise ValueError(
                f"the fitted layers have sizes {last}, but hidden_layer_sizes and y ask for "
                f"{sizes}; call fit without warm_start to begin again"
            )
        return as_layers(self.coefs_, self.intercepts_)

    def _split(
        self, x: Matrix, y: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, Callable[[list[Leaves]], float] | None]:
        """The rows to train on, and for early stopping a function that scores the others."""
        rows = np.flatnonzero(weights)
        if not self.early_stopping:
            return rows, None
        if len(rows) * self.validation_fraction <= 1:
            raise ValueError(
                f"The validation set is too small: validation_fraction={self.validation_fraction} "
                f"of n_samples={len(rows)} is fewer than 2 rows"
            )
        rows, held = train_test_split(
            rows,
            test_size=self.validation_fraction,
            random_state=self._random,
            stratify=self._strata(y[rows]),
        )
        x, y, weights = x[held], y[held], weights[held]
        return rows, lambda layers: self._validation_score(
            logits(layers, self.activation, x), y, weights
        )

    def _scaled(
        self, layers: list[Leaves], x: Matrix, y: np.ndarray, weights: np.ndarray, is_new: bool
    ) -> tuple[list[Leaves], Scaling]:
        """The scaling for all the rows since the weights were drawn, and layers that suit it."""
        inputs, targets = before = self._columns
        self._columns = inputs.including(x, weights, is_robust=True), targets.including(y, weights)
        scaling = Scaling.of(*self._columns, self.out_activation_, layers[0]["weight"].dtype)
        if is_new:
            return scaling.to_raw(layers), scaling
        return without_guesses(layers, before, self._columns, self.out_activation_), scaling

    def _logits(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "coefs_")
        x = validate_data(self, X, accept_sparse="csr", reset=False)
        return logits(as_layers(self.coefs_, self.intercepts_), self.activation, x)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
