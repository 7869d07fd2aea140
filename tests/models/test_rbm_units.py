"""Potts and Gaussian units, against sums and integrals of their energies as they are written."""

import itertools

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp, softmax

import psd
from psd._backend import to_numpy
from psd.models import RBM, Potts

from ..helpers import to_xp


class Table:
    """Every hidden state against every sequence, or against a fine grid of two measurements."""

    def __init__(self, kind, n_hidden=3):
        rng, is_potts = np.random.default_rng(1), kind == "potts"
        self.rbm = RBM(3 if is_potts else 2, n_hidden, units=Potts(3) if is_potts else kind)
        shapes = self.rbm.param_shapes()
        self.params = {name: 0.7 * rng.standard_normal(shape) for name, shape in shapes.items()}
        self.h = np.array([*itertools.product((0.0, 1.0), repeat=n_hidden)])
        if is_potts:
            self.v, self.cell = np.array([*itertools.product(range(3), repeat=3)]), 1.0
        else:
            self.params |= {"center": np.array([5e3, 0.0]), "scale": np.array([20.0, 1e-4])}
            steps = np.array([*itertools.product(np.arange(-40, 40) + 0.5, repeat=2)]) / 4
            self.v = self.params["center"] + steps * self.params["scale"]
            self.cell = self.params["scale"].prod() / 16

    def energies(self, params, v):
        w, a = params["weight"].reshape(self.h.shape[1], -1), params["visible_bias"].ravel()
        if "scale" in params:
            s = params["scale"] * np.exp(params["log_variance"] / 2)
            z = (v - params["center"]) / s
            own = (z**2 / 2 + np.log(s * np.sqrt(2 * np.pi))).sum(axis=1)
        else:
            z, own = np.eye(3)[v].reshape(len(v), -1), 0
        return (own - z @ a)[:, None] - z @ w.T @ self.h.T - self.h @ params["hidden_bias"]

    def log_z(self, params):
        return logsumexp(-self.energies(params, self.v)) + np.log(self.cell)

    def log_prob(self, params, v):
        return logsumexp(-self.energies(params, v), axis=1) - self.log_z(params)

    def masses(self, beta=1.0):
        return softmax(-beta * self.energies(self.params, self.v)).sum(axis=1)

    def rows(self, count):
        return self.v[np.random.default_rng(2).choice(len(self.v), count, p=self.masses())]

    def fits(self, samples, masses):
        """Whether a chi-squared test accepts the samples. Measurements fall into 16 bins."""

        def bins(v):
            if self.cell == 1:
                return v @ [9, 3, 1]
            standard = (v - self.params["center"]) / self.params["scale"]
            return np.digitize(standard, [-1, 0, 1]) @ [4, 1]

        expected = np.bincount(bins(self.v), masses / masses.sum(), 27) * samples.shape[0]
        counts, is_possible = np.bincount(bins(to_numpy(samples)), minlength=27), expected > 0
        if counts[~is_possible].any():
            return False
        return stats.chisquare(counts[is_possible], expected[is_possible]).pvalue > 1e-4


@pytest.fixture(params=["potts", "gaussian"])
def table(request):
    return Table(request.param)


def test_probabilities_are_those_of_the_energy_and_sum_to_one(xp, table):
    rbm, params, v = table.rbm, *to_xp(xp, (table.params, table.v))
    found = to_numpy(rbm.log_prob(params, v))
    np.testing.assert_allclose(found, table.log_prob(table.params, table.v), rtol=1e-7)
    assert np.exp(found).sum() * table.cell == pytest.approx(1)
    energies = table.energies(table.params, table.v)
    h = to_xp(xp, np.tile(table.h[5], (len(table.v), 1)))
    np.testing.assert_allclose(to_numpy(rbm.energy(params, v, h)), energies[:, 5], atol=1e-9)
    free = to_numpy(rbm.free_energy(params, v))
    np.testing.assert_allclose(free, -logsumexp(-energies, axis=1), atol=1e-9)


def test_conditional_means(xp, table):
    rbm, params, v, h = table.rbm, *to_xp(xp, (table.params, table.v, table.h))
    logits = -table.energies(table.params, table.v)
    expected = softmax(logits, axis=1) @ table.h
    np.testing.assert_allclose(to_numpy(rbm.hidden_means(params, v)), expected, atol=1e-12)
    values = np.eye(3)[table.v] if table.cell == 1 else table.v
    expected = np.tensordot(softmax(logits, axis=0), values, (0, 0))
    np.testing.assert_allclose(to_numpy(rbm.visible_means(params, h)), expected, rtol=1e-5)


@pytest.mark.parametrize("entries", [2**20, 30])
def test_few_sites_are_listed_against_many_hidden_units(xp, monkeypatch, entries):
    monkeypatch.setattr("psd.models._partition._TABLE_ENTRIES", entries)
    table = Table("potts", n_hidden=7)
    params = to_xp(xp, table.params)
    assert table.rbm.log_partition(params).value == pytest.approx(table.log_z(table.params))
    assert table.fits(table.rbm.sample(params, 20_000, rng=0), table.masses())


