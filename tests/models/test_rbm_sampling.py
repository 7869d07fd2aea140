"""An RBM's samples and gradients against the distributions that enumeration gives."""

import numpy as np
import pytest
from scipy import stats

from psd.models import RBM
from psd.models._jumps import jumped
from tests.helpers import assert_close, assert_identical, relative_error, to_numpy, to_xp
from tests.models.enumeration import Enumeration, random_params

both_units = pytest.mark.parametrize("units", ["binary", "spin"])
PARAMS = random_params(4, 3)


def p_value(exact, samples, probabilities):
    # The total also shows that every sample is a valid state.
    return stats.chisquare(exact.counts(to_numpy(samples)), len(to_numpy(samples)) * probabilities)[
        1
    ]


@both_units
@pytest.mark.parametrize(
    ("method", "beta"), [("auto", 0), ("auto", 1.3), ("anneal", 1), ("gibbs", 0.5), ("gibbs", 1)]
)
def test_samples_follow_the_model(xp, dtype, units, method, beta):
    exact, params = Enumeration(PARAMS, units, beta), to_xp(xp, PARAMS, dtype)
    samples = RBM(4, 3, units=units).sample(
        params, 10_001, rng=0, method=method, burn_in=30, thin=15, n_chains=4000, beta=beta
    )
    assert samples.shape == (10_001, 4)
    assert p_value(exact, samples, exact.p_v) > 1e-3
    assert p_value(exact, samples, Enumeration(PARAMS, units, beta + 0.3).p_v) < 1e-6


@both_units
@pytest.mark.parametrize(("steps", "beta"), [(1, 1), (2, 1), (1, 0.5)])
def test_gibbs_follows_the_transition_matrix(xp, units, steps, beta):
    exact = Enumeration(PARAMS, units, beta)
    params, start = to_xp(xp, (PARAMS, np.tile(exact.v[5], (20_000, 1))))
    samples = RBM(4, 3, units=units).gibbs(params, start, steps, rng=0, beta=beta)
    assert p_value(exact, samples, np.linalg.matrix_power(exact.transition, steps)[5]) > 1e-3


def test_burn_in_and_thinning_count_sweeps_of_one_chain(xp):
    rbm, params = RBM(40, 3), to_xp(xp, random_params(40, 3))
    every = rbm.sample(params, 12, rng=0, method="gibbs", burn_in=0, thin=1, n_chains=1)
    some = rbm.sample(params, 3, rng=0, method="gibbs", burn_in=3, thin=3, n_chains=1)
    assert_identical(some, every[5::3, :])


def test_exact_samples_from_a_small_visible_layer_in_many_blocks(monkeypatch):
    monkeypatch.setattr("psd.models._partition._TABLE_ENTRIES", 20)
    exact = Enumeration(params := random_params(4, 5), "binary")
    assert p_value(exact, RBM(4, 5).sample(params, 5000, rng=0), exact.p_v) > 1e-3


def two_modes(size, share_up):
    """Spins that are nearly all up or all down, and that no Gibbs chain turns over."""
    coupling, bias = 3 / size, np.log(share_up / (1 - share_up)) / (2 * size * np.tanh(3))
    return {
        "weight": np.full((size, size), coupling),
        "visible_bias": np.full(size, bias),
        "hidden_bias": np.zeros(size),
    }


@pytest.mark.parametrize(("size", "start"), [(12, None), (100, None), (100, -np.ones((1, 100)))])
def test_samples_give_modes_their_weights(size, start):
    rbm, params = RBM(size, size, units="spin"), two_modes(size, 0.8)
    samples = rbm.sample(params, 1000, rng=0, start=start, burn_in=100)
    assert np.mean(samples.sum(axis=1) > 0) == pytest.approx(0.8, abs=0.04)


def test_plain_gibbs_chains_stay_near_their_start():
    rbm, start = RBM(100, 100, units="spin"), np.outer([1, -1, -1], np.ones(100))
    samples = rbm.sample(two_modes(100, 0.8), 5, rng=0, start=start, method="gibbs", burn_in=20)
    assert np.sign(samples.sum(axis=1)).tolist() == [1, -1, -1, 1, -1]


