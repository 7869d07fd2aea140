"""Draws from an RBM in which every mode has its true weight."""

import warnings
from typing import NamedTuple

import numpy as np

from .. import _kernels, _keys
from .._backend import Array, namespace, to_numpy, zeros_like
from . import _partition
from ._annealing import COMPONENTS, COPIES, Path, draw_evenly, pick, search_modes, some_rows
from ._gibbs import Machine
from ._partition import Enumeration, exact_terms
from ._progress import progress_bar
from ._rows import row_slices
from ._shares import rows_in

_FEWEST_CHAINS = 100
# The lengths of the annealing runs, over burn_in. Each starts from a mixture fitted to the last.
_LENGTHS = 0.1, 0.2, 0.4, 1, 5
# That fit also counts every chain a little, since a short run may misjudge a mode's weight.
_UNWEIGHTED = 0.25
# A run is slowest where its chains leave sharp components, and where they freeze.
_TIMES, _POSITIONS = (0, 0.1, 0.4, 0.93, 1), (0, 0.05, 0.5, 0.9, 1)
# How many independent draws the weighted chains should be worth, and must be, for each one asked.
_WANTED, _NEEDED = 0.4, 0.05


class Options(NamedTuple):
    """The checked arguments of `RBM.sample`."""

    start: Array | None  # rows of data
    method: str
    burn_in: int
    thin: int
    n_chains: int


def samples(machine: Machine, count: int, key: int, options: Options) -> Array:
    """Visible states, as `RBM.sample` describes them."""
    (start, method, burn_in, thin, n_chains), layer = options, machine.visible
    visible = layer.independent(n_chains := min(n_chains, count), key)
    # First, so that a request that no memory could hold costs no work.
    draws = zeros_like(visible, (count, layer.n_units))
    if method == "exact" or (method == "auto" and exact_terms(machine) <= _partition.QUICK_TERMS):
        states = Enumeration(machine)
        numbers, listed = _draw_numbers(states, count, key), machine[states.lists_hidden]
        for rows in row_slices(count, 4 * layer.size):
            part = listed.units._states(numbers[rows], listed.n_units, layer.bias)
            own_key = _keys.derive(key, rows.start)
            draws[rows, :] = layer.given(part, own_key) if states.lists_hidden else part
        return draws
    if method != "gibbs":
        visible = annealed_chains(machine, start, n_chains, burn_in, np.random.default_rng(key))
    elif start is not None:
        visible = layer.read("start", rows_in(start, range(n_chains)))
    done = 0
    for row in range(0, count, n_chains):
        last = (burn_in if method == "gibbs" else 0) + (row // n_chains + 1) * thin
        visible, done = machine.sweep(visible, key, done, last), last
        end = min(row + n_chains, count)
        draws[row:end, :] = visible[: end - row, :]
    return draws


def _draw(log_weights: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Numbers with these weights, from uniform levels."""
    totals = np.exp(log_weights - log_weights.max()).cumsum()
    return totals.searchsorted(levels * totals[-1])


def _draw_numbers(states: Enumeration, count: int, key: int) -> np.ndarray:
    """Those of independent draws of the smaller layer: first a block, and then a state in it."""
    levels = _kernels.add_noise(np.zeros((2, count)), 0.5, _keys.derive(key, -1)) + 0.5
    if states.n_blocks == 1:
        return _draw(to_numpy(states.log_weights(0)), levels[1])
    blocks, numbers = _draw(states.block_totals(None), levels[0]), np.empty(count, int)
    for block in np.unique(blocks).tolist():
        is_here = blocks == block
        numbers[is_here] = _draw(to_numpy(states.log_weights(block)), levels[1, is_here])
    return blocks * states.block_size + numbers


def annealed(
    path: Path, count: int, temperatures: int, rng: np.random.Generator
) -> tuple[np.ndarray, Array]:
    """The log importance weights and visible states of chains that have gone along a path."""
    positions = np.interp(np.linspace(0, 1, max(temperatures, 1) + 1), _TIMES, _POSITIONS)
    starts = path.at_mixture(count, rng)
    with progress_bar(None, None, "annealing", len(positions) - 1, False, delay=2) as bar:
        log_weights, ends = path.anneal(starts, positions, _keys.key_of(rng), bar)
    return log_weights, ends.visible


def annealed_chains(
    machine: Machine, start: Array | None, count: int, burn_in: int, rng: np.random.Generator
) -> Array:
    """The visible states of chains that annealing has spread over the modes as the model is."""
    modes = search_modes(machine.prepared(), rng)
    known = [pick(modes.heavy, np.arange(modes.heavy.shape[0]).repeat(COPIES)), modes.states]
    known += [] if start is None else [some_rows("start", start, machine.visible, rng)]
    xp, chains = namespace(modes.states), max(count, _FEWEST_CHAINS)

    def redrawn(ends: Array, weights: np.ndarray, count: int) -> Array:
        # Sweeps tell the copies apart.
        copies = pick(ends, draw_evenly(weights, count, rng))
        return machine.sweep(copies, _keys.key_of(rng), 0, burn_in // 5)

    # Cooling from one broad component reaches modes that noise does not fall into.
    path = Path.around(machine, xp.concat(known), 1, rng)
    for length in _LENGTHS:
        log_weights, ends = annealed(path, chains, round(length * burn_in), rng)
        weights = np.exp(log_weights - np.logaddexp.reduce(log_weights))
        worth = 1 / (weights**2).sum()
        if length == _LENGTHS[-1] or (length >= 1 and worth >= _WANTED * chains):
            break
        rows = redrawn(ends, weights + _UNWEIGHTED / chains, chains)
        path = Path.around(machine, xp.concat([*known, rows]), COMPONENTS, rng)
    if worth < _NEEDED * count:
        warnings.warn(
            f"the samples may give the modes wrong weights: after annealing, {chains} chains are "
            f"worth only {worth:.0f} independent draws. Raise burn_in, or give data rows as start",
            RuntimeWarning,
            stacklevel=5,
        )
    return redrawn(ends, weights, count)
