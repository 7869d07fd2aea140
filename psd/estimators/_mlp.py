"""The perceptrons for classes and for numbers."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self

import numpy as np
from scipy import special
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import type_of_target, unique_labels

from .. import _checks
from ._objective import LINKS, log_softmax
from ._perceptron import Perceptron, is_stochastic

_REGRESSION_LINKS = {"squared_error": "identity", "poisson": "exp"}


@dataclass(repr=False, eq=False)
class _Parameters:
    """Both constructors' parameters. scikit-learn reads them from the generated signatures."""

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


@dataclass(repr=False, eq=False)
class _Loss:
    """The regressor's own parameter, which comes first."""

    loss: str = "squared_error"


def _without_lone_column(y: np.ndarray) -> np.ndarray:
    return column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y


@dataclass(repr=False, eq=False)
class MLPClassifier(ClassifierMixin, _Parameters, Perceptron):
    """scikit-learn's ``MLPClassifier``, with spectral descent as its default solver.

    Parameters
    ----------
    hidden_layer_sizes : int or sequence of ints
    activation : {"relu", "logistic", "tanh", "identity"}
    solver : {"spectral", "adam", "sgd", "lbfgs"}
        "spectral" is `psd.optim.adamspectral`, and needs no scaling of the data. The others are
        scikit-learn's. A parameter that the solver would not use is an error.
    alpha : float or "auto"
        The strength of the L2 penalty. For "spectral", on the weights for standardised data.
        "auto" is 0.0001, and up to 1 for a shallow spectral classifier on up to 200 rows.
    batch_size : int or "auto"
        "auto" is 200 rows, and for "spectral" up to 500 on large data.
    learning_rate : {"auto", "constant", "invscaling", "adaptive"}
        "auto" falls to 0 at ``max_iter`` for "spectral", and is otherwise constant.
    learning_rate_init : float or "auto"
        "auto" suits each layer for "spectral", and is otherwise 0.001.
    max_iter : int or "auto"
        The most epochs. "auto" is 200, or down to 6 on large data if the step sizes are "auto".
    tol : float or "auto"
        "auto" is 0.0001, and for "spectral" that of the loss on standardised targets.
    weight_decay : float or "auto"
        That of "spectral", beside ``alpha``. "auto" grows with the features per row, up to 0.8.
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

    @available_if(is_stochastic)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one epoch on these rows. The first call needs all the ``classes``."""
        return self._fit(X, y, sample_weight, streams=True, classes=classes)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row, or for several labels a 0 or 1 for each."""
        z = self._logits(X)
        return self._binarizer.inverse_transform(z, threshold=0)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class or label, in the order of ``classes_``."""
        z = self._class_logits(X)
        return LINKS[self.out_activation_].mean(z)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`, finite even where that rounds to 0."""
        z = self._class_logits(X)
        return log_softmax(z) if self.out_activation_ == "softmax" else special.log_expit(z)

    def _class_logits(self, X: Any) -> np.ndarray:
        z = self._logits(X)
        return np.hstack([-z, z]) if z.shape[1] == 1 else z

    def _targets(self, y: np.ndarray, is_new: bool, classes: Any, streams: bool) -> np.ndarray:
        y = _without_lone_column(y)
        if is_new:
            self._learn_classes(y, classes, streams)
        if streams or not is_new:
            self._require_known_classes(y, classes, streams)
        return self._binarizer.transform(y).astype(bool)

    def _require_known_classes(self, y: np.ndarray, classes: Any, streams: bool) -> None:
        found, known = set(unique_labels(y).tolist()), set(self.classes_.tolist())
        if classes is not None and set(unique_labels(classes).tolist()) != known:
            raise ValueError(f"classes={classes!r} is not the same as classes_, {self.classes_}")
        if not found <= known:
            raise ValueError(f"y has classes {sorted(found - known)} not in {self.classes_}")
        if not streams and found != known:
            raise ValueError(f"warm_start needs the classes {self.classes_}, but y has {found}")

    def _learn_classes(self, y: np.ndarray, classes: Any, streams: bool) -> None:
        if streams and classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        is_multilabel = type_of_target(y, raise_unknown=True).startswith("multilabel")
        self._binarizer = LabelBinarizer().fit(classes if streams and not is_multilabel else y)
        self.classes_ = self._binarizer.classes_
        self.out_activation_ = "softmax" if self._binarizer.y_type_ == "multiclass" else "logistic"

    def _strata(self, targets: np.ndarray) -> np.ndarray | None:
        return targets if targets.shape[1] == 1 else None

    def _validation_score(self, z: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
        if self.out_activation_ == "softmax":
            return accuracy_score(targets.argmax(axis=1), z.argmax(axis=1), sample_weight=weights)
        return accuracy_score(targets, z > 0, sample_weight=weights)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


@dataclass(repr=False, eq=False)
class MLPRegressor(RegressorMixin, _Parameters, _Loss, Perceptron):
    """scikit-learn's ``MLPRegressor``, with spectral descent as its default solver.

    Its other parameters and its attributes are those of `MLPClassifier`.

    Parameters
    ----------
    loss : {"squared_error", "poisson"}

    Examples
    --------
    >>> from psd.estimators import MLPRegressor
    >>> years = np.arange(1900, 2000)[:, None]
    >>> heights = 1000 + (years[:, 0] - 1950) ** 2
    >>> MLPRegressor(random_state=0).fit(years, heights).score(years, heights) > 0.99
    True
    """

    @available_if(is_stochastic)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch on these rows."""
        return self._fit(X, y, sample_weight, streams=True)

    def predict(self, X: Any) -> np.ndarray:
        """The expected targets: (rows,) for one, and otherwise (rows, outputs)."""
        z = self._logits(X)
        return LINKS[self.out_activation_].mean(z[:, 0] if z.shape[1] == 1 else z)

    def _targets(self, y: np.ndarray, is_new: bool, classes: Any, streams: bool) -> np.ndarray:
        link = _REGRESSION_LINKS[_checks.choice("loss", self.loss, _REGRESSION_LINKS)]
        y = check_array(_without_lone_column(y), ensure_2d=False, dtype=float, input_name="y")
        if link == "exp" and y.min() < 0:
            raise ValueError(f"loss='poisson' needs y of at least 0, but it holds {y.min():g}")
        self.out_activation_ = link
        return y.reshape(len(y), -1)

    def _validation_score(self, z: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
        return r2_score(targets, LINKS[self.out_activation_].mean(z), sample_weight=weights)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
