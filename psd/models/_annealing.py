"""Bounds on an RBM's log Z, by annealed importance sampling in both directions.

The path runs from independent visible units (beta = 0) to the model (beta = 1). A forward run
(Salakhutdinov and Murray 2008) can only miss mass, so it errs low, often with no sign in its own
spread. A reverse run (Burda, Grosse and Salakhutdinov 2015) starts inside the model's modes, and
errs high.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .. import _keys
from .._backend import Array, asarray_like, cast, namespace, take_rows, to_numpy, zeros_like
from ._gibbs import Machine, independent_bias
from ._modes import RIVALRY, heavy_modes
from ._partition import Estimate
from ._progress import Bar, progress_bar
from ._rows import as_input

_FIRST_TEMPERATURES = 1200
_BURN_IN = 500
# The path is cut into this many stretches, and the hard ones get more temperatures.
_STRETCHES = 40
_STANDARD_ERRORS = 3


class Budget(NamedTuple):
    """How hard to try."""

    tolerance: float
    chains: int
    max_temperatures: int
    far_modes: bool
    progress: bool | None


@dataclass(frozen=True)
class _Path:
    model: Machine
    base_bias: Array

    def at(self, beta: float) -> Machine:
        bias = self.model.visible.bias + (1 - beta) / beta * self.base_bias
        return Machine(
            self.model.visible._replace(bias=bias, beta=beta), self.model.hidden._replace(beta=beta)
        )

    def base_samples(self, count: int, key: int) -> Array:
        field = zeros_like(self.base_bias, (count, self.base_bias.shape[0]))
        return self.model.visible._replace(bias=self.base_bias).activate(field, key)

    def base_log_partition(self) -> float:
        base = self.model.visible._replace(bias=self.base_bias)
        visible = base.log_sum(zeros_like(self.base_bias, (1, self.base_bias.shape[0])))
        return float(visible[0]) + self.model.hidden.bias.shape[0] * math.log(2)

    def anneal(self, visible: Array, betas: Array, key: int, bar: Bar) -> tuple[Array, Array]:
        """Move chains along ``betas``. Return their log weights and their last states."""
        xp, hidden = namespace(visible), self.model.hidden
        tilt, total = self.model.visible.bias - self.base_bias, 0.0
        for step, (old, new) in enumerate(
            zip(betas[:-1].tolist(), betas[1:].tolist(), strict=True)
        ):
            field, layer = hidden.field(visible), hidden._replace(beta=new)
            total += layer.log_sum(field) - hidden._replace(beta=old).log_sum(field)
            total += (new - old) * cast(xp.vecdot(visible, tilt), xp.float64)
            if new > 0:
                states = layer.activate(field, _keys.derive(key, step, 0))
                visible = self.at(new).visible.given(states, _keys.derive(key, step, 1))
            bar.update()
        return to_numpy(total), visible

    def gains(
        self, visible: Array, counts: Array, reverse: bool, key: int, bar: Bar
    ) -> tuple[Array, Array]:
        """Each chain's estimate of the rise of log Z over each stretch, and the last states."""
        gains = np.empty((len(counts), visible.shape[0]))
        way = -1 if reverse else 1
        for i in range(len(counts))[::way]:
            betas = np.linspace(i / len(counts), (i + 1) / len(counts), counts[i] + 1)[::way]
            weights, visible = self.anneal(visible, betas, _keys.derive(key, i), bar)
            gains[i] = way * weights
        return gains, visible


def _log_mean_exp(estimates: Array) -> tuple[float, float]:
    """The logarithm of the mean of ``exp(estimates)``, and a margin for its sampling error."""
    weights = np.exp(estimates - estimates.max())
    # The first is the delta method's; the second stays honest when a few weights dominate.
    spread = max(weights.std(ddof=1) / weights.mean(), estimates.std(ddof=1))
    margin = _STANDARD_ERRORS * spread / math.sqrt(len(weights))
    return float(estimates.max() + np.log(weights.mean())), float(margin)


