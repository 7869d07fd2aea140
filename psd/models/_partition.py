"""An RBM's log Z: a sum over every state of a small layer, or bounds by annealing both ways.

A forward run (Salakhutdinov and Murray 2008) can only miss mass, so it errs low, often with no sign
in its own spread. A reverse run (Burda, Grosse and Salakhutdinov 2015) starts inside the model's
modes, and errs high.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .. import _keys
from .._backend import Array, namespace, to_numpy
from ._annealing import COMPONENTS, COPIES, Chains, Path, draw_evenly, pick, search_modes, some_rows
from ._gibbs import Layer, Machine, log_sum_exp
from ._progress import Bar, progress_bar

MAX_EXACT_UNITS = 25
# An exact sum of so many terms takes seconds, and of so many a minute or so.
QUICK_TERMS, MOST_TERMS = 2**32, 2**36
# The fields of as many states as fill this many entries are tabulated once.
_TABLE_ENTRIES = 2**20

_FIRST_TEMPERATURES = 300
_BURN_IN = 500
# The path is cut into this many stretches, and the hard ones get more temperatures.
_STRETCHES = 20
_STANDARD_ERRORS = 3

# Rough costs on one core, in seconds: of a term of the exact sum, and of a short annealing run and
# each weight in it. The training loop counts the time really taken, which makes up for their error.
_PER_TERM, _PER_RUN, _PER_WEIGHT = 1e-9, 0.5, 6e-6
_SHORT_RUN, _LONG_RUN = 1200, 6000


class Estimate(NamedTuple):
    """A number and the range that holds its true value. An exact result has all three equal.

    Attributes
    ----------
    value : float
        The best guess, which ``float(estimate)`` also gives.
    lower, upper : float
        The ends of the range.
    """

    value: float
    lower: float
    upper: float

    def __float__(self) -> float:
        return self.value


def _bits(layer: Layer) -> float:
    """As many binary units have as many states."""
    return layer.n_units * math.log2(layer.units._n_states)


def exact_terms(machine: Machine) -> float:
    """How many terms the exact sum has; infinity if it is refused."""
    bits, size = min((_bits(listed), summed.size) for listed, summed in (machine, machine[::-1]))
    return 2**bits * size if bits <= MAX_EXACT_UNITS else math.inf


class Enumeration:
    """Every state of the layer that has fewer, in blocks that share their last units.

    The states are numbered as `Units._states` numbers them.
    """

    def __init__(self, machine: Machine) -> None:
        self.lists_hidden = _bits(machine.visible) > _bits(machine.hidden)
        machine = machine.in_float64()
        self._listed, self._summed = listed, summed = machine[:: -1 if self.lists_hidden else 1]
        if _bits(listed) > MAX_EXACT_UNITS:
            raise ValueError(
                f'method="exact" needs a layer of at most {MAX_EXACT_UNITS} units of two states, '
                f"or as few states in all, and this RBM has {machine.visible.n_units} and "
                f"{machine.hidden.size} units"
            )
        units, base = listed.units, int(listed.units._n_states)
        first = min(listed.n_units, max(int(math.log(_TABLE_ENTRIES / summed.size, base)), 1))
        self._rest, self._cut = listed.n_units - first, first * units._span
        self.block_size, self.n_blocks = base**first, base**self._rest
        heads = units._states(np.arange(self.block_size), first, listed.bias)
        self._fields = listed.times(heads, summed.weight[: self._cut, :])
        self._own = listed.times(heads, listed.bias[: self._cut, None])[:, 0]

    def log_weights(self, block: int) -> Array:
        """Of a block's states."""
        listed, summed, own = self._listed, self._summed, self._own
        if self._rest:
            tail = listed.units._states(np.array([block]), self._rest, listed.bias)
            tail = listed.features(tail)[0, :]
            summed = replace(summed, bias=summed.bias + tail @ summed.weight[self._cut :, :])
            own = own + tail @ listed.bias[self._cut :]
        return summed.log_sum(self._fields) + own

    def block_totals(self, progress: bool | None) -> np.ndarray:
        """The logarithm of each block's part of Z."""
        blocks: Any = range(self.n_blocks)
        if self._rest:
            blocks = progress_bar(progress, blocks, "log Z", delay=2, leave=False)
        return np.array([float(log_sum_exp(self.log_weights(block))) for block in blocks])


