"""The batches, length and step sizes of a run. docs/scikit-learn.md has the evidence."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from .. import optim
from ..optim._geometries import ADAM_RMS
from ..optim._schedules import Schedule
from ._inputs import is_auto

# scikit-learn's defaults.
_USUAL_BATCH, _USUAL_ITERATIONS, _USUAL_RATE, _USUAL_ALPHA = 200, 200, 1e-3, 1e-4
# The spectral solver takes about this many steps for this many weights, and more for fewer.
_STEPS, _WEIGHTS, _MOST_STEPS = 720, 80_000, 5000
_FEWEST_EPOCHS, _LARGEST_BATCH = 6, 500
# On a single batch, further steps only teach a classifier the noise.
_SINGLE_BATCH_EPOCHS = 100
# Its peak step size at a batch of 200, times the root of a unit's inputs.
_RATE = 0.2
# Its weight decay, over the root of the features per row, and its limit.
_DECAY, _MOST_DECAY, _FEW_FEATURES = 4.5, 0.8, 8
# The share of a weight that the decay may take in one step.
_MOST_LOST = 0.2
# Its preconditioner would give most of a step to constant and rare features, and leave the others
# too little to hold against the decay. Damping bounds that even if just one feature is common.
_DAMPING, _DAMPING_PER_FEATURE = 0.1, 0.5
# Units that saturate need larger weights than ReLUs do.
_WEIGHT_SIZES = {"logistic": 4.0, "tanh": 2.0}


class Plan:
    """One call of ``fit``, or with ``streams`` of ``partial_fit``, on rows of these weights."""

    def __init__(self, mlp: Any, sizes: list[int], weights: np.ndarray, streams: bool) -> None:
        self.mlp, self.sizes, self.rows, self.streams = mlp, sizes, len(weights), streams
        # A row of weight 2 counts as two rows, but weights that add up to 1 are not one row.
        self._evidence = max(float(weights.sum()), self.rows) + (mlp.t_ if streams else 0)
        self._earlier_epochs = len(mlp.loss_curve_)
        self._weight_size = _WEIGHT_SIZES.get(mlp.activation, 1)
        # With few features there is little of it, and curves need large weights.
        self._room_for_noise = min(sizes[0] / _FEW_FEATURES, 1)
        self.is_spectral = mlp.solver == "spectral"
        self.anneals = self.is_spectral and is_auto(mlp.learning_rate)
        self.batch_size = min(self._batch_size(), self.rows)
        self.per_epoch = math.ceil(self.rows / self.batch_size)
        self.epochs = 1 if streams else self._epochs()
        # The share of the step size that the course of training has left.
        self.brake = 1.0

    def _batch_size(self) -> int:
        if not is_auto(self.mlp.batch_size):
            return int(self.mlp.batch_size)
        if self.is_spectral:
            return min(max(self.rows // 100, _USUAL_BATCH), _LARGEST_BATCH)
        return _USUAL_BATCH

    def _epochs(self) -> int:
        if not is_auto(self.mlp.max_iter):
            return int(self.mlp.max_iter)
        is_all_ours = self.anneals and is_auto(self.mlp.learning_rate_init)
        return self._enough_epochs() if is_all_ours else _USUAL_ITERATIONS

    def _enough_epochs(self) -> int:
        if self.per_epoch == 1 and is_classifier(self.mlp):
            return _SINGLE_BATCH_EPOCHS
        weights = sum(inputs * outputs for inputs, outputs in pairwise(self.sizes))
        steps = min(_STEPS * math.sqrt(max(_WEIGHTS / weights, 1)), _MOST_STEPS)
        return min(max(round(steps / self.per_epoch), _FEWEST_EPOCHS), _USUAL_ITERATIONS)

    @property
    def alpha(self) -> float:
        """The penalty is divided by a batch's rows, so our larger batches must not weaken it."""
        alpha = self._own_alpha() if is_auto(self.mlp.alpha) else float(self.mlp.alpha)
        is_ours = is_auto(self.mlp.batch_size)
        return alpha * (max(self.batch_size / _USUAL_BATCH, 1) if is_ours else 1)

    def _own_alpha(self) -> float:
        """A few rows are soon told apart by their noise, unless the weights have a unit prior."""
        is_few = self.rows <= _USUAL_BATCH and not self.streams
        # Such a prior can pull a deep network to 0.
        is_shallow = len(self.sizes) <= 3
        if self.is_spectral and is_few and is_shallow and is_classifier(self.mlp):
            return (self._room_for_noise / self._weight_size) ** 2
        return _USUAL_ALPHA

    def peak(self, inputs: int) -> float:
        """The first step size of a layer with this many inputs."""
        if not is_auto(self.mlp.learning_rate_init):
            return float(self.mlp.learning_rate_init)
        if not self.is_spectral:
            return _USUAL_RATE
        # However few the rows, all of them together give a gradient without noise.
        is_exact = self.per_epoch == 1 and not self.streams
        batch = _USUAL_BATCH if is_exact else min(self.batch_size, _LARGEST_BATCH)
        rate = _RATE * math.sqrt(self._weight_size * batch / _USUAL_BATCH / inputs)
        if self.streams:
            return rate
        # A loop of short warm starts must cool down too, though no call knows of the next.
        share = self.epochs / (self.epochs + self._earlier_epochs)
        return rate * (share * min(_STEPS / self.epochs / self.per_epoch, 1)) ** 0.25

    def _weight_decay(self, peak: float) -> float:
        """Spectral steps learn noise as readily as signal, and this holds them back.

        It also bounds the weights, so narrow layers, which need large ones, get less.
        """
        if not is_auto(self.mlp.weight_decay):
            return float(self.mlp.weight_decay)
        decay = min(_DECAY * math.sqrt(self.sizes[0] / self._evidence), _MOST_DECAY)
        decay *= self._room_for_noise
        narrowness = min(min(self.sizes[1:-1], default=0) / 100, 1)
        return min(decay * narrowness / self._weight_size, _MOST_LOST / peak)

    def _schedule(self, peak: float) -> Schedule:
        if not self.anneals:
            return lambda step: self.brake * peak
        if self.streams:
            # A stream has no end to aim at.
            return lambda step: peak / math.sqrt(4 + step / 25)
        fall = optim.LinearDecay(peak, self.epochs * self.per_epoch, hold=0.3)
        return lambda step: min(fall(step), self.brake * peak)

    def optimizer(self) -> optim.Optimizer:
        """The solver, as one of psd's optimizers."""
        mlp = self.mlp
        if mlp.solver == "sgd":
            is_nesterov = bool(mlp.nesterovs_momentum and mlp.momentum)
            return optim.sgd(self._schedule(self.peak(1)), mlp.momentum, is_nesterov)
        betas, parts = (mlp.beta_1, mlp.beta_2), {}
        for layer, inputs in enumerate(self.sizes[:-1] if self.is_spectral else ()):
            # `learning_rate_init` is how far a weight moves in a step, as it is for Adam.
            peak = self.peak(inputs) / (1 if is_auto(mlp.learning_rate_init) else ADAM_RMS)
            rate, decay = self._schedule(peak), self._weight_decay(peak)
            damping = _DAMPING + (0 if layer else _DAMPING_PER_FEATURE * (inputs - 1))
            parts[f"{layer}.weight"] = optim.adamspectral(rate, *betas, damping, weight_decay=decay)
        adam = optim.adam(self._schedule(self.peak(max(self.sizes[0], 16))), *betas, mlp.epsilon)
        return optim.partition(parts, default=adam) if parts else adam
