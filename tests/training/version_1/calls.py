"""The calls that wrote this folder's files, at commit 6d904b6. Never write those files again."""

import numpy as np

import psd
from psd import models, optim

X = (np.arange(23 * 12).reshape(23, 12) ** 2 % 7 < 2).astype(np.uint8)
Y = np.arange(23) % 3


def least_squares(params, batch, rng):
    errors = batch[0] @ params["weight"].T + params["bias"] - np.eye(3)[batch[1]]
    grads = {"weight": errors.T @ batch[0] / len(errors), "bias": errors.mean(0), "idle": None}
    return (errors**2).sum() / 2 / len(errors), grads


def _linear():
    return {"weight": np.zeros((3, 12)), "bias": np.full(3, 30.0), "idle": np.ones(2)}


def _rbm():
    weight = (np.arange(9 * 12).reshape(9, 12) ** 2 % 17 - 8) / 64
    return {"weight": weight, "visible_bias": np.zeros(12), "hidden_bias": np.zeros(9)}


# By file: the arguments, and the keywords. A callback ended each run at step 6.
CALLS = {
    "run": (
        (models.RBM(12, 9, 2), X),
        {
            "params": _rbm(),
            "optimizer": optim.adamspectral(optim.LinearDecay(0.05, 12), 0.9, 0.99, 0.1, rank=2),
            "steps": 10,
            "batch_size": 7,
            "rng": 3,
            "validation": X,
        },
    ),
    "default_rbm": ((models.RBM(12, 9), X), {}),
    "default_network": ((models.MLP([12, 8, 3]), X, Y), {}),
    "default_function": ((least_squares, X, Y), {"params": _linear()}),
    "own_geometry": (
        (least_squares, X, Y),
        {
            "params": _linear(),
            "optimizer": optim.steepest(lambda step: 0.1 / (1 + step), np.tanh, momentum=0.5),
            "steps": 10,
            "batch_size": 7,
        },
    ),
}


def fit(name, *arguments, **options):
    usual, keywords = CALLS[name]
    return psd.fit(*arguments or usual, **{"report_every": 3} | keywords | options)