def test_chains_that_have_not_converged_give_a_warning():
    with pytest.warns(RuntimeWarning, match="wrong weights"):
        RBM(200, 100).sample(random_params(200, 100), 1000, rng=0, burn_in=2)


@both_units
def test_jumps_alone_keep_the_distribution_and_reach_it(xp, units):
    rbm, exact = RBM(4, 3, units=units), Enumeration(PARAMS, units)
    params, targets, chains = to_xp(xp, (PARAMS, exact.v[[1, 1, 7]], exact.h[[2] * 5000]))
    machine = rbm._machine(params)
    for key in range(40):
        chains = jumped(machine, targets, chains, range(5000), key)
    counts = (to_numpy(chains)[:, None] == exact.h).all(axis=2).sum(axis=0)
    assert stats.chisquare(counts, 5000 * exact.joint.sum(axis=0)).pvalue > 1e-3


@both_units
def test_the_training_gradient_is_that_of_the_likelihood(rng, units):
    rbm, v = RBM(4, 3, gibbs_steps=2, units=units, n_chains=20_000), 1 - rng.random((13, 4))
    carry, found = None, []
    for key in range(15):
        _, grads, carry = rbm.batch_gradient(PARAMS, (v,), carry, key)
        found.append(grads)
    for name, expected in finite_differences(units, v).items():
        np.testing.assert_allclose(np.mean([g[name] for g in found[5:]], 0), expected, atol=0.012)


def test_a_unit_that_no_chain_turns_on_still_has_its_gradient():
    # The model has the unit on ten times as often as the data has, so its bias must fall.
    params = {name: 0 * x for name, x in PARAMS.items()} | {
        "visible_bias": np.full(4, np.log(1e-4))
    }
    batch, carry = (np.full((10, 4), 1e-5),), None
    for key in range(2):
        _, grads, carry = RBM(4, 3).batch_gradient(params, batch, carry, key)
    np.testing.assert_allclose(grads["visible_bias"], 9e-5, rtol=1e-2)


def test_noise_is_fresh_unless_seeded():
    rbm, v, generator = RBM(4, 3), np.zeros((100, 4)), np.random.default_rng(0)
    for rng in None, generator:
        assert not np.array_equal(rbm.gibbs(PARAMS, v, rng=rng), rbm.gibbs(PARAMS, v, rng=rng))
    assert not np.array_equal(rbm.gibbs(PARAMS, v), rbm.gibbs(PARAMS, v))
    assert_identical(rbm.gibbs(PARAMS, v, rng=3), rbm.gibbs(PARAMS, v, rng=3))


@both_units
def test_back_ends_draw_the_same_chains(xp, rng, units):
    # Large enough for the tuned products. In float64 no draw is close enough to be in doubt.
    rbm, params = RBM(301, 67, gibbs_steps=2, units=units), random_params(301, 67)
    params["visible_bias"] -= 4
    v = np.where(rng.random((131, 301)) < 0.1, 1.0, rbm.visible_units.low)
    expected, expected_chains = rbm.gradient(params, v, rng=1)
    grads, chains = rbm.gradient(*to_xp(xp, (params, v)), rng=1)
    assert_identical(chains, expected_chains)
    for name in params:
        assert_close(grads[name], expected[name], 1e-12)


def finite_differences(units, v):
    grads = {name: np.zeros_like(param) for name, param in PARAMS.items()}
    for name, grad in grads.items():
        for index in np.ndindex(grad.shape):
            for sign in 1, -1:
                moved = PARAMS[name].copy()
                moved[index] += sign * 1e-6
                loss = -Enumeration(PARAMS | {name: moved}, units).log_likelihood(v)
                grad[index] += sign * loss / 2e-6
    return grads


@both_units
def test_persistent_chains_reach_the_gradient_of_the_likelihood(xp, dtype, rng, units):
    rbm, v = RBM(4, 3, gibbs_steps=1, units=units, n_chains=20_000), rng.random((13, 4))
    (params, batch), chains, found = to_xp(xp, (PARAMS, v), dtype), None, []
    for seed in range(25):
        grads, chains = rbm.gradient(params, batch, chains, rng=seed)
        found.append(to_numpy(grads))
    for name, expected in finite_differences(units, v).items():
        assert found[-1][name].dtype == dtype
        mean = np.mean([grads[name] for grads in found[15:]], axis=0)
        np.testing.assert_allclose(mean, expected, atol=0.012)


