"""The singular values and lengths of `muon`'s and `adamspectral`'s updates."""

import math

import numpy as np
import pytest

from psd import optim
from tests.helpers import (
    algorithm_5,
    assert_close,
    assert_identical,
    relative_error,
    to_numpy,
    to_xp,
    with_spectrum,
)

SHAPES = [(40, 40), (20, 150), (150, 20), (64, 3, 3, 1), (16, 5, 5, 3)]
MAKERS = [optim.muon, optim.adamspectral, optim.kronspectral]


def updates(xp, optimizer, gradients, dtype=np.float64):
    """Each step from zero, as a float64 matrix that points along the gradient."""
    zero = to_xp(xp, np.zeros_like(gradients[0]), dtype)
    state, found = optimizer.init(zero), []
    for gradient in gradients:
        moved, state = optimizer.step(zero, to_xp(xp, gradient, dtype), state)
        found.append(-to_numpy(moved).astype(float).reshape(len(gradient), -1))
    return found


def uneven(shape, seed=0):
    sides = shape[0], math.prod(shape[1:])
    return with_spectrum(sides, np.geomspace(1, 0.01, min(sides)), seed).reshape(shape)


def rms(x):
    return np.sqrt(np.mean(x * x))


@pytest.mark.parametrize(
    ("options", "low", "high"),
    [
        ({}, 0.65, 1.25),
        ({"polynomial": "minimax"}, 0.88, 1.12),
        ({"polynomial": "minimax", "steps": 8}, 1 - 1e-5, 1 + 1e-5),
    ],
)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_muons_singular_values_are_its_shape_factor(xp, dtype, shape, options, low, high):
    (update,) = updates(xp, optim.muon(0.5, **options), [uneven(shape)], dtype)
    values = np.linalg.svdvals(update) / (0.5 * 0.2 * max(update.shape) ** 0.5)
    assert low <= values.min() <= values.max() <= high


@pytest.mark.parametrize("rank", [None, 4, 30])
@pytest.mark.parametrize("shape", [*SHAPES, (1, 7), (7, 1)], ids=str)
def test_adamspectrals_length_is_a_fifth_of_the_step_size(xp, dtype, shape, rank):
    gradients = [10.0**-seed * uneven(shape, seed) for seed in range(3)]
    found = updates(xp, optim.adamspectral(0.5, rank=rank), gradients, dtype)
    assert [*map(rms, found)] == pytest.approx([0.1] * 3, rel=1e-5)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_adamspectrals_singular_values_are_equal_behind_its_preconditioner(xp, dtype, shape):
    gradient = uneven(shape)
    (update,) = updates(xp, optim.adamspectral(rank=None), [gradient], dtype)
    root = np.abs(gradient).reshape(update.shape) ** 0.5
    values = np.linalg.svdvals(update * (root + 0.1 * root.mean()))
    assert_close(values, np.full(len(values), values[0]), 1e-4)


def test_adamspectrals_sketch_flattens_the_leading_values_and_scales_the_rest(xp, dtype):
    # Entries of one magnitude make the preconditioner a constant.
    gradient = np.sign(with_spectrum((60, 90), np.array([9.0, 6, 4, 3, 2, 1])))
    *_, last = updates(xp, optim.adamspectral(rank=4), [gradient] * 12, dtype)
    values, given = np.linalg.svdvals(last), np.linalg.svdvals(gradient)
    assert_close(values / values[0], np.minimum(given / given[4], 1), 0.01)


@pytest.mark.parametrize("shape", [(40, 70), (70, 40)], ids=str)
def test_adamspectral_with_a_sketch_against_its_formula(xp, dtype, shape):
    # Gradients are chosen so that the geometry sees a wide gap after the sketch's 8 columns.
    values, m, v, gradients, expected = np.r_[30, 25, 20, 15, 10, 5, 2, 1], 0, 0, [], []
    for step in range(1, 5):
        target, p = with_spectrum(shape, values / 100, step), 1.0
        for _ in range(200):
            g = (target * p - 0.081 * m) / 0.19
            root = ((0.99 * v + 0.01 * g * g) / (1 - 0.99**step)) ** 0.25
            p = root + 0.1 * root.mean()
        m, v, d = 0.9 * m + g, 0.99 * v + 0.01 * g * g, algorithm_5(target, 4) / p
        gradients.append(g)
        expected.append(0.2 * d / rms(d))
    found = updates(xp, optim.adamspectral(1.0, rank=4), gradients, dtype)
    assert max(map(relative_error, found, expected)) < 1e-4


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_one_step_size_gives_all_three_steps_of_one_length(rng, shape):
    gradients = rng.standard_normal((60, *shape))
    for make in optim.adam, *MAKERS:
        assert rms(updates(np, make(1.0), gradients)[-1]) == pytest.approx(0.2, rel=0.2)


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_the_gradients_scale_does_not_matter(xp, make, scale):
    gradients = np.array([uneven((50, 70), seed) for seed in range(3)])
    plain, scaled = (updates(xp, make(), c * gradients, np.float32) for c in (1, scale))
    assert max(map(relative_error, scaled, plain)) < 1e-3


@pytest.mark.parametrize("make", MAKERS)
def test_zero_gradients_move_nothing_and_leave_no_mark(xp, dtype, make):
    gradient = uneven((50, 70))
    gradient[:9] = gradient[:, :5] = 0
    first, second, coasting = updates(xp, make(1.0), [0 * gradient, gradient, 0 * gradient], dtype)
    assert_identical(first, np.zeros((50, 70)))
    for update in second, coasting:
        assert 0.1 < rms(update) < 0.21
        assert np.vdot(update, gradient) > 0
        # Dead units and blank pixels stay where they are.
        assert max(np.abs(update[:9]).max(), np.abs(update[:, :5]).max()) < 1e-4
