"""scikit-learn's two perceptrons, with the spectral solver added to its own."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self

import numpy as np
from scipy import special
from sklearn import neural_network
from sklearn.neural_network._base import ACTIVATIONS
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import unique_labels
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from .. import _checks
from . import _solvers
from ._common import auto_replaced, is_auto, undone_on_error, with_options

_THEIRS = neural_network.MLPClassifier().get_params()
# What "auto" means to scikit-learn's solvers.
_AUTO = {k: _THEIRS[k] for k in ("alpha", "learning_rate", "learning_rate_init", "max_iter", "tol")}
# The parameters that the spectral solver would not use, with the solver that does.
_NOT_SPECTRAL = {"momentum": "sgd", "nesterovs_momentum": "sgd", "max_fun": "lbfgs"}


def _constraints(theirs: Any) -> dict[str, Any]:
    autos = dict.fromkeys(_AUTO, "auto")
    return with_options(theirs._parameter_constraints, solver="spectral", **autos)


@dataclass(repr=False, eq=False)
class _Perceptron:
    """What both add to scikit-learn's classes: defaults of "auto", and the spectral solver."""

    hidden_layer_sizes: Any = (100,)
    activation: str = "relu"
    _: KW_ONLY
    solver: str = "spectral"
    alpha: float | Literal["auto"] = "auto"
    batch_size: int | Literal["auto"] = "auto"
    learning_rate: str = "auto"
    learning_rate_init: float | Literal["auto"] = "auto"
    power_t: float = 0.5
    max_iter: int | Literal["auto"] = "auto"
    shuffle: bool = True
    random_state: Any = None
    tol: float | Literal["auto"] = "auto"
    verbose: int = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: float = 10
    max_fun: int = 15000
    weight_decay: float | Literal["auto"] = "auto"

    def _fit(self, X: Any, y: Any, sample_weight: Any = None, incremental: bool = False) -> Self:
        """scikit-learn's ``fit`` and ``partial_fit`` check the parameters, and then call this."""
        self._refuse_unused()
        if self.solver != "spectral":
            vars(self).pop("_spectral", None)
            with auto_replaced(self, _AUTO):
                return super()._fit(X, y, sample_weight, incremental)  # type: ignore[misc]
        if incremental and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        is_new = not (hasattr(self, "coefs_") and (incremental or self.warm_start))
        with undone_on_error(self):
            # Unlike scikit-learn's own check, this does not copy integer rows into floats.
            x, y = validate_data(self, X, y, accept_sparse="csr", multi_output=True, reset=is_new)
            y = self._targets(column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y, incremental)
            weights = _check_sample_weight(sample_weight, x, dtype=float, ensure_non_negative=True)
            if not weights.any():
                raise ValueError("sample_weight must hold at least one weight that is not zero")
            weights = None if sample_weight is None else weights
            _solvers.train(self, x, y, weights, is_new, incremental)
        return self

    def _targets(self, y: np.ndarray, incremental: bool) -> np.ndarray:
        """One column for each output. It also sets ``out_activation_``."""
        raise NotImplementedError

    def _forward_pass_fast(self, X: Any, check_input: bool = True) -> np.ndarray:
        """scikit-learn's predictions come from here. Ours take a few rows at a time."""
        if self.solver != "spectral":
            return super()._forward_pass_fast(X, check_input)  # type: ignore[misc]
        ACTIVATIONS[vars(self)["out_activation_"]](outputs := self._logits(X))  # in place
        return outputs

    def _logits(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "coefs_")
        return _solvers.logits(self, validate_data(self, X, accept_sparse="csr", reset=False))

    def _refuse_unused(self) -> None:
        if not is_auto(self.weight_decay):
            _checks.number("weight_decay", self.weight_decay)
        if self.solver == "spectral":
            unused = {k: own for k, own in _NOT_SPECTRAL.items() if getattr(self, k) != _THEIRS[k]}
        else:
            unused = {} if self.weight_decay in ("auto", 0) else {"weight_decay": "spectral"}
        for name, solver in unused.items():
            raise ValueError(
                f"solver={self.solver!r} would not use {name}={getattr(self, name)!r}; leave it "
                f"out, or choose solver={solver!r}"
            )

    def _check_solver(self) -> bool:
        """Whether there is a ``partial_fit``."""
        return self.solver == "spectral" or super()._check_solver()  # type: ignore[misc]


@dataclass(repr=False, eq=False)
class _Loss:
    """The regressor's own parameter, which comes first."""

    loss: str = "squared_error"


