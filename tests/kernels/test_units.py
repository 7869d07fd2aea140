"""Stochastic units against SciPy and the portable definitions, and the quality of their bits."""

import array_api_strict
import numpy as np
import pytest
from scipy import special, stats

from psd import _kernels, _keys
from tests.helpers import assert_close, assert_identical, to_numpy, to_xp

SHAPES = [(1, 1), (3, 31), (700, 7), (130, 33), (9, 961), (3, 4099)]
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)
KEY = 0xFEDCBA9876543210


def example(rng, shape, dtype):
    return 3 * rng.standard_normal(shape).astype(dtype), rng.standard_normal(shape[1]).astype(dtype)


def uniforms(shape, key):
    return _kernels.add_noise(np.zeros(shape), 0.5, key) + 0.5


@every_shape
@pytest.mark.parametrize("off", [0.0, -1.0])
def test_means_and_softplus(xp, dtype, rng, shape, off):
    field, bias = example(rng, shape, dtype)
    logit, tolerance = 0.5 * (field.astype(float) + bias), 10 * np.finfo(dtype).eps
    means = _kernels.activate(*to_xp(xp, (field, bias)), 0.5, off)
    np.testing.assert_allclose(
        to_numpy(means), off + (1 - off) * special.expit(logit), rtol=0, atol=tolerance
    )
    sums = _kernels.softplus_sums(*to_xp(xp, (field, bias)), 0.5)
    assert_close(sums, np.logaddexp(0, logit).sum(axis=1), tolerance)


def test_the_whole_range_of_logits(xp, dtype):
    logits = np.r_[np.linspace(-110, 110, 2201), -1e30, -1000, -709.5, 709.5, 1000, 1e30]
    field, bias = to_xp(xp, (logits[:, None], np.zeros(1)), dtype)
    logits, info = logits.astype(dtype).astype(float), np.finfo(dtype)
    means = to_numpy(_kernels.activate(field, bias, 1.0, 0.0))[:, 0]
    np.testing.assert_allclose(means, special.expit(logits), 8 * info.eps, 4 * info.tiny)
    sums = to_numpy(_kernels.softplus_sums(field, bias, 1.0))
    np.testing.assert_allclose(sums, np.logaddexp(0, logits), 4 * info.eps, 4 * info.eps)
    draws = to_numpy(_kernels.activate(field, bias, 1.0, 0.0, KEY))[:, 0]
    assert np.array_equal(draws[abs(logits) > 25], logits[abs(logits) > 25] > 0)


def test_a_long_row_of_zero_logits_does_not_overflow(xp, dtype):
    sums = _kernels.softplus_sums(*to_xp(xp, (np.zeros((1, 5000)), np.zeros(5000)), dtype), 1.0)
    assert_close(sums, [5000 * np.log(2)], 1e-6)


@every_shape
@pytest.mark.parametrize("key", [0, KEY, 2**64 - 1])
def test_every_back_end_draws_the_same(xp, dtype, rng, shape, key):
    field, bias = example(rng, shape, dtype)
    noise = _kernels.add_noise(to_xp(xp, field), 2.0, key)
    portable = to_numpy(_kernels.add_noise(array_api_strict.zeros(shape), 2.0, key))
    assert_close(noise, field + portable, 10 * np.finfo(dtype).eps)
    draws = to_numpy(_kernels.activate(*to_xp(xp, (field, bias)), 0.5, -1.0, key))
    margin = special.expit(0.5 * (field.astype(float) + bias)) - (portable / 4 + 0.5)
    assert np.array_equal(draws[abs(margin) > 1e-6], np.sign(margin[abs(margin) > 1e-6]))


def test_a_draw_depends_on_its_global_row(xp, dtype, rng):
    field, bias = to_xp(xp, example(rng, (50, 40), dtype))
    whole = _kernels.activate(field, bias, 1.0, 0.0, KEY)
    assert_identical(_kernels.activate(field[17:, :], bias, 1.0, 0.0, KEY, 17), whole[17:, :])


@pytest.mark.parametrize("shape", [(500, 500), (250_000, 1), (1, 250_000)], ids=str)
@pytest.mark.parametrize("seed", [0, 1])
def test_the_bits_are_uniform(shape, seed):
    u = uniforms(shape, _keys.key_of(seed)).ravel()
    assert 0 < u.min() < u.max() < 1
    for digits in u * 256, u * 2**16 % 256, u * 2**30 % 256:
        assert 1e-4 < stats.chisquare(np.bincount(digits.astype(int))).pvalue < 1 - 1e-4


def test_neighbours_are_independent():
    u, following = (uniforms((600, 600), _keys.derive(KEY, step)) for step in (0, 1))
    pairs = [(u, following), (u[:300, 300:], u[300:, :300].T)]
    for lag in 1, 2, 16, 256:
        pairs += [(u[lag:], u[:-lag]), (u[:, lag:], u[:, :-lag])]
    for one, other in pairs:
        cells = (16 * one).astype(int) * 16 + (16 * other).astype(int)
        assert stats.chisquare(np.bincount(cells.ravel())).pvalue > 1e-4


def test_no_two_rows_or_columns_are_correlated():
    u = uniforms((500, 500), KEY)
    for vectors in u, u.T:
        assert np.abs(np.corrcoef(vectors) - np.eye(500)).max() < 5.5 / 500**0.5


def test_keys_of_different_seeds_and_counters_differ():
    seeds = [*range(30), 2**63, 2**64, 2**64 + 1, 2**128]
    keys = [_keys.derive(_keys.key_of(s), a, b) for s in seeds for a, b in np.ndindex(20, 20)]
    assert len(set(keys)) == len(keys)