def _bracket(forward: Array, reverse: Array, tolerance: float) -> Estimate:
    """From each chain's estimate of log Z."""
    # Reverse chains are not spread over the modes as the model is. Averaging their Z, not the
    # usual 1 / Z, lets one chain in a heavy mode be heard, and only ever raises the bound.
    (low, low_margin), (high, high_margin) = _log_mean_exp(forward), _log_mean_exp(reverse)
    lower = min(low - low_margin, high - high_margin)
    upper = max(low + low_margin, high + high_margin)
    if upper - lower > tolerance:
        return Estimate(max(low, high), lower, upper)
    return Estimate(min(max((low + float(reverse.mean())) / 2, lower), upper), lower, upper)


def _anneal_from(model: Machine, rows: Array, key: int, budget: Budget) -> Estimate:
    """Anneal between the model and independent units like ``rows``, until the bounds meet."""
    bias, xp = model.visible.bias, namespace(model.visible.bias)
    path = _Path(model, asarray_like(independent_bias(rows, model.visible.off), bias, bias.dtype))
    reused = budget.chains // 4
    picks = np.resize(np.random.default_rng(key).permutation(rows.shape[0]), budget.chains - reused)
    rows = as_input("data", take_rows(rows, asarray_like(picks, rows)), bias, bias.shape)
    start, shares = path.base_log_partition(), np.full(_STRETCHES, 1 / _STRETCHES)
    temperatures = min(_FIRST_TEMPERATURES, budget.max_temperatures)
    while True:
        key = _keys.derive(key, temperatures)
        keys, counts = (
            [_keys.derive(key, i) for i in range(4)],
            np.ceil(shares * temperatures).astype(int),
        )
        total = 2 * counts.sum()
        with progress_bar(budget.progress, total=total, desc="annealing", leave=False) as bar:
            base = path.base_samples(budget.chains, keys[0])
            forward, ends = path.gains(base, counts, False, keys[1], bar)
            modes = model.sweep(xp.concat([rows, ends[:reused, :]]), keys[2], 0, _BURN_IN)
            reverse, _ = path.gains(modes, counts, True, keys[3], bar)
        estimate = _bracket(
            start + forward.sum(axis=0), start + reverse.sum(axis=0), budget.tolerance
        )
        excess = (estimate.upper - estimate.lower) / budget.tolerance
        if excess <= 1 or temperatures == budget.max_temperatures:
            return estimate
        # A stretch adds variance c / count, and the sum is least for counts as the root of c.
        difficulty = np.sqrt((forward.var(axis=1) + reverse.var(axis=1)) * counts) + 1e-12
        shares = 0.9 * difficulty / difficulty.sum() + 0.1 / _STRETCHES
        growth = min(max(excess, 2.0), 6.0)
        temperatures = min(round(temperatures * growth), budget.max_temperatures)


def annealed_log_partition(
    model: Machine, data: Array | None, key: int, budget: Budget
) -> Estimate:
    """Anneal from the data and, if a mode is found that could matter, from that mode too."""
    model, bias = model.prepared(), model.visible.bias
    if data is None:
        blank = model.visible.activate(zeros_like(bias, (4 * budget.chains, bias.shape[0])), key)
        data = model.sweep(blank, key, 0, _BURN_IN // 4)
    near = _anneal_from(model, data, key, budget)
    modes = heavy_modes(model, _keys.derive(key, -2)) if budget.far_modes else None
    if modes is None or modes.log_weight < near.lower - RIVALRY:
        return near
    far = _anneal_from(model, modes.means, _keys.derive(key, -3), budget)
    lower = max(near.lower, far.lower, modes.log_weight)
    if max(far.lower, modes.log_weight) > near.upper or near.lower > far.upper:
        # The two paths have seen different mass, so it adds.
        value, upper = np.logaddexp([near.value, near.upper], [far.value, far.upper]).tolist()
    else:
        value, upper = max(near.value, far.value), max(near.upper, far.upper)
    return Estimate(max(value, lower), lower, max(upper, lower))