@dataclass(repr=False, eq=False)
class MLPClassifier(_Perceptron, neural_network.MLPClassifier):
    """scikit-learn's ``MLPClassifier``, with spectral descent as its default solver.

    With any other solver it runs scikit-learn's code, and "auto" means scikit-learn's default.
    What "auto" means for the spectral solver is given below.

    Parameters
    ----------
    hidden_layer_sizes : int or sequence of ints
    activation : {"relu", "logistic", "tanh", "identity"}
    solver : {"spectral", "adam", "sgd", "lbfgs"}
        "spectral" is `psd.optim.adamspectral` in standardised coordinates, so the data needs no
        scaling.
    alpha : float or "auto"
        The strength of an L2 penalty on the weights for standardised data. "auto" is none.
    batch_size : int or "auto"
        "auto" is about 200 rows, and up to 500 on large data.
    learning_rate : {"auto", "constant", "invscaling", "adaptive"}
        "auto" lets the step size fall to 0 at ``max_iter``.
    learning_rate_init : float or "auto"
        The root mean square of a weight's first step. "auto" suits each layer.
    max_iter : int or "auto"
        The most epochs. "auto" is 200, or down to 6 on large data if the step sizes are "auto".
    tol : float or "auto"
        "auto" is 0.0001 of the loss on standardised targets, from the 1,000th step on.
    weight_decay : float or "auto"
        Only for "spectral". A number is decoupled weight decay. "auto" regularises by the number
        of columns per row and by the noise that the fit leaves.
    power_t, shuffle, random_state, verbose, warm_start, momentum, nesterovs_momentum
        As in scikit-learn.
    early_stopping, validation_fraction, beta_1, beta_2, epsilon, n_iter_no_change, max_fun
        As in scikit-learn.

    Attributes
    ----------
    coefs_, intercepts_ : lists of arrays
        For each layer, (inputs, outputs) and (outputs,). They apply to the data as it was given.
    classes_, loss_, best_loss_, loss_curve_, validation_scores_, best_validation_score_
        As in scikit-learn.
    n_iter_, t_, n_layers_, n_outputs_, out_activation_, n_features_in_, feature_names_in_
        As in scikit-learn.

    Examples
    --------
    >>> from psd.estimators import MLPClassifier
    >>> x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], ["same", "other", "other", "same"]
    >>> MLPClassifier(random_state=0).fit(x, y).predict([[1, 0], [1, 1]]).tolist()
    ['other', 'same']
    """

    loss = "log_loss"
    _parameter_constraints = _constraints(neural_network.MLPClassifier)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of ``predict_proba``; for "spectral", finite even where that rounds to 0.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (rows, features)
        """
        if self.solver != "spectral":
            return super().predict_log_proba(X)
        z = self._logits(X)
        if self.out_activation_ == "softmax":
            return special.log_softmax(z, axis=1)
        return special.log_expit(np.hstack([-z, z]) if z.shape[1] == 1 else z)

    def _targets(self, y: np.ndarray, incremental: bool) -> np.ndarray:
        # Before the first `partial_fit` reaches this, scikit-learn has taken its ``classes``.
        if not (hasattr(self, "classes_") and (incremental or self.warm_start)):
            self._label_binarizer = LabelBinarizer().fit(y)
            self.classes_ = self._label_binarizer.classes_
        found, known = set(unique_labels(y).tolist()), set(self.classes_.tolist())
        if not found <= known:
            raise ValueError(f"y has classes {sorted(found - known)} not in {self.classes_}")
        if not incremental and found != known:
            raise ValueError(f"warm_start needs the classes {self.classes_}, but y has {found}")
        is_multiclass = self._label_binarizer.y_type_ == "multiclass"
        self.out_activation_ = "softmax" if is_multiclass else "logistic"
        return self._label_binarizer.transform(y).astype(bool)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles from version 0.2 keep the classes under another name.
        names = {"_binarizer": "_label_binarizer"}
        super().__setstate__({names.get(name, name): value for name, value in state.items()})


@dataclass(repr=False, eq=False)
class MLPRegressor(_Perceptron, _Loss, neural_network.MLPRegressor):
    """scikit-learn's ``MLPRegressor``, with spectral descent as its default solver.

    Its attributes are those of `MLPClassifier`, without ``classes_``.

    Parameters
    ----------
    loss : {"squared_error", "poisson"}
    hidden_layer_sizes, activation, solver, alpha, batch_size, learning_rate, learning_rate_init
        As in `MLPClassifier`.
    power_t, max_iter, shuffle, random_state, tol, verbose, warm_start, momentum
        As in `MLPClassifier`.
    nesterovs_momentum, early_stopping, validation_fraction, beta_1, beta_2, epsilon
        As in `MLPClassifier`.
    n_iter_no_change, max_fun, weight_decay
        As in `MLPClassifier`.

    Examples
    --------
    >>> from psd.estimators import MLPRegressor
    >>> years = np.arange(1900, 2000)[:, None]
    >>> heights = 1000 + (years[:, 0] - 1950) ** 2
    >>> MLPRegressor(random_state=0).fit(years, heights).score(years, heights) > 0.99
    True
    """

    _parameter_constraints = _constraints(neural_network.MLPRegressor)

    def _targets(self, y: np.ndarray, incremental: bool) -> np.ndarray:
        self.out_activation_ = "exp" if self.loss == "poisson" else "identity"
        return check_array(y, ensure_2d=False, dtype=float, input_name="y").reshape(len(y), -1)
