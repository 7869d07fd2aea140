"""The CIFAR-10 race against a speedrun recipe: Jordan's airbench, cut down to a small machine."""

import functools
import sys
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import psd
from psd.models import GELU, BatchNorm, Conv, Dense, GlobalMaxPool, MaxPool, Network

from . import peers
from .floors import Work, counted_flops
from .networks import SEEDS, climb, dataset, tensors
from .racing import Race, Result

SHAPE, WIDTHS = (32, 32, 3), (32, 64, 128)
EPOCHS, BATCH, SMOOTHING, SHIFT = 4, 250, 0.2, 2


def recipe_network(widths=WIDTHS):
    """The recipe's own network, in psd's layers."""
    layers = [Conv(24, 2, padding="valid", frozen=True, start="whitening"), GELU()]
    for width in widths:
        conv, after = Conv(width, bias=False, start="identity"), [BatchNorm(scale=False), GELU()]
        layers += [conv, MaxPool(2), *after, conv, *after]
    return Network(SHAPE, [*layers, GlobalMaxPool(), Dense(10)], label_smoothing=SMOOTHING)


class _Recipe(nn.Module):
    """It takes (N, H, W, C) images, and works on that memory as it lies."""

    def __init__(self, images, widths=WIDTHS):
        super().__init__()
        whiten = nn.Conv2d(3, 24, 2, bias=False).requires_grad_(False)
        patches = images[:5000].unfold(1, 2, 1).unfold(2, 2, 1).reshape(-1, 12)
        values, vectors = torch.linalg.eigh(patches.T @ patches / len(patches))
        filters = (vectors / (values + 5e-4).sqrt()).T.reshape(12, 3, 2, 2)
        whiten.weight.copy_(torch.cat([filters, -filters]))
        layers, depth = [whiten, nn.GELU()], 24
        for width in widths:
            layers += [self._conv(depth, width), nn.MaxPool2d(2), self._norm(width), nn.GELU()]
            layers += [self._conv(width, width), self._norm(width), nn.GELU()]
            depth = width
        self.body = peers.ChannelsLast([*layers, nn.MaxPool2d(3)])
        self.head = nn.Linear(depth, 10, bias=False)

    @staticmethod
    def _conv(depth, width):
        conv = nn.Conv2d(depth, width, 3, padding=1, bias=False)
        nn.init.dirac_(conv.weight.data[:depth])
        return conv

    @staticmethod
    def _norm(width):
        norm = nn.BatchNorm2d(width, momentum=0.4)
        norm.weight.requires_grad_(False)
        return norm

    def forward(self, images):
        return self.head(self.body(images).flatten(1)) / 9

    def backpropagate(self, x, y):
        self.zero_grad(set_to_none=True)
        functional.cross_entropy(self(x), y, label_smoothing=SMOOTHING).backward()


def _epoch_of_images(padded, flips):
    """Every image, shifted at random. One copy for each shift is faster than one gather."""
    shifts = torch.randint(2 * SHIFT + 1, (2, len(padded)))
    images = torch.empty(len(padded), *SHAPE)
    for down, across in np.ndindex(2 * SHIFT + 1, 2 * SHIFT + 1):
        rows = ((shifts[0] == down) & (shifts[1] == across)).nonzero()[:, 0]
        crops = padded[:, down : down + 32, across : across + 32]
        images[rows[~flips[rows]]] = crops[rows[~flips[rows]]]
        images[rows[flips[rows]]] = crops[rows[flips[rows]]].flip(2)
    return images


@torch.no_grad()
def _muon_step(filters, momenta, rate):
    for weight, momentum in zip(filters, momenta, strict=True):
        momentum.mul_(0.6).add_(weight.grad)
        # In the order of its memory, a filter bank is a matrix without a copy.
        matrix = weight.grad.add(momentum, alpha=0.6).permute(0, 2, 3, 1).flatten(1)
        step = peers.muon_iterations(matrix).reshape(len(weight), 3, 3, -1).permute(0, 3, 1, 2)
        weight.mul_(len(weight) ** 0.5 / weight.norm()).sub_(step, alpha=rate)


