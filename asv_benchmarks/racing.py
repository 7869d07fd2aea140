"""Timing psd and its peers side by side, and the base of every benchmark that does so."""

import abc
import os
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

import psd

from .measuring import peak_bytes, require, synchronize, typical_seconds


class Result(NamedTuple):
    ours: float
    peer: float
    ratio: float


def race(ours, *peers, rounds=5, budget=0.12, warm_up=True, device="cpu"):
    """Medians over rounds in which all take turns, so that a noisy spell hits each alike."""
    contestants = ours, *peers
    for function in contestants if warm_up else ():
        function()
    table = np.array(
        [[typical_seconds(f, budget, device) for f in contestants] for _ in range(rounds)]
    )
    best = 1 + np.median(table[:, 1:], axis=0).argmin()
    columns = table[:, 0], table[:, best], table[:, best] / table[:, 0]
    return Result(*(float(np.median(column)) for column in columns))


def label(*params):
    words = (" x ".join(map(str, p)) if isinstance(p, tuple) else str(p) for p in params)
    return ", ".join(words)


class Race(abc.ABC):
    """One row of the table of ratios, for each combination of ``params``."""

    params = ()
    # Not "rounds", which asv would take as the number of processes to start.
    turns = 5
    device = "cpu"
    against = "PyTorch"
    # What the README's plot calls this race, if it shows it.
    headline = None
    _ready_for = None

    @abc.abstractmethod
    def contestants(self, *params):
        """Functions that do the same work: ours first, then the peers'."""

    def work(self, *params):
        """What the floor is made of, or None where the sides may take different ways."""
        return None

    def names(self, *params):
        """The row's work and its case."""
        return type(self).__name__, label(*params)

    def setup(self, *params):
        require(self.device)
        # asv calls this again before every timed call.
        if params != self._ready_for:
            self.ours, *self.peers = self.contestants(*params)
            self.warm_up()
            self._ready_for = params

    def warm_up(self):
        self.ours()
        synchronize(self.device)

    def result(self):
        return race(self.ours, *self.peers, rounds=self.turns, device=self.device)

    def time_psd(self, *params):
        self.ours()
        synchronize(self.device)

    def track_speedup(self, *params):
        return self.result().ratio

    track_speedup.unit = "times the peer's speed"

    def track_peak_memory(self, *params):
        return peak_bytes(self.ours, self.device)

    track_peak_memory.unit = "bytes"


def load(name):
    if "PSD_DATA" not in os.environ:
        # To asv, this error means "skip".
        raise NotImplementedError("needs PSD_DATA")
    return getattr(psd.datasets, f"load_{name}")(os.environ["PSD_DATA"])


def matrix(shape, spectrum="gaussian", seed=0, device="cpu"):
    """Independent normal entries, or singular values 1, 1/2, 1/3, ... as gradients often have."""
    generator = np.random.default_rng(seed)
    if spectrum == "gaussian":
        return psd.to_device(generator.standard_normal(shape, np.float32), device)
    side = min(shape)
    normals = psd.to_device([generator.standard_normal((size, side)) for size in shape], device)
    xp = array_namespace(*normals)
    left, right = (xp.linalg.qr(normal)[0] for normal in normals)
    return (left / xp.arange(1, side + 1) @ right.T).astype(np.float32)
