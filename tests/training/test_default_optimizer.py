"""`psd.optim.Automatic`, as `psd.fit` uses it for a function."""

import math
import pickle

import numpy as np
import pytest

import psd
from tests.frameworks.conftest import jax, torch  # noqa: F401
from tests.helpers import assert_close, assert_identical, to_xp
from tests.training.checkpoints import assert_same_run, interrupt_at

# ruff: noqa: F811

WEIGHTS = np.array([50.0, -20.0, 5.0])
either_batch = pytest.mark.parametrize("batch_size", [100, None])


def least_squares(w, batch, rng):
    errors = batch[0] @ w.T - batch[1]
    return (errors**2).sum() / 2 / errors.shape[0], errors.T @ batch[0] / errors.shape[0]


def logistic(w, batch, rng):
    x, y = batch
    z = x @ w
    return np.mean(np.logaddexp(0, z) - y * z), (0.5 + np.tanh(z / 2) / 2 - y) @ x / len(x)


def poisson(w, batch, rng):
    x, y = batch
    rates = np.exp(x @ w)
    return np.mean(rates - y * (x @ w)), (rates - y) @ x / len(x)


def bowl_at(target):
    return lambda w, batch, rng: (np.sum((w - target) ** 2) / 2, w - target)


def solved(function, *data, params, steps=500, batch_size=100, **options):
    options |= {"steps": steps, "batch_size": batch_size}
    return psd.fit(function, *data, params=params, **options).params


def with_intercept(x):
    return np.c_[x, np.ones(len(x))]


def spectra(rng, columns):
    """Smooth curves, whose columns are nearly collinear. The target depends on their details."""
    waves = np.cos(np.outer(np.arange(columns), np.linspace(0, np.pi, columns)))
    parts = rng.standard_normal((200, columns))
    x = 3 + parts * np.logspace(0, -5, columns) @ waves / 10
    return with_intercept(x), parts.sum(axis=1) + rng.standard_normal(200)


def excess(w, x, y):
    """The share by which a loss exceeds that of the exact solution."""
    exact = np.linalg.lstsq(x.astype(float), y.astype(float))[0].T
    return least_squares(w, (x, y), None)[0] / least_squares(exact, (x, y), None)[0] - 1


def assert_within_1_percent(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0.01)


@pytest.fixture
def x(rng):
    return rng.standard_normal((500, 3))


def test_a_call_with_no_settings_solves_least_squares(x):
    run = psd.fit(least_squares, x, x @ WEIGHTS, params=np.zeros(3))
    np.testing.assert_allclose(run.params, WEIGHTS, rtol=1e-6)


@pytest.mark.parametrize("columns", [63, 64, 100])
def test_nearly_collinear_columns_need_no_settings(rng, columns):
    x, y = spectra(rng, columns)
    assert excess(psd.fit(least_squares, x, y, params=np.zeros(columns + 1)).params, x, y) < 1e-6


@either_batch
@pytest.mark.parametrize(
    ("shape", "offset"),
    [((64,), 5), ((65,), 5), ((65,), 100), ((200,), 100), ((4, 30), 5)],
    ids=str,
)
def test_any_number_of_columns_may_have_offsets(rng, shape, offset, batch_size):
    x = with_intercept(offset + rng.standard_normal((2000, shape[-1] - 1)))
    y = x @ rng.standard_normal(shape).T * 10 + rng.standard_normal((2000, *shape[:-1]))
    steps = 1000 if batch_size else 100
    found = solved(least_squares, x, y, params=np.zeros(shape), steps=steps, batch_size=batch_size)
    assert excess(found, x, y) < 0.01


def test_many_correlations_are_corrected_in_batches(rng, dtype):
    x = np.cumsum(rng.standard_normal((2000, 100)), axis=1).astype(dtype)
    y = (x @ rng.standard_normal(100) + rng.standard_normal(2000)).astype(dtype)
    found = solved(least_squares, x, y, params=np.zeros(100, dtype), steps=1000)
    assert found.dtype == dtype
    assert excess(found, x, y) < 0.01


