"""Batch normalisation's passes and the activations, against float64 and SciPy."""

import numpy as np
import pytest
from scipy import special, stats

from psd import _kernels
from tests.helpers import assert_close, assert_identical, to_numpy, to_xp
from tests.kernels.teams import team_of

# Each gives the value and the slope.
ACTIVATIONS = {
    None: lambda x: (x, np.ones_like(x)),
    "relu": lambda x: (np.maximum(x, 0), 1.0 * (x > 0)),
    "gelu": lambda x: (x * special.ndtr(x), special.ndtr(x) + x * stats.norm.pdf(x)),
    "silu": lambda x: (x * special.expit(x), special.expit(x) + x * stats.logistic.pdf(x)),
    "logistic": lambda x: (special.expit(x), stats.logistic.pdf(x)),
    "tanh": lambda x: (np.tanh(x), 4 * stats.logistic.pdf(2 * x)),
}
# One row, one channel, a ragged line, several tasks, and more channels than a line.
SHAPES = [(1, 5), (700, 1), (3, 7, 5, 24), (900, 67), (9, 1000)]


@pytest.mark.parametrize("name", list(ACTIVATIONS)[1:])
def test_activations_are_right_to_rounding(xp, dtype, name):
    x = np.r_[np.linspace(-15, 15, 3001), -1e15, -100, -1e-20, 1e-20, 100, 1e15].astype(dtype)
    value, slope = ACTIVATIONS[name](x.astype(float))
    given, ones = to_xp(xp, [x, np.ones_like(x)])
    found = to_numpy(
        [_kernels.activation(given, name), _kernels.activation_backward(ones, given, name)[0]]
    )
    tolerance = (3 if dtype is np.float32 else 20) * np.finfo(dtype).eps
    assert found[0].dtype == found[1].dtype == dtype
    assert np.all(
        np.abs(found[0] - value) <= tolerance * np.abs(x if name.endswith("lu") else value) + 1e-38
    )
    assert np.all(np.abs(found[1] - slope) <= tolerance)
    assert np.isnan(to_numpy(_kernels.activation(given * np.nan, name))).all()


@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_passes_lose_nothing_to_an_offset(xp, dtype, rng, shape, name, offset):
    x, gradient = rng.normal(offset, 1, shape).astype(dtype), rng.normal(size=shape).astype(dtype)
    exact, axes, tolerance = x.astype(float), tuple(range(x.ndim - 1)), 30 * np.finfo(dtype).eps
    mean = offset + (exact - offset).mean(axes)
    shift, scale, center = np.array([*rng.normal(size=(2, shape[-1])), mean], dtype)
    affine = (exact - center) * scale + shift
    value, slope = ACTIVATIONS[name](affine)
    inner = gradient * slope
    x, gradient, *vectors = to_xp(xp, [x, gradient, shift, scale, center])

    found_mean, variance = to_numpy(_kernels.moments(x))
    np.testing.assert_allclose(found_mean, mean, rtol=1e-15, atol=tolerance)
    assert_close(variance, (exact - offset).var(axes), tolerance)
    assert_close(_kernels.activation(x, name, *vectors), value, tolerance)
    found, *sums = _kernels.activation_backward(gradient, x, name, *vectors)
    assert_close(found, inner * scale, tolerance)
    expected = [inner.sum(axes), (inner * (exact - center)).sum(axes)]
    np.testing.assert_allclose(to_numpy(sums), expected, atol=tolerance * np.sqrt(inner.size))
    total = _kernels.add_affine(found, x, *vectors, None)
    assert_close(total, inner * scale + affine, tolerance)
    assert total.dtype == found.dtype == x.dtype


@pytest.mark.parametrize("shape", [(300, 200), (7, 40, 45, 24)], ids=str)
def test_weights_count_as_repeated_rows(xp, dtype, rng, shape):
    x, counts = rng.normal(1e4, 1, shape).astype(dtype), rng.integers(4, size=shape[0])
    repeated, tolerance = x.repeat(counts, axis=0).reshape(-1, shape[-1]), 100 * np.finfo(dtype).eps
    given, weights, one = to_xp(xp, [x, counts, np.ones(shape[-1])], dtype)
    _, variance = _kernels.moments(given, weights)
    assert_close(variance, (repeated.astype(float) - 1e4).var(axis=0), tolerance)
    total = _kernels.add_affine(0 * given, given, one, one, 1e4 * one, weights)
    assert_close(total, ((x - 1e4 + 1).T * counts).T, tolerance)


def test_constant_channels_have_exact_moments(xp, dtype):
    row = np.array([0, 0.1, -12345.678, 1e30], dtype)
    mean, variance = to_numpy(_kernels.moments(to_xp(xp, np.tile(row, (1001, 1)))))
    assert_identical((mean, variance), (row.astype(float), np.zeros(4)))


def test_the_same_bits_for_any_number_of_threads(dtype, rng):
    x, results = rng.standard_normal((5000, 24)).astype(dtype), []
    for threads in 1, 2:
        with team_of(threads):
            backward = _kernels.activation_backward(x, x, "gelu", *x[:3])
            results.append((_kernels.moments(x), backward))
    assert_identical(*results)
