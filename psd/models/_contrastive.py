"""Contrastive divergence: an RBM's gradient, from a batch and some Gibbs chains.

A chain is kept as its hidden state, which is drawn from a field that the gradient needs anyway.
"""

from .. import _kernels, _keys
from .._backend import Array, device_of, namespace, take_rows, zeros_like
from .._tree import Leaves
from ._gibbs import Machine

# Streams of random numbers beside the sweeps', which count up from 0.
_START, _FIRST_VISIBLE, _LAST_HIDDEN = -2, -3, -4


def start_chains(machine: Machine, data: Array, count: int, key: int) -> Array:
    """Hidden states drawn from the rows of ``data``, in turn."""
    if count != data.shape[0]:
        rows = namespace(data).arange(count, device=device_of(data)) % data.shape[0]
        data = take_rows(data, rows)
    return machine.hidden.given(data, _keys.derive(key, _START))


def contrast(
    machine: Machine, data: Array, chains: Array, sweeps: int, key: int
) -> tuple[Leaves, Array]:
    """The chains' mean statistics minus the data's, and the chains after their sweeps."""
    xp, rows, count = namespace(data), data.shape[0], chains.shape[0]
    fantasy = machine.visible.given(chains, _keys.derive(key, _FIRST_VISIBLE))
    # Both phases go through each product together, as the rows of one matrix.
    visible = xp.concat([data, machine.sweep(fantasy, key, 1, sweeps)])
    field = machine.hidden.field(visible)
    chains = machine.hidden.activate(field[rows:, :], _keys.derive(key, _LAST_HIDDEN))
    hidden, shares = machine.hidden.activate(field), zeros_like(data, (rows + count,))
    shares[:rows], shares[rows:] = -1 / rows, 1 / count
    hidden_bias = shares @ hidden
    hidden *= shares[:, None]
    weight = _kernels.matmul(hidden.T, visible, sparse="right")
    return {"weight": weight, "visible_bias": shares @ visible, "hidden_bias": hidden_bias}, chains
