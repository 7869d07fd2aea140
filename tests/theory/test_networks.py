"""The softmax bound, and SSD with each layer's estimated step size."""

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit

import psd
from psd import theory
from psd.models import CNN, MLP
from tests.helpers import to_xp


def problem(rng, net, rows=12):
    params = {name: rng.standard_normal(shape) for name, shape in net.param_shapes().items()}
    return params, rng.standard_normal((rows, 4)), rng.integers(3, size=rows)


@pytest.mark.parametrize("size", [1e-3, 0.1, 1, 30])
def test_the_softmax_bound_holds_for_any_step(rng, size):
    net = MLP([4, 5, 3], "tanh")
    for _ in range(5):
        params, x, y = problem(rng, net)
        step = {name: size * rng.standard_normal(p.shape) for name, p in params.items()}
        moved = [{n: p + t * step[n] for n, p in params.items()} for t in (0, 1, 1e-6, -1e-6)]
        logits, new, ahead, behind = (net.apply(p, x) for p in moved)
        bound = theory.softmax_bound(logits, new, (ahead - behind) / 2e-6, y)
        assert 0 <= bound - net.evaluate(moved[1], x, y)["loss"] < 1000 * size**2


def test_both_terms_of_the_softmax_bound_are_tight(xp):
    def bound(*arrays):
        return theory.softmax_bound(*to_xp(xp, [np.array([a]) for a in (*arrays, 0)]))

    rise = bound([0, 0], [0.01, -0.01], [0.01, -0.01]) - np.log(2) + 0.01
    assert rise == pytest.approx(np.log(np.cosh(0.01)), rel=1e-4)
    # A confident mistake, worsened by a change that the derivative does not see.
    assert bound([0, 40], [-1e-3, 40.001], [0, 0]) - 40 == pytest.approx(2e-3, rel=1e-3)


@pytest.mark.parametrize(
    ("activation", "function", "slope"),
    [("relu", lambda z: np.maximum(z, 0), 1), ("tanh", np.tanh, 1), ("logistic", expit, 0.25)],
)
def test_the_estimates_against_finite_differences(xp, rng, activation, function, slope):
    net = MLP([4, 5, 6, 3], activation)
    params, x, _ = problem(rng, net, rows=3)
    expected, h = np.zeros(2), 1e-4
    for row in x:
        z = params["0.weight"] @ row + params["0.bias"]
        nudged = function(z) + h * np.stack([np.eye(5), -np.eye(5)])
        logits = function(nudged @ params["1.weight"].T + params["1.bias"]) @ params["2.weight"].T
        jacobian = abs(logits[0] - logits[1]) / (2 * h)
        bend = abs(function(z + h) - 2 * function(z) + function(z - h)).max() / h**2
        squares, sums = (jacobian**2).sum(axis=0).max(), jacobian.sum(axis=0).max()
        weight = row @ row * (squares * slope**2 + 2 * jacobian.max() * bend)
        expected += np.array([weight, (sums * slope) ** 2 + 2 * sums * bend]) / 3
    found = theory.layer_smoothness(net, *to_xp(xp, (params, x)))
    assert [found["0.weight"], found["0.bias"]] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("penalty", [0, 50])
@pytest.mark.parametrize("activation", ["tanh", "logistic"])
def test_the_estimates_cover_the_measured_smoothness(rng, activation, penalty):
    net = MLP([4, 5, 3], activation, penalty=penalty)
    params, x, y = problem(rng, net)
    measured = theory.local_smoothness(lambda p: net.loss_and_grad(p, x, y)[1], params, steps=5)
    for name, estimate in theory.layer_smoothness(net, params, x).items():
        assert measured[name] <= estimate < 100 * measured[name]


def test_a_dead_layer_gets_no_step(rng):
    net = MLP([4, 5, 3], dropout=0.5)
    params, x, _ = problem(rng, net)
    assert theory.ssd_step_sizes(net, params | {"0.bias": np.full(5, -99.0)}, x)["1.weight"] == 0


@pytest.mark.parametrize("activation", ["relu", "tanh", "logistic"])
def test_ssd_learns_the_digits_with_no_tuning(activation):
    data, net = psd.datasets.load_digits(), MLP([64, 32, 10], activation)
    run = psd.fit(
        net,
        *data[:2],
        optimizer=psd.optim.ssd(0),
        extras=theory.ssd_extras(net),
        batch_size=250,
        epochs=30,
    )
    assert net.evaluate(run.params, *data[2:])["accuracy"] > 0.94


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (CNN((8, 8, 1), [2], [3]), "but net has Conv"),
        (MLP([2, 1], loss="squared_error"), "cross_entropy"),
        (MLP([2, 2], penalty=lambda params: (0, {})), "penalty to be a number"),
    ],
)
def test_other_networks_are_refused_at_once(net, message):
    with pytest.raises(ValueError, match=message):
        theory.ssd_extras(net)


def test_the_step_sizes_of_weighted_sparse_rows_are_those_of_repeated_dense_ones(rng):
    net, counts, x = MLP([3, 5, 2], "tanh"), np.array([1, 0, 9, 2]), rng.normal(size=(4, 3))
    batch = net.check_data((sparse.csr_array(x), [0, 1, 1, 0], counts))
    found = theory.ssd_extras(net)(net.init(), batch)["learning_rate"]
    assert found == pytest.approx(theory.ssd_step_sizes(net, net.init(), x.repeat(counts, 0)))
