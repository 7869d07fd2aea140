import math

import numpy as np
import pytest

import psd
from tests.models.enumeration import Enumeration


def bowl(w, batch, rng):
    return 2 * w @ w, 4 * w


def sweep(step_sizes, **options):
    options = {"optimizer": psd.optim.sgd, "validation": lambda w: abs(w[0])} | options
    return psd.sweep(bowl, params=np.ones(1), steps=5, step_sizes=step_sizes, **options)


def test_losses_are_those_of_gradient_descent():
    found = sweep([0.4, 0.1, 0.2])
    assert found.losses == pytest.approx({size: abs(1 - 4 * size) ** 5 for size in (0.1, 0.2, 0.4)})
    assert found.step_size == 0.2
    assert found.run.params == pytest.approx([0.2**5])


@pytest.mark.parametrize(
    ("given", "extend", "best"),
    [([0.025, 0.05], 0, 0.05), ([0.025, 0.05], 5, 0.2), ([400, 4000], 5, 0.4)],
)
def test_the_grid_grows_past_its_best_end(given, extend, best):
    assert sweep(given, extend=extend).step_size == best


def test_divergence_counts_as_an_infinite_loss():
    assert sweep([0.1, 0.2, 1e6]).losses[1e6] == math.inf
    with pytest.raises(psd.DivergenceError):
        sweep([1e6])


@pytest.mark.parametrize("rng", [None, np.random.default_rng(0)], ids=["fresh", "generator"])
def test_all_runs_share_their_start_and_batches(rng):
    x = np.random.default_rng(0).standard_normal((40, 3))
    data, net = (x, (x[:, 0] > 0).astype(int)), psd.models.MLP([3, 2])
    found = psd.sweep(
        net,
        *data,
        optimizer=lambda size: psd.optim.sgd(0.1),
        step_sizes=[1, 2],
        validation=data,
        epochs=1,
        extend=0,
        rng=rng,
    )
    assert found.losses[1] == found.losses[2] == net.evaluate(found.run.params, *data)["loss"]


@pytest.mark.parametrize("seed", [3, np.int64(3)])
def test_a_seed_means_what_it_does_to_fit(seed):
    def noisy(w, batch, rng):
        return 0.0, rng.standard_normal(1)

    options = {"params": np.ones(1), "steps": 2, "rng": seed}
    found = psd.sweep(noisy, optimizer=psd.optim.sgd, step_sizes=[1], validation=sum, **options)
    assert found.run.params == psd.fit(noisy, optimizer=psd.optim.sgd(1), **options).params


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ([], {}, "step_sizes"),
        ([0], {}, "step_sizes"),
        (0.1, {}, "step_sizes"),
        ([1], {"optimizer": psd.optim.sgd(0.1)}, "function of the step size"),
        ([1], {"validation": None}, "validation"),
        ([0.1], {"validation": lambda w: {"accuracy": 1}}, '"loss"'),
    ],
)
def test_bad_arguments_are_named(sizes, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(sizes, **options)


def test_an_rbm_is_chosen_by_its_likelihood(rng):
    x, rbm = (rng.random((60, 5)) < 0.3).astype(float), psd.models.RBM(5, 3)
    options = {"optimizer": psd.optim.sgd, "steps": 20, "extend": 0}
    found = psd.sweep(rbm, x[:40], validation=x[40:], step_sizes=[0.01, 0.1], **options)
    expected = -Enumeration(found.run.params, "binary").log_likelihood(x[40:])
    assert found.losses[found.step_size] == pytest.approx(expected)


_BITS = np.repeat(np.eye(4), 3, axis=1)[np.arange(40) % 4]
_RBM, _NET = psd.models.RBM(12, 4), psd.models.MLP([12, 4])


@pytest.mark.parametrize(
    ("call", "score"),
    [
        ((_RBM, _BITS), lambda p: _RBM.log_likelihood(p, _BITS)),
        ((_RBM, _BITS), lambda p: {"loss": _RBM.log_likelihood(p, _BITS)}),
        ((_RBM, _BITS), lambda p: _RBM.log_likelihood(p, _BITS).value),
        (
            (_NET, _BITS, np.arange(40) % 4),
            lambda p: np.mean(_NET.predict(p, _BITS[:4]) == range(4)),
        ),
    ],
)
def test_a_score_for_which_higher_is_better_is_refused(call, score):
    options = {"optimizer": psd.optim.sgd, "step_sizes": [0.3, 1], "steps": 100, "extend": 0}
    with pytest.raises(ValueError, match="lower is better"):
        psd.sweep(*call, validation=score, **options)


def test_a_loss_that_overfitting_raises_is_accepted():
    rng, net = np.random.default_rng(0), psd.models.MLP([10, 50, 2])
    x = rng.standard_normal((400, 10))
    y = (x[:, 0] + rng.standard_normal(400) > 0).astype(int)
    options = {"optimizer": psd.optim.adam, "step_sizes": [1e-4, 0.03], "steps": 150, "extend": 0}
    found = psd.sweep(
        net, x[:60], y[:60], validation=lambda p: net.evaluate(p, x[60:], y[60:])["loss"], **options
    )
    assert found.losses[0.03] > 2 * found.losses[1e-4]
    assert found.step_size == 1e-4
