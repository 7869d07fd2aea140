"""Default training on data with separate modes, which Gibbs chains do not cross."""

import dataclasses
import math

import numpy as np
import pytest
from scipy.special import expit, logsumexp, softmax

import psd
from psd.models import RBM


def two_peaks(rows, rng):
    """64 spins, all up or all down, with 2% flipped. The true mean log p is -6.97."""
    return rng.choice([-1, 1], (rows, 1)) * np.where(rng.random((rows, 64)) < 0.02, -1, 1)


def ising(size, rows, rng):
    """Periodic square lattices at T = 1.8, by checkerboard Gibbs sampling."""
    spins, black = np.ones((rows, size, size), np.int8), np.indices((size, size)).sum(axis=0) % 2
    for sweep in range(40):
        field = sum(np.roll(spins, shift, axis) for shift in (1, -1) for axis in (1, 2))
        drawn = np.where(rng.random(spins.shape) < expit(2 * field / 1.8), 1, -1)
        spins = np.where(black == sweep % 2, drawn, spins).astype(np.int8)
    return spins.reshape(rows, -1) * rng.choice([-1, 1], (rows, 1))


def binary_set(data_dir, name):
    paths = (data_dir / "binary" / f"{name}.{part}.csv.gz" for part in ("train", "valid"))
    return [np.loadtxt(path, np.float32, delimiter=",") for path in paths]


def hidden_states_and_log_z(params):
    """The visible means and the probability of every binary hidden state, with no code of psd's."""
    weight, a, b = (params[k].astype(float) for k in ("weight", "visible_bias", "hidden_bias"))
    h = np.arange(2 ** len(b))[:, None] >> np.arange(len(b)) & 1
    logits = np.logaddexp(0, h @ weight + a).sum(axis=1) + h @ b
    return expit(h @ weight + a), softmax(logits), logsumexp(logits)


@pytest.mark.parametrize(
    ("seed", "optimizer"),
    [(0, None), (1, None), (2, None), (0, psd.optim.adam(psd.optim.LinearDecay(0.01, 400)))],
)
def test_two_peaks(seed, optimizer):
    rbm, x = RBM(64, 16, units="spin"), two_peaks(12_000, np.random.default_rng(seed))
    run = psd.fit(rbm, x[:10_000], steps=400, rng=seed, optimizer=optimizer, validation=x[10_000:])
    assert run.history["validation_loss"][-1] == pytest.approx(6.97, abs=0.5)


@pytest.mark.parametrize(("size", "hidden", "least"), [(8, 16, -6.75 - 1), (16, 256, -24.4 - 5)])
def test_a_cold_ising_lattice(size, hidden, least):
    rbm, x = RBM(size**2, hidden, units="spin"), ising(size, 4000, np.random.default_rng(0))
    params = psd.fit(rbm, x[:3000], steps=400).params
    assert rbm.log_likelihood(params, x[3000:], tolerance=3).lower > least
    is_up = rbm.sample(params, 400, rng=0, burn_in=200).sum(axis=1) > 0
    assert is_up.mean() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("seed", range(6))
def test_random_mixtures_of_peaks_get_their_weights(seed):
    rng, count = np.random.default_rng(seed), 2 + seed % 4
    weights = 0.05 + (1 - 0.05 * count) * rng.dirichlet(np.ones(count))
    peaks = np.where(rng.random((count, 40)) < 0.5, 0.97, 0.03)
    x = 1.0 * (rng.random((5000, 40)) < peaks[rng.choice(count, 5000, p=weights)])
    rbm = RBM(40, 10)
    params = psd.fit(rbm, x[:4000], steps=500, rng=seed).params

    means, probabilities, log_z = hidden_states_and_log_z(params)
    nearest = np.abs(means[:, None] - peaks).sum(axis=2).argmin(axis=1)
    np.testing.assert_allclose(np.bincount(nearest, probabilities), weights, atol=0.05)
    v = x[4000:]
    truth = logsumexp(v @ np.log(peaks.T) + (1 - v) @ np.log(1 - peaks.T), b=weights, axis=1)
    assert -rbm.free_energy(params, v).mean() - log_z > truth.mean() - 0.5


def test_mnists_zeros_and_ones_keep_their_shares(data_dir):
    images, labels, *_ = psd.datasets.load_mnist(data_dir)
    x, y = images[labels < 2].reshape(-1, 784) > 0.5, labels[labels < 2]
    one, zero = x[y == 1].mean(axis=0), x[y == 0].mean(axis=0)

    def is_one(rows):
        return (rows - (one + zero) / 2) @ (one - zero) > 0

    rbm = RBM(784, 12)
    params = psd.fit(rbm, x, steps=1200).params
    means, probabilities, _ = hidden_states_and_log_z(params)
    share = probabilities @ is_one(means)
    assert share == pytest.approx(is_one(x).mean(), abs=0.1)
    assert is_one(rbm.sample(params, 1000, rng=0)).mean() == pytest.approx(share, abs=0.05)