def test_a_valley_of_condition_1e14_is_followed_to_its_end(rng):
    def valley(w, batch, rng):
        errors = matrix @ (w - 1)
        return errors @ errors / 2, errors @ matrix

    matrix = np.logspace(0, -7, 100)[:, None] * np.linalg.qr(rng.standard_normal((100, 100)))[0]
    np.testing.assert_allclose(psd.fit(valley, params=np.zeros(100)).params, 1.0, rtol=1e-4)


@pytest.mark.parametrize(
    ("rows", "unknowns", "options", "expected"),
    [
        (500, 3, {"steps": 1}, 500),
        (6000, 3, {"steps": 1}, 100),
        (500, 5000, {"steps": 1}, 100),
        (500, 3, {"epochs": 1}, 100),
        (500, 3, {"steps": 1, "optimizer": psd.optim.sgd(0.1)}, 100),
        (500, 3, {"steps": 1, "sampling": "sequential"}, 100),
    ],
)
def test_a_batch_has_all_rows_if_that_is_cheap_and_nothing_counts_on_batches(
    rows, unknowns, options, expected
):
    def function(w, batch, rng):
        seen.add(len(batch[0]))
        return bowl_at(1.0)(w, batch, rng)

    seen = set()
    psd.fit(function, np.zeros(rows), params=np.zeros(unknowns), **options)
    assert seen == {expected}


@either_batch
@pytest.mark.parametrize("scale", [1e-4, 100, np.array([200, 0.05, 2e-4])], ids=str)
def test_solutions_of_any_size_are_found(x, scale, batch_size):
    y = x @ (scale * WEIGHTS)
    found = solved(least_squares, x, y, params=np.zeros(3), batch_size=batch_size)
    assert_within_1_percent(found, scale * WEIGHTS)


@pytest.mark.parametrize("start", [0.0, 1e-8, 2.0, 2.01, 20.0, 1e6])
def test_a_bowl_is_found_from_any_start(start):
    assert solved(bowl_at(20.0), params=start, steps=50) == pytest.approx(20, rel=1e-9)


@either_batch
def test_columns_may_have_offsets_and_any_units(x, rng, dtype, batch_size):
    columns = np.c_[2000 + 10 * x[:, 0], 1e-3 * x[:, 1], x[:, 0] + 0.1 * x[:, 2], np.ones(500)]
    y = columns @ [0.5, 4000, 30, -900] + 0.1 * rng.standard_normal(500)
    columns, y = columns.astype(dtype), y.astype(dtype)
    options = {"params": np.zeros(4, dtype), "steps": 1000, "batch_size": batch_size}
    found = solved(least_squares, columns, y, **options)
    assert found.dtype == dtype
    assert_within_1_percent(found, np.linalg.lstsq(columns.astype(float), y.astype(float))[0])


@either_batch
@pytest.mark.parametrize("shape", [(200,), (10, 20)])
def test_many_entries_may_have_any_units(rng, shape, batch_size):
    units = np.logspace(-2, 2, shape[-1])
    columns, weights = rng.standard_normal((1000, shape[-1])), rng.standard_normal(shape)
    data = columns * units, columns @ weights.T
    found = solved(least_squares, *data, params=np.zeros(shape), steps=700, batch_size=batch_size)
    assert_close(found * units, weights, 0.01)


@pytest.mark.parametrize("factor", [1e-8, 1e8])
def test_the_size_of_the_loss_does_not_matter(x, rng, factor):
    def scaled(w, batch, rng):
        return [factor * value for value in least_squares(w, batch, rng)]

    y = x @ WEIGHTS + 10 * rng.standard_normal(500)
    assert_within_1_percent(solved(scaled, x, y, params=np.zeros(3)), np.linalg.lstsq(x, y)[0])


