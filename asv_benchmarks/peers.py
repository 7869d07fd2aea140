"""What psd is measured against, written as a practised PyTorch user would, for any device."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional


def approx_sharp(x, rank=30):
    """Algorithm 5, with one power iteration in the SVD and five for the norm."""
    left, values, right = torch.svd_lowrank(x, q=rank, niter=1)
    residual = torch.addmm(x, left * values, right.T, alpha=-1)
    vector = torch.randn(x.shape[1], dtype=x.dtype, device=x.device)
    for _ in range(5):
        vector = (residual @ vector) @ residual
        square = vector.norm()
        vector /= square
    total = values.sum()
    return residual.mul_(total / (square.sqrt() + 1e-6 * values[0])).addmm_(left * total, right.T)


def rmsspectral_step(weight, gradient, square, rate=5e-4, decay=0.95, damping=1e-3):
    """In place, which spares it the allocations of a pure step."""
    square.mul_(decay).addcmul_(gradient, gradient, value=1 - decay)
    scale = square.sqrt().add_(damping).rsqrt_()
    weight.addcmul_(approx_sharp(gradient * scale), scale, value=-rate)


def muon_iterations(x):
    wide = x.T if x.shape[0] > x.shape[1] else x
    wide = wide / (wide.norm() + 1e-7)
    for _ in range(5):
        gram = wide @ wide.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        wide = torch.addmm(wide, polynomial, wide, beta=3.4445)
    return wide


def draw(logits):
    # Several times faster on the CPU than torch.bernoulli.
    return torch.rand_like(logits).lt_(logits.sigmoid_())


def gibbs(params, visible, sweeps):
    for _ in range(sweeps):
        hidden = draw(torch.addmm(params["hidden_bias"], visible, params["weight"].T))
        visible = draw(torch.addmm(params["visible_bias"], hidden, params["weight"]))
    return visible


def pcd_step(params, data, chains, sweeps, rate):
    """One step of SGD, in place. Returns the chains' new visible states."""
    chains = gibbs(params, chains, sweeps)
    weight, bias = params["weight"], params["hidden_bias"]
    phases = [(v, torch.addmm(bias, v, weight.T).sigmoid_()) for v in (data, chains)]
    for (visible, hidden), step in zip(
        phases, (rate / len(data), -rate / len(chains)), strict=True
    ):
        weight.addmm_(hidden.T, visible, alpha=step)
        bias.add_(hidden.sum(dim=0), alpha=step)
        params["visible_bias"].add_(visible.sum(dim=0), alpha=step)
    return chains


def mlp(sizes):
    layers = [nn.Flatten()]
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


class ChannelsLast(nn.Module):
    """Views that let convolutions work on (N, H, W, C) memory, with no copy on either side."""

    def __init__(self, layers):
        super().__init__()
        self.layers = nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def forward(self, images):
        return self.layers(images.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def cnn(input_shape, channels, dense, kernel_size=5):
    (height, width, depth), layers = input_shape, []
    for count in channels:
        convolution = nn.Conv2d(depth, count, kernel_size, padding=kernel_size // 2)
        layers += [convolution, nn.MaxPool2d(2), nn.ReLU(inplace=True)]
        height, width, depth = height // 2, width // 2, count
    return nn.Sequential(ChannelsLast(layers), *mlp([height * width * depth, *dense]))


def with_unit_gain(module):
    """Weights of variance 1 / inputs, and zero biases."""
    for param in module.parameters():
        nn.init.normal_(param, std=param[0].numel() ** -0.5 if param.ndim > 1 else 0)
    return module


def backpropagate(module, x, y):
    module.zero_grad(set_to_none=True)
    functional.cross_entropy(module(x), y).backward()


def train_with_adam(module, x, y, schedule, steps, batch_size, seed):
    optimizer = torch.optim.Adam(module.parameters(), fused=True)
    generator, step = torch.Generator().manual_seed(seed), 0
    while step < steps:
        order = torch.randperm(len(x), generator=generator).to(x.device)
        for rows in order.split(batch_size)[: steps - step]:
            optimizer.param_groups[0]["lr"] = schedule(step)
            backpropagate(module, x.index_select(0, rows), y.index_select(0, rows))
            optimizer.step()
            step += 1


@torch.no_grad()
def evaluate(module, x, y):
    logits = torch.cat([module(rows) for rows in x.split(250)])
    accuracy = (logits.argmax(dim=1) == y).float().mean()
    return {"loss": functional.cross_entropy(logits, y).item(), "accuracy": accuracy.item()}


class Muon(torch.optim.Optimizer):
    """For processors that are slow in bfloat16, which PyTorch's own Muon always uses."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            state = self.state[weight]
            state["momentum"] = weight.grad.add(state.get("momentum", 0), alpha=0.9)
            wide = muon_iterations(weight.grad.add(state["momentum"], alpha=0.9))
            rate = group["lr"] * 0.2 * max(weight.shape) ** 0.5
            weight.sub_(wide if wide.shape == weight.shape else wide.T, alpha=rate)
