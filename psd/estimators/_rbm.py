"""scikit-learn's restricted Boltzmann machine, with the spectral solver added to its own."""

import functools
import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self

import numpy as np
from scipy import sparse, special
from sklearn import neural_network
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from .. import optim
from .._tree import Leaves
from ..models import MLP, RBM
from ..training import Run, fit
from ._common import auto_replaced, is_auto, undone_on_error, with_options

# scikit-learn's batch, which its step sizes go with, and the largest that "auto" takes.
_USUAL_BATCH, _LARGEST_BATCH = 10, 250
_STEPS_PER_EPOCH = 100
_MOST_BALANCED = 200
# Scaling to [0, 1] can overshoot by this much.
_ROUNDING = 1e-5
_ADVICE = "scale it first; for 8-bit pixels, divide by 255"
_ATTRIBUTES = {
    "weight": "components_",
    "visible_bias": "intercept_visible_",
    "hidden_bias": "intercept_hidden_",
}


class _SparseRBM(RBM):
    """Takes checked rows, and makes only a batch of them dense."""

    def check_data(self, data: Any) -> Any:
        return data

    def batch_gradient(self, params: Leaves, batch: Any, carry: Any, key: int) -> Any:
        x = batch[0].toarray() if sparse.issparse(batch[0]) else batch[0]
        return super().batch_gradient(params, (x,), carry, key)

    def finished(self, params: Leaves, batches: Any, steps: int, key: int) -> Leaves:
        # Features do not need the modes' exact weights, which take thousands of dense rows.
        return params

    def scores(self, params: Leaves, data: Any, seconds: Any = None) -> dict[str, float]:
        # The estimator keeps no history.
        return {}

    def default_optimizer(self, params: Leaves, data: Any, steps: int, batch_size: int) -> Any:
        if self.balance_modes:
            return super().default_optimizer(params, data, steps, batch_size)
        # Features need no true weights of the modes. Without a trust region they come sooner.
        weights = self.n_visible * self.n_hidden
        pace = math.sqrt(min(batch_size / _LARGEST_BATCH, 1)) * min(600 / steps, 1) ** 0.35
        rate = optim.LinearDecay(0.25 * pace / math.sqrt(weights), steps)
        decay = min(max(0.08 * weights / data[0].shape[0], 0.5), 16.0)
        # RMSspectral follows a vector's signs, so faint grey would lift a dark pixel's bias.
        for_visible = optim.rmsprop(optim.LinearDecay(0.04 * pace, steps), damping=1e-2)
        return optim.partition(
            {"weight": optim.rmsspectral(rate, weight_decay=decay), "visible_bias": for_visible},
            default=optim.rmsspectral(rate),
        )


def _require_unit_range(x: Any) -> None:
    low, high = float(x.min()), float(x.max())
    if low < -_ROUNDING or high > 1 + _ROUNDING:
        cause = "Negative values in data: " if low < -_ROUNDING else ""
        raise ValueError(f"{cause}X must lie in [0, 1], not [{low:g}, {high:g}]: {_ADVICE}")


