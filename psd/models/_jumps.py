"""A move that proposes a hidden state near some other row, and so can land in another mode.

The proposal ``q`` is a mixture with one component for each target row ``v``: independent hidden
units, as in ``p(h | v)`` but smoothed. A few chains stay as guides, and each adds one more. So once
a chain has found a heavy mode that is like no row, the others soon follow. A chain goes from ``h``
to a draw ``g`` with the odds ``p(g) q(h) / (p(h) q(g))`` (Barker's rule), where ``p`` has the
visible units summed out. That leaves the machine's distribution as it is.
"""

import math

from .. import _kernels, _keys
from .._backend import Array
from ._gibbs import Machine
from ._shares import rows_in

# Jumps aim at no more rows than this, so that one costs about as much as a sweep.
MAX_TARGETS = 256
# How fast a row's weight as a neighbour falls with its squared distance, over the nearest row's.
_NEIGHBOUR_FALLOFF = 4.0
# The inverse temperatures of the proposals: some models need broad ones, and others sharp ones.
_BETAS = 0.55, 0.95


def jumped(machine: Machine, targets: Array, chains: Array, own: range, key: int) -> Array:
    """The hidden states of the chains in ``own``, after one proposal each."""
    count, hidden, keys = chains.shape[0], machine.hidden, [_keys.derive(key, i) for i in range(4)]
    guides = _kernels.Guides(keys[0] % count, min(count, MAX_TARGETS) // 8, count)
    field = hidden.field(targets)
    shares = _kernels.neighbour_weights(_kernels.gram(hidden.activate(field).T), _NEIGHBOUR_FALLOFF)
    field = _kernels.matmul(shares, field)
    # About one unit in a proposal flips however sure it is, to find modes beside the rows.
    sure = math.log(hidden.size + 1) / hidden.units.width
    # A random shift gives each chain every component with the same probability.
    inputs = _kernels.proposal_inputs(field, hidden.bias, chains, guides, _BETAS, sure, keys[1])

    units = hidden.without_bias()
    proposals = units.activate(rows_in(inputs, own), keys[2])
    both = _kernels.concatenate([rows_in(chains, own), proposals])
    log_p, terms = machine.swapped().log_weight(both), _kernels.matmul(both, inputs.T)
    return _kernels.accepted(both, log_p, terms, units.log_sum(inputs), guides, keys[3], own.start)
