"""How many steps, and how much time, optimizers need in PyTorch to reach the loss that Muon does.

The steps are counted without a clock, and an iteration is timed apart from them.
The time to a loss is the product of the two.
"""

import functools
import math
import os
import statistics

import torch
from torch.nn import functional

import psd.torch

from . import peers, racing, transformer
from .measuring import seconds

_WARMUP, _MUONS_STEPS = 15, 300


class _Language:
    """The held-out loss of a transformer, whose embedding and head take Adam's step."""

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


# What the manual recommends where a gradient is cheap.
_LIGHT = functools.partial(
    psd.optim.kronspectral, momentum=0.8, decay=0.98, rank=0, factor_rank=32, max_side=32
)
METHODS = {
    "kronspectral": psd.torch.Spectral,
    "light kronspectral": functools.partial(psd.torch.Spectral, rule=_LIGHT),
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


# Each method's step size, and any two lengths of run around the one that ends at Muon's loss.
SETTINGS = {
    ("width 192", "Muon"): (0.012, ()),
    ("width 192", "kronspectral"): (0.011, (270, 300)),
    ("width 192", "AdamW"): (0.0025, (600, 750)),
    ("width 192", "adamspectral"): (0.008, ()),
    ("width 192", "SOAP"): (0.007, ()),
    ("width 192", "KL-Shampoo"): (0.01, ()),
    ("width 384", "Muon"): (0.008, ()),
    ("width 384", "kronspectral"): (0.009, ()),
    ("MLP", "Muon"): (0.005, ()),
    ("MLP", "light kronspectral"): (0.006, (260, 300)),
    ("MLP", "adamspectral"): (0.0035, (300, 380)),
}


@functools.cache
def median_loss(work, method, steps, seeds):
    """The final loss at the method's best step size."""
    rate, _ = SETTINGS[work, method]
    runs = (Training(WORKS[work], method, rate, steps, seed) for seed in range(seeds))
    return statistics.median(run.final_loss() for run in runs)


def _require_data():
    if "PSD_DATA" not in os.environ:
        raise NotImplementedError("needs PSD_DATA")


class _Counted:
    param_names, timeout = ("case", "seeds"), 1800

    def setup(self, case, seeds):
        _require_data()


class LossAfter300Steps(_Counted):
    params = (list(SETTINGS), [1, 3])

    def track_loss(self, case, seeds):
        return median_loss(*case, _MUONS_STEPS, seeds)

    track_loss.unit = "nats"


class StepsToMuonsLoss(_Counted):
    """Between the two lengths, the loss's logarithm is taken to be linear in that of the steps."""

    params = ([case for case, (_, lengths) in SETTINGS.items() if lengths], [1, 3])

    def track_steps(self, case, seeds):
        (_, (short, long)), goal = SETTINGS[case], median_loss(case[0], "Muon", _MUONS_STEPS, seeds)
        first, second = (median_loss(*case, steps, seeds) for steps in (short, long))
        return short * (long / short) ** (math.log(goal / first) / math.log(second / first))

    track_steps.unit = "steps"


class Iteration:
    """A gradient and a step, each method after a few steps of its own, in rounds of 12."""

    params, param_names = (list(WORKS), list(METHODS)), ("work", "method")

    def setup(self, work, method):
        _require_data()
        self.run = Training(WORKS[work], method, 0.003, 1000)
        for _ in range(9):
            self.run.gradient()
            self.run.step()

    def round(self):
        """The mean seconds of a gradient and of a step, over a whole cycle of the slow updates."""
        times = [(seconds(self.run.gradient), seconds(self.run.step)) for _ in range(12)]
        return [statistics.mean(column) for column in zip(*times, strict=True)]

    def track_step(self, work, method):
        return statistics.median(self.round()[1] for _ in range(3))

    def track_iteration(self, work, method):
        return statistics.median(sum(self.round()) for _ in range(3))

    track_step.unit = track_iteration.unit = "seconds"
