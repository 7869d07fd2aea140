"""Networks and RBMs in PyTorch, with the weights of ours."""

import torch
from torch import nn
from torch.nn import functional

from psd import models

from .. import peers

_PLAIN = {
    models.ReLU: lambda: nn.ReLU(inplace=True),
    models.Tanh: nn.Tanh,
    models.Logistic: nn.Sigmoid,
    models.GELU: nn.GELU,
    models.SiLU: nn.SiLU,
    models.GlobalMaxPool: lambda: nn.AdaptiveMaxPool2d(1),
    models.GlobalAveragePool: lambda: nn.AdaptiveAvgPool2d(1),
}


class _Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def _holding(module, weight, bias, trains=True):
    module.weight, module.bias = (
        x if x is None else nn.Parameter(x, trains) for x in (weight, bias)
    )
    return module


def _layer(layer, own, shape):
    """``own`` has the layer's parameters, and ``shape`` is that of a row of its input."""
    match layer:
        case models.Dense():
            return _holding(nn.Linear(1, 1), own["weight"], own["bias"])
        case models.Conv():
            conv = nn.Conv2d(
                shape[-1], layer.channels, layer.kernel_size, layer.stride, layer.padding
            )
            return _holding(
                conv, own["weight"].permute(0, 3, 1, 2), own.get("bias"), not layer.frozen
            )
        case models.BatchNorm():
            norm = (nn.BatchNorm1d if len(shape) == 1 else nn.BatchNorm2d)(shape[-1])
            _holding(norm, own.get("scale", torch.ones_like(own["bias"])), own["bias"])
            norm.weight.requires_grad_(layer.scale)
            norm.running_mean, norm.running_var = own["mean"], own["variance"]
            return norm
        case models.LayerNorm():
            return _holding(nn.LayerNorm(shape[-1]), own["scale"], own["bias"])
        case models.Residual():
            return _Residual(*_layers(layer.layers, own, shape))
        case models.MaxPool():
            return nn.MaxPool2d(layer.size, layer.stride)
        case models.AveragePool():
            return nn.AvgPool2d(layer.size, layer.stride)
    return _PLAIN[type(layer)]()


def _layers(layers, params, shape):
    """Parameters are numbered by the layers that have any."""
    modules, number = [], 0
    for layer in layers:
        prefix = f"{number}."
        own = {k.removeprefix(prefix): x for k, x in params.items() if k.startswith(prefix)}
        modules.append(_layer(layer, own, shape))
        number += bool(layer.param_shapes(shape) or layer.initial_state(shape))
        shape = layer.output_shape(shape)
    return modules


def module_like(net, params):
    layers = _layers(net.layers, params, net.input_shape)
    dense = [isinstance(layer, nn.Linear) for layer in layers].index(True)
    if dense == 0:
        return nn.Sequential(*layers)
    return nn.Sequential(peers.ChannelsLast(layers[:dense]), nn.Flatten(), *layers[dense:])


def _input_gradient(module, x, y):
    x = x.detach().requires_grad_()
    # PyTorch's counter of operations, which gives the floor, refuses a leaf here.
    x = x.view_as(x)
    return torch.autograd.grad(functional.cross_entropy(module(x), y, reduction="sum"), x)[0]


def _evaluate(module, x, y):
    logits = module(x)
    accuracy = (logits.argmax(dim=1) == y).float().mean()
    return {"loss": functional.cross_entropy(logits, y).item(), "accuracy": accuracy.item()}


NETWORK_METHODS = {
    "loss_and_grad": peers.backpropagate,
    "input_gradient": _input_gradient,
    "apply": torch.no_grad()(lambda module, x: module(x)),
    "predict": torch.no_grad()(lambda module, x: module(x).argmax(dim=1)),
    "evaluate": torch.no_grad()(_evaluate),
}


def _hidden_field(params, visible):
    return torch.addmm(params["hidden_bias"], visible, params["weight"].T)


def hidden_means(params, visible):
    return _hidden_field(params, visible).sigmoid_()


def free_energy(params, visible):
    hidden_terms = functional.softplus(_hidden_field(params, visible)).sum(dim=1)
    return -hidden_terms - visible @ params["visible_bias"]


def reconstruction_error(params, visible):
    field = torch.addmm(params["visible_bias"], hidden_means(params, visible), params["weight"])
    return functional.mse_loss(field.sigmoid_(), visible, reduction="sum").item() / len(visible)


def gradient(params, data, sweeps):
    visible = torch.cat([data, peers.gibbs(params, data, sweeps)])
    shares = torch.full_like(visible[:, 0], 1 / len(data))
    shares[: len(data)] *= -1
    hidden = hidden_means(params, visible).mul_(shares[:, None])
    return hidden.T @ visible, shares @ visible, hidden.sum(dim=0)


def sample(params, count, burn_in):
    start = params["visible_bias"].sigmoid().expand(count, -1).bernoulli()
    return peers.gibbs(params, start, burn_in)


def hidden_log_weights(params):
    """Every hidden state and its weight, in float64 and in pieces that stay in cache."""
    weight, visible_bias, hidden_bias = (
        params[name].double() for name in ("weight", "visible_bias", "hidden_bias")
    )
    units = torch.arange(len(weight), device=weight.device)
    states = (torch.arange(2 ** len(weight), device=weight.device)[:, None] >> units & 1).double()
    terms = [
        functional.softplus(torch.addmm(visible_bias, piece, weight)).sum(dim=1)
        for piece in states.split(2**18 // len(visible_bias))
    ]
    return states, torch.cat(terms) + states @ hidden_bias


def log_partition(params):
    return hidden_log_weights(params)[1].logsumexp(dim=0).item()
