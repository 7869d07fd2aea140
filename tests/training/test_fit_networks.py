"""`fit` on networks: learning, validation, dropout, resuming and divergence."""

import pickle

import numpy as np
import pytest

import psd
from psd import optim
from psd.models import CNN, MLP
from tests.helpers import assert_close, assert_identical, to_xp
from tests.models.networks import NETWORKS, problem

OPTIMIZERS = [optim.sgd, optim.adam, optim.muon, optim.adamspectral]


def bars(rng, rows):
    """Noisy images of a bar, and whether it is upright."""
    x, y = 0.2 * rng.standard_normal((rows, 6, 6)), np.arange(rows) % 2
    x[np.arange(rows), rng.integers(6, size=rows)] += 1
    return np.where(y[:, None, None], x.swapaxes(1, 2), x), y


@pytest.mark.parametrize(
    "net",
    [CNN((6, 6, 1), [8], [2], 3), MLP([36, 64, 2], dropout=0.1), MLP([36, 64, 1], loss="logistic")],
    ids=["cnn", "dropout", "logistic"],
)
def test_the_defaults_learn_and_validation_scores_each_epoch(rng, net):
    held_out, seen = bars(rng, 100), []
    run = psd.fit(net, *bars(rng, 600), epochs=8, validation=held_out, callbacks=[seen.append])
    assert (net.predict(run.params, held_out[0]) == held_out[1]).mean() > 0.95
    for name in "loss", "accuracy":
        expected = [net.evaluate(early.params, *held_out)[name] for early in seen]
        assert run.history[f"validation_{name}"] == expected
    assert len(seen) == 8


def test_a_linear_model_with_a_penalty_reaches_the_ridge_solution(xp, rng):
    x, y = rng.standard_normal((40, 3)), rng.standard_normal(40)
    x -= x.mean(axis=0)
    net = MLP([3, 1], loss="squared_error", penalty=0.5)
    run = psd.fit(net, *to_xp(xp, [x, y]), optimizer=optim.sgd(0.5), steps=40, batch_size=None)
    ridge = np.linalg.solve(x.T @ x / 40 + 0.5 * np.eye(3), x.T @ y / 40)
    assert_close(run.params["0.weight"], ridge[None], 1e-5)
    assert_close(run.params["0.bias"], [y.mean()], 1e-5)


def test_dropout_draws_anew_at_each_step():
    net = NETWORKS["dropout"]
    run = psd.fit(net, *problem(net)[1:], optimizer=optim.sgd(0.0), steps=5, batch_size=None)
    assert len(set(run.history["loss"])) == 5


@pytest.mark.parametrize("optimizer", [optim.muon(), optim.adamspectral(rank=2), None])
def test_resuming_gives_the_same_bits(xp, optimizer):
    net = CNN((6, 6, 2), [12], [16, 3], 3, dropout=0.3)
    data, early = to_xp(xp, problem(net, rows=13)[1:]), []
    options = {"batch_size": 4, "report_every": 5}
    whole = psd.fit(net, *data, optimizer=optimizer, steps=10, callbacks=[early.append], **options)
    half = pickle.loads(pickle.dumps(early[0])) if xp is np else early[0]
    rest = psd.fit(
        net,
        *data,
        optimizer=half.optimizer,
        params=half.params,
        state=half.state,
        steps=5,
        **options,
    )
    assert_identical([rest.params, rest.state], [whole.params, whole.state])
    assert rest.history["loss"] == whole.history["loss"][1:]


@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize("name", ["linear", "relu", "cnn", "one_logit", "regression"])
def test_a_huge_step_is_divergence(xp, name, make):
    net = NETWORKS[name]
    _, x, y = to_xp(xp, problem(net, rows=40))
    with pytest.raises(psd.DivergenceError, match="smaller step size") as caught:
        psd.fit(net, x, y, optimizer=make(1e6), steps=20, batch_size=10, validation=(x, y))
    assert caught.value.parameter in net.param_shapes()
    assert np.isfinite(net.evaluate(caught.value.run.params, x, y)["loss"])


@pytest.mark.parametrize("hidden", [[], [32]], ids=["linear", "hidden"])
@pytest.mark.parametrize(
    ("x_unit", "y_unit", "y_offset"), [(1, 1e6, 0), (1, 1, 1e5), (1e4, 1e9, 3e9), (1e-4, 1e-5, 0)]
)
def test_regression_in_any_units_is_learnt_and_is_not_divergence(
    rng, hidden, x_unit, y_unit, y_offset
):
    x = rng.standard_normal((400, 4))
    x, y = x_unit * x, y_offset + y_unit * (x @ [1, -2, 0.5, 1])
    net = MLP([4, *hidden, 1], loss="squared_error")
    run = psd.fit(net, x, y, epochs=15)
    assert np.mean((net.predict(run.params, x) - y) ** 2) < 0.02 * y.var()


def test_weights_that_grow_to_meet_large_targets_are_not_divergence(rng):
    net, x = MLP([2, 1], loss="squared_error"), rng.standard_normal((50, 2))
    run = psd.fit(net, x, x @ [1e7, -3e7], params=net.init(), optimizer=optim.sgd(0.3), steps=60)
    assert_close(run.params["0.weight"], [[1e7, -3e7]], 1e-4)


@pytest.mark.parametrize(
    ("data", "validation", "message"),
    [
        ([np.eye(2)], None, "x and y"),
        ([np.eye(2), [0, 2]], None, "^y must"),
        ([np.eye(2), [0, 1]], np.eye(2), "^validation.*x and y"),
        ([np.eye(2), [0, 1]], (np.eye(3), [0, 1, 1]), "^validation: x must"),
    ],
)
def test_bad_data_is_named(data, validation, message):
    with pytest.raises((TypeError, ValueError), match=message):
        psd.fit(MLP([2, 2]), *data, validation=validation)
