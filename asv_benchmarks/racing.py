"""Timing psd and its peers side by side, and the base of every benchmark that does so."""

import abc
import os
import statistics
import time
from typing import NamedTuple

import numpy as np
import torch
from array_api_compat import array_namespace

import psd

# Idle threads of OpenBLAS and OpenMP spin for a while, and would slow the next contestant.
_SETTLE_SECONDS = 0.15


class Result(NamedTuple):
    ours: float
    peer: float
    ratio: float


def _typical_seconds(function, budget, synchronize):
    time.sleep(_SETTLE_SECONDS)
    times = []
    while sum(times) < budget:
        start = time.perf_counter()
        function()
        synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def race(ours, *peers, rounds=5, budget=0.12, warm_up=True, synchronize=lambda: None):
    """Medians over rounds in which all take turns, so that a noisy spell hits each alike."""
    contestants = ours, *peers
    for function in contestants if warm_up else ():
        function()
    synchronize()
    table = np.array(
        [[_typical_seconds(f, budget, synchronize) for f in contestants] for _ in range(rounds)]
    )
    best = 1 + np.median(table[:, 1:], axis=0).argmin()
    columns = table[:, 0], table[:, best], table[:, best] / table[:, 0]
    return Result(*(float(np.median(column)) for column in columns))


class Race(abc.ABC):
    """One row of the table of ratios, for each combination of ``params``."""

    params = ()
    rounds = 5
    device = "cpu"

    @abc.abstractmethod
    def contestants(self, *params):
        """Functions that do the same work: ours first, then the peers'."""

    def synchronize(self):
        if self.device == "cuda":
            # This waits for the whole device, and so for CuPy's work too.
            torch.cuda.synchronize()

    def setup(self, *params):
        self.ours, *self.peers = self.contestants(*params)
        self.ours()

    def result(self):
        return race(self.ours, *self.peers, rounds=self.rounds, synchronize=self.synchronize)

    def time_psd(self, *params):
        self.ours()
        self.synchronize()

    def track_speedup(self, *params):
        return self.result().ratio

    track_speedup.unit = "times the peer's speed"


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