@both_units
@pytest.mark.parametrize("k", [1, 2, 3])
def test_contrastive_divergence_takes_k_steps_from_the_data(xp, units, k):
    strong = PARAMS | {"weight": 3 * PARAMS["weight"]}
    exact, start = Enumeration(strong, units), np.eye(16)[[2, 12]].mean(axis=0)
    rbm = RBM(4, 3, k, persistent=False, units=units, n_chains=100_000)
    grads, chains = rbm.gradient(*to_xp(xp, (strong, exact.v[[2, 12]])), rng=0)
    end = exact.statistics(start @ np.linalg.matrix_power(exact.transition, k))
    assert chains is None
    for name, data in exact.statistics(start).items():
        np.testing.assert_allclose(to_numpy(grads[name]), end[name] - data, atol=0.012)


@pytest.mark.parametrize(("rows", "n_chains"), [(10, 7), (3, 7), (1, 1)])
def test_each_phase_is_its_own_mean(xp, rng, rows, n_chains):
    # These biases hold every chain at one state, so the negative phase has no noise.
    state, v = np.array([1.0, 0, 1, 0]), rng.random((rows, 4))
    params = PARAMS | {"visible_bias": 200 * state - 100}
    grads, chains = RBM(4, 3, n_chains=n_chains).gradient(*to_xp(xp, (params, v)), rng=0)
    data, model = (
        1 / (1 + np.exp(-x @ params["weight"].T - params["hidden_bias"])) for x in (v, state)
    )
    assert chains.shape == (n_chains, 3)
    assert relative_error(grads["weight"], np.outer(model, state) - data.T @ v / rows) < 1e-12
    assert relative_error(grads["visible_bias"], state - v.mean(axis=0)) < 1e-12
    assert relative_error(grads["hidden_bias"], model - data.mean(axis=0)) < 1e-12


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_samples", 0),
        ("burn_in", -1),
        ("thin", 0),
        ("beta", -1),
        ("rng", "a"),
        ("method", "mcmc"),
        ("start", np.ones((2, 3))),
    ],
)
def test_bad_sampling_options(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        RBM(4, 3).sample(PARAMS, **{"n_samples": 2, name: value})


def test_samples_have_narrow_modes_that_noise_does_not_fall_into():
    rng = np.random.default_rng(0)
    patterns = rng.integers(2, size=(3, 60))
    # A hidden unit that is on holds the visible ones at its pattern, and all else is noise.
    weight = 6.0 * (2 * patterns - 1)
    bias = 60 * np.log(2) - np.logaddexp(0, weight).sum(axis=1)
    params = {"weight": weight, "visible_bias": np.zeros(60), "hidden_bias": bias}
    samples = RBM(60, 3).sample(params, 1000, rng=0, method="anneal", burn_in=100)
    shares = ((samples[:, None] != patterns).sum(axis=2) < 5).mean(axis=0)
    assert shares == pytest.approx([0.25] * 3, abs=0.06)


def test_samples_have_a_narrow_mode_that_a_few_of_many_hidden_units_hold_up():
    rng = np.random.default_rng(0)
    pattern = rng.choice([-1, 1], 200)
    # Six units each know a blurred pattern, and together they are on for half of the time.
    group = 1.2 * (pattern + 1.5 * rng.standard_normal((6, 200)))
    gain = np.logaddexp(0, group.sum(axis=0)).sum() - 200 * np.log(2)
    inputs = group @ (group.sum(axis=0) > 0)
    params = {
        "weight": np.r_[group, 1e-3 * rng.standard_normal((194, 200))],
        "visible_bias": np.zeros(200),
        "hidden_bias": np.r_[(inputs.sum() - gain) / 6 - inputs, np.zeros(194)],
    }
    samples = RBM(200, 200).sample(params, 300, rng=0, burn_in=100)
    assert np.mean((2 * samples - 1) @ pattern > 100) == pytest.approx(0.5, abs=0.1)