def exact_log_partition(machine: Machine, progress: bool | None) -> Estimate:
    """The sum over every state."""
    value = float(np.logaddexp.reduce(Enumeration(machine).block_totals(progress)))
    return Estimate(value, value, value)


class Budget(NamedTuple):
    """How hard annealing tries."""

    tolerance: float = 1.0
    chains: int = 40
    max_temperatures: int = 50_000
    far_modes: bool = True
    progress: bool | None = False
    is_cautious: bool = True  # whether an open gap is settled against the model


class _Round(NamedTuple):
    estimate: Estimate
    gap: float  # between typical chains of the two directions, which is steadier than the bounds
    is_last: bool


def _log_mean_exp(estimates: np.ndarray) -> tuple[float, float]:
    """The logarithm of the mean of ``exp(estimates)``, and a margin for its sampling error."""
    weights = np.exp(estimates - estimates.max())
    margin = _STANDARD_ERRORS * weights.std(ddof=1) / weights.mean() / math.sqrt(len(weights))
    return float(estimates.max() + np.log(weights.mean())), float(margin)


def _bracket(forward: np.ndarray, reverse: np.ndarray, budget: Budget) -> Estimate:
    """From each chain's estimate of log Z."""
    # Reverse chains are not spread over the modes exactly as the model is. Averaging their Z, not
    # the usual 1 / Z, lets one chain in a heavy mode be heard, and only ever raises the bound.
    (low, low_margin), (high, high_margin) = _log_mean_exp(forward), _log_mean_exp(reverse)
    lower = min(low - low_margin, high - high_margin)
    upper = max(low + low_margin, high + high_margin)
    if budget.is_cautious and upper - lower > budget.tolerance:
        return Estimate(max(low, high), lower, upper)
    return Estimate(min(max(low, (low + float(np.median(reverse))) / 2), upper), lower, upper)


def _rises(
    path: Path, chains: Chains, counts: np.ndarray, way: int, key: int, bar: Bar
) -> tuple[np.ndarray, Chains]:
    """Each chain's estimate of the rise of log Z over each stretch, and the chains at the end."""
    rises = np.empty((_STRETCHES, chains.visible.shape[0]))
    for i in range(_STRETCHES)[::way]:
        positions = np.linspace(i / _STRETCHES, (i + 1) / _STRETCHES, counts[i] + 1)[::way]
        log_weights, chains = path.anneal(chains, positions, _keys.derive(key, i), bar)
        rises[i] = way * log_weights
    return rises, chains


def _likely_rows(
    machine: Machine, data: Array | None, far_modes: bool, rng: np.random.Generator
) -> tuple[Array, float]:
    """Rows in all the modes that could matter, and a number that log Z is certainly above."""
    if far_modes or data is None:
        states, heavy, floor = search_modes(machine, rng)
    if data is not None:
        states = some_rows("data", data, machine.visible, rng)
        if machine.visible.units._n_states == math.inf:
            # An outlier lies far from every mode, where a component would spoil the reverse run.
            states = machine.sweep(states, _keys.key_of(rng), 0, 1)
    if not far_modes:
        return states, -math.inf
    # Components for all the heavy modes would leave too few for the data, and widen the bounds.
    heavy = pick(heavy, np.r_[[0] * COPIES, 1 : heavy.shape[0]])
    return namespace(states).concat([heavy, states]), floor


