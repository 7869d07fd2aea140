"""Step counts against running the descent, and smoothness against known Hessians."""

import itertools
import math

import numpy as np
import pytest

from psd import theory
from tests.helpers import to_xp


def with_eigenvalues(rng, values):
    vectors = np.linalg.qr(rng.standard_normal((len(values),) * 2))[0]
    return vectors * values @ vectors.T


def worst_distance(a, rate, steps):
    """From the worst start of length 1."""
    return np.linalg.norm(np.linalg.matrix_power(np.eye(len(a)) - rate * a, steps), 2)


@pytest.mark.parametrize("rate", [None, 0.01, 0.09, 0.0999])
def test_the_step_count_is_the_fewest_that_suffice(xp, rng, rate):
    a = with_eigenvalues(rng, [0.5, 3, 20])
    steps, used = theory.step_count(to_xp(xp, a), 1e-4, rate), rate or 1 / 40
    assert worst_distance(a, used, steps) <= 1e-4 < worst_distance(a, used, steps - 1)
    assert theory.contraction(a, rate) == pytest.approx(worst_distance(a, used, 1))


def test_the_stable_and_the_best_step(rng):
    a = with_eigenvalues(rng, [0.5, 3, 20])
    limit, best = theory.stable_step(a), theory.best_step(a)
    assert worst_distance(a, 0.99 * limit, 500) < 1e-3 < 1e3 < worst_distance(a, 1.01 * limit, 500)
    assert np.argmin([worst_distance(a, share * best, 1) for share in (0.999, 1, 1.001)]) == 1
    assert theory.condition_number(a) == pytest.approx(np.linalg.cond(a))


def test_extreme_quadratics(rng, dtype):
    assert theory.condition_number(with_eigenvalues(rng, [0, 1, 2]).astype(dtype)) == math.inf
    assert theory.step_count([2, 2], 1e-9, 0.5) == 1
    assert theory.step_count([1e-20, 1], 1 / math.e) == pytest.approx(2e20)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1, 2], [0, 1]], 0.1), "a must be symmetric"),
        ((np.ones((2, 3)), 0.1), "a must be a square matrix"),
        (([-1, 1], 0.1), "positive semidefinite"),
        (([0, 0], 0.1), "a is zero"),
        (([0, 1], 0.1), "a is singular"),
        (([1, 2], 0.1, 1.0), "below the stable step, 1"),
        (([1, 2], 0), "tolerance must be above 0"),
    ],
)
def test_step_count_names_the_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        theory.step_count(*arguments)


@pytest.mark.parametrize(("p", "expected"), [(2, 3 * 5), (math.inf, 3 * 5 + 1 * 2 + 0.5 * 1)])
def test_smoothness_of_a_kronecker_hessian(xp, rng, p, expected):
    # By von Neumann's trace inequality, the spectral one pairs off the eigenvalues in order.
    left, right = (to_xp(xp, with_eigenvalues(rng, v)) for v in ([3, 1, 0.5], [5, 2, 1, 0.1]))
    found = theory.local_smoothness(lambda w: left @ w @ right, xp.ones((3, 4)), p)
    assert expected * 0.999 < found < expected * (1 + 1e-9)


def test_smoothness_is_local_and_for_each_parameter(rng):
    a = with_eigenvalues(rng, [-6, 1, 2, 3])
    params = {"quartic": np.array([1, -2], np.float32), "rest": [np.zeros(4), np.ones(2)]}

    def gradient(p):
        return {"quartic": p["quartic"] ** 3, "rest": [a @ p["rest"][0], np.ones(2)]}

    found = theory.local_smoothness(gradient, params, p=2)
    assert [found["quartic"], *found["rest"]] == pytest.approx([12, 6, 0], rel=1e-4)
    corners = np.array([*itertools.product([-1, 1], repeat=4)])
    found = theory.local_smoothness(gradient, params)
    assert [found["quartic"], *found["rest"]] == pytest.approx(
        [15, abs(corners @ a).sum(axis=1).max(), 0], rel=1e-4
    )


def test_the_advantage_is_above_1_only_where_spectral_descent_gains():
    curvature = np.diag([99.0, 0, 0, 0]) + 1
    uneven = theory.compare_geometries(lambda w: curvature * w, np.eye(4) / curvature)
    assert uneven.advantage == pytest.approx((16 / 103) / (4 / 100), rel=1e-3)
    assert theory.compare_geometries(lambda w: w, np.ones((4, 4))) == pytest.approx((1, 4, 1 / 4))
    assert math.isnan(theory.compare_geometries(lambda w: w, np.zeros(3)).advantage)


def test_a_faulty_gradient_is_named():
    with pytest.raises(ValueError, match=r"grads\['w'\] must be finite"):
        theory.local_smoothness(lambda p: {"w": p["w"] * np.nan}, {"w": np.ones(2)})
    with pytest.raises(ValueError, match="has shape"):
        theory.local_smoothness(lambda w: w[:1], np.ones(2))
