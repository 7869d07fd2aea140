"""Networks and RBMs in PyTorch, with the weights of ours."""

import torch
from torch import nn
from torch.nn import functional

from psd import models

from .. import peers

_ACTIVATIONS = {
    models.ReLU: lambda: nn.ReLU(inplace=True),
    models.Tanh: nn.Tanh,
    models.Logistic: nn.Sigmoid,
}


def _holding(module, weight, bias):
    module.weight, module.bias = nn.Parameter(weight), nn.Parameter(bias)
    return module


def _layer(layer, params):
    """``params`` yields the weights and biases that no earlier layer has taken."""
    match layer:
        case models.Dense():
            return _holding(nn.Linear(1, 1), next(params), next(params))
        case models.Conv():
            filters = next(params).permute(0, 3, 1, 2)
            shape = filters.shape[1], layer.channels, layer.kernel_size, layer.stride
            return _holding(nn.Conv2d(*shape, layer.padding), filters, next(params))
        case models.MaxPool():
            return nn.MaxPool2d(layer.size, layer.stride)
        case models.AveragePool():
            return nn.AvgPool2d(layer.size, layer.stride)
    return _ACTIVATIONS[type(layer)]()


def module_like(net, params):
    remaining = iter(params.values())
    layers = [_layer(layer, remaining) for layer in net.layers]
    dense = [isinstance(layer, nn.Linear) for layer in layers].index(True)
    if dense == 0:
        return nn.Sequential(*layers)
    return nn.Sequential(peers.ChannelsLast(layers[:dense]), nn.Flatten(), *layers[dense:])


def _evaluate(module, x, y):
    logits = module(x)
    accuracy = (logits.argmax(dim=1) == y).float().mean()
    return {"loss": functional.cross_entropy(logits, y).item(), "accuracy": accuracy.item()}


NETWORK_METHODS = {
    "loss_and_grad": peers.backpropagate,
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


def log_partition(params):
    """The sum over every hidden state, in float64 and in pieces that stay in cache."""
    weight, visible_bias, hidden_bias = (
        params[name].double() for name in ("weight", "visible_bias", "hidden_bias")
    )
    units = torch.arange(len(weight), device=weight.device)
    states = (torch.arange(2 ** len(weight), device=weight.device)[:, None] >> units & 1).double()
    terms = [
        functional.softplus(torch.addmm(visible_bias, piece, weight)).sum(dim=1)
        for piece in states.split(2**18 // len(visible_bias))
    ]
    return (torch.cat(terms) + states @ hidden_bias).logsumexp(dim=0).item()
