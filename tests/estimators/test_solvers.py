"""With its solvers, scikit-learn itself is the oracle: one seed must give its weights."""

import inspect

import numpy as np
import pytest
from scipy import sparse
from sklearn import neural_network
from sklearn.exceptions import ConvergenceWarning

from psd import estimators
from psd.estimators._objective import Objective
from psd.estimators._scaling import Columns, Scaling

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

_rng = np.random.default_rng(0)
X = _rng.standard_normal((90, 4)) * (_rng.random((90, 4)) < 0.7)
WEIGHTS = _rng.uniform(0.5, 2, 90)
TASKS = {
    "binary": ("MLPClassifier", np.where(X[:, 0] > 0, "yes", "no"), {}),
    "multiclass": ("MLPClassifier", 10 * X[:, :3].argmax(axis=1), {}),
    "multilabel": ("MLPClassifier", (X[:, :3] > 0).astype(int), {}),
    "one target": ("MLPRegressor", X[:, 0] * X[:, 1], {}),
    "two targets": ("MLPRegressor", X[:, :2] ** 2, {}),
    "counts": ("MLPRegressor", _rng.poisson(np.exp(X[:, 0])), {"loss": "poisson"}),
}


def both(task, **options):
    name, y, own = TASKS[task]
    options = {"hidden_layer_sizes": (6, 5), "max_iter": 6, "random_state": 1} | own | options
    return [getattr(module, name)(**options) for module in (estimators, neural_network)], y


def assert_alike(ours, theirs, tolerance=1e-9):
    for name in "coefs_", "intercepts_":
        for found, wanted in zip(getattr(ours, name), getattr(theirs, name), strict=True):
            np.testing.assert_allclose(found, wanted, atol=tolerance)
    assert ours.loss_ == pytest.approx(theirs.loss_, abs=tolerance)
    for name in "n_iter_", "n_layers_", "n_outputs_", "out_activation_":
        assert getattr(ours, name) == getattr(theirs, name)


@pytest.mark.parametrize("name", estimators.__all__)
def test_the_constructors_take_scikit_learns_parameters_in_its_order(name):
    ours, theirs = (
        list(inspect.signature(getattr(module, name)).parameters)
        for module in (estimators, neural_network)
    )
    assert [parameter for parameter in ours if parameter in theirs] == theirs


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"solver": "sgd", "batch_size": 25, "learning_rate_init": 0.05}, 1e-9),
        ({"solver": "adam", "beta_1": 0.8, "beta_2": 0.9, "epsilon": 1e-14}, 1e-7),
        ({"solver": "lbfgs"}, 1e-7),
    ],
    ids=["sgd", "adam", "lbfgs"],
)
def test_every_solver_and_loss(task, options, tolerance):
    (ours, theirs), y = both(task, alpha=0.3, **options)
    assert_alike(ours.fit(X, y, WEIGHTS), theirs.fit(X, y, WEIGHTS), tolerance)
    for method in "predict", "predict_proba", "predict_log_proba":
        if hasattr(theirs, method):
            found, wanted = getattr(ours, method)(X), getattr(theirs, method)(X)
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            assert found.ravel().tolist() == pytest.approx(wanted.ravel().tolist(), abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "identity"},
        {"activation": "tanh"},
        {"activation": "logistic"},
        {"hidden_layer_sizes": ()},
        {"hidden_layer_sizes": 3, "shuffle": False, "batch_size": 7},
        {"momentum": 0.5, "nesterovs_momentum": False},
        {"momentum": 0, "learning_rate": "invscaling", "power_t": 0.3},
        {
            "momentum": 0,
            "learning_rate": "adaptive",
            "tol": 1,
            "n_iter_no_change": 1,
            "max_iter": 50,
        },
        {"tol": 0.02, "n_iter_no_change": 2, "max_iter": 50},
    ],
    ids=str,
)
def test_every_option(options):
    (ours, theirs), y = both("multiclass", solver="sgd", learning_rate_init=0.05, **options)
    assert_alike(ours.fit(sparse.csc_array(X), y), theirs.fit(X, y))
    np.testing.assert_allclose(ours.loss_curve_, theirs.loss_curve_)
    assert (ours.t_, ours.best_loss_) == pytest.approx((theirs.t_, theirs.best_loss_))


@pytest.mark.parametrize("task", ["binary", "one target"])
def test_early_stopping_scores_the_same_rows(task):
    options = {"early_stopping": True, "validation_fraction": 0.3, "n_iter_no_change": 2}
    (ours, theirs), y = both(task, solver="sgd", learning_rate_init=0.3, max_iter=60, **options)
    ours.fit(X, y, WEIGHTS), theirs.fit(X, y, WEIGHTS)
    np.testing.assert_allclose(ours.validation_scores_, theirs.validation_scores_)
    assert ours.best_validation_score_ == pytest.approx(theirs.best_validation_score_)
    assert ours.n_iter_ < 60
    if task == "one target":
        assert_alike(ours, theirs)


@pytest.mark.parametrize("schedule", [{}, {"learning_rate": "adaptive", "momentum": 0, "tol": 9}])
def test_partial_fit_and_warm_start(schedule):
    options = {"solver": "sgd", "shuffle": False, "batch_size": 10, "n_iter_no_change": 1}
    (ours, theirs), y = both("multiclass", **options, **schedule)
    for model in ours, theirs:
        for rows in np.split(np.arange(90), [25, 35, 50, 75]):
            model.partial_fit(X[rows], y[rows], classes=[0, 10, 20])
    assert_alike(ours, theirs)
    for model in ours, theirs:
        model.set_params(warm_start=True, n_iter_no_change=np.inf).fit(X, y)
    assert_alike(ours, theirs)
    np.testing.assert_allclose(ours.loss_curve_, theirs.loss_curve_)


def test_verbose_prints_scikit_learns_lines(capsys):
    models, y = both("binary", solver="sgd", verbose=True, tol=1, n_iter_no_change=1)
    ours, theirs = (model.fit(X, y) and capsys.readouterr().out for model in models)
    assert ours == theirs != ""


@pytest.mark.parametrize("solver", ["sgd", "adam", "lbfgs"])
def test_a_run_that_is_cut_short_warns(solver):
    (ours, _), y = both("binary", solver=solver)
    with pytest.warns(ConvergenceWarning):
        ours.fit(X, y)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_the_standardised_objective_is_the_plain_one_on_standardised_data(form, rng):
    x, y = rng.normal([5, -300], [1e-3, 20], (40, 2)), rng.normal(7, 50, (40, 1))
    ones, shapes = np.ones(40), [(3, 2), (1, 3)]
    layers = [{"weight": rng.normal(size=s), "bias": rng.normal(size=s[0])} for s in shapes]
    inputs = Columns().including(form(x[:15]), ones[:15]).including(form(x[15:]), ones[15:])
    scaling = Scaling.of(inputs, Columns().including(y, ones), "identity", x.dtype)
    rest, standard = (ones, "tanh", "identity", 0.5), [(a - a.mean(0)) / a.std(0) for a in (x, y)]
    loss, grads = Objective(form(x), y, *rest, scaling)(layers, slice(None))
    wanted_loss, wanted = Objective(*standard, *rest)(layers, slice(None))
    assert loss == pytest.approx(wanted_loss * y.var())
    returned = scaling.from_raw(scaling.to_raw(layers))
    for found, own in zip(grads + returned, wanted + layers, strict=True):
        for name in own:
            np.testing.assert_allclose(found[name], own[name], atol=1e-8)
