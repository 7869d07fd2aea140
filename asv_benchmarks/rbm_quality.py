"""``python -m asv_benchmarks.rbm_quality [NAME ...]``: how good the RBMs from fit's defaults are.

The names are those of `MODES` and `LIKELIHOODS`, and "rbms", a race against that package (0.5.0).
The folder ``$PSD_DATA/binary`` holds Mushrooms, DNA and NIPS as ``NAME.PART.csv.gz``.
"""

import functools
import os
import sys
import time
import types
import warnings
from pathlib import Path

import numpy as np
from scipy.special import expit

import psd
from psd.models import RBM

SEEDS = range(3)
DATA = Path(os.environ.get("PSD_DATA", "."))


def _thirds(x):
    """Training, validation and test rows."""
    return np.split(x, [len(x) - 2000, len(x) - 1000])


def _peaks():
    rng = np.random.default_rng(0)
    flips = np.where(rng.random((12_000, 64)) < 0.02, -1, 1)
    return _thirds(rng.choice([-1, 1], (12_000, 1)) * flips)


def _ising(size):
    rng, spins = np.random.default_rng(0), np.ones((12_000, size, size), np.int8)
    black = np.indices((size, size)).sum(axis=0) % 2
    for sweep in range(60):
        field = sum(np.roll(spins, shift, axis) for shift in (1, -1) for axis in (1, 2))
        is_up = rng.random(spins.shape, np.float32) < expit(np.float32(2 / 1.8) * field)
        spins = np.where(black == sweep % 2, 2 * is_up.astype(np.int8) - 1, spins)
    return _thirds(spins.reshape(12_000, -1) * rng.choice([-1, 1], (12_000, 1)))


def _zeros_and_ones():
    x, y, *_ = psd.datasets.load_mnist(DATA)
    return _thirds(x[y < 2].reshape(-1, 784) > 0.5)


def _images(load):
    x, _, x_test, _ = load(DATA)
    return x.reshape(-1, 784), None, psd.datasets.binarize(x_test).reshape(-1, 784)


def _table(name):
    paths = (DATA / "binary" / f"{name}.{part}.csv.gz" for part in ("train", "valid", "test"))
    return [np.loadtxt(path, np.float32, delimiter=",") for path in paths]


SETS = {
    "peaks": _peaks,
    "ising8": functools.partial(_ising, 8),
    "ising16": functools.partial(_ising, 16),
    "mnist01": _zeros_and_ones,
    "mnist": functools.partial(_images, psd.datasets.load_mnist),
    "silhouettes": functools.partial(_images, psd.datasets.load_silhouettes),
} | {name: functools.partial(_table, name) for name in ("mushrooms", "dna", "nips")}

# Data set, hidden units: the steps, or None for the default. Each is run with every seed.
MODES = {
    "peaks-16": None,
    "ising8-16": None,
    "ising16-256": None,
    "mnist01-12": None,
    "mnist01-100": None,
    "mushrooms-20": None,
    "mushrooms-200": 1500,
}
# The lengths to try, of which the validation rows choose one.
LIKELIHOODS = {"mnist-500": [12_000], "silhouettes-500": [7000]} | {
    f"{name}-{hidden}-best": [600, 3000]
    for name in ("mushrooms", "dna", "nips")
    for hidden in (16, 200)
}
RBMS_SECONDS = 300
# Its batch and chains, Gibbs sweeps and learning rate. The first are its defaults.
RBMS_SETTINGS = (2000, 100, 0.01), (500, 10, 0.03), (250, 5, 0.1)


def _problem(name):
    data, hidden, *_ = name.split("-")
    parts = SETS[data]()
    units = "spin" if parts[0].min() < 0 else "binary"
    return RBM(parts[0].shape[1], int(hidden), units=units), *parts


def _train(rbm, x, steps, seed=0):
    run = psd.fit(rbm, x, steps=steps, rng=seed, report_every=10**6, progress=False)
    return run.params, f"{run.state.step} steps in {run.state.seconds:.0f} s"


