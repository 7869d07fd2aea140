"""Inputs that random examples would rarely hit."""

import inspect

import numpy as np
import pytest

import psd
from psd import _kernels, optim
from psd.models import MLP, RBM
from tests.helpers import arrays_in, assert_close, relative_error, svd_sharp
from tests.kernels.sliding import window


@pytest.mark.parametrize("shape", [(10_000, 2), (10_000, 4)], ids=str)
def test_a_long_matrix_of_repeated_rows_keeps_its_rank(shape):
    # Equal terms round the same way, so the error of a Gram matrix grows as fast as its sums.
    for rng in map(np.random.default_rng, range(15)):
        x = np.outer(rng.choice([1, 1.7], shape[0]), rng.random(shape[1])).astype(np.float32)
        assert relative_error(psd.sharp(x), svd_sharp(x, rank=1)) < 1e-6


def test_a_singular_value_that_overflows_is_not_taken_for_noise():
    x = np.full((2, 3), 1e308)
    assert_close(psd.polar(x), np.full((2, 3), 6**-0.5), 1e-12)


@pytest.mark.parametrize("p", [np.inf, 3])
def test_sharp_of_such_a_matrix_is_right_or_refused(p):
    x = np.full((2, 3), 1e308)
    try:
        found = psd.sharp(x, p)
    except ValueError as error:
        found = x if "too large" in str(error) else error
    assert_close(found, x, 1e-12)


@pytest.mark.parametrize("count", [3, 4], ids=["by_patches", "in_place"])
def test_a_gradient_summed_over_large_images_keeps_its_digits(count):
    images, weight = np.ones((count, 512, 512, 1), np.float32), np.ones((1, 1, 1, 1), np.float32)
    arguments = images, weight, images / 10, window(512, 1), None, None, False
    for total in _kernels.convolve_backward(*arguments)[1:]:
        assert total.item() == pytest.approx(images.size / 10, rel=2e-4)


OPTIONS = {
    "learning_rate": 0.02, "momentum": 0.5, "nesterov": True, "decay": 0.5, "damping": 0.5,
    "relative_damping": 0.5, "rank": 2, "steps": 2, "polynomial": "minimax", "weight_decay": 0.5,
    "out_axis": -1, "stack_axes": 1, "max_side": 2, "factor_rank": 1,
}  # fmt: skip


@pytest.mark.parametrize(
    "make",
    [optim.sgd, optim.adagrad, optim.rmsprop, optim.adam, optim.ssd, optim.adaspectral,
     optim.rmsspectral, optim.muon, optim.adamspectral, optim.kronspectral],
)  # fmt: skip
def test_every_option_changes_a_step(make, rng):
    start, *gradients = rng.standard_normal((3, 6, 4, 5))

    def result(**options):
        optimizer = make(**{"learning_rate": 0.01} | usual | options)
        params, state = start, optimizer.init(start)
        for gradient in gradients:
            params, state = optimizer.step(params, gradient, state)
        return params - start

    usual = {"momentum": 0.9} if make is optim.sgd else {}
    for name in inspect.signature(make).parameters:
        assert relative_error(result(**{name: OPTIONS[name]}), result()) > 1e-3, name


@pytest.mark.parametrize(
    "optimizer",
    [None, optim.adaspectral(damping=0), optim.adamspectral(), optim.rmsprop(damping=0)],
)
def test_constant_pixels_leave_everything_finite(optimizer, rng):
    x, rbm = np.c_[np.zeros(50), np.ones(50), rng.random((50, 4)) < 0.5], RBM(6, 3)
    run = psd.fit(rbm, x, optimizer=optimizer, steps=5)
    assert all(np.isfinite(array).all() for array in arrays_in((run.params, run.state)))
    annealed = rbm.log_partition(run.params, x, method="anneal", max_temperatures=100)
    assert annealed.value == pytest.approx(rbm.log_partition(run.params).value, abs=0.1)


def test_thirteen_rows_in_batches_of_ten_with_seven_chains():
    # Each row has a pixel of its own. The chains never switch one on, so only its row moves it.
    rbm = RBM(13, 2, n_chains=7)
    start = rbm.init() | {"visible_bias": np.full(13, -50, np.float32)}
    run = psd.fit(rbm, np.eye(13), params=start, optimizer=optim.sgd(1), epochs=1, batch_size=10)
    assert run.state.chains.shape == (7, 2)
    assert_close(np.sort(run.params["visible_bias"] + 50), [1 / 10] * 10 + [1 / 3] * 3, 1e-4)


def test_the_default_optimizer_regresses_on_large_float32_targets(rng):
    x = rng.standard_normal((500, 4)).astype(np.float32)
    run = psd.fit(MLP([4, 16, 1], loss="squared_error"), x, 1e11 * x[:, 0])
    assert run.history["loss"][-1] < 0.01 * 1e22
