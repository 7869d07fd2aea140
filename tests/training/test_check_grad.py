"""The gradient checker passes right gradients, and is shown to fail on wrong ones."""

import numpy as np
import pytest

import psd
from psd.models import CNN, RBM, Dense, Network
from tests.helpers import assert_identical, to_xp
from tests.models.networks import NETWORKS, Gain, problem

W = np.linspace(0.5, 2, 50)


def function(loss, gradient):
    return lambda w, batch, rng: (loss(w), gradient(w))


def square(w):
    return (w * w).sum() / 2


RIGHT = {
    "square": (square, lambda w: w, W),
    "float32_parameters": (square, lambda w: w, W.astype(np.float32)),
    "one_number": (lambda w: np.sin(w), np.cos, np.array(0.3)),
    "large_parameters": (square, lambda w: w, 1e12 * W),
    "tiny_loss": (lambda w: 1e-30 * square(w), lambda w: 1e-30 * w, W),
    "large_offset": (lambda w: 1e6 + square(w), lambda w: w, W),
    "unused": (lambda w: 1.0, np.zeros_like, W),
    "at_a_minimum": (lambda w: (np.exp(w) - w).sum(), lambda w: np.exp(w) - 1, 0 * W),
    "near_a_kink": (lambda w: np.abs(w).sum(), np.sign, 1e-6 * W),
}
WRONG = {
    "small_factor": (square, lambda w: 1.0001 * w, W),
    "one_entry": (square, lambda w: w + 0.01 * (w == w[7]), W),
    "sign": (square, lambda w: -w, W),
    "order": (square, lambda w: w[::-1], W),
    "zero": (square, np.zeros_like, W),
    "zero_behind_an_offset": (lambda w: 1e6 + 1e-4 * square(w), np.zeros_like, W),
    "large_parameters": (square, lambda w: 2 * w, 1e12 * W),
    "tiny_loss": (lambda w: 1e-30 * square(w), lambda w: 2e-30 * w, W),
    "nan_gradient": (square, lambda w: np.where(w == w[7], np.nan, w), W),
    "infinite_gradient": (square, lambda w: np.inf * w, W),
    "nan_loss": (lambda w: np.nan, np.zeros_like, W),
    "infinite_loss": (lambda w: np.inf, np.zeros_like, W),
    "zero_with_a_rounded_loss": (lambda w: float(np.float32(square(w))), np.zeros_like, W),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_gradient_passes(name):
    *parts, w = RIGHT[name]
    assert psd.check_grad(function(*parts), params=w)["params"] <= 1e-5


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_gradient_fails(name):
    *parts, w = WRONG[name]
    with pytest.raises(AssertionError, match="'params'"):
        psd.check_grad(function(*parts), params=w)


@pytest.mark.parametrize("gradient", [lambda w: w, np.zeros_like])
def test_a_float32_loss_is_refused(gradient):
    with pytest.raises(TypeError, match="float32"):
        psd.check_grad(function(lambda w: square(w.astype(np.float32)), gradient), params=W)


def test_the_error_is_relative_and_the_tolerance_decides():
    slightly = function(square, lambda w: 1.001 * w)
    for tolerance in 2e-3, np.inf:
        errors = psd.check_grad(slightly, params=W, tolerance=tolerance)
        assert errors == {"params": pytest.approx(1e-3, rel=0.01)}
    with pytest.raises(ValueError, match="tolerance"):
        psd.check_grad(slightly, params=W, tolerance=np.nan)


def test_a_function_gets_its_data_and_the_same_noise_at_every_call():
    def noisy(params, batch, rng):
        slope = batch[0].sum(axis=0) + rng.standard_normal(3)
        return slope @ params["a"][0], {"a": [slope]}

    params = {"a": [np.ones(3)]}
    assert list(psd.check_grad(noisy, np.eye(3), params=params)) == ["a.0"]
    assert_identical(params, {"a": [np.ones(3)]})


@pytest.mark.parametrize("name", ["dropout", "own_penalty", "own_layers"])
def test_networks_pass(xp, name):
    net = NETWORKS[name]
    errors = psd.check_grad(net, *to_xp(xp, problem(net)[1:]))
    assert list(errors) == list(net.param_shapes())


def test_blank_pixels_and_zero_biases_are_not_taken_for_a_mistake(rng):
    x = np.pad(rng.random((3, 2, 2)), [(0, 0), (0, 6), (0, 6)])
    assert max(psd.check_grad(CNN((8, 8, 1), [3], [2], 3), x, [0, 1, 1]).values()) <= 1e-5


def test_only_the_parameters_before_a_wrong_layer_are_named():
    class Forgetful(Gain):
        def backward(self, params, saved, gradient, wants_input):
            # Right only while the gain is at its start of 0.
            return gradient, super().backward(params, saved, gradient, wants_input)[1]

    net = Network(3, [Dense(4), Forgetful(), Dense(2)])
    with pytest.raises(AssertionError, match=r": '0.weight' by \S+, '0.bias' by \S+$"):
        psd.check_grad(net, *problem(net)[1:])


def test_a_model_without_a_loss_is_refused():
    with pytest.raises(TypeError, match="RBM"):
        psd.check_grad(RBM(3, 2), np.eye(3))