def test_the_gradient_is_that_of_the_weighted_likelihood(xp, table):
    x, weights = table.rows(7), np.arange(7.0)
    rbm = RBM(x.shape[1], 3, 20, units=table.rbm.units, n_chains=20_000)
    params, v, given = to_xp(xp, (table.params, x, weights))
    grads, _ = rbm.gradient(params, v, rng=0, sample_weight=given)
    for name in table.params.keys() - {"center", "scale"}:
        for index in np.ndindex(table.params[name].shape):
            step = np.zeros_like(table.params[name])
            step[index] = 1e-5
            above, below = (
                table.log_prob(table.params | {name: table.params[name] + s}, x)
                for s in (step, -step)
            )
            expected = np.average(below - above, weights=weights) / 2e-5
            assert to_numpy(grads[name])[index] == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(("method", "beta"), [("exact", 1), ("anneal", 1), ("gibbs", 0.6)])
def test_samples_follow_the_model(xp, table, method, beta):
    options = {"method": method, "burn_in": 30, "thin": 5, "beta": beta}
    samples = table.rbm.sample(to_xp(xp, table.params), 10_000, rng=0, **options)
    assert table.fits(samples, table.masses(beta))
    assert not table.fits(samples, table.masses(0.75 * beta))


def test_annealing_bounds_log_z(xp, table):
    params, x = to_xp(xp, (table.params, table.rows(50)))
    found = table.rbm.log_partition(params, x, method="anneal", max_temperatures=200)
    assert found.lower < table.log_z(table.params) < found.upper < found.lower + 0.6


def test_fit_learns_the_distribution(table):
    x = table.rows(3000)
    run = psd.fit(table.rbm, x, steps=400)
    found = table.rbm.log_likelihood(run.params, x).value
    assert found > table.log_prob(table.params, x).mean() - 0.02


@pytest.mark.parametrize("method", ["exact", "anneal", "gibbs"])
@pytest.mark.parametrize("rows", [1, 6000], ids=["one row", "a row for each"])
def test_clamped_samples_follow_the_conditional(xp, table, method, rows):
    """With many rows, odd samples hold the last unit and even ones the first."""
    row, size = table.rows(1)[0], table.v.shape[1]
    observed = np.eye(size, dtype=bool)[-(np.arange(rows) % 2)]
    given = np.where(observed, row, np.nan if table.cell != 1 else -1)
    params, given, mask = to_xp(xp, (table.params, given, observed))
    options = {"given": given, "observed": mask, "method": method, "burn_in": 20, "thin": 5}
    samples = to_numpy(table.rbm.sample(params, 6000, rng=0, **options))
    for first, unit in [(0, 0), (1, -1)][:rows]:
        assert (samples[first::2, unit] == row[unit]).all()
        assert table.fits(samples[first::2], table.masses() * (table.v[:, unit] == row[unit]))


@pytest.mark.parametrize(("units", "off"), [("binary", 0.0), ("spin", -1.0)])
@pytest.mark.parametrize("rows", [1, 2000])
@pytest.mark.parametrize("n_hidden", [11, 40])
def test_clamped_samples_find_modes_that_sweeps_cannot_cross(units, off, rows, n_hidden):
    """All spins agree, and the bias of the held one, which has no weights, favours neither."""
    weight, bias = np.full((n_hidden, 21), 12 / n_hidden), np.full(21, 0.02)
    weight[:, 0] = 0
    params = {"weight": weight, "visible_bias": bias, "hidden_bias": np.zeros(n_hidden)}
    if units == "binary":
        biases = {"visible_bias": 2 * bias - 2 * weight.sum(0), "hidden_bias": -2 * weight.sum(1)}
        params = {"weight": 4 * weight} | biases
    given, observed = np.full((rows, 21), off), np.arange(21) == 0
    options = {"given": given, "observed": observed, "burn_in": 100}
    samples = RBM(21, n_hidden, units=units).sample(params, 2000, rng=0, **options)
    assert (samples[:, 0] == off).all()
    assert np.mean(samples[:, 1:] == 1) == pytest.approx(1 / (1 + np.exp(-0.8)), abs=0.06)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"given": [0, 1, 2]}, "go together"),
        ({"given": [0, 1, 2], "observed": [0, 1, 2]}, "booleans"),
        ({"given": np.zeros((4, 3)), "observed": [True] * 3}, r"given must have shape \(3,\)"),
        ({"given": [0, 1, 3], "observed": [True] * 3}, "given must hold whole numbers"),
    ],
)
def test_bad_clamps(options, message):
    table = Table("potts")
    with pytest.raises((TypeError, ValueError), match=message):
        table.rbm.sample(table.params, 5, **options)


def test_all_or_none_of_the_units_may_be_held(table):
    row, is_held = table.rows(1)[0], np.ones(table.v.shape[1], bool)
    assert (table.rbm.sample(table.params, 3, given=row, observed=is_held) == row).all()
    free = table.rbm.sample(table.params, 3, rng=0, given=row, observed=~is_held)
    np.testing.assert_array_equal(free, table.rbm.sample(table.params, 3, rng=0))
