"""What the tests of PyTorch's and JAX's arrays run."""

import numpy as np

import psd
from psd import optim

OPERATORS = {
    "sharp": psd.sharp,
    "polar": psd.polar,
    "flat": lambda x: psd.flat(x=x, p=3),
    "newton_schulz": psd.newton_schulz,
    "approx_sharp": lambda x: psd.approx_sharp(x, 3),
    "randomized_svd": lambda x: psd.linalg.randomized_svd(x, rank=3),
    "spectral_norm": psd.linalg.spectral_norm,
}
OPTIMIZERS = {
    "sgd": optim.sgd(0.1),
    "adam": optim.adam(optim.LinearDecay(0.1, 5)),
    "muon": optim.muon(0.1),
    "adamspectral": optim.adamspectral(0.1, rank=3, out_axis=-1),
    "partition": optim.partition({"*bias": optim.rmsprop()}, optim.ssd(0.01)),
}


def matrix(shape=(20, 33), seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def tree(seed):
    """In alphabetical order, which JAX would impose."""
    return {
        "dense": {"bias": matrix((12,), seed), "kernel": matrix((20, 12), seed)},
        "filters": matrix((3, 3, 2, 9), seed),
        "gain": matrix((), seed),
    }


def run(optimizer, params, *gradients, step=None):
    state = optimizer.init(params)
    for grads in gradients:
        params, state = (step or optimizer.step)(params, grads, state)
    return params, state
