"""The restricted Boltzmann machine as a transformer."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
from scipy import special
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from .. import _checks, optim
from .._tree import Leaves
from ..models import RBM
from ..training import Run, fit
from ..training._run import RunState
from ._inputs import Matrix, dense, is_auto, pieces, stored, undone_on_error, working_dtype
from ._objective import logits
from ._settings import check_verbose, positive

# scikit-learn's batch, which its step sizes go with, and the largest that "auto" takes.
_USUAL_BATCH, _LARGEST_BATCH = 10, 250
_STEPS_PER_EPOCH = 100
# Scaling to [0, 1] can overshoot by this much.
_ROUNDING = 1e-5
_ADVICE = "scale it first; for 8-bit pixels, divide by 255"


@dataclass(frozen=True)
class _RBMOnRows(RBM):
    """Takes row numbers as its data, so that only a batch of a sparse matrix is ever dense."""

    x: Matrix = field(default=None, repr=False, compare=False)

    def check_data(self, data: Any) -> tuple[np.ndarray, ...]:
        return data

    def batch_gradient(self, params: Leaves, batch: tuple[np.ndarray, ...], *rest: Any) -> Any:
        return super().batch_gradient(params, (dense(self.x[batch[0]]),), *rest)

    def scores(self, params: Leaves, data: Any) -> dict[str, float]:
        return super().scores(params, (dense(self.x[data[0]]),))


def _require_unit_range(x: Matrix) -> None:
    low, high = float(x.min()), float(x.max())
    if low < -_ROUNDING or high > 1 + _ROUNDING:
        cause = "Negative values in data: " if low < -_ROUNDING else ""
        raise ValueError(f"{cause}X must lie in [0, 1], not [{low:g}, {high:g}]: {_ADVICE}")


def _require_unit_scale(x: Matrix) -> None:
    """New rows may stray from a range that a scaler learnt, but not be in other units."""
    entries = stored(x)
    if entries.max(initial=0) > 2 and 2 * np.count_nonzero(entries > 2) > np.count_nonzero(entries):
        raise ValueError(f"X must lie in [0, 1], but reaches {entries.max():g}: {_ADVICE}")


class BernoulliRBM(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """scikit-learn's ``BernoulliRBM``: PCD-1 on data in [0, 1], by default with spectral descent.

    Parameters
    ----------
    n_components : int
        The number of hidden units.
    learning_rate : float or "auto"
        A number is the step size of plain SGD, as in scikit-learn. "auto" is `psd.fit`'s default,
        RMSspectral with a falling step size.
    batch_size : int or "auto"
        Also the number of chains. "auto" is 10 with SGD, and otherwise up to 250 on large data.
    n_iter : int
        The number of epochs.
    verbose : int
        Whether to print the pseudo-likelihood after each epoch.
    random_state : int, numpy.random.RandomState or None

    Attributes
    ----------
    components_ : array of shape (n_components, features)
    intercept_hidden_, intercept_visible_ : arrays
    h_samples_ : array of shape (chains, n_components)
        The chains' hidden states.
    n_features_in_, feature_names_in_
        As in scikit-learn.

    Examples
    --------
    >>> from psd.estimators import BernoulliRBM
    >>> x = np.array([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 1]])
    >>> BernoulliRBM(2, random_state=0).fit_transform(x).shape
    (4, 2)
    """

    _state: RunState | None
    _was_auto: bool

    def __init__(
        self,
        n_components: int = 256,
        *,
        learning_rate: float | Literal["auto"] = "auto",
        batch_size: int | Literal["auto"] = "auto",
        n_iter: int = 10,
        verbose: int = 0,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.n_iter = n_iter
        self.verbose = verbose
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train from fresh weights, on an array, data frame or sparse matrix. ``y`` is unused."""
        with undone_on_error(self):
            x = self._training_data(X, is_new=True)
            self._start(x, self._batch_size(x.shape[0] // _STEPS_PER_EPOCH))
            if self.n_iter:
                callbacks = [lambda run: self._report(run, x)] if self.verbose else []
                size = len(self.h_samples_)
                self._train(
                    x, self._sgd(), epochs=self.n_iter, batch_size=size, callbacks=callbacks
                )
        return self

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Take one step, with these rows as its batch."""
        is_new = not hasattr(self, "components_")
        with undone_on_error(self):
            x = self._training_data(X, is_new)
            if is_new:
                self._start(x, self._batch_size(x.shape[0]))
            elif self._was_auto != is_auto(self.learning_rate):
                self._state = None  # that of another optimizer
            self._train(x, self._sgd() or self._for_stream(x), steps=1, batch_size=None)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The probability that each hidden unit is on, for each row."""
        x = self._new_data(X)
        z = logits([{"weight": self.components_, "bias": self.intercept_hidden_}], "identity", x)
        return special.expit(z, out=z)

    def gibbs(self, v: Any) -> np.ndarray:
        """The visible states, as booleans, after one Gibbs step from a row or from each row."""
        check_is_fitted(self, "components_")
        _require_unit_range(rows := np.atleast_2d(dense(v)))
        states = self._model().gibbs(self._params(), rows.clip(0, 1), rng=self._seed()).astype(bool)
        return states[0] if np.ndim(v) == 1 else states

    def score_samples(self, X: Any) -> np.ndarray:
        """Each row's pseudo-likelihood, estimated from one feature chosen by ``random_state``."""
        return self._pseudo_likelihood(self._new_data(X))

    def _pseudo_likelihood(self, x: Matrix) -> np.ndarray:
        model, params, width = self._model(), self._params(), x.shape[1]
        features = check_random_state(self.random_state).randint(0, width, x.shape[0])
        gaps = []
        for rows in pieces(x, width):
            v = np.clip(dense(x[rows]).astype(float), 0, 1)
            before, flipped = model.free_energy(params, v), (np.arange(len(v)), features[rows])
            v[flipped] = 1 - v[flipped]
            gaps.append(model.free_energy(params, v) - before)
        return width * special.log_expit(np.concatenate(gaps))

    def _training_data(self, X: Any, is_new: bool) -> Matrix:
        _checks.count("n_components", self.n_components)
        _checks.count("n_iter", self.n_iter, minimum=0)
        check_verbose(self.verbose)
        if not is_new and self.n_components != len(self.components_):
            raise ValueError(f"n_components was {len(self.components_)}; call fit to change it")
        x = validate_data(self, X, accept_sparse="csr", reset=is_new)
        _require_unit_range(x)
        return x

    def _new_data(self, X: Any) -> Matrix:
        check_is_fitted(self, "components_")
        x = validate_data(self, X, accept_sparse="csr", reset=False)
        _require_unit_scale(x)
        return x

    def _batch_size(self, wanted: int) -> int:
        if not is_auto(self.batch_size):
            return _checks.count("batch_size", self.batch_size)
        largest = _LARGEST_BATCH if is_auto(self.learning_rate) else _USUAL_BATCH
        return min(max(wanted, _USUAL_BATCH), largest)

    def _sgd(self) -> optim.Optimizer | None:
        rate = self.learning_rate
        return None if is_auto(rate) else optim.sgd(positive("learning_rate", rate))

    def _for_stream(self, x: Matrix) -> optim.Optimizer:
        """A stream has no end to aim at, so each step is the middle one of a default run."""
        steps, seen = 2 * self._state.step + 2 if self._state else 2, self._rows_seen + x.shape[0]
        return self._model().default_optimizer({}, (np.empty((seen, 0)),), steps, x.shape[0])

    def _start(self, x: Matrix, chains: int) -> None:
        self.random_state_, dtype = check_random_state(self.random_state), working_dtype(x)
        shape = self.n_components, x.shape[1]
        self.components_ = self.random_state_.normal(0, 0.01, shape).astype(dtype)
        self.intercept_hidden_ = np.zeros(shape[0], dtype)
        # One more row of each state keeps the bias of a constant feature finite.
        means = (np.ravel(x.sum(axis=0, dtype=float)) + 1) / (x.shape[0] + 2)
        self.intercept_visible_ = special.logit(means).astype(dtype)
        self.h_samples_: Any = np.zeros((chains, shape[0]), dtype)
        self._state = None
        self._rows_seen, self._was_auto = 0, is_auto(self.learning_rate)

    def _train(self, x: Matrix, optimizer: optim.Optimizer | None, **options: Any) -> None:
        hidden, visible = self.components_.shape
        model = _RBMOnRows(visible, hidden, gibbs_steps=1, n_chains=len(self.h_samples_), x=x)
        run = fit(
            model,
            np.arange(x.shape[0]),
            optimizer=optimizer,
            params=self._params(),
            state=self._state,
            progress=False,
            rng=self._seed(),
            **options,
        )
        self._adopt(run)
        self._rows_seen += x.shape[0]
        self._was_auto = is_auto(self.learning_rate)

    def _adopt(self, run: Run) -> None:
        self.components_, self._state = run.params["weight"], run.state
        self.intercept_hidden_ = run.params["hidden_bias"]
        self.intercept_visible_ = run.params["visible_bias"]
        self.h_samples_ = run.state.chains

    def _report(self, run: Run, x: Matrix) -> None:
        self._adopt(run)
        seconds = np.diff([0, *run.history["seconds"]])
        print(
            f"[{type(self).__name__}] Iteration {len(seconds)}, pseudo-likelihood = "
            f"{self._pseudo_likelihood(x).mean():.2f}, time = {seconds[-1]:.2f}s"
        )

    def _seed(self) -> int:
        if not hasattr(self, "random_state_"):
            self.random_state_ = check_random_state(self.random_state)
        return int(self.random_state_.randint(2**63, dtype=np.int64))

    def _model(self) -> RBM:
        return RBM(*self.components_.shape[::-1])

    def _params(self) -> Leaves:
        return {
            "weight": self.components_,
            "visible_bias": self.intercept_visible_,
            "hidden_bias": self.intercept_hidden_,
        }

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.positive_only = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
