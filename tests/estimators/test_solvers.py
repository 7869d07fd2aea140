"""With its solvers, scikit-learn itself is the oracle: one seed must give its very attributes."""

import inspect

import numpy as np
import pytest
from sklearn import neural_network

from psd import estimators

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning",
    # scikit-learn 1.7.0 passes an option that later SciPy deprecates.
    "ignore:scipy.optimize. The `disp` and `iprint`:DeprecationWarning",
)

_rng = np.random.default_rng(0)
X, WEIGHTS = _rng.random((90, 4)), _rng.uniform(0.5, 2, 90)
TASKS = {
    "classes": ("MLPClassifier", 10 * X[:, :3].argmax(axis=1), {}),
    "labels": ("MLPClassifier", (X[:, :3] > 0.5).astype(int), {}),
    "values": ("MLPRegressor", X[:, :2] ** 2, {}),
    "counts": ("MLPRegressor", _rng.poisson(np.exp(X[:, 0])), {"loss": "poisson"}),
}


def both(task, **options):
    name, y, own = TASKS[task]
    options = {"hidden_layer_sizes": (6, 5), "random_state": 1} | own | options
    return [getattr(module, name)(**options) for module in (estimators, neural_network)], y


def assert_same(ours, theirs):
    def fitted(model):
        return {k: v for k, v in vars(model).items() if k.endswith("_") and k != "random_state_"}

    assert len(fitted(theirs)) > 4
    np.testing.assert_equal(fitted(ours), fitted(theirs))


@pytest.mark.parametrize("name", estimators.__all__)
def test_they_are_scikit_learns_classes_with_its_parameters_in_its_order(name):
    classes = [getattr(module, name) for module in (estimators, neural_network)]
    ours, theirs = (list(inspect.signature(kind).parameters) for kind in classes)
    assert issubclass(*classes)
    assert [parameter for parameter in ours if parameter in theirs] == theirs


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("solver", ["adam", "sgd", "lbfgs"])
def test_every_solver_and_loss(task, solver):
    (ours, theirs), y = both(task, solver=solver)
    before = ours.get_params()
    assert_same(ours.fit(X, y, WEIGHTS), theirs.fit(X, y, WEIGHTS))
    np.testing.assert_array_equal(ours.predict(X), theirs.predict(X))
    assert ours.get_params() == before


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "adam", "learning_rate": "invscaling", "momentum": 0.5},
        {"solver": "sgd", "learning_rate": "adaptive", "tol": 0.1},
        {"solver": "lbfgs", "early_stopping": True, "batch_size": 7},
    ],
    ids=str,
)
def test_options_mean_what_they_do_to_scikit_learn(options):
    (ours, theirs), y = both("classes", max_iter=20, **options)
    assert_same(ours.fit(X, y), theirs.fit(X, y))


@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_partial_fit_and_warm_start(solver):
    models, y = both("classes", solver=solver, batch_size=10, max_iter=5)
    for rows in np.split(np.arange(90), 3):
        assert_same(*(model.partial_fit(X[rows], y[rows], classes=[0, 10, 20]) for model in models))
    assert_same(*(model.set_params(warm_start=True).fit(X, y) for model in models))


def test_an_rbm_with_a_learning_rate():
    models = [
        module.BernoulliRBM(3, learning_rate=0.05, random_state=0)
        for module in (estimators, neural_network)
    ]
    for model in models:
        model.components_, model.n_features_in_ = np.full((3, 4), 0.1), 4
        model.partial_fit(X[:10])
    assert_same(*models)
    assert_same(*(model.fit(3 * X) for model in models))
    assert models[0].batch_size == "auto"