def train_recipe(x, y, epochs=EPOCHS, seed=0):
    """Muon on the filters and Adam on the rest, with step sizes that fall in a line to 0."""
    torch.manual_seed(seed)
    module = _Recipe(x)
    trained = [param for param in module.body.parameters() if param.requires_grad]
    filters, biases = ([p for p in trained if p.ndim == ndim] for ndim in (4, 1))
    momenta = [torch.zeros_like(weight) for weight in filters]
    adam = torch.optim.Adam([{"params": biases}, {"params": module.head.parameters()}], fused=True)
    padded = functional.pad(x.permute(0, 3, 1, 2), [SHIFT] * 4, "reflect").permute(0, 2, 3, 1)
    flips, steps = torch.rand(len(x)) < 0.5, len(x) // BATCH
    for epoch in range(epochs):
        images = _epoch_of_images(padded, flips ^ bool(epoch % 2))
        for step, rows in enumerate(torch.randperm(len(x)).split(BATCH)[:steps], epoch * steps):
            left = 1 - step / (epochs * steps)
            module.backpropagate(images.index_select(0, rows), y.index_select(0, rows))
            for group, rate in zip(adam.param_groups, (0.03, 0.01), strict=True):
                group["lr"] = rate * left
            adam.step()
            _muon_step(filters, momenta, 0.1 * left)
    return module.eval()


class RecipeGradient(Race):
    headline = "the gradient of the speedrun's network"

    def work(self):
        return Work(counted_flops(*self.peers), BATCH * np.prod(SHAPE))

    def contestants(self):
        x, y = (array[:BATCH] for array in dataset("cifar10")[:2])
        net, batch = recipe_network(), tensors(x, y)
        params, module = net.init(0, (x, y)), _Recipe(batch[0])
        return lambda: net.loss_and_grad(params, x, y), lambda: module.backpropagate(*batch)


def _timed(name, train, score):
    start = time.perf_counter()
    trained = train()
    seconds, accuracy = time.perf_counter() - start, score(trained)["accuracy"]
    print(f"{name}: {accuracy:.2%} in {seconds:.1f} s", file=sys.stderr)
    return seconds, accuracy


def train_resnet(channels=WIDTHS, shift=0, **settings):
    """The seconds and the test accuracy of `psd.fit`. Shifts pay only in a long run."""
    x, y, *test = dataset("cifar10")
    net = psd.models.ResNet(SHAPE, channels, classes=10)
    fit = functools.partial(psd.fit, net, augment=psd.datasets.FlipAndShift(shift), progress=False)
    fit(x[:400], y[:400], steps=2, batch_size=200)
    name = f"psd, {channels}, shift {shift}, {settings}"
    return _timed(name, lambda: fit(x, y, **settings), lambda run: net.evaluate(run.params, *test))


class CifarSpeedrun(Race):
    """``ResNet`` with ``fit``'s defaults, to the recipe's test accuracy.

    A schedule must know its end, so psd tries longer and longer runs. Its time is that of the first
    one that is as accurate as the recipe. Times and accuracies are medians of three seeds.
    """

    time_psd = track_peak_memory = None
    headline = "a ResNet to 88% on CIFAR-10"
    against = "a PyTorch speedrun with Muon"
    # An epoch has 250 steps.
    ladder = (750, 875, 1000, 1250)

    def contestants(self):
        x, y, *test = tensors(*dataset("cifar10"))

        def peer(seed):
            train_recipe(x[:500], y[:500], epochs=1)
            train = functools.partial(train_recipe, x, y, seed=seed)
            return _timed("recipe", train, lambda module: peers.evaluate(module, *test))

        return train_resnet, peer

    def warm_up(self):
        """Each side does its own."""

    def result(self):
        # On the first rung the sides take turns, so that a noisy spell hits both.
        turns = [(self.peers[0](seed), self.ours(steps=self.ladder[0], rng=seed)) for seed in SEEDS]
        theirs, runs = zip(*turns, strict=True)
        peer, target = np.median(theirs, axis=0).tolist()
        ours = climb("psd", lambda n, seed: self.ours(steps=n, rng=seed), self.ladder, runs, target)
        return Result(ours, peer, peer / ours)
