"""Log-sum-exp, the majorization and the RBM, against the statements that they compute."""

import math

import numpy as np
import pytest
from scipy.optimize import brentq, minimize
from scipy.special import logsumexp, softmax

import psd
from psd import theory
from tests.helpers import assert_close, to_xp
from tests.models.enumeration import Enumeration, random_params

ORDERS = [1, 1.5, 2, 4, math.inf]


def reference_norm(x, p):
    return np.linalg.norm(np.linalg.svd(x, compute_uv=False) if x.ndim == 2 else x, p)


@pytest.mark.parametrize("p", ORDERS)
@pytest.mark.parametrize("shape", [(5,), (3, 4), (3, 2, 2)], ids=str)
def test_norms_agree_with_numpy(xp, rng, shape, p):
    x = rng.standard_normal(shape)
    matrix = x.reshape(3, 4) if x.ndim > 1 else x
    q = {1: math.inf, 1.5: 3, 2: 2, 4: 4 / 3, math.inf: 1}[p]
    assert theory.norm(to_xp(xp, x), p) == pytest.approx(reference_norm(matrix, p))
    assert theory.dual_norm(to_xp(xp, 1e200 * x), p) == pytest.approx(
        1e200 * reference_norm(matrix, q)
    )


@pytest.mark.parametrize("p", ORDERS)
def test_the_lse_bound_holds(rng, p):
    for _ in range(100):
        x, step = rng.standard_normal((2, rng.integers(1, 9))) * 10 ** rng.uniform(-2, 3, (2, 1))
        assert logsumexp(x + step) <= theory.lse_bound(x, x + step, p) + 1e-9


@pytest.mark.parametrize("p", ORDERS)
def test_the_lse_bound_is_tight_where_two_entries_share_the_weight(xp, p):
    x, step = np.array([0, 0, -50.0]), np.array([0.01, -0.01, 0])
    rise = theory.lse_bound(*to_xp(xp, (x, x + step)), p) - logsumexp(x)
    assert 0.9999 < (logsumexp(x + step) - logsumexp(x)) / rise <= 1


@pytest.mark.parametrize("n", [2, 10, 10_000])
def test_the_floor_is_the_constant_that_its_witness_needs(n):
    x = np.r_[math.log(n), np.zeros(n - 1)]
    needed = brentq(lambda c: logsumexp(x) - softmax(x) @ x + c / 2 * x @ x - math.log(n), 0, 1)
    assert theory.lse_smoothness_floor(n) == pytest.approx(needed)
    assert needed < theory.lse_smoothness(2)


@pytest.mark.parametrize("n", [10, 100, 3000])
def test_the_gap_against_normal_samples(rng, n):
    squares, gap = rng.standard_normal((400, n)) ** 2, theory.lse_gap(n)
    assert 0.4 * gap.max_norm < squares.max(axis=1).mean() < gap.max_norm
    assert squares.sum(axis=1).mean() / 2 == pytest.approx(gap.euclidean, rel=0.05)
    assert n / (3 * math.log(n)) < gap.euclidean_floor < gap.euclidean
    assert gap.ratio > n / (10 * math.log(n))


def test_equation_9_lies_above_its_objective_and_touches_it(rng):
    a, theta = rng.standard_normal((6, 3)), rng.standard_normal(3)
    for size in 0, 0.01, 1, 10:
        new = theta + size * rng.standard_normal(3)
        g_bound = theory.majorization(np.cos(theta).sum(), -np.sin(theta), new - theta, 1, p=2)
        bound = theory.composite_majorization(g_bound, np.tanh(a @ theta), np.tanh(a @ new))
        assert (
            -1e-12
            <= bound - np.cos(new).sum() - logsumexp(np.tanh(a @ new))
            <= 50 * size**2 + 1e-12
        )


@pytest.mark.parametrize("p", ORDERS)
@pytest.mark.parametrize("shape", [(3,), (2, 2)], ids=str)
@pytest.mark.parametrize("is_preconditioned", [False, True])
def test_the_minimiser_against_a_numerical_search(rng, shape, p, is_preconditioned):
    gradient = rng.standard_normal(shape)
    scale = rng.uniform(0.5, 2, shape) if is_preconditioned else None

    def bound(step):
        weighted = step.reshape(shape) * (1 if scale is None else scale)
        return gradient.ravel() @ step.ravel() + 1.5 * reference_norm(weighted, p) ** 2

    found = -gradient.ravel()
    for _ in range(3 if p in (1, math.inf) else 1):  # The simplex stalls at kinks.
        found = minimize(bound, found, method="Nelder-Mead", tol=1e-4).x
    step = theory.minimizing_step(gradient, 3, p, scale)
    assert bound(found) * 1.02 <= bound(step) <= bound(found) + 1e-12
    assert theory.majorization(1, gradient, step, 3, p, scale) == pytest.approx(1 + bound(step))
    assert theory.guaranteed_decrease(gradient, 3, None, p, scale) == pytest.approx(-bound(step))