@pytest.mark.parametrize(("hidden", "steps", "least"), [(20, None, -14.5), (200, 1500, -14)])
def test_mushrooms(data_dir, hidden, steps, least):
    (x, held_out), rbm = binary_set(data_dir, "mushrooms"), RBM(112, hidden)
    params = psd.fit(rbm, x, steps=steps).params
    assert rbm.log_likelihood(params, held_out, tolerance=3).lower > least


def test_the_validation_loss_shows_overfitting(data_dir, monkeypatch):
    monkeypatch.setattr("psd.models._partition._LONG_RUN", 300)
    (x, held_out), rbm = binary_set(data_dir, "nips"), RBM(500, 200)
    options = {"optimizer": psd.optim.rmsspectral(), "validation": held_out, "report_every": 1000}
    early, late = (psd.fit(rbm, x, steps=steps, **options) for steps in (40, 250))
    errors = [run.history["validation_reconstruction_error"][-1] for run in (early, late)]
    losses = [run.history["validation_loss"][-1] for run in (early, late)]
    assert errors[1] < errors[0]
    assert losses[1] > losses[0] + 5


def test_a_loss_that_takes_too_long_is_left_out_until_the_last_report(rng):
    rbm, x = RBM(64, 40, units="spin"), two_peaks(500, rng)
    run = psd.fit(rbm, x, steps=6, validation=x)
    assert set(rbm.scores(run.params, (x,), seconds=0.01)) == {"reconstruction_error"}
    assert all(map(math.isfinite, run.history["validation_reconstruction_error"]))
    expected = -rbm.log_likelihood(run.params, x).value
    assert run.history["validation_loss"][-1] == pytest.approx(expected, abs=0.5)


def test_a_step_is_shortened_to_the_reach_of_its_chains(rng):
    rbm, x = RBM(64, 100, units="spin"), 1.0 * two_peaks(250, rng)
    params = {name: p.astype(float) for name, p in rbm.init().items()}
    optimizer = rbm.default_optimizer(params, (x,), 1000, 250)
    _, grads, carry = rbm.batch_gradient(params, (x,), None, 0)
    grads |= {name: 0 * grads[name] for name in ("visible_bias", "hidden_bias")}
    moved, state = optimizer.step(params, grads, optimizer.init(params), carry)
    # No chain has moved yet, so the reach is the limit itself.
    v, h = carry["visible"], carry["chains"]
    assert np.std(rbm.energy(moved, v, h) - rbm.energy(params, v, h)) == pytest.approx(
        optimizer.limit
    )
    # With 8 visible and 2 hidden spins turned over since the last step, it is longer.
    earlier = [np.c_[-v[:, :8], v[:, 8:]], np.c_[-h[:, :2], h[:, 2:]]]
    moved, _ = optimizer.step(params, grads, state._replace(step=0, chains=earlier), carry)
    assert np.std(rbm.energy(moved, v, h) - rbm.energy(params, v, h)) == pytest.approx(
        optimizer.limit * math.sqrt((1 + 8 * 4) * (1 + 2 * 4))
    )


def test_the_default_prior_shrinks_the_weights_unless_the_model_has_its_own(rng):
    rbm, x = RBM(64, 100, units="spin"), 1.0 * two_peaks(250, rng)
    optimizer = rbm.default_optimizer(params := rbm.init(), (x,), 1000, 250)
    _, grads, carry = rbm.batch_gradient(params, (x,), None, 0)
    optimizer = dataclasses.replace(optimizer, optimizer=psd.optim.sgd(1.0), limit=1e6)
    zeros = {name: 0 * grad for name, grad in grads.items()}
    moved, _ = optimizer.step(params, zeros, optimizer.init(params), carry)
    expected = -optimizer.l1 * np.sign(params["weight"])
    assert optimizer.l1 > 0
    np.testing.assert_allclose(moved["weight"] - params["weight"], expected, rtol=1e-3)
    assert RBM(64, 100, l1=1e-4).default_optimizer(params, (x,), 1000, 250).l1 == 0


def test_without_balancing_fit_takes_the_steps_of_plain_pcd(rng):
    rbm, x = RBM(64, 8, units="spin", balance_modes=False), 1.0 * two_peaks(20, rng)
    params, carry, chains = rbm.init(), None, None
    for seed in range(3):
        _, grads, carry = rbm.batch_gradient(params, (x,), carry, psd._keys.key_of(seed))
        expected, chains = rbm.gradient(params, x, chains, seed)
        assert all(np.array_equal(grads[name], expected[name]) for name in grads)
