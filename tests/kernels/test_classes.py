"""Softmax over sites, and one-hot products, against SciPy and dense products."""

import array_api_strict
import numpy as np
import pytest
from scipy import special, stats

from psd import _kernels
from tests.helpers import to_numpy, to_xp

# Sites and classes on both sides of a vector's width, and too many classes for the kernels.
SIZES = [(1, 2), (31, 21), (70, 4), (3, 300), (2, 1024), (1, 1025)]


@pytest.mark.parametrize(("sites", "q"), SIZES)
def test_softmax(xp, dtype, rng, sites, q):
    field, bias = (rng.normal(0, 3, shape).astype(dtype) for shape in [(9, sites * q), sites * q])
    field[0, 0], field[1, -1], field[2] = 1000, -1000, -500
    logits, args = (field + bias).reshape(9, sites, q).astype(float), to_xp(xp, (field, bias))
    means = to_numpy(_kernels.softmax(*args, q, 0.5))
    assert means.dtype == dtype
    expected, rounding = special.softmax(logits / 2, axis=2), 50 * np.finfo(dtype).eps
    np.testing.assert_allclose(means, expected.reshape(9, -1), atol=rounding)
    sums = to_numpy(_kernels.log_softmax_sums(*args, q))
    np.testing.assert_allclose(sums, special.logsumexp(logits, axis=2).sum(axis=1), rounding, 1e-5)
    draws = to_numpy(_kernels.draw_classes(*args, q, 0.5, 7, 100))
    later = _kernels.draw_classes(*to_xp(array_api_strict, (field[4:], bias)), q, 0.5, 7, 104)
    np.testing.assert_array_equal(draws[4:], to_numpy(later), strict=True)


def test_classes_are_drawn_independently_and_never_an_impossible_one(dtype):
    logits = np.array([-1000, 0, 1, 2, -1000, 1, 1, -1000, 0, -1000], dtype)
    draws = _kernels.draw_classes(np.zeros((100_000, 10), dtype), logits, 5, 1.0, 3)
    expected = 100_000 * np.outer(*special.softmax(logits.reshape(2, 5).astype(float), 1)).ravel()
    counts = np.bincount(draws @ [5, 1], minlength=25)
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


@pytest.mark.parametrize("columns", [1, 50, 131])
@pytest.mark.parametrize(("sites", "q"), SIZES)
def test_products(xp, dtype, rng, sites, q, columns):
    classes = rng.integers(q, size=(sites, 37), dtype=np.int32).T
    dense = np.eye(q, dtype=dtype)[classes].reshape(37, -1)
    matrix = rng.integers(9, size=(columns, sites * q)).astype(dtype).T
    for function, expected in (_kernels.one_hot, dense), (_kernels.gather_sums, dense @ matrix):
        found = function(to_xp(xp, classes), q, to_xp(xp, matrix))
        np.testing.assert_array_equal(to_numpy(found), expected, strict=True)


def test_normal_noise(xp, dtype, rng):
    zeros = to_xp(xp, (np.zeros((20_000, 3), dtype), np.zeros(3, dtype)))
    noise = to_numpy(_kernels.add_normal(*zeros, 1.0, 5))
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-3
    np.testing.assert_allclose(np.corrcoef(np.c_[noise, noise**2].T), np.eye(6), atol=0.04)
    field, bias = rng.standard_normal((9, 77), dtype), rng.standard_normal(77, dtype)
    draws = to_numpy(_kernels.add_normal(*to_xp(xp, (field, bias)), 0.5, 5, 100))
    later = _kernels.add_normal(*to_xp(array_api_strict, (field[4:], bias)), 0.5, 5, 104)
    rounding = 100 * np.finfo(dtype).eps
    np.testing.assert_allclose(draws[4:], to_numpy(later), atol=rounding, strict=True)
