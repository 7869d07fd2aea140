"""Newton-Schulz moves singular values into its stated ranges, and leaves the vectors alone."""

import numpy as np
import pytest

import psd
from tests.helpers import assert_close, assert_identical, to_numpy, to_xp, with_spectrum

SHAPES = [(40, 40), (30, 200), (300, 70), (130, 131)]


def spectrum(lowest, count):
    """Values whose squares sum to 1, from ``lowest`` to nearly 1."""
    small = np.geomspace(lowest, 0.15, count - 1)
    return np.r_[np.sqrt(1 - small @ small), small[::-1]]


@pytest.mark.parametrize(
    ("polynomial", "steps", "lowest", "low", "high"),
    [
        ("minimax", 5, 1e-3, 0.88, 1.12),
        ("minimax", 7, 1e-3, 1 - 1e-6, 1 + 1e-6),
        ("minimax", 30, 1e-3, 1 - 1e-6, 1 + 1e-6),
        # These round to the stated "about 0.7 to 1.2".
        ("muon", 5, 1.5e-3, 0.65, 1.25),
    ],
)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_stated_ranges(xp, dtype, shape, polynomial, steps, lowest, low, high):
    x = to_xp(xp, with_spectrum(shape, spectrum(lowest, min(shape))), dtype)
    result = to_numpy(psd.newton_schulz(x, steps, polynomial=polynomial))
    values = np.linalg.svdvals(result.astype(float))
    assert result.dtype == dtype
    assert low <= values.min() <= values.max() <= high


@pytest.mark.parametrize(("steps", "distance"), [(5, 0.12), (7, 1e-6)])
def test_no_value_in_the_range_escapes(steps, distance):
    # Each matrix of the stack has unit norm.
    values = np.r_[np.geomspace(1e-3, 1, 300), np.linspace(0.1, 1, 200)]
    stack = np.stack([values, np.sqrt(1 - values**2)], axis=1)[..., None] * np.eye(2)
    assert np.abs(psd.newton_schulz(stack, steps)[:, 0, 0] - 1).max() <= distance


@pytest.mark.parametrize("steps", [1, 2, 3, 5, 6, 9])
@pytest.mark.parametrize("shape", SHAPES[1:3], ids=str)
def test_muons_polynomial_acts_on_the_values_alone(xp, shape, steps):
    values = expected = spectrum(1e-3, min(shape))
    for _ in range(steps):
        expected = 3.4445 * expected - 4.7750 * expected**3 + 2.0315 * expected**5
    result = psd.newton_schulz(
        to_xp(xp, 7 * with_spectrum(shape, values)), steps, polynomial="muon"
    )
    assert_close(result, with_spectrum(shape, expected), 1e-10)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), *SHAPES], ids=str)
def test_many_steps_reach_the_polar_factor(xp, shape):
    values = np.geomspace(1, 0.01, min(shape))
    result = psd.newton_schulz(to_xp(xp, with_spectrum(shape, values)), steps=9)
    assert_close(result, with_spectrum(shape, np.ones(len(values))), 1e-11)


@pytest.mark.parametrize(("polynomial", "high"), [("minimax", 1.12), ("muon", 1.25)])
@pytest.mark.parametrize("rank", [1, 4])
def test_rounding_noise_is_not_blown_up(xp, polynomial, high, rank):
    x = to_xp(xp, with_spectrum((300, 130), np.ones(rank)), np.float32)
    values = np.linalg.svdvals(to_numpy(psd.newton_schulz(x, polynomial=polynomial)))
    assert values[0] <= high
    assert values[rank] < 0.01


@pytest.mark.parametrize("shape", [(3, 4), (0, 4), (2, 3, 3)], ids=str)
def test_zeros_stay_zeros_without_a_warning(xp, dtype, shape):
    zeros = np.zeros(shape, dtype)
    assert_identical(psd.newton_schulz(to_xp(xp, zeros)), zeros)


@pytest.mark.parametrize("option", [{"steps": 0}, {"steps": 2.0}, {"polynomial": "cubic"}], ids=str)
def test_a_bad_option_is_named(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        psd.newton_schulz(np.eye(2), **option)
