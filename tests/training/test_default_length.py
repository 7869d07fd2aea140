"""A function's default length, and the warning when a run of that length has not settled."""

import numpy as np
import pytest

import psd
from psd.optim import LinearDecay, adam, sgd
from tests.training.test_default_optimizer import (
    WEIGHTS,
    bowl_at,
    excess,
    least_squares,
    spectra,
    with_intercept,
)


def unsettled():
    return pytest.warns(psd.ConvergenceWarning, match="Give more steps=")


@pytest.fixture
def data(rng):
    x = rng.standard_normal((500, 3))
    return x, x @ WEIGHTS + rng.standard_normal(500)


@pytest.mark.parametrize(("rows", "steps"), [(0, 2000), (500, 2000), (100_000, 10_000)])
def test_the_default_is_ten_epochs_or_2000_steps(rows, steps):
    assert psd.models.Model().default_steps((np.zeros(rows),) if rows else (), 100) == steps


@pytest.mark.parametrize("rate", [1e-6, LinearDecay(1e-6, 2000), LinearDecay(3e-4, 2000)], ids=str)
def test_steps_that_are_too_short_are_reported(data, rate):
    with unsettled() as caught:
        psd.fit(least_squares, *data, params=np.zeros(3), optimizer=sgd(rate))
    assert [warning.filename for warning in caught] == [__file__]


def test_a_network_is_judged():
    x, y, *_ = psd.datasets.load_digits()
    with unsettled():
        psd.fit(psd.models.MLP([64, 16, 10]), x, y, optimizer=sgd(1e-6))


def test_a_model_with_chains_and_no_loss_is_judged():
    rbm, x = psd.models.RBM(64, 8), psd.datasets.load_digits()[0] > 0.5
    start = {name: np.zeros(shape) for name, shape in rbm.param_shapes().items()}
    with unsettled():
        psd.fit(rbm, x, params=start, optimizer=sgd(1e-6))


def test_a_slow_direction_is_seen_behind_a_fast_one():
    def valley(w, batch, rng):
        return curvatures @ (w - 1) ** 2 / 2, curvatures * (w - 1)

    curvatures = np.array([1.0, 1e-7])
    with unsettled():
        psd.fit(valley, params=np.zeros(2), optimizer=sgd(0.5))


def test_a_narrow_valley_is_seen_from_its_floor(rng):
    x = with_intercept(100 + rng.standard_normal((1000, 10)))
    y = x @ rng.standard_normal(11) + 0.1 * rng.standard_normal(1000)
    with unsettled():
        run = psd.fit(least_squares, x, y, params=np.zeros(11), optimizer=sgd(1e-6))
    assert excess(run.params, x, y) > 1


def test_collinear_columns_that_an_optimizer_cannot_resolve_are_reported(rng):
    x, y = spectra(rng, 40)
    with unsettled():
        run = psd.fit(least_squares, x, y, params=np.zeros(41), optimizer=adam(0.01))
    assert excess(run.params, x, y) > 1


@pytest.mark.parametrize(
    "function",
    [
        lambda w, batch, rng: (-w.sum(), -np.ones(2)),
        lambda w, batch, rng: (-np.log(w).sum(), -1 / w),
    ],
    ids=["linear", "logarithm"],
)
def test_a_loss_with_no_minimum_is_reported(function):
    with unsettled():
        psd.fit(function, params=np.ones(2))


# A warning fails a test.
@pytest.mark.parametrize("optimizer", [sgd(0.1), adam(LinearDecay(0.2, 2000))], ids=["sgd", "adam"])
def test_a_settled_run_is_silent(data, optimizer):
    run = psd.fit(least_squares, *data, params=np.zeros(3), optimizer=optimizer)
    np.testing.assert_allclose(run.params, WEIGHTS, atol=0.2)


def test_a_parameter_that_the_optimizer_freezes_is_not_held_against_it():
    def function(p, batch, rng):
        return (p["a"] - 1) ** 2 + (p["b"] - 1) ** 2, {name: 2 * (p[name] - 1) for name in p}

    optimizer = sgd({"a": 0.1, "b": 0.0})
    assert psd.fit(function, params={"a": 0.0, "b": 0.0}, optimizer=optimizer).params["b"] == 0


def test_a_run_that_weight_decay_holds_on_a_slope_is_silent():
    run = psd.fit(bowl_at(2.0), params=np.zeros(2), optimizer=sgd(0.005, weight_decay=1.0))
    np.testing.assert_allclose(run.params, 1.0, rtol=1e-6)


def test_an_rbm_that_its_priors_hold_on_a_slope_is_silent():
    x = np.random.default_rng(0).integers(4, size=(50, 6))
    assert psd.fit(psd.models.RBM(6, 3, units=psd.models.Potts(4)), x).state.step == 3000


@pytest.mark.parametrize(
    "options", [{"steps": 100}, {"callbacks": [lambda run: run.state.step > 1500]}]
)
def test_a_length_that_the_user_chose_is_not_judged(options):
    assert psd.fit(bowl_at(2.0), params=0.0, optimizer=sgd(1e-6), **options).params < 0.01
