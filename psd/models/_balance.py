"""The last step of an RBM's training, which gives its modes the data's weights.

Chains that seldom cross between modes cannot tell what each mode weighs, but annealing can. So the
hidden biases are fitted to annealed chains, along the few directions in which Gibbs chains are
stuck. Those directions tell the modes apart, and change little within one.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .. import _kernels, _keys
from .._backend import Array, asarray_like, namespace, to_numpy
from ._annealing import COMPONENTS, Path, draw_evenly, pick, some_rows
from ._gibbs import Machine
from ._sampling import annealed

_MOST_ROWS, _MOST_ENTRIES = 8000, 2**23
_GIBBS_CHAINS, _ANNEALED_CHAINS = 1000, 800
# One temperature for each step of training costs up to half as much as the training.
_FEWEST_TEMPERATURES, _MOST_TEMPERATURES = 100, 4000
# In a hidden layer this narrow, jumps weigh the modes more exactly than annealing does.
_NARROW = 32
# A direction is stuck if chains lose less than this part of their correlation in the last lag.
_STUCK, _LAGS = 0.05, (5, 10, 20, 40, 100)
_MOST_DIRECTIONS = 32
# Of the penalties on a change, the weakest is taken that costs at most so many nats over the best.
_PENALTIES, _TOLERANCE = 10.0 ** np.arange(0.5, 6, 0.5), 0.05


def balanced(machine: Machine, batches: Iterator[tuple[Array, ...]], steps: int, key: int) -> Array:
    """The hidden biases after a run of so many steps."""
    if steps < _FEWEST_TEMPERATURES or machine.hidden.size <= _NARROW:
        return machine.hidden.bias
    machine, rng = machine.prepared(), np.random.default_rng(key)
    count = min(_MOST_ROWS, max(_MOST_ENTRIES // machine.visible.n_units, _GIBBS_CHAINS))
    x, temperatures = _typical_rows(batches, count, rng), min(steps, _MOST_TEMPERATURES)
    rows = some_rows("x", x, machine.visible, rng)
    if not (slow := _slow_directions(machine, rows[:_GIBBS_CHAINS, :], _keys.key_of(rng))):
        return machine.hidden.bias
    rates, directions = slow
    # A fit is good only as far as its chains reach, so a short one removes gross errors first.
    for length in temperatures // 5, temperatures:
        path, hidden = Path.around(machine, rows, COMPONENTS, rng), machine.hidden
        log_weights, ends = annealed(path, _ANNEALED_CHAINS, length, rng)
        target = to_numpy(machine.by_chunks("x", x, hidden.given)).mean(axis=0, dtype=float)
        excesses = (to_numpy(hidden.given(ends)) - target) @ directions
        change = directions @ _validated_tilt(log_weights, excesses, rates)
        bias = hidden.bias + asarray_like(change, hidden.bias, hidden.bias.dtype)
        machine = Machine(machine.visible, replace(hidden, bias=bias))
    return machine.hidden.bias


def _typical_rows(
    batches: Iterator[tuple[Array, ...]], count: int, rng: np.random.Generator
) -> Array:
    """Rows of the next batches, each as often as its weight asks for."""
    parts, weights = [], np.zeros(0)
    while len(weights) < count or not weights.any():
        x, *given = next(batches)
        parts.append(x)
        weights = np.append(weights, to_numpy(given[0]) if given else np.ones(x.shape[0]))
    # Even draws from rows in their own order could fall into step with a pattern in it.
    order = rng.permutation(len(weights))
    return pick(namespace(x).concat(parts), order[draw_evenly(weights[order], count, rng)])


def _slow_directions(
    machine: Machine, rows: Array, key: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """The combinations of hidden units that Gibbs chains change least, or None if none is stuck.

    They are the columns of the second array, and have a variance of 1. The first holds the part of
    its correlation that each loses. This is time-lagged independent component analysis.
    """
    rows, done, count = machine.sweep(rows, key, 0, 1), 1, rows.shape[0]
    before = machine.hidden.given(rows)
    covariance = to_numpy(_kernels.gram(before - _kernels.column_sums(before) / count)) / count
    # Without a ridge, a wide layer has directions that stay still by chance.
    ridge = np.diag(np.full(len(covariance), (np.trace(covariance) + 1) / count))
    covariance += ridge
    for lag in _LAGS:
        rows, done = machine.sweep(rows, key, done, lag + 1), lag + 1
        moves = to_numpy(_kernels.gram(machine.hidden.given(rows) - before)) / (2 * count) + ridge
        # This succeeds if every direction has lost enough, and costs far less than their list.
        with contextlib.suppress(np.linalg.LinAlgError):
            np.linalg.cholesky(moves - _STUCK * covariance)
            return None
    variances, axes = _kernels.eigh(covariance.astype(float))
    whitening = axes / np.sqrt(variances)
    rates, axes = _kernels.eigh(whitening.T @ moves @ whitening)
    return rates[:_MOST_DIRECTIONS], whitening @ axes[:, :_MOST_DIRECTIONS]


def _tilt(log_weights: np.ndarray, excesses: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """The change along each direction with the best likelihood, less a quadratic penalty."""
    from scipy.optimize import minimize  # slow to import

    def loss(tilt: np.ndarray) -> tuple[float, np.ndarray]:
        tilted = log_weights + excesses @ tilt
        log_z = np.logaddexp.reduce(tilted)
        return log_z + penalties @ tilt**2 / 2, np.exp(tilted - log_z) @ excesses + penalties * tilt

    return minimize(loss, np.zeros(len(penalties)), jac=True, method="L-BFGS-B").x


def _validated_tilt(log_weights: np.ndarray, excesses: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """`_tilt`, with a penalty at which each half of the chains confirms the other's fit.

    The faster a direction mixes, the better training has set it, and the larger its penalty is.
    """
    log_weights, squares = log_weights - log_weights.max(), rates**2
    halves = [(log_weights[i::2], excesses[i::2]) for i in (0, 1)]
    losses = np.zeros(len(_PENALTIES))
    for fitted, held_out in halves, halves[::-1]:
        tilts = np.stack([_tilt(*fitted, penalty * squares) for penalty in _PENALTIES])
        losses += np.logaddexp.reduce(held_out[0] + tilts @ held_out[1].T, axis=1) / 2
    penalty = _PENALTIES[losses <= losses.min() + _TOLERANCE][0]
    return _tilt(log_weights, excesses, penalty * squares)
