"""Outputs, losses and gradients against PyTorch's, in float64."""

import functools

import numpy as np
import pytest

from psd import models
from psd.models import CNN, MLP
from tests.helpers import assert_close
from tests.models.networks import NETWORKS, Gain, Residual, Transpose, problem

torch = pytest.importorskip("torch")
F = torch.nn.functional

# The last two are wide enough for the compiled products.
CASES = {name: net for name, net in NETWORKS.items() if name != "dropout"} | {
    "wide_mlp": MLP([301, 270, 130, 10]),
    "wide_cnn": CNN((20, 18, 3), [33, 17], [40, 10]),
}
ELEMENTWISE = {models.ReLU: torch.relu, models.Tanh: torch.tanh, models.Logistic: torch.sigmoid}
SUMMED_LOSSES = {
    "cross_entropy": lambda h, y: F.cross_entropy(h.flatten(1), y, reduction="sum"),
    "logistic": lambda h, y: F.binary_cross_entropy_with_logits(h, y, reduction="sum"),
    "squared_error": lambda h, y: F.mse_loss(h, y, reduction="sum") / 2,
    "poisson": lambda h, y: (F.poisson_nll_loss(h, y, reduction="none") + y * y.log() - y).sum(),
}


def padded(x, layer, size, fill=0.0):
    sides = []
    for axis in 1, 0:
        length, stride = x.shape[2 + axis], layer.stride[axis]
        if layer.padding == "same":
            total = max(size[axis] - (length % stride or stride), 0)
            sides += [total // 2, total - total // 2]
        else:
            sides += [layer.padding[axis]] * 2
    return F.pad(x, sides, value=fill)


def image_layer(layer, x, params):
    if isinstance(layer, models.Conv):
        weight, bias = next(params).permute(0, 3, 1, 2), next(params)
        return F.conv2d(padded(x, layer, layer.kernel_size), weight, bias, layer.stride)
    if isinstance(layer, models.MaxPool):
        return F.max_pool2d(padded(x, layer, layer.size, -np.inf), layer.size, layer.stride)
    sums, counts = (
        F.avg_pool2d(padded(z, layer, layer.size), layer.size, layer.stride)
        for z in (x, torch.ones_like(x))
    )
    return sums / counts


def forward(layer, x, params):
    if type(layer) in ELEMENTWISE:
        return ELEMENTWISE[type(layer)](x)
    if isinstance(layer, models.Dense):
        return F.linear(x.flatten(1), next(params), next(params))
    if isinstance(layer, models.Sequential):
        output = functools.reduce(lambda x, inner: forward(inner, x, params), layer.layers, x)
        return x + output if isinstance(layer, Residual) else output
    if isinstance(layer, Gain):
        return x * (1 + next(params))
    if isinstance(layer, Transpose):
        return x.transpose(1, 2)
    return image_layer(layer, x.permute(0, 3, 1, 2), params).permute(0, 2, 3, 1)


def penalty(net, params):
    if callable(net.penalty):
        return (params["0.bias"] ** 4).sum()
    return net.penalty / 2 * sum((p**2).sum() for name, p in params.items() if "weight" in name)


@pytest.mark.parametrize("name", CASES)
def test_outputs_loss_and_gradients(name):
    net = CASES[name]
    params, x, y = problem(net, rows=37)
    tensors = {key: torch.tensor(p, requires_grad=True) for key, p in params.items()}
    outputs, in_turn = torch.tensor(x), iter(tensors.values())
    for layer in net.layers:
        outputs = forward(layer, outputs, in_turn)
    mean = SUMMED_LOSSES[net.loss](outputs, torch.tensor(y)) / len(x)
    (total := mean + penalty(net, tensors)).backward()
    loss, grads = net.loss_and_grad(params, x, y)
    assert_close(net.apply(params, x), outputs.detach().numpy(), 1e-12)
    assert_close(net.evaluate(params, x, y)["loss"], mean.item(), 1e-12)
    assert_close(loss, total.item(), 1e-12)
    for key, tensor in tensors.items():
        assert_close(grads[key], tensor.grad.numpy(), 1e-11)