def _refinements(
    path: Path, rows: Array, budget: Budget, rng: np.random.Generator
) -> Iterator[_Round]:
    """Anneal both ways along a path, with more temperatures each time."""
    xp, count, effort = namespace(rows), budget.chains, np.full(_STRETCHES, 1 / _STRETCHES)
    temperatures = min(_FIRST_TEMPERATURES, budget.max_temperatures // 2)
    while True:
        counts = np.ceil(effort * temperatures).astype(int)
        with progress_bar(budget.progress, None, "annealing", 2 * counts.sum(), False) as bar:
            starts = path.at_mixture(count, rng)
            forward, ends = _rises(path, starts, counts, 1, _keys.key_of(rng), bar)
            # Reverse chains start from the rows, in the mixture's shares, and from forward ends.
            weights, reused = (path.shares / np.bincount(path.labels))[path.labels], count // 4
            picked = pick(rows, draw_evenly(weights, count - reused, rng))
            visible, sweeps = xp.concat([picked, ends.visible[:reused, :]]), temperatures // 2
            visible = path.machine.sweep(visible, _keys.key_of(rng), 0, min(sweeps, _BURN_IN))
            chains = path.at_model(visible, rng)
            reverse, ends = _rises(path, chains, counts, -1, _keys.key_of(rng), bar)
        low, high = (rises.sum(axis=0) - path.log_components for rises in (forward, reverse))
        estimate = _bracket(low, high, budget)
        excess = (estimate.upper - estimate.lower) / budget.tolerance
        is_last = excess <= 1 or temperatures == budget.max_temperatures
        yield _Round(estimate, float(np.quantile(high, 0.75) - np.median(low)), is_last)
        components = to_numpy(xp.concat([starts.components, ends.components]))
        path = path.reweighted(components, np.r_[low - np.median(low), high - np.median(high)])
        # Within a component a stretch adds variance c / count, and the sum is least for counts as
        # the root of c. More temperatures do nothing for the variance between components.
        rises, is_alike = np.c_[forward, reverse], components[:, None] == components
        noise = (rises - rises @ is_alike / is_alike.sum(axis=0)).var(axis=1)
        difficulty = np.sqrt(noise * counts) + 1e-12
        effort = 0.9 * difficulty / difficulty.sum() + 0.1 / _STRETCHES
        temperatures = min(round(temperatures * min(max(excess, 2), 6)), budget.max_temperatures)


def annealed_log_partition(
    machine: Machine, data: Array | None, key: int, budget: Budget
) -> Estimate:
    """Try two paths for two rounds each, and refine the better one until its bounds meet.

    Separate modes need a mixture. Modes that melt into one are reached sooner from one component.
    """
    machine, rng = machine.prepared(), np.random.default_rng(key)
    (rows, floor), tried = _likely_rows(machine, data, budget.far_modes, rng), []
    for components in min(2 * budget.chains // 5, COMPONENTS), 1:
        rounds = _refinements(Path.around(machine, rows, components, rng), rows, budget, rng)
        first = next(rounds)
        latest = first if first.is_last else next(rounds)
        floor = max(floor, latest.estimate.lower)
        # A mixture is ahead at first but may stall, so what counts is where the gap is heading.
        tried.append((latest, rounds, latest.gap**2 / max(first.gap, abs(latest.gap), 1e-9)))
        if latest.estimate.upper - latest.estimate.lower <= budget.tolerance:
            break
    # A path whose upper bound is below another's lower bound has missed a mode.
    latest, rounds, _ = min(tried, key=lambda each: (each[0].estimate.upper < floor, each[2]))
    while not latest.is_last:
        latest = next(rounds)
    return Estimate(*(max(x, floor) for x in latest.estimate))


def log_partition_within(seconds: float, machine: Machine, data: Array) -> float | None:
    """The best value for a monitor that has this much time, or None if that is too little."""
    sizes, is_last = (machine.visible.size, machine.hidden.size), seconds == math.inf
    terms, to_anneal = exact_terms(machine), _PER_RUN + _PER_WEIGHT * math.prod(sizes)
    if seconds < min(terms * _PER_TERM, to_anneal):
        return None
    if terms * _PER_TERM <= to_anneal or (is_last and terms <= QUICK_TERMS):
        return exact_log_partition(machine, False).value
    budget = Budget(max_temperatures=_LONG_RUN if is_last else _SHORT_RUN, is_cautious=False)
    return annealed_log_partition(machine, data, 0, budget).value