def _likelihood(rbm, params, x, temperatures=50_000):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the bounds on log Z")
        value, lower, upper = rbm.log_likelihood(params, x, max_temperatures=temperatures)
    return f"test log p {value:.2f} ({lower:.2f} to {upper:.2f})"


def modes(name, seeds=SEEDS):
    """The likelihood, and the share of rows on one side of the data's first principal axis.

    The shares are of the data, of samples with the data as ``start``, and of samples without.
    """
    rbm, x, _, test = _problem(name)
    mean = x.mean(axis=0)
    axis = np.linalg.svd(x[:1000] - mean, full_matrices=False)[2][0]
    for seed in seeds:
        params, cost = _train(rbm, x, MODES[name], seed)
        draws = rbm.sample(params, 1000, 1, start=x), rbm.sample(params, 1000, 0)
        shares = np.round([np.mean((v - mean) @ axis > 0) for v in (x, *draws)], 2)
        result = _likelihood(rbm, params, test, 2000)
        print(f"{name}, seed {seed}: {cost}, {result}, shares {shares}", flush=True)


def likelihood(name):
    """The test likelihood of the length that does best on validation rows."""
    rbm, x, validation, test = _problem(name)
    runs = [_train(rbm, x, steps) for steps in LIKELIHOODS[name]]
    if len(runs) > 1:
        runs.sort(key=lambda run: rbm.scores(run[0], (validation,), seconds=60)["loss"])
    print(f"{name}: {runs[0][1]}, {_likelihood(rbm, runs[0][0], test)}", flush=True)


def _train_rbms(x, hidden, seconds, rows, sweeps, rate):
    """The loop of ``rbms.training.pcd.train``, without the file that it writes at every step."""
    import torch
    from rbms.bernoulli_bernoulli.classes import BBRBM
    from rbms.training.pcd import fit_batch_pcd

    torch.manual_seed(0)
    data = torch.asarray(x, dtype=torch.float32)
    model = BBRBM.init_parameters(hidden, types.SimpleNamespace(data=data), "cpu", torch.float32)
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
    chains, sgd = model.init_chains(rows), torch.optim.SGD(model.parameters(), rate, maximize=True)
    end = time.process_time() + seconds
    with torch.no_grad():
        while time.process_time() < end:
            batch = data[torch.randperm(len(data))[:rows]]
            sgd.zero_grad(set_to_none=False)
            chains, _ = fit_batch_pcd((batch, torch.ones(len(batch))), chains, model, sweeps, 1.0)
            sgd.step()
    arrays = model.weight_matrix.T.contiguous(), model.vbias, model.hbias
    names = "weight", "visible_bias", "hidden_bias"
    return {name: array.numpy() for name, array in zip(names, arrays, strict=True)}


def race(name, seconds=RBMS_SECONDS):
    """The processor time in which fit passes the best validation loss of ``rbms``."""
    rbm, x, validation, _ = _problem(name)

    def loss(params):
        return rbm.scores(params, (validation,), seconds=60)["loss"]

    theirs = [loss(_train_rbms(x, rbm.n_hidden, seconds, *setting)) for setting in RBMS_SETTINGS]
    print(f"{name}: in {seconds} s, rbms reaches the losses {np.round(theirs, 2)}", flush=True)
    _train(rbm, x, 2)
    for steps in 125 * 2 ** np.arange(9):
        start, params = time.process_time(), _train(rbm, x, steps)[0]
        taken, ours = time.process_time() - start, loss(params)
        print(f"  psd: {ours:.2f} after {steps} steps, in {taken:.1f} s", flush=True)
        if ours <= min(theirs) or taken > seconds:
            break


if __name__ == "__main__":
    for name in sys.argv[1:] or [*MODES, *LIKELIHOODS]:
        if name == "rbms":
            race("mnist01-100")
            race("mushrooms-200")
        else:
            (modes if name in MODES else likelihood)(name)