@dataclass(repr=False, eq=False)
class BernoulliRBM(neural_network.BernoulliRBM):
    """scikit-learn's ``BernoulliRBM``, by default trained with spectral descent.

    Parameters
    ----------
    n_components : int
        The number of hidden units.
    learning_rate : float or "auto"
        With a number it runs scikit-learn's code. "auto" is `psd.fit`'s default for an RBM with
        one Gibbs sweep a step, and needs data in [0, 1].
    batch_size : int or "auto"
        Also the number of chains. "auto" is 10, and with spectral descent up to 250 on large data.
    n_iter : int
        The number of epochs.
    verbose : int
        Whether to print the pseudo-likelihood after each epoch.
    random_state : int, numpy.random.RandomState or None

    Attributes
    ----------
    components_ : array of shape (n_components, features)
    intercept_hidden_, intercept_visible_ : arrays of shape (n_components,) and (features,)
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

    n_components: int = 256
    _: KW_ONLY
    learning_rate: float | Literal["auto"] = "auto"
    batch_size: int | Literal["auto"] = "auto"
    n_iter: int = 10
    verbose: int = 0
    random_state: Any = None

    _parameter_constraints = with_options(
        neural_network.BernoulliRBM._parameter_constraints, learning_rate="auto", batch_size="auto"
    )

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train from fresh weights.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (rows, features)
        y : None
            Not used.
        """
        if not is_auto(self.learning_rate):
            return self._as_scikit_learn(super().fit, X)
        with undone_on_error(self):
            for name in *_ATTRIBUTES.values(), "h_samples_", "random_state_", "_spectral":
                self.__dict__.pop(name, None)
            x = self._start(X, steps_per_epoch=_STEPS_PER_EPOCH)
            if self.n_iter:
                callbacks = [lambda run: self._report(run, X)] if self.verbose else []
                size = len(self.h_samples_)
                self._train(x, epochs=self.n_iter, batch_size=size, callbacks=callbacks)
        return self

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Take one step, from the weights that the estimator has, or from fresh ones.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (rows, features)
            The step's batch.
        y : None
            Not used.
        """
        if not is_auto(self.learning_rate):
            return self._as_scikit_learn(super().partial_fit, X)
        with undone_on_error(self):
            x = self._start(X, steps_per_epoch=1)
            state, seen = self._spectral
            # A stream has no end to aim at, so each step is the middle one of a default run.
            steps, rows = 2 * state.step + 2 if state else 2, seen + x.shape[0]
            data = (np.broadcast_to(special.expit(self.intercept_visible_), (rows, x.shape[1])),)
            optimizer = self._model().default_optimizer(self._params(), data, steps, x.shape[0])
            self._train(x, optimizer=optimizer, steps=1, batch_size=None)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The probability that each hidden unit is on, of shape (rows, n_components).

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (rows, features)
        """
        if not is_auto(self.learning_rate):
            return super().transform(X)
        # Unlike scikit-learn's product, a network's does not copy integer rows into floats.
        x, weight, bias = self._new_rows(X), self.components_, self.intercept_hidden_
        layer = {"0.weight": weight.astype(np.result_type(x.dtype, weight)), "0.bias": bias}
        z = MLP(weight.shape[::-1], loss="logistic").apply(layer, x)
        return special.expit(z, out=z)

    def score_samples(self, X: Any) -> np.ndarray:
        """Each row's pseudo-likelihood, estimated from one feature chosen by ``random_state``.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (rows, features)
        """
        if is_auto(self.learning_rate):
            self._new_rows(X)
        return super().score_samples(X)

    def gibbs(self, v: Any) -> np.ndarray:
        """The visible states, as booleans, after one Gibbs step from each row.

        Parameters
        ----------
        v : array of shape (rows, features) or (features,)
        """
        if is_auto(self.learning_rate):
            _require_unit_range(v if sparse.issparse(v) else np.asarray(v))
        return super().gibbs(v)

    def _as_scikit_learn(self, method: Any, X: Any) -> Self:
        self.__dict__.pop("_spectral", None)
        with auto_replaced(self, {"batch_size": _USUAL_BATCH}):
            method(X)
        return self

    def _new_rows(self, X: Any) -> Any:
        """They may stray from a range that a scaler learnt, but not be in other units."""
        check_is_fitted(self, "components_")
        x = validate_data(self, X, accept_sparse="csr", reset=False)
        entries = x.data if sparse.issparse(x) else x
        if (most := entries.max(initial=0)) > 2 and 2 * np.sum(entries > 2) > np.sum(entries != 0):
            raise ValueError(f"X must lie in [0, 1], but reaches {most:g}: {_ADVICE}")
        return x

    def _start(self, X: Any, steps_per_epoch: int) -> Any:
        """The checked rows. It supplies the fitted attributes that are missing."""
        self._validate_params()
        own, is_new = self.__dict__, not hasattr(self, "components_")
        x = validate_data(self, X, accept_sparse="csr", reset=is_new)
        _require_unit_range(x)
        dtype = np.float32 if x.dtype == np.float32 else np.float64
        shape, self._n_features_out = (self.n_components, x.shape[1]), self.n_components
        own.setdefault("_spectral", (None, 0))
        random = own.setdefault("random_state_", check_random_state(self.random_state))
        if is_new:
            self.components_ = random.normal(0, 0.01, shape).astype(dtype)
        elif np.shape(self.components_) != shape:
            raise ValueError(
                f"components_ has shape {np.shape(self.components_)}, but n_components and X ask "
                f"for {shape}; call fit to begin again"
            )
        own.setdefault("intercept_hidden_", np.zeros(shape[0], dtype))
        if "intercept_visible_" not in own:
            # One more row of each state keeps the bias of a constant feature finite.
            means = (np.ravel(x.sum(axis=0, dtype=float)) + 1) / (x.shape[0] + 2)
            self.intercept_visible_ = special.logit(means).astype(dtype)
        wanted = min(max(x.shape[0] // steps_per_epoch, _USUAL_BATCH), _LARGEST_BATCH)
        chains = wanted if is_auto(self.batch_size) else int(self.batch_size)
        own.setdefault("h_samples_", np.zeros((chains, shape[0]), dtype))
        return x

    def _train(self, x: Any, **options: Any) -> None:
        state, seen = self._spectral
        seed = int(self.random_state_.randint(2**63, dtype=np.int64))
        model, params = self._model(), self._params()
        run = fit(model, x, params=params, state=state, progress=False, rng=seed, **options)
        self._adopt(run)
        self._spectral: Any = run.state, seen + x.shape[0]

    def _adopt(self, run: Run) -> None:
        self.__dict__.update({own: run.params[name] for name, own in _ATTRIBUTES.items()})
        self.h_samples_: Any = run.state.chains

    def _report(self, run: Run, X: Any) -> None:
        self._adopt(run)
        seconds = np.diff([0, *run.history["seconds"]])
        print(
            f"[{type(self).__name__}] Iteration {len(seconds)}, pseudo-likelihood = "
            f"{self.score_samples(X).mean():.2f}, time = {seconds[-1]:.2f}s"
        )

    def _model(self) -> RBM:
        hidden, visible = np.shape(self.components_)
        # Jumps between modes add about 70% to a wide RBM's time, for the same pseudo-likelihood.
        options: Any = {"n_chains": len(self.h_samples_), "balance_modes": hidden <= _MOST_BALANCED}
        return _SparseRBM(visible, hidden, gibbs_steps=1, **options)

    def _params(self) -> Leaves:
        return {name: np.asarray(getattr(self, own)) for name, own in _ATTRIBUTES.items()}

    @functools.cached_property
    def _n_features_out(self) -> int:
        """For weights that were set by hand, or pickled by version 0.2."""
        return len(self.components_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = is_auto(self.learning_rate)
        return tags
