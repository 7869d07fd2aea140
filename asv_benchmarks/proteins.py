"""``python -m asv_benchmarks.proteins``: a race against ``rbms`` (0.5.0) on the WW domain.

The file ``$PSD_DATA/proteins/WW_domain_MSA.fasta`` is Pfam's alignment, as prepared by Tubiana,
Cocco and Monasson (2019). The classes time the reading and weighting of an alignment.
"""

import os
import tempfile
import time
import types
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

import psd

from .measuring import peak_bytes

HIDDEN, CLASSES = 50, 21
RBMS_SECONDS = 300
# Its batch and chains, Gibbs sweeps and learning rate. The first are its defaults. The others
# come from runs of 7 and 35 s on validation rows, with the rate lowered to suit the longer run.
RBMS_SETTINGS = (2000, 100, 0.01), (200, 3, 0.07), (100, 1, 0.02)


class _Alignment:
    params = ([5000, 50_000], [31, 300])
    param_names = ("rows", "sites")

    def setup(self, rows, sites):
        self.sequences = np.random.default_rng(0).integers(CLASSES, size=(rows, sites))
        lines = psd.datasets.Alignment(None, [], "-ACDEFGHIKLMNPQRSTVWY").decode(self.sequences)
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name, "family.fasta")
        self.path.write_text("".join(f">{i}\n{line}\n" for i, line in enumerate(lines)))
        psd.datasets.sequence_weights(self.sequences[:10])

    def teardown(self, rows, sites):
        self.folder.cleanup()


class LoadFasta(_Alignment):
    def time_load_fasta(self, rows, sites):
        psd.datasets.load_fasta(self.path)


class SequenceWeights(_Alignment):
    def time_sequence_weights(self, rows, sites):
        psd.datasets.sequence_weights(self.sequences)

    def track_peak_memory(self, rows, sites):
        return peak_bytes(lambda: psd.datasets.sequence_weights(self.sequences))

    track_peak_memory.unit = "bytes"


class Part(NamedTuple):
    x: np.ndarray
    weights: np.ndarray


def parts():
    """Training rows, a tenth for choosing constants, and the held-out fifth.

    The weights are those within the whole family, so all three stand for one distribution.
    """
    x = psd.datasets.load_fasta(
        Path(os.environ.get("PSD_DATA", "."), "proteins", "WW_domain_MSA.fasta")
    ).sequences
    weights, order = psd.datasets.sequence_weights(x), np.random.default_rng(0).permutation(len(x))
    test, validation, train = np.split(order, [len(x) // 5, 3 * len(x) // 10])
    return [Part(x[rows], weights[rows]) for rows in (train, validation, test)]


def train_rbms(train, seconds, rows, sweeps, rate):
    """The loop of ``rbms.training.pcd.train``, without the file that it writes at every step.

    Its gradient for the weight matrix leaves the sequences' weights out. So that it learns the
    distribution on which it is scored, its batches are drawn in proportion to them.
    """
    import torch
    from rbms.potts_bernoulli.classes import PBRBM
    from rbms.potts_bernoulli.utils import ensure_zero_sum_gauge
    from rbms.training.pcd import fit_batch_pcd

    torch.manual_seed(0)
    data, weights = (torch.asarray(array, dtype=torch.float32) for array in train)
    model = PBRBM.init_parameters(HIDDEN, types.SimpleNamespace(data=data), "cpu", torch.float32)
    model.init_grad()
    chains, sgd = model.init_chains(rows), torch.optim.SGD(model.parameters(), rate, maximize=True)
    end = time.process_time() + seconds
    with torch.no_grad():
        while time.process_time() < end:
            batch = data[torch.multinomial(weights, rows, replacement=True)]
            chains, _ = fit_batch_pcd((batch, torch.ones(rows)), chains, model, sweeps, 1.0)
            sgd.step()
            ensure_zero_sum_gauge(model)
    arrays = model.weight_matrix.permute(2, 0, 1), model.vbias, model.hbias
    names = "weight", "visible_bias", "hidden_bias"
    return {name: array.contiguous().numpy() for name, array in zip(names, arrays, strict=True)}


def pair_correlation(samples, train):
    """Pearson's, of the connected frequencies of all pairs of letters at different sites."""
    site = np.arange(samples.shape[1]).repeat(CLASSES)

    def connected(x, weights=None):
        one_hot = np.eye(CLASSES)[x].reshape(len(x), -1)
        return np.cov(one_hot.T, aweights=weights, bias=True)[site[:, None] < site]

    return np.corrcoef(connected(samples), connected(*train))[0, 1]


def race(seconds=RBMS_SECONDS, theirs=None):
    """The processor time in which fit passes the best held-out log p of ``rbms``, and beyond.

    ``theirs`` may hold the parameters from earlier calls of `train_rbms`.
    """
    train, _, test = parts()
    rbm = psd.models.RBM(train.x.shape[1], HIDDEN, units=psd.models.Potts(CLASSES))
    scoring = {"tolerance": 0.4, "max_temperatures": 6000, "n_chains": 64}
    scoring["sample_weight"] = test.weights

    def report(name, params):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the bounds on log Z")
            value, lower, upper = rbm.log_likelihood(params, test.x, **scoring)
        pairs = pair_correlation(rbm.sample(params, 20_000, 0), train)
        bounds = f"{value:.2f} ({lower:.2f} to {upper:.2f})"
        print(f"{name}: held-out log p {bounds}, pair correlation {pairs:.3f}", flush=True)
        return value

    def fit(steps):
        options = {"steps": steps, "report_every": 10**6, "progress": False}
        return psd.fit(rbm, train.x, sample_weight=train.weights, **options).params

    theirs = theirs or [train_rbms(train, seconds, *setting) for setting in RBMS_SETTINGS]
    names = (f"rbms with {setting}, in {seconds} s" for setting in RBMS_SETTINGS)
    target = max(map(report, names, theirs))
    fit(2)
    for steps in 125 * 2 ** np.arange(14):
        start, params = time.process_time(), fit(steps)
        taken = time.process_time() - start
        lead = report(f"psd, {steps} steps in {taken:.1f} s", params) - target
        print(f"  {lead:+.2f} against the best of rbms, in {taken / seconds:.1%} of its time")
        if 2 * taken > seconds:
            break


if __name__ == "__main__":
    race()
