import functools
import os
from pathlib import Path

import numpy as np
import torch
from sklearn.neural_network import BernoulliRBM

import psd

from . import peers
from .floors import Work, rbm_flops
from .racing import Race, load

# Each kind of image, and the hidden units of its epoch.
_HIDDEN = {"MNIST": 500, "a third ones": 450}


@functools.cache
def _images(kind):
    """MNIST's grey digits, or the brightest third of the middle of each CIFAR-10 image."""
    if kind == "MNIST":
        return load("mnist").x_train.reshape(-1, 784)
    grey = load("cifar10").x_test[:, 2:30, 2:30].mean(axis=-1).reshape(-1, 784)
    return (grey > np.quantile(grey, 2 / 3, axis=1, keepdims=True)).astype(np.float32)


@functools.cache
def _trained(kind, hidden):
    """How many units are on decides the speed, so the weights must be realistic."""
    rbm = psd.models.RBM(784, hidden, gibbs_steps=1)
    return rbm, psd.fit(rbm, _images(kind), steps=600, batch_size=100, progress=False).params


class PcdEpoch(Race):
    params, param_names = (list(_HIDDEN),), ("images",)
    against, headline = "scikit-learn", "an RBM epoch"

    def work(self, images):
        x = _images(images)
        return Work(rbm_flops(784, _HIDDEN[images], len(x), products=5), x.size)

    def contestants(self, images):
        x, hidden, sgd = _images(images), _HIDDEN[images], psd.optim.sgd(0.1)
        rbm = psd.models.RBM(784, hidden, gibbs_steps=1, balance_modes=False)
        peer = BernoulliRBM(hidden, learning_rate=0.1, batch_size=100, n_iter=1, random_state=0)
        return (
            lambda: psd.fit(rbm, x, optimizer=sgd, epochs=1, batch_size=100, progress=False),
            lambda: peer.fit(x),
        )


class GibbsSweeps(Race):
    """Ten sweeps."""

    params = (list(_HIDDEN), [25, 100, 500], [50, 1000])
    param_names = ("images", "hidden", "chains")
    headline = "Gibbs sweeps"

    def work(self, images, hidden, chains):
        return Work(rbm_flops(784, hidden, chains, products=20), 784 * (hidden + 2 * chains))

    def names(self, images, hidden, chains):
        return type(self).__name__, f"{images}, {hidden} hidden, {chains} chains"

    def contestants(self, images, hidden, chains):
        rbm, params = _trained(images, hidden)
        visible = psd.datasets.binarize(_images(images)[:chains])
        tensors = {name: torch.from_numpy(param) for name, param in params.items()}
        start = torch.from_numpy(visible)
        return (
            lambda: rbm.gibbs(params, visible, steps=10, rng=0),
            lambda: peers.gibbs(tensors, start, 10),
        )


class Annealing:
    """The default bounds on log Z, for a 784 x 500 model with a mode far from its data."""

    number, repeat, rounds, warmup_time = 1, 1, 1, 0

    def setup(self):
        self.rbm, self.data = psd.models.RBM(784, 500), psd.datasets.binarize(load("mnist").x_test)
        with np.load(Path(os.environ["PSD_DATA"], "cases", "rbm_easy_to_anneal.npz")) as file:
            self.params = {name: file[name] for name in self.rbm.param_shapes()}
        self.rbm.log_partition(self.params, self.data, max_temperatures=100)

    def time_log_partition(self):
        self.rbm.log_partition(self.params, self.data)
