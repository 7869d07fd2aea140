"""An RBM's gradient: the statistics of Markov chains minus those of a batch.

A chain goes on from its hidden state, which is drawn from a field that the gradient needs anyway.
"""

from typing import Any

import numpy as np

from .. import _kernels, _keys
from .._backend import Array, device_of, namespace, zeros_like
from .._tree import Leaves
from ._gibbs import MAX_TARGETS, Jumps, Machine
from ._rows import as_input
from ._shares import Share, rows_in

# Streams of random numbers beside the sweeps', which count up from 0.
_START, _FIRST_VISIBLE, _LAST_HIDDEN, _JUMP = -2, -3, -4, -5


def chains_in(carry: Any) -> Array | None:
    """The persistent chains in a carry. Checkpoints of version 1 hold the bare array."""
    return carry.get("chains") if isinstance(carry, dict) else carry


def contrast(
    rbm: Any, params: Leaves, share: Share, carry: Any, key: int
) -> tuple[Leaves, dict[str, Array]]:
    """The gradient of a whole batch, and the next carry: the states of all the chains.

    Under MPI the rows and the chains are split apart from each other, and a share may lack either.
    """
    weight, chains = params["weight"], chains_in(carry)
    count = (rbm.n_chains or share.rows) if chains is None else chains.shape[0]
    own, sweeps = share.of(count), rbm.gibbs_steps
    balances = (
        rbm.balance_modes and rbm.persistent and isinstance(carry, dict) and "chains" in carry
    )

    def take(span: range) -> Array:
        return as_input("x", share.take(span)[0], weight, (rbm.n_visible,))

    machine, data = rbm._machine(params, own.start), take(share.of(share.rows))
    if chains is None or sweeps > 1 or balances:
        machine = machine.prepared()
    if chains is None:
        starts = data if count == share.rows else take(own)
        hidden = machine.hidden.given(starts, _keys.derive(key, _START))
    else:
        chains = as_input("chains", chains, weight, (rbm.n_hidden,))
        hidden = rows_in(chains, own)
    if balances:
        targets = take(range(min(share.rows, MAX_TARGETS)))
        hidden = _jump(machine, targets, chains, own, _keys.derive(key, _JUMP))
    field = machine.visible.field(hidden)
    visible = machine.visible.activate(field, _keys.derive(key, _FIRST_VISIBLE))
    for number in range(1, sweeps):
        field = machine.visible.field(machine.hidden.given(visible, _keys.derive(key, 2 * number)))
        visible = machine.visible.activate(field, _keys.derive(key, 2 * number + 1))
    grads, hidden = _statistics(machine, data, visible, key, (share.rows, count))
    if balances:
        # Means replace draws here. A unit that is seldom on is off in every chain at most steps, so
        # against grey data an optimizer that follows signs would raise its bias until a mode forms.
        means = machine.visible.activate(field)
        grads["visible_bias"] += _kernels.column_sums(means - visible) / count
    if share.parts > 1:
        grads, visible, hidden = _gather(machine, share, count, grads, visible, hidden)
    return grads, {"visible": visible, "chains" if rbm.persistent else "hidden": hidden}


def _jump(machine: Machine, targets: Array, chains: Array, own: range, key: int) -> Array:
    """Offer the chains jumps to the rows of the batch, and to a few chains that stay as guides.

    So once one chain has found a heavy mode that is like no row, the others soon follow.
    """
    xp, count = namespace(chains), chains.shape[0]
    first, guides = _keys.derive(key, -1) % count, min(count // 8, MAX_TARGETS // 8)
    jumps = Jumps(machine, targets, rows_in(chains, range(first, first + guides)))
    numbers = xp.arange(own.start, own.stop, device=device_of(chains))
    is_guide, before = (numbers - first) % count < guides, rows_in(chains, own)
    return xp.where(is_guide[:, None], before, jumps.move(before, key))


def _weighted_sum(weights: Array, rows: Array) -> Array:
    # For a large batch, `@` would leave BLAS's threads spinning on the cores that the kernels need.
    return _kernels.matmul(weights[None, :], rows)[0, :]


def _statistics(
    machine: Machine, data: Array, chains: Array, key: int, totals: tuple[int, int]
) -> tuple[Leaves, Array]:
    """The chains' mean statistics minus the data's, and the chains' next hidden states.

    The means are over ``totals`` of rows and of chains, of which these may be a part.
    """
    xp, rows = namespace(data), data.shape[0]
    # Both phases go through each product together, as the rows of one matrix.
    visible = xp.concat([data, chains])
    field = machine.hidden.field(visible)
    states = machine.hidden.activate(field[rows:, :], _keys.derive(key, _LAST_HIDDEN))
    hidden, weights = machine.hidden.activate(field), zeros_like(data, (visible.shape[0],))
    weights[:rows], weights[rows:] = -1 / totals[0], 1 / totals[1]
    visible_bias, hidden_bias = _weighted_sum(weights, visible), _weighted_sum(weights, hidden)
    hidden *= weights[:, None]
    weight = _kernels.matmul(hidden.T, visible, sparse="right")
    return {"weight": weight, "visible_bias": visible_bias, "hidden_bias": hidden_bias}, states


def _gather(
    machine: Machine, share: Share, count: int, grads: Leaves, *states: Array
) -> tuple[Leaves, Array, Array]:
    """Add up the ranks' gradients and join their chains, in one message."""
    own, message = share.of(count), list(grads.values())
    for layer, rows in zip(machine, states, strict=True):
        packed = layer.units._pack(rows)
        message.append(np.zeros((count, packed.shape[1]), np.float32))
        message[-1][own.start : own.stop] = packed
    *sums, visible, hidden = share.sum(message, message)
    return (
        dict(zip(grads, sums, strict=True)),
        machine.visible.units._unpack(visible, states[0]),
        machine.hidden.units._unpack(hidden, states[1]),
    )