@either_batch
@pytest.mark.parametrize("model", [logistic, poisson])
def test_regressions_agree_with_newtons_method(x, rng, model, batch_size):
    x = x * [100, 1, 0.01]
    rates = np.exp(x @ [0.01, -0.5, 50])
    y = rng.poisson(rates) if model is poisson else rng.random(500) < rates / (1 + rates)
    exact = np.zeros(3)
    for _ in range(30):
        rates = np.exp(x @ exact)
        variances = rates if model is poisson else rates / (1 + rates) ** 2
        exact -= np.linalg.solve(x.T * variances @ x / 500, model(exact, (x, y), None)[1])
    assert_within_1_percent(solved(model, x, y, params=np.zeros(3), batch_size=batch_size), exact)


def test_shuffled_batches_do_not_freeze_the_steps(x, rng):
    x = np.c_[x * [1, 10, 0.1] + [5, 50, 0], np.ones(500)]
    y = rng.random(500) < 1 / (1 + np.exp(-x @ [1, -0.1, 5, 0]))
    exact = solved(logistic, x, y, params=np.zeros(4), steps=50, batch_size=None)
    assert np.abs(logistic(exact, (x, y), None)[1]).max() < 1e-8
    assert_close(solved(logistic, x, y, params=np.zeros(4), steps=2000), exact, 3e-3)


def test_the_steep_slopes_of_a_far_start_are_forgotten(x):
    weights = np.array([0.5, -0.3, 0.2])
    found = solved(poisson, x, np.exp(x @ weights), params=np.full(3, 6.0), steps=1000)
    assert_within_1_percent(found, weights)


def test_rosenbrocks_valley_is_followed_in_few_steps():
    def valley(p, batch, rng):
        x, y = p
        across = y - x**2
        return 100 * across**2 + (1 - x) ** 2, (-400 * across * x - 2 * (1 - x), 200 * across)

    np.testing.assert_allclose(solved(valley, params=(-1.2, 1.0), steps=60), 1.0, rtol=1e-6)


@either_batch
@pytest.mark.parametrize("deviation", [0.01, 100.0])
@pytest.mark.parametrize("log", [np.log, math.log], ids=["nan", "raises"])
def test_steps_stay_in_the_functions_domain(x, deviation, log, batch_size):
    def normal(p, batch, rng):
        errors, variance = p["mean"] - batch[0], p["variance"]
        excess = np.mean(errors**2) / variance
        grads = {"mean": 2 * errors.mean() / variance, "variance": (1 - excess) / variance}
        return log(variance) + excess, grads

    z, start = deviation * (3 + x[:, 0]), {"mean": 0.0, "variance": 1.0}
    found = solved(normal, z, params=start, batch_size=batch_size)
    assert_within_1_percent([found["mean"], found["variance"]], [z.mean(), z.var()])


def test_many_variances_stay_positive(rng):
    def normals(variances, batch, rng):
        excess = np.mean(batch[0] ** 2, axis=0) / variances
        return np.sum(np.log(variances) + excess), (1 - excess) / variances

    z = rng.standard_normal((1000, 100)) * np.logspace(-1.5, 1, 100)
    np.testing.assert_allclose(solved(normals, z, params=np.ones(100)), np.mean(z**2, 0), rtol=0.03)


@pytest.mark.parametrize("source", ["rng", "own"])
def test_noise_from_any_source_is_averaged_away(source):
    own = np.random.default_rng(1)

    def noisy(w, batch, rng):
        return bowl_at(WEIGHTS + (own if source == "own" else rng).standard_normal(3))(w, (), None)

    assert_close(solved(noisy, params=np.zeros(3)), WEIGHTS, 0.01)


def test_first_steps_that_rounding_swallows_still_grow(rng):
    def noisy(w, batch, _):
        return bowl_at(2e4 + rng.standard_normal(100))(w, (), None)

    assert_within_1_percent(solved(noisy, params=np.full(100, 1e4, np.float32)), 2e4)


@pytest.mark.parametrize("loss", [0.0, None])
def test_the_gradient_is_enough(loss):
    found = solved(lambda w, batch, rng: (loss, w - WEIGHTS), params=np.zeros(3), steps=30)
    np.testing.assert_allclose(found, WEIGHTS)


