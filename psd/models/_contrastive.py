"""Contrastive divergence: an RBM's gradient, from a batch and some Gibbs chains.

A chain is kept as its hidden state, which is drawn from a field that the gradient needs anyway.
"""

from .. import _kernels, _keys
from .._backend import Array, namespace, zeros_like
from .._tree import Leaves
from ._gibbs import Machine

# Streams of random numbers beside the sweeps', which count up from 0.
_START, _FIRST_VISIBLE, _LAST_HIDDEN = -2, -3, -4


def start_chains(machine: Machine, data: Array, key: int) -> Array:
    """Hidden states drawn from the rows of ``data``."""
    return machine.hidden.given(data, _keys.derive(key, _START))


def _weighted_sum(weights: Array, rows: Array) -> Array:
    # For a large batch, `@` would leave BLAS's threads spinning on the cores that the kernels need.
    return _kernels.matmul(weights[None, :], rows)[0, :]


def contrast(
    machine: Machine, data: Array, chains: Array, sweeps: int, key: int, totals: tuple[int, int]
) -> tuple[Leaves, Array]:
    """The chains' mean statistics minus the data's, and the chains after their sweeps.

    The means are over ``totals`` of rows and of chains, of which these may be a part.
    """
    xp, rows, count = namespace(data), data.shape[0], chains.shape[0]
    fantasy = machine.visible.given(chains, _keys.derive(key, _FIRST_VISIBLE))
    # Both phases go through each product together, as the rows of one matrix.
    visible = xp.concat([data, machine.sweep(fantasy, key, 1, sweeps)])
    field = machine.hidden.field(visible)
    chains = machine.hidden.activate(field[rows:, :], _keys.derive(key, _LAST_HIDDEN))
    hidden, shares = machine.hidden.activate(field), zeros_like(data, (rows + count,))
    shares[:rows], shares[rows:] = -1 / totals[0], 1 / totals[1]
    visible_bias, hidden_bias = _weighted_sum(shares, visible), _weighted_sum(shares, hidden)
    hidden *= shares[:, None]
    weight = _kernels.matmul(hidden.T, visible, sparse="right")
    return {"weight": weight, "visible_bias": visible_bias, "hidden_bias": hidden_bias}, chains
