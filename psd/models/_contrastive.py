"""An RBM's gradient: the statistics of Markov chains minus those of a batch.

A chain goes on from its hidden state, which is drawn from a field that the gradient needs anyway.
"""

import math
from typing import Any

import numpy as np

from .. import _kernels, _keys
from .._backend import Array, cast, device_of, namespace
from .._tree import Leaves
from ._gibbs import Machine, unflattened
from ._jumps import MAX_TARGETS, jumped
from ._shares import Share, rows_in

# Streams of random numbers beside the sweeps', which count up from 0.
_LAST_VISIBLE, _LAST_HIDDEN, _JUMP = -3, -4, -5
# A wider hidden layer accepts fewer jumps for their cost, so they are offered less often.
_WIDE = 256


def chains_in(carry: Any) -> Array | None:
    """The persistent chains in a carry. Checkpoints of version 1 hold the bare array."""
    return carry.get("chains") if isinstance(carry, dict) else carry


def contrast(
    rbm: Any, params: Leaves, share: Share, carry: Any, key: int
) -> tuple[Leaves, dict[str, Array]]:
    """The gradient of a whole batch, and the next carry: the states of all the chains.

    Under MPI the rows and the chains are split apart from each other, and a share may lack either.
    The carry's ``"visible"`` holds dense features.
    """
    chains, sweeps = chains_in(carry), rbm.gibbs_steps
    count = (rbm.n_chains or share.rows) if chains is None else chains.shape[0]
    # `RBM.gradient` gives the bare chains, and gets plain PCD.
    balances = rbm.balance_modes and rbm.persistent and chains is not None and chains is not carry
    own, batch = share.of(count), share.take(share.of(share.rows))
    machine = rbm._machine(params, own.start)
    visible, hidden = machine = machine.prepared() if sweeps > 1 or balances else machine
    data = visible.read("x", batch[0])

    if chains is None:
        starts = data if count == share.rows else visible.read("x", share.take(own)[0])
        v = machine.sweep(starts, key, 0, sweeps)
    else:
        chains = hidden.read("chains", chains)
        if balances and key % math.ceil((rbm.n_hidden / _WIDE) ** 2) == 0:
            targets = visible.read("x", share.take(range(min(share.rows, MAX_TARGETS)))[0])
            h = jumped(machine, targets, chains, own, _keys.derive(key, _JUMP))
        else:
            h = rows_in(chains, own)
        field = visible.field(machine.swapped().sweep(h, key, 0, sweeps - 1) if sweeps > 1 else h)
        v = visible.activate(field, _keys.derive(key, _LAST_VISIBLE))

    masses = _masses(share, batch, count, rbm.persistent, visible.bias)
    grads, h = _statistics(machine, data, v, masses, _keys.derive(key, _LAST_HIDDEN))
    if balances:
        excess = _kernels.mix(1.0, visible.activate(field), -1.0, visible.features(v))
        _use_visible_means(grads, masses[data.shape[0] :], excess, chains)
    if share.parts > 1:
        grads, v, h = _gather(machine, share, count, grads, v, h)
    carry = {"visible": visible.features(v), "chains" if rbm.persistent else "hidden": h}
    return unflattened(grads, params) | dict.fromkeys(visible.units._fixed), carry


def _masses(
    share: Share, batch: tuple[Array, ...], count: int, is_persistent: bool, like: Array
) -> Array:
    """How much each of this share's rows counts in the gradient, and then each of its chains."""
    xp, rows, own = namespace(like), batch[0].shape[0], share.of(count)
    of_rows = of_chains = 1
    if len(batch) > 1:
        of_rows = cast(batch[1], like.dtype)
        # The phases must weigh the same, or a batch's total weight would add noise of its own.
        weights = cast(share.take(range(share.rows))[1], like.dtype)
        of_chains = xp.mean(weights) if is_persistent else rows_in(weights, own)
    masses = xp.empty(rows + len(own), dtype=like.dtype, device=device_of(like))
    masses[:rows], masses[rows:] = of_rows / -share.rows, of_chains / count
    return masses


def _statistics(
    machine: Machine, data: Array, chains: Array, masses: Array, key: int
) -> tuple[Leaves, Array]:
    """The chains' statistics minus the data's, and the chains' next hidden states."""
    (visible, hidden), rows, masses = machine, data.shape[0], masses[:, None]
    # Both phases go through each product together, as the rows of one matrix.
    both = _kernels.concatenate([data, chains])
    field = hidden.field(both)
    states, means = hidden.activate(field[rows:, :], key), hidden.activate(field)
    grads = visible.units._own_gradient(visible, data, means[:rows, :], masses[:rows, :])
    features = visible.features(both)
    grads["visible_bias"] = _kernels.matmul(masses.T, features)[0, :]
    grads["hidden_bias"] = _kernels.matmul(masses.T, means)[0, :]
    means *= masses
    return {"weight": _kernels.matmul(means.T, features, sparse="right")} | grads, states


def _use_visible_means(grads: Leaves, masses: Array, excess: Array, earlier: Array) -> None:
    """Count the chains' visible means in place of their draws. The expected gradient is the same.

    A unit that is seldom on is off in every chain at most steps, but its mean in grey data is above
    0. An optimizer that follows signs would raise its inputs until a mode far from the data forms.
    """
    change = _kernels.matmul(masses[None, :], excess)
    outer = _kernels.matmul(_kernels.column_sums(earlier)[:, None], change)
    grads["visible_bias"] = _kernels.mix(1.0, grads["visible_bias"], 1.0, change[0, :])
    grads["weight"] = _kernels.mix(1.0, grads["weight"], 1 / earlier.shape[0], outer)


def _gather(
    machine: Machine, share: Share, count: int, grads: Leaves, *states: Array
) -> tuple[Leaves, Array, Array]:
    """Add up the ranks' gradients and join their chains, in one message."""
    own, message = share.of(count), list(grads.values())
    for layer, rows in zip(machine, states, strict=True):
        packed = layer.units._pack(rows)
        message.append(np.zeros((count, packed.shape[1]), packed.dtype))
        message[-1][own.start : own.stop] = packed
    *sums, visible, hidden = share.sum(message, message)
    return (
        dict(zip(grads, sums, strict=True)),
        machine.visible.units._unpack(visible, states[0]),
        machine.hidden.units._unpack(hidden, states[1]),
    )
