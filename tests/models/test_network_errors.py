"""Mistakes in a network, its inputs, or a user's own layer or penalty are named."""

import numpy as np
import pytest

from psd import models
from psd.models import CNN, MLP, AveragePool, Conv, Dense, Dropout, Layer, MaxPool, Network, ReLU
from tests.helpers import assert_close, to_xp
from tests.models.networks import Gain, problem

BAD_NETWORKS = [
    (lambda: MLP([4]), "sizes"),
    (lambda: MLP(4), "sizes"),
    (lambda: MLP([4, 0, 2]), "sizes"),
    (lambda: MLP([4, 2.0]), "sizes"),
    (lambda: MLP([4, 2], activation="mish"), "activation"),
    (lambda: MLP([4, 2], loss="mse"), "loss"),
    (lambda: MLP([4, 2], dropout=1), "dropout"),
    (lambda: MLP([4, 2], penalty=-1), "penalty"),
    (lambda: MLP([4, 2], penalty="l2"), "penalty"),
    (lambda: MLP([4, 1]), 'loss="logistic"'),
    (lambda: CNN((8, 8), [2], [2]), r"^Conv.*\(height, width, channels\)"),
    (lambda: CNN((8, 8, 0), [2], [2]), "input_shape"),
    (lambda: CNN((8, 8, 1), [], [2]), "channels"),
    (lambda: CNN((8, 8, 1), [2], 2), "dense"),
    (lambda: CNN((8, 8, 1), [2], [2], kernel_size=(3, 3, 3)), "kernel_size"),
    (lambda: CNN((4, 4, 1), [2, 2, 2], [2]), "^MaxPool.*1 x 1"),
    (lambda: Network((2, 2, 1), [Conv(2, 3, padding="valid"), MaxPool()]), "^Conv.*2 x 2"),
    (lambda: Network(4, [Dense(2), ReLU]), "layers"),
    (lambda: Network(4, Dense(2)), "layers"),
    (lambda: Network(4, [ReLU()]), "parameters"),
    (lambda: Conv(2, stride=0), "stride"),
    (lambda: Conv(2, padding="full"), "padding"),
    (lambda: Conv(2, padding=-1), "padding"),
    (lambda: AveragePool(2, padding=2), "padding"),
    (lambda: Dropout(np.nan), "dropout"),
    (lambda: Conv(2, start="zeros"), "start"),
    (lambda: MLP([4, 2], label_smoothing=1), "label_smoothing"),
    (lambda: MLP([4, 2], loss="poisson", label_smoothing=0.1), "label_smoothing"),
    (lambda: models.BatchNorm(epsilon=0), "epsilon"),
    (lambda: models.ResNet((8, 8), [4], 2), "input_shape"),
    (lambda: Network((4, 4, 1), [models.LayerNorm(), Dense(2)]), "^LayerNorm"),
    (lambda: Network(4, [models.Residual([Dense(2)])]), r"Residual.*\(4,\).*\(2,\)"),
    (lambda: Network(4, [Dense(2), models.GlobalMaxPool()]), "^GlobalMaxPool"),
]


@pytest.mark.parametrize(("make", "message"), BAD_NETWORKS)
def test_a_bad_description(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


NET = CNN((4, 4, 3), [2], [2])
X, Y = np.ones((2, 4, 4, 3)), np.array([0, 1])


@pytest.mark.parametrize(
    "x", [X[0], X[:0], X.transpose(0, 3, 1, 2), X * np.nan, X * np.inf, X * 1j, "x.npy", None]
)
def test_bad_rows(x):
    for call in NET.apply, NET.predict, lambda *arguments: NET.loss_and_grad(*arguments, Y):
        with pytest.raises((TypeError, ValueError), match=r"^x "):
            call(NET.init(), x)


@pytest.mark.parametrize(
    "change", [{"0.bias": np.ones(1)}, {"1.bias": np.full(2, np.nan)}, {"2.bias": np.ones(2)}]
)
def test_bad_parameters(change):
    with pytest.raises(ValueError, match=f"params.*{next(iter(change))}"):
        NET.predict(NET.init() | change, X)


def test_outputs_that_overflow_do_not_pass_for_a_class():
    with np.errstate(all="ignore"), pytest.raises(ValueError, match="not finite in float32"):
        MLP([48, 2]).predict(MLP([48, 2]).init(), X * 1e300)


@pytest.mark.parametrize("moved", range(3))
def test_mixed_array_libraries(moved):
    arguments = [NET.init(), X, Y]
    arguments[moved] = to_xp(pytest.importorskip("array_api_strict"), arguments[moved])
    with pytest.raises(TypeError, match="array_api_strict"):
        NET.loss_and_grad(*arguments)


class Own(Layer):
    def __init__(self, forward=lambda x: (x, None), backward=lambda g: (g, {})):
        self.forward = lambda params, x, key: forward(x)
        self.backward = lambda params, saved, gradient, wants_input: backward(gradient)


class Unsummed(Gain):
    def backward(self, params, saved, gradient, wants_input):
        return gradient, {"gain": gradient * saved}


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (Own(forward=lambda x: x), r"Own.forward must return \(output, saved\)"),
        (Own(forward=lambda x: (x[:, :1], None)), r"Own.forward.*\(2, 1\).*\(2, 3\)"),
        (Own(backward=lambda g: g), r"Own.backward must return \(gradient, grads\)"),
        (Own(backward=lambda g: (g, None)), "Own.backward"),
        (Own(backward=lambda g: (None, {})), "Own.backward"),
        (Own(backward=lambda g: (g.T, {})), r"Own.backward.*\(3, 2\).*\(2, 3\)"),
        (Own(backward=lambda g: (g, {"bias": g[0, :2]})), "Own.*'bias'"),
        (Unsummed(), "Unsummed.*'gain'"),
    ],
)
def test_an_own_layer_that_returns_the_wrong_thing(layer, message):
    net = Network(4, [Dense(3), layer, Dense(2)])
    with pytest.raises((TypeError, ValueError), match=message):
        net.loss_and_grad(net.init(), np.ones((2, 4)), Y)


def test_an_own_layer_cannot_widen_float32():
    widening = Own(lambda x: (x.astype(float), None), lambda g: (g.astype(float), {}))
    nets = [
        Network((4, 4, 1), [Conv(2), MaxPool(), own, Conv(2), own, Dense(2)])
        for own in (widening, Own())
    ]
    _, x, y = problem(nets[1])
    (loss, grads), (_, expected) = (net.loss_and_grad(net.init(), x, y) for net in nets)
    for name, gradient in grads.items():
        assert gradient.dtype == loss.dtype == np.float32
        assert_close(gradient, expected[name], 0)


@pytest.mark.parametrize(
    "result",
    [
        1.0,
        (np.ones(2), {}),
        (1.0, None),
        (1.0, {"bias": np.ones(2)}),
        (1.0, {"0.bias": np.ones(1)}),
    ],
)
def test_an_own_penalty_that_returns_the_wrong_thing(result):
    net = MLP([4, 2], penalty=lambda params: result)
    with pytest.raises((TypeError, ValueError), match="penalty"):
        net.loss_and_grad(net.init(), np.ones((2, 4)), Y)
