"""Outputs, losses and gradients against PyTorch's, in float64."""

import functools

import numpy as np
import pytest

from psd import models
from psd.models import CNN, MLP
from tests.helpers import assert_close
from tests.models.networks import NETWORKS, Gain, Transpose, log_cosh, problem

torch = pytest.importorskip("torch")
F = torch.nn.functional

# The last two are wide enough for the compiled products.
CASES = {name: net for name, net in NETWORKS.items() if name != "dropout"} | {
    "wide_mlp": MLP([301, 270, 130, 10]),
    "wide_cnn": CNN((20, 18, 3), [33, 17], [40, 10]),
}
ELEMENTWISE = {
    models.ReLU: torch.relu,
    models.Tanh: torch.tanh,
    models.Logistic: torch.sigmoid,
    models.GELU: F.gelu,
    models.SiLU: F.silu,
}
SUMMED_LOSSES = {
    "cross_entropy": lambda h, y: F.cross_entropy(h.flatten(1), y, reduction="sum"),
    "logistic": lambda h, y: F.binary_cross_entropy_with_logits(h, y, reduction="sum"),
    "squared_error": lambda h, y: F.mse_loss(h, y, reduction="sum") / 2,
    "poisson": lambda h, y: (F.poisson_nll_loss(h, y, reduction="none") + y * y.log() - y).sum(),
    log_cosh: lambda h, y: (h - y).cosh().log().sum(),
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
        weight = params.take(layer.frozen).permute(0, 3, 1, 2)
        bias = params.take(layer.frozen) if layer.bias else None
        return F.conv2d(padded(x, layer, layer.kernel_size), weight, bias, layer.stride)
    if isinstance(layer, models.MaxPool):
        return F.max_pool2d(padded(x, layer, layer.size, -np.inf), layer.size, layer.stride)
    sums, counts = (
        F.avg_pool2d(padded(z, layer, layer.size), layer.size, layer.stride)
        for z in (x, torch.ones_like(x))
    )
    return sums / counts


class InTurn:
    """Hands out the trained arrays in order, and apart from them the state."""

    def __init__(self, net, tensors, is_training):
        self.trained = (x for name, x in tensors.items() if name not in net.state_names)
        self.state, self.is_training = map(tensors.get, net.state_names), is_training

    def take(self, is_state=False):
        return next(self.state).detach().clone() if is_state else next(self.trained)


def normalized(layer, x, params):
    affine = params.take() if layer.scale else None, params.take()
    if isinstance(layer, models.LayerNorm):
        return F.layer_norm(x, x.shape[-1:], *affine, layer.epsilon)
    arguments = x.movedim(-1, 1), params.take(True), params.take(True), *affine
    return F.batch_norm(*arguments, params.is_training, eps=layer.epsilon).movedim(1, -1)


def forward(layer, x, params):
    if isinstance(layer, models.BatchNorm | models.LayerNorm):
        return normalized(layer, x, params)
    if isinstance(layer, models.GlobalMaxPool | models.GlobalAveragePool):
        return (torch.amax if layer.takes_max else torch.mean)(x, dim=(1, 2))
    if type(layer) in ELEMENTWISE:
        return ELEMENTWISE[type(layer)](x)
    if isinstance(layer, models.Dense):
        return F.linear(x.flatten(1), params.take(), params.take())
    if isinstance(layer, models.Sequential):
        output = functools.reduce(lambda x, inner: forward(inner, x, params), layer.layers, x)
        return x + output if isinstance(layer, models.Residual) else output
    if isinstance(layer, Gain):
        return x * (1 + params.take())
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
    outputs, in_training = (
        forward(models.Sequential(net.layers), torch.tensor(x), InTurn(net, tensors, is_training))
        for is_training in (False, True)
    )
    summed, targets = SUMMED_LOSSES[net.loss], torch.tensor(y)
    mean = summed(outputs, targets) / len(x)
    if share := net.label_smoothing:
        is_softmax = net.loss == "cross_entropy"
        even = 1 / outputs.shape[1] if is_softmax else 0.5
        targets = F.one_hot(targets).double() if is_softmax else targets
        targets = (1 - share) * targets + share * even
    (total := summed(in_training, targets) / len(x) + penalty(net, tensors)).backward()
    loss, grads = net.loss_and_grad(params, x, y)
    assert_close(net.apply(params, x), outputs.detach().numpy(), 1e-12)
    assert_close(net.evaluate(params, x, y)["loss"], mean.item(), 1e-12)
    assert_close(loss, total.item(), 1e-12)
    for key in tensors.keys() - net.state_names:
        assert_close(grads[key], tensors[key].grad.numpy(), 1e-11)
