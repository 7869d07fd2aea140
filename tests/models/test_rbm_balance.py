"""The last step of an RBM's training, against the modes' exact weights."""

import itertools

import numpy as np
import pytest
from scipy.special import gammaln, softmax

import psd
from psd.models import RBM, Potts
from psd.models._balance import _validated_tilt
from tests.helpers import assert_identical, to_numpy, to_xp

N, COUPLING = 60, 0.03
SPINS = RBM(N, 150, units="spin")
UP_AND_DOWN = np.outer([1, -1], np.ones(N))


def magnet(log_odds_of_up):
    return {
        "weight": np.full((150, N), COUPLING),
        "visible_bias": np.full(N, log_odds_of_up / (2 * N)),
        "hidden_bias": np.zeros(150),
    }


def share_up(params):
    """The couplings are all equal, so a state's weight depends only on how many spins are up."""
    up = np.arange(N + 1)
    sums = 2 * up - N
    hidden = np.log(np.cosh(COUPLING * sums[:, None] + params["hidden_bias"])).sum(axis=1)
    ways = -gammaln(up + 1) - gammaln(N - up + 1)
    return softmax(ways + hidden + params["visible_bias"][0] * sums) @ (sums > 0)


@pytest.mark.parametrize("log_odds", [-4, 15])
def test_modes_get_the_weights_of_the_data(xp, log_odds):
    params, x = to_xp(xp, (magnet(log_odds), np.repeat(UP_AND_DOWN, [30, 70], axis=0)))
    found = to_numpy(SPINS.finished(params, itertools.repeat((x,)), 100, 0))
    assert abs(share_up(magnet(log_odds)) - 0.3) > 0.25
    assert share_up(found) == pytest.approx(0.3, abs=0.04)


def test_rows_count_by_their_weights():
    batch = SPINS.check_data((np.tile(UP_AND_DOWN, (50, 1)), np.tile([4, 1], 50)))
    found = SPINS.finished(magnet(-2), itertools.repeat(batch), 100, 0)
    assert share_up(found) == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize("units", [Potts(3), "gaussian"])
def test_other_units_get_their_weights_too(rng, units, monkeypatch):
    is_first = np.arange(1000)[:, None] < 300
    if units == "gaussian":
        x = 2 * is_first + 0.3 * rng.standard_normal((1000, 30))
    else:
        x = np.where(rng.random((1000, 30)) < 0.1, 1, 2 * is_first)
    rbm = RBM(30, 6, units=units)

    def exact_share(params):
        return np.mean(rbm.sample(params, 4000, 0, method="exact").mean(axis=1) > 1)

    params = psd.fit(rbm, x, steps=200).params
    # The layer is narrow only so that its modes' weights can be known exactly.
    monkeypatch.setattr("psd.models._balance._NARROW", 0)
    found = rbm.finished(params, itertools.repeat((x[:400],)), 200, 0)
    # So short a run leaves the share anywhere from 0.2 to 0.45, by its seed.
    assert exact_share(params) < 0.5
    assert exact_share(found) == pytest.approx(0.75, abs=0.05)


@pytest.mark.parametrize(
    ("rbm", "params"),
    [
        (SPINS, magnet(2) | {"weight": np.full((150, N), 0.002)}),
        (RBM(N, 150, units="spin", balance_modes=False), magnet(2)),
        (RBM(N, 150, units="spin", persistent=False), magnet(2)),
    ],
)
def test_chains_that_mix_and_plain_methods_are_left_alone(rbm, params):
    batches = itertools.repeat((np.tile(UP_AND_DOWN, (50, 1)),))
    assert_identical(rbm.finished(params, batches, 100, 0), params)


def test_weights_that_are_noise_change_little(rng):
    # The chains are draws of the data already, and a few of them hold nearly all the weight.
    log_weights, excesses = 6 * rng.standard_normal(500), rng.standard_normal((500, 32))
    tilt = _validated_tilt(log_weights, excesses, np.linspace(0.04, 0.3, 32))
    assert tilt @ tilt / 2 < 1


def test_fit_finishes_once_and_only_with_the_default_optimizer(rng):
    calls = []

    class Marked(RBM):
        def finished(self, params, batches, steps, key):
            calls.append((steps, next(batches)[0].shape))
            return params | {"hidden_bias": 0 * params["hidden_bias"] + 7}

    x = rng.random((40, 5))
    run = psd.fit(Marked(5, 3), x, steps=6, batch_size=10, report_every=2)
    psd.fit(Marked(5, 3), x, steps=6, optimizer=psd.optim.sgd(0.1))
    assert calls == [(6, (10, 5))]
    assert run.params["hidden_bias"].tolist() == [7] * 3
