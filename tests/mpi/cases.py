"""Small problems whose split runs must equal one process's, and ways to compare those."""

import numpy as np

from psd import models
from tests.helpers import arrays_in, assert_close, assert_identical

# At a batch of 7, the last one has one row, so that some shares are empty.
X = np.random.default_rng(0).random((22, 12))
Y = np.arange(22) % 3
_LAYERS = [models.Dropout(0.3), models.Dense(5), models.Tanh(), models.Dropout(), models.Dense(3)]
MODELS = {
    "pcd": (models.RBM(12, 9, gibbs_steps=2), X),
    "one_chain": (models.RBM(12, 9, gibbs_steps=1, n_chains=1), X),
    "spins": (models.RBM(12, 9, units="spin", n_chains=17), 2 * X - 1),
    "cd": (models.RBM(12, 9, gibbs_steps=1, persistent=False), X),
    "cd_many_chains": (models.RBM(12, 9, persistent=False, n_chains=10), X),
    "potts": (models.RBM(12, 9, units=models.Potts(300)), (300 * X).astype(int)),
    "gaussian": (models.RBM(12, 9, units="gaussian"), X),
    "network": (models.Network(12, _LAYERS, penalty=0.1), X, Y),
    "weighted": (models.Network(12, _LAYERS, penalty=0.1), X, Y, np.arange(22.0) % 4 / 1.5),
}


def float64_start(model):
    return {name: 5 * param.astype(float) for name, param in model.init().items()}


def least_squares(params, batch, rng):
    """Only rows of class 0 reach the bias, and none the spare parameter."""
    x, y = batch
    errors = x @ params["weight"] + params["bias"] * (y == 0) - 1
    bias = (errors * (y == 0)).mean().astype(np.float32) if 0 in y else None
    return (errors**2).mean() / 2, {"weight": errors @ x / len(x), "bias": bias, "spare": None}


LINEAR = {"weight": np.zeros(12), "bias": np.zeros((), np.float32), "spare": np.ones(2)}


def noisy(w, batch, rng):
    gradient = w - batch[0].mean(axis=0) + rng.standard_normal(12)
    return (gradient**2).sum(), gradient


def assert_close_runs(actual, expected, tolerance=1e-12):
    """Equal to rounding, and in every draw of the chains."""
    arrays = (arrays_in((run.params, run.state.optimizer)) for run in (actual, expected))
    for one, other in zip(*arrays, strict=True):
        assert one.dtype == other.dtype
        assert_close(one, other, tolerance)
    if expected.state.chains is not None:
        assert_identical(actual.state.chains, expected.state.chains)
    assert actual.history.keys() == expected.history.keys()
    for name in expected.history.keys() - {"seconds"}:
        assert_close(np.array(actual.history[name]), np.array(expected.history[name]), tolerance)
