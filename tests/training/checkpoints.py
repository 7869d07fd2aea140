"""Small runs, and ways to stop and compare them, for the tests of checkpoints."""

import json

import numpy as np
import pytest

import psd
from psd import models, optim
from tests.helpers import assert_identical

X = np.random.default_rng(0).random((23, 12), np.float32)
Y = np.arange(23) % 3
RBM, MLP = models.RBM(12, 9, gibbs_steps=2), models.MLP([12, 9, 3], dropout=0.2)


def least_squares(w, batch, rng):
    errors = batch[0] @ w.T - 1 + 0.1 * rng.standard_normal(3)
    return (errors**2).mean(), errors.T @ batch[0] / len(errors)


CALLS = {
    "rbm": ((RBM, X), {"optimizer": optim.rmsspectral(rank=2), "validation": X}),
    "mlp": ((MLP, X, Y), {"optimizer": optim.adamspectral(rank=2), "validation": (X, Y)}),
    "default": ((RBM, X), {}),
    "function": (
        (least_squares, X),
        {
            "params": np.zeros((3, 12)),
            "optimizer": optim.steepest(lambda step: 0.01 / (1 + step), np.sign, momentum=0.5),
            "sampling": "replacement",
        },
    ),
}


def fit(name, *arguments, **options):
    usual, keywords = CALLS[name]
    return psd.fit(*arguments or usual, **{"steps": 10, "batch_size": 7} | keywords | options)


def interrupt_at(step):
    def callback(run):
        if run.state.step == step:
            raise KeyboardInterrupt

    return callback


def interrupted(name, path, step=4, **options):
    with pytest.raises(KeyboardInterrupt):
        fit(name, checkpoint=path, callbacks=[interrupt_at(step)], **options)


def assert_same_run(actual, expected):
    assert_identical((actual.params, actual.state), (expected.params, expected.state))
    assert (actual.state.step, actual.state.key) == (expected.state.step, expected.state.key)
    assert actual.history | {"seconds": None} == expected.history | {"seconds": None}
    assert len(actual.history["seconds"]) == len(actual.history["step"])


def assert_refused(path, action, message):
    before = path.read_bytes()
    with pytest.raises(psd.CheckpointError, match=message) as caught:
        action()
    assert str(path) in str(caught.value)
    assert path.read_bytes() == before


def rewrite(path, edit, save=np.savez):
    """Change the manifest or the arrays with NumPy alone, as the manual says that one can."""
    with np.load(path) as file:
        arrays = dict(file)
    manifest = json.loads(arrays.pop("psd_checkpoint").item())
    edit(manifest, arrays)
    save(path, psd_checkpoint=json.dumps(manifest).encode(), **arrays)