def test_the_minimiser_is_adaspectrals_step(xp, rng, dtype):
    gradient = rng.standard_normal((4, 2, 3)).astype(dtype)
    opt, start = psd.optim.adaspectral(0.5, damping=0.1, rank=None), np.zeros_like(gradient)
    g, scale = to_xp(xp, (gradient, np.sqrt(0.1 + abs(gradient))))
    step = theory.minimizing_step(g, 2, preconditioner=scale)
    assert step.dtype == g.dtype
    assert_close(step, opt.step(start, gradient, opt.init(start))[0], 1e-5)


@pytest.mark.parametrize("rate", [0.05, 0.25, 0.6])
def test_the_descent_lemma_holds_and_is_exact_on_a_sphere(rng, rate):
    for x in rng.standard_normal((20, 5)):
        promised = theory.guaranteed_decrease(4 * x, 4, rate, p=2)
        assert promised == pytest.approx(2 * x @ x * (1 - (1 - 4 * rate) ** 2))
        gradient = -2 * np.sin(2 * x)
        fall = np.sum(np.cos(2 * x) - np.cos(2 * (x - rate * gradient)))
        assert fall >= theory.guaranteed_decrease(gradient, 4, rate, p=2)


def exact_loss_and_grads(params, units):
    """On data that is spread evenly over three visible states."""
    table = Enumeration(params, units)
    data = np.isin(np.arange(len(table.v)), [0, 3, 5]) / 3
    model, seen = table.statistics(table.p_v), table.statistics(data)
    return -table.log_likelihood(table.v[data > 0]), {n: model[n] - seen[n] for n in params}


@pytest.mark.parametrize("units", ["binary", "spin"])
@pytest.mark.parametrize("names", [["weight"], ["visible_bias"], ["hidden_bias"], None], ids=str)
def test_the_rbm_bound_holds_and_its_steps_descend(rng, units, names):
    rbm = psd.models.RBM(4, 3, units=units)
    smoothness = theory.rbm_smoothness(rbm)
    for seed in range(5):
        params = {name: (seed + 0.1) * p for name, p in random_params(4, 3, seed).items()}
        loss, grads = exact_loss_and_grads(params, units)
        moving, size = names or list(params), 10 ** rng.uniform(-2, 1)
        for steps in (
            {n: size * rng.standard_normal(params[n].shape) for n in moving},
            {n: np.full(params[n].shape, size) for n in moving},
            {n: theory.minimizing_step(grads[n], len(moving) * smoothness[n]) for n in moving},
        ):
            moved = {name: p + steps.get(name, 0) for name, p in params.items()}
            bound = theory.rbm_bound(rbm, loss, grads, steps)
            assert exact_loss_and_grads(moved, units)[0] <= bound + 1e-12
        assert bound < loss


@pytest.mark.parametrize(("units", "offset"), [("binary", -20.0), ("spin", 0.0)])
def test_the_bias_bound_is_tight_for_two_opposite_modes(units, offset):
    params = {
        "weight": np.full((3, 4), 40.0),
        "visible_bias": np.full(4, 3 * offset),
        "hidden_bias": np.full(3, 4 * offset),
    }
    table, step = Enumeration(params, units), np.full(4, 1e-3)
    moved = Enumeration(params | {"visible_bias": params["visible_bias"] + step}, units)
    gradient = table.p_v @ table.v
    rbm = psd.models.RBM(4, 3, units=units)
    bound = theory.rbm_bound(rbm, 0, {"visible_bias": gradient}, {"visible_bias": step})
    linear = gradient @ step
    assert moved.log_z - table.log_z - linear == pytest.approx(bound - linear, rel=1e-4)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (theory.norm, ([1, np.inf],), "x must be finite"),
        (theory.norm, ([],), "x is empty"),
        (theory.dual_norm, ([1], 0.5), "p must be at least 1"),
        (theory.lse_bound, ([1, 2], [1]), "y has shape"),
        (theory.log_sum_exp, ([[1, 2]],), "x must be a vector"),
        (theory.lse_gap, (1,), "n must be at least 2"),
        (theory.majorization, (-np.inf, [1], [1], 1), "value must be finite"),
        (theory.minimizing_step, ([1], 0), "smoothness must be above 0"),
        (theory.minimizing_step, ([1], 1, 2, [0]), "preconditioner must be positive"),
        (theory.rbm_bound, (psd.models.RBM(1, 1), 0, np.ones(1), {"w": 1}), "unknown entry 'w'"),
    ],
)
def test_errors_name_the_cause(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
