"""How many steps, and how much time, optimizers need in PyTorch to reach the loss that Muon does.

The steps are counted without a clock, and an iteration is timed apart from them, side by side.
The time to a loss is the product of the two.
"""

import functools
import statistics

import torch
from torch.nn import functional

import psd.torch

from . import peers, racing, transformer

_WARMUP = 15


class _Language:
    """The held-out loss of a transformer, whose embedding and head take Adam's step."""

    steps = 300

    def __init__(self, width, layers):
        self.shape = width, layers

    def module(self):
        return transformer.Transformer(*self.shape)

    def split(self, module):
        """The hidden matrices, and Adam's groups."""
        rest = [{"params": [module.embedding.weight], "lr": 0.06}]
        return [*module.hidden.parameters()], [*rest, {"params": [module.head.weight], "lr": 0.006}]

    def losses(self, module, generator):
        rows, _ = transformer.text()
        order = torch.randperm(len(rows), generator=generator)
        return (module(rows[batch]) for batch in order.split(transformer.ROWS))

    def score(self, module):
        return statistics.mean(module(x).item() for x in transformer.text()[1].split(32))


class _Digits:
    """The training loss of an MLP on MNIST, whose biases and head take Adam's step."""

    steps = 300

    @functools.cached_property
    def data(self):
        x, y, *_ = map(torch.as_tensor, racing.load("mnist"))
        return x.flatten(1), y.long()

    def module(self):
        return peers.mlp([784, 512, 512, 512, 10])

    def split(self, module):
        *hidden, head = (x for x in module.parameters() if x.ndim == 2)
        biases = [x for x in module.parameters() if x.ndim == 1]
        return hidden, [{"params": [head, *biases], "lr": 0.003}]

    def losses(self, module, generator):
        x, y = self.data
        while True:
            for rows in torch.randperm(len(x), generator=generator).split(256)[:-1]:
                yield functional.cross_entropy(module(x[rows]), y[rows])

    def score(self, module):
        return functional.cross_entropy(module(self.data[0]), self.data[1]).item()


WORKS = {"width 192": _Language(192, 2), "width 384": _Language(384, 1), "MLP": _Digits()}


def _adamw(params, lr):
    return torch.optim.AdamW(params, lr, (0.9, 0.95), weight_decay=0, fused=True)


def _muon(params, lr):
    """PyTorch's own, which iterates in bfloat16."""
    return torch.optim.Muon(params, lr, 0, momentum=0.9, adjust_lr_fn="match_rms_adamw")


def _shampoo(name, params, lr):
    import pytorch_optimizer

    return getattr(pytorch_optimizer, name)(params, lr, betas=(0.9, 0.95), weight_decay=0)


METHODS = {
    "kronspectral": functools.partial(psd.torch.Spectral, rule=psd.optim.kronspectral),
    "adamspectral": functools.partial(psd.torch.Spectral, rule=psd.optim.adamspectral),
    "Muon": _muon,
    "Muon in float32": peers.Muon,
    "SOAP": functools.partial(_shampoo, "SOAP"),
    "KL-Shampoo": functools.partial(_shampoo, "KLShampoo"),
    "AdamW": _adamw,
}


class Training:
    """A run whose step sizes warm up, hold for half of it, and fall in a line to 0."""

    def __init__(self, work, method, rate, steps, seed=0):
        torch.manual_seed(seed)
        self.work, self.module, self.steps = work, work.module(), steps
        hidden, rest = work.split(self.module)
        self.optimizers = METHODS[method](hidden, rate), _adamw(rest, rate)
        schedule = psd.optim.LinearDecay(1.0, steps, hold=0.5, warmup=_WARMUP)
        self.schedulers = [torch.optim.lr_scheduler.LambdaLR(x, schedule) for x in self.optimizers]
        self.losses = work.losses(self.module, torch.Generator().manual_seed(seed))

    def gradient(self):
        self.module.zero_grad()
        next(self.losses).backward()

    def step(self):
        for stepped in (*self.optimizers, *self.schedulers):
            stepped.step()

    def final_loss(self):
        for _ in range(self.steps):
            self.gradient()
            self.step()
        with torch.no_grad():
            return self.work.score(self.module)