def test_a_start_on_a_kink_is_left():
    def lasso(w, batch, rng):
        return np.sum((w - target) ** 2 / 2 + np.abs(w)), w - target + np.sign(w)

    target = np.array([3.0, 0.1, 0.1, -0.1, 0.1])
    np.testing.assert_allclose(solved(lasso, params=np.zeros(5)), [2, 0, 0, 0, 0], atol=0.01)


def test_a_start_near_the_minimum_is_not_thrown_away(x):
    y, start = x @ (100 * WEIGHTS), 100 * WEIGHTS + 0.01
    run = psd.fit(least_squares, x, y, params=start, steps=100, batch_size=100)
    assert max(run.history["loss"]) == run.history["loss"][0]


@pytest.mark.parametrize("size", [20, 200])
def test_flat_directions_do_not_run_away(size):
    is_curved = np.arange(size) < size // 4

    def function(w, batch, rng):
        errors, noise = is_curved * (w - 1), 0.1 * rng.standard_normal(size)
        noise[-1] = 0
        return errors @ errors / 2 + noise @ w, errors + noise

    found = solved(function, params=np.zeros(size), steps=1500)
    assert_close(found[is_curved], np.ones(size // 4), 0.02)
    assert np.median(np.abs(found[~is_curved])) < 2
    assert np.abs(found).max() < 30
    assert found[-1] == 0


@either_batch
def test_a_gradient_of_none_leaves_its_parameter_alone(x, batch_size):
    def function(p, batch, rng):
        loss, gradient = least_squares(p["w"], batch, rng)
        fades = p["fades"] - 1 if np.abs(p["w"]).max() < 40 else None
        return loss, {"w": gradient, "frozen": None, "fades": fades}

    seen, start = [], {"w": np.zeros(3), "frozen": np.full(2, 7.0), "fades": np.zeros(1)}
    options = {"batch_size": batch_size, "callbacks": [lambda run: seen.append(run.params)]}
    found = solved(function, x, x @ WEIGHTS, params=start, **options)
    assert_within_1_percent(found["w"], WEIGHTS)
    assert_identical(found["frozen"], start["frozen"])
    assert_identical(found["fades"], seen[len(seen) // 2]["fades"])


@either_batch
def test_a_small_random_start_leaves_its_saddle(rng, batch_size):
    def completion(p, batch, rng):
        (u, v), (i, j, entries), errors = p, batch, np.zeros((30, 20))
        errors[i, j] = np.sum(u[i] * v[j], axis=1) - entries
        return np.sum(errors**2) / 2, (errors @ v, errors.T @ u)

    target = rng.standard_normal((30, 2)) @ rng.standard_normal((2, 20))
    i, j = np.divmod(rng.permutation(600)[:400], 20)
    start = 1e-5 * rng.standard_normal((30, 2)), 1e-5 * rng.standard_normal((20, 2))
    u, v = solved(completion, i, j, target[i, j], params=start, batch_size=batch_size)
    assert_close(u @ v.T, target, 0.01)


@either_batch
def test_a_network_written_as_a_function_trains(rng, batch_size):
    x, y, x_test, y_test = psd.datasets.load_digits()
    net = psd.models.MLP([64, 32, 10])
    start = {name: 0.01 * rng.standard_normal(shape) for name, shape in net.param_shapes().items()}
    options = {"params": start, "batch_size": batch_size}
    found = solved(lambda p, batch, rng: net.loss_and_grad(p, *batch), x, y, **options)
    assert net.evaluate(found, x_test, y_test)["accuracy"] > 0.95
    # The classes are separable, so the weights have no right size, but the loss goes to 0.
    assert net.evaluate(found, x, y)["loss"] < 1e-3


def test_a_models_bounds_lead_to_the_constrained_minimum(x):
    class NonNegative(psd.models.Model):
        def batch_gradient(self, params, batch, carry, key):
            return *least_squares(params, batch, None), None

        def after_step(self, params, carry):
            return np.maximum(params, 0)

    x[:, 0] += x[:, 1]
    y = x @ WEIGHTS
    found = psd.fit(NonNegative(), x, y, params=np.ones(3)).params
    assert_within_1_percent(found, np.insert(np.linalg.lstsq(x[:, ::2], y)[0], 1, 0))


def regression(shape, rng):
    x, weights = rng.standard_normal((300, shape[1])), 100 * rng.standard_normal(shape)
    return (x, x @ weights.T, np.zeros(shape)), weights


@pytest.fixture(params=["exact", "few", "many", "spectral"])
def method(request, monkeypatch):
    """The shape of the parameters and the batch size that lead to each of the methods."""
    if request.param == "spectral":
        monkeypatch.setattr(psd.optim._automatic, "_SEVERAL", 0)
    shape = (2, 3) if request.param in ("exact", "few") else (8, 10)
    return shape, None if request.param == "exact" else 100


def test_it_runs_on_every_back_end(xp, rng, method):
    shape, batch_size = method

    def portable(w, batch, rng):
        errors = batch[0] @ w.T - batch[1]
        return xp.sum(errors**2) / 2, errors.T @ batch[0]

    arrays, weights = regression(shape, rng)
    x, y, start = to_xp(xp, arrays)
    assert_close(
        solved(portable, x, y, params=start, steps=120, batch_size=batch_size), weights, 0.01
    )


def test_it_runs_on_tensors_whose_graphs_add_up_gradients(torch, rng, method):
    shape, batch_size = method

    def function(w, batch, rng):
        assert w.grad is None
        loss = ((batch[0] @ w.requires_grad_().T - batch[1]) ** 2).mean()
        loss.backward()
        return loss, w.grad

    arrays, weights = regression(shape, rng)
    x, y, start = (torch.asarray(array, dtype=torch.float32) for array in arrays)
    found = solved(function, x, y, params=start, steps=120, batch_size=batch_size)
    assert_close(found.numpy(), weights, 0.01)


def test_it_runs_on_jax(jax, rng, method):
    shape, batch_size = method
    arrays, weights = regression(shape, rng)
    x, y, start = map(jax.numpy.asarray, arrays)
    found = solved(least_squares, x, y, params=start, steps=120, batch_size=batch_size)
    assert_close(np.asarray(found), weights, 0.01)


def test_a_run_resumes_bit_for_bit(path, rng, method):
    shape, batch_size = method
    (x, y, start), _ = regression(shape, rng)
    call, options = (least_squares, x, y), {"batch_size": batch_size, "report_every": 1}
    whole = psd.fit(*call, params=start, steps=30, **options)
    with pytest.raises(KeyboardInterrupt):
        psd.fit(
            *call, params=start, steps=30, checkpoint=path, callbacks=[interrupt_at(20)], **options
        )
    for part in psd.load(path), pickle.loads(pickle.dumps(psd.load(path))):
        rest = solved(*call, params=part.params, state=part.state, steps=10, **options)
        assert_identical(rest, whole.params)
    assert_same_run(psd.fit(*call, params=start, steps=30, checkpoint=path, **options), whole)


def test_a_finished_run_goes_on_with_a_new_default_only(rng, method):
    shape, batch_size = method
    (x, y, start), weights = regression(shape, rng)
    short = psd.fit(least_squares, x, y, params=start, steps=3, batch_size=batch_size)
    options = {"params": short.params, "state": short.state, "batch_size": batch_size}
    assert_close(solved(least_squares, x, y, steps=200, **options), weights, 0.01)
    with pytest.raises(ValueError, match="fallen to 0"):
        solved(least_squares, x, y, optimizer=short.optimizer, **options)


def test_a_gradient_that_is_not_finite_is_a_divergence():
    with pytest.raises(psd.DivergenceError, match="not finite"):
        solved(lambda w, batch, rng: (0.0, w + np.nan), params=np.zeros(2))


def test_the_length_must_be_a_count():
    with pytest.raises(ValueError, match="steps"):
        psd.optim.Automatic(0)
