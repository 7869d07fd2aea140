"""Small networks that between them use every layer, loss and penalty, and data for them."""

from dataclasses import dataclass

import numpy as np
from array_api_compat import array_namespace

from psd.models import (
    CNN,
    GELU,
    MLP,
    AveragePool,
    BatchNorm,
    Conv,
    Dense,
    GlobalAveragePool,
    GlobalMaxPool,
    Layer,
    LayerNorm,
    Logistic,
    MaxPool,
    Network,
    ReLU,
    Residual,
    ResNet,
    Sequential,
    SiLU,
    Tanh,
)


@dataclass(frozen=True)
class Gain(Layer):
    """A user's layer with a parameter: a factor for each entry of the last axis."""

    def param_shapes(self, shape):
        return {"gain": shape[-1:]}

    def forward(self, params, x, key):
        return x * (1 + params["gain"]), x

    def backward(self, params, saved, gradient, wants_input):
        gain = array_namespace(saved).sum(gradient * saved, axis=tuple(range(saved.ndim - 1)))
        return gradient * (1 + params["gain"]) if wants_input else None, {"gain": gain}


@dataclass(frozen=True)
class Transpose(Layer):
    """A user's layer that changes the shape, and whose results are not contiguous."""

    def output_shape(self, shape):
        return shape[1], shape[0], shape[2]

    def forward(self, params, x, key):
        return array_namespace(x).permute_dims(x, (0, 2, 1, 3)), None

    def backward(self, params, saved, gradient, wants_input):
        return self.forward(params, gradient, None)[0], {}


def quartic(params):
    bias = params["0.bias"]
    return array_namespace(bias).sum(bias**4), {"0.bias": 4 * bias**3}


def log_cosh(outputs, y):
    xp = array_namespace(outputs)
    error = outputs - xp.astype(y, outputs.dtype)
    return xp.sum(xp.log(xp.cosh(error)), axis=1), xp.tanh(error)


def behind_a_filter(*layers):
    """The first layer's gradient passes through all of these."""
    return Network((5, 7, 2), [Conv(2, 1), *layers], "squared_error")


NETWORKS = {
    "linear": MLP([4, 3]),
    "relu": MLP([3, 7, 5, 3]),
    "logistic_units": MLP([3, 5, 2], "logistic", "logistic"),
    "one_logit": MLP([3, 4, 1], "tanh", "logistic"),
    "regression": MLP([1, 4, 1], "tanh", "squared_error"),
    "counts": MLP([3, 4, 2], "tanh", "poisson"),
    "dropout": MLP([3, 6, 5, 2], "tanh", dropout=0.3),
    "l2": MLP([3, 4, 2], penalty=0.3),
    "own_penalty": MLP([3, 4, 2], penalty=quartic),
    "cnn": CNN((7, 9, 2), [3, 2], [4, 3], kernel_size=3, penalty=0.1),
    "cnn_even_filter": CNN((5, 4, 1), [2], [2], kernel_size=(2, 4), activation="tanh"),
    "oblong_filter": behind_a_filter(Conv(3, (2, 3), (2, 1), 1)),
    "same_with_stride": behind_a_filter(Conv(2, (4, 3), (2, 3))),
    "valid": behind_a_filter(Conv(2, (5, 2), padding="valid"), Logistic()),
    "only_padding": behind_a_filter(Conv(1, 2, 2, 3)),
    "overlapping_max": behind_a_filter(MaxPool(3, 2, 1)),
    "padded_max": behind_a_filter(MaxPool((2, 3), padding="same")),
    "relu_then_max": behind_a_filter(Conv(2, 3), ReLU(), MaxPool(2, padding=1), MaxPool(2)),
    "average": behind_a_filter(Tanh(), AveragePool((3, 2), (1, 3), 1)),
    "same_average": behind_a_filter(AveragePool(4, 2, "same")),
    "no_parameters_first": Network((4, 4, 1), [Tanh(), MaxPool(), Dense(2)]),
    "classes_from_filters": Network((3, 3, 2), [Conv(4, 2), AveragePool(3)]),
    "own_layers": behind_a_filter(Transpose(), Conv(2, 2), MaxPool(), Transpose(), Gain(), ReLU()),
    "own_layer_first": Network(3, [Gain(), Dense(2)]),
    "nested": Network(3, [Sequential([Tanh(), Sequential([Dense(4)]), Sequential([])]), Dense(2)]),
    "residual": behind_a_filter(Residual([Conv(3), ReLU(), Residual([Gain()]), Conv(2)])),
    "gelu": MLP([3, 6, 2], "gelu", label_smoothing=0.2),
    "silu": MLP([3, 6, 2], "silu", "logistic", label_smoothing=0.1),
    "layer_norm": Network(3, [Residual([LayerNorm(), Dense(3)]), LayerNorm(False), Dense(2)]),
    "pixel_norm": behind_a_filter(Conv(3, bias=False), LayerNorm(), GlobalAveragePool()),
    "frozen": behind_a_filter(Conv(3, frozen=True), ReLU(), GlobalMaxPool()),
    "own_loss": MLP([3, 4, 2], "tanh", log_cosh),
}
# In these, the rows of a batch act on each other.
NORMALIZED = {
    "batch_norm": Network(3, [BatchNorm(), Tanh(), Dense(4), GELU(), BatchNorm(), Dense(2)]),
    "fused_norms": behind_a_filter(Tanh(), BatchNorm(), ReLU(), BatchNorm(False, 0.1), SiLU()),
    "resnet": ResNet((6, 5, 1), [3], 3),
}
NETWORKS |= NORMALIZED


def problem(net, rows=7):
    """Float64 parameters with no zeros, inputs, and targets that suit the loss."""
    rng = np.random.default_rng(0)
    params = {name: p + 0.2 * rng.standard_normal(p.shape) for name, p in net.init(0).items()}
    x = rng.standard_normal((rows, *net.input_shape))
    shape = net.apply(params, x).shape
    y = rng.integers(shape[-1], size=rows) if net.loss == "cross_entropy" else rng.random(shape)
    return params, x, y
