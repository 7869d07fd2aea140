"""An RBM's partition function, by summing over every state of its smaller layer."""

import math
from typing import NamedTuple

import numpy as np

from .._backend import Array, asarray_like, namespace
from ._gibbs import Machine
from ._progress import progress_bar

MAX_EXACT_UNITS = 25
_MAX_QUICK_TERMS = 2**36
# The fields of this many units are tabulated once, and serve every state of the others.
_TABLE_ENTRIES = 2**20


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


def is_quick_to_sum(*sizes: int) -> bool:
    """Whether the exact sum for layers of these sizes takes a few minutes at most."""
    return min(sizes) <= MAX_EXACT_UNITS and 2 ** min(sizes) * max(sizes) <= _MAX_QUICK_TERMS


def _all_states(units: int, off: float, like: Array) -> Array:
    bits = np.arange(2**units)[:, None] >> np.arange(units) & 1
    return asarray_like(np.where(bits, 1.0, off), like)


def log_total(terms: Array) -> Array:
    """``log(sum(exp(terms)))``, with no overflow."""
    xp = namespace(terms)
    largest = xp.max(terms)
    return largest + xp.log(xp.sum(xp.exp(terms - largest)))


def exact_log_partition(machine: Machine, progress: bool | None) -> float:
    """For a float64 machine at ``beta = 1``."""
    if machine.visible.bias.shape[0] > machine.hidden.bias.shape[0]:
        machine = machine.swapped()
    summed, bias, off = machine.hidden, machine.visible.bias, machine.visible.off
    units, others = summed.weight.shape
    if units > MAX_EXACT_UNITS:
        raise ValueError(
            f"exact log Z needs a layer of at most {MAX_EXACT_UNITS} units, "
            f"and this RBM has {units} and {others}"
        )
    low = min(units, max(int(math.log2(_TABLE_ENTRIES / others)), 1))
    low_states, high_states = _all_states(low, off, bias), _all_states(units - low, off, bias)
    fields, own = low_states @ summed.weight[:low, :], low_states @ bias[:low]
    totals = []
    for i in progress_bar(progress, range(high_states.shape[0]), "log Z", delay=2, leave=False):
        state = high_states[i, :]
        shift = state @ summed.weight[low:, :] if low < units else 0.0
        terms = summed._replace(bias=summed.bias + shift).log_sum(fields) + own
        totals.append(log_total(terms) + (state @ bias[low:] if low < units else 0.0))
    return float(log_total(namespace(bias).stack(totals)))
