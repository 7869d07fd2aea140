import abc
import functools
import statistics
import sys
import time

import numpy as np
import torch

import psd

from . import peers
from .floors import Work, counted_flops
from .measuring import synchronize
from .racing import Race, Result, load

CNNS = {
    "cifar10": ((32, 32, 3), [32, 32, 64], [64, 10]),
    "mnist": ((28, 28, 1), [32, 64], [64, 10]),
}
MLP = [784, 300, 10]
SEEDS = range(3)


@functools.cache
def dataset(name):
    """CIFAR-10's channels are standardised, for both sides."""
    data = load(name)
    if name == "cifar10":
        sample = data.x_train[::10].reshape(-1, 3).astype(float)
        for images in data.x_train, data.x_test:
            images -= sample.mean(axis=0).astype(np.float32)
            images /= sample.std(axis=0).astype(np.float32)
    return data


def tensors(*arrays):
    return [torch.from_dlpack(array) for array in arrays]


class CnnGradient(Race):
    params = (list(CNNS),)
    param_names = ("data",)
    headline = "a CNN's gradient"

    def work(self, name):
        return Work(counted_flops(*self.peers), dataset(name).x_train[:100].size)

    def contestants(self, name):
        x, y = (array[:100] for array in dataset(name)[:2])
        net, module, batch = psd.models.CNN(*CNNS[name]), peers.cnn(*CNNS[name]), tensors(x, y)
        params = net.init(rng=0)
        return lambda: net.loss_and_grad(params, x, y), lambda: peers.backpropagate(module, *batch)


class AdamEpoch(Race):
    headline = "an Adam epoch of a small MLP"

    def work(self):
        return Work(counted_flops(*self.peers), dataset("mnist").x_train.size)

    def contestants(self):
        (x, y), net, adam = dataset("mnist")[:2], psd.models.MLP(MLP), psd.optim.adam(1e-3)
        data = tensors(x, y)
        return (
            lambda: psd.fit(net, x, y, optimizer=adam, epochs=1, batch_size=100, progress=False),
            lambda: peers.train_with_adam(peers.mlp(MLP), *data, lambda _: 1e-3, 600, 100, seed=0),
        )


class _TimeToQuality(Race):
    """``fit``'s defaults against Adam with a tuned step size and a schedule of the same shape.

    A schedule must know its end, so each side has a ladder of budgets, in steps. Its time is that
    of the first rung on which the median of three seeds meets the target. If the peer's last rung
    falls short, its time there is used, and the ratio is a lower bound.
    """

    time_psd = None
    against = "PyTorch with Adam"

    @abc.abstractmethod
    def target(self, peer_quality):
        """The quality to reach, given the peer's on its first rung. Higher is better."""

    def contestants(self):
        data = psd.to_device(dataset(self.data), self.device)
        training, scored = data[:2], data[self.scored]

        def ours(steps=2, seed=0):
            start = time.perf_counter()
            params = psd.fit(self.net, *training, steps=steps, rng=seed, progress=False).params
            return time.perf_counter() - start, self.quality(self.net.evaluate(params, *scored))

        def peer(steps, seed):
            torch.manual_seed(seed)
            module = self.module().to(self.device)
            schedule = psd.optim.LinearDecay(self.peer_rate, steps, hold=0.5)
            start = time.perf_counter()
            peers.train_with_adam(module, *tensors(*training), schedule, steps, 100, seed)
            synchronize(self.device)
            seconds = time.perf_counter() - start
            return seconds, self.quality(peers.evaluate(module, *tensors(*scored)))

        return ours, peer

    def result(self):
        sides = [("peer", *self.peers, self.peer_ladder), ("psd", self.ours, self.ladder)]
        # On their first rungs the sides take turns, so that a noisy spell hits both.
        turns = [[train(ladder[0], seed) for _, train, ladder in sides] for seed in SEEDS]
        first_runs = list(zip(*turns, strict=True))
        target = self.target(statistics.median(quality for _, quality in first_runs[0]))
        peer, ours = (
            climb(*side, runs, target) for side, runs in zip(sides, first_runs, strict=True)
        )
        return Result(ours, peer, peer / ours)


def climb(name, train, ladder, runs, target):
    for steps in ladder:
        if steps != ladder[0]:
            runs = [train(steps, seed) for seed in SEEDS]
        seconds, quality = map(statistics.median, zip(*runs, strict=True))
        print(f"{name}: {abs(quality):.4g} after {steps} steps, {seconds:.3g} s", file=sys.stderr)
        if quality >= target:
            return seconds
    return seconds if name == "peer" else float("nan")


class CifarTo72Percent(_TimeToQuality):
    data, scored, net = "cifar10", slice(2, 4), psd.models.CNN(*CNNS["cifar10"])
    ladder, peer_ladder, peer_rate = (450, 500, 600), (1600, 1750), 1e-3

    def module(self):
        return peers.with_unit_gain(peers.cnn(*CNNS["cifar10"]))

    def quality(self, scores):
        return scores["accuracy"]

    def target(self, peer_quality):
        return 0.72


class MnistToAdamsLoss(_TimeToQuality):
    """To the training loss that Adam has after 10 epochs."""

    headline = "an MLP to Adam's loss on MNIST"
    data, scored, net = "mnist", slice(0, 2), psd.models.MLP(MLP)
    ladder, peer_ladder, peer_rate = (600, 720, 840, 960, 1200), (6000,), 6e-3

    def module(self):
        return peers.mlp(MLP)

    def quality(self, scores):
        return -scores["loss"]

    def target(self, peer_quality):
        return peer_quality
