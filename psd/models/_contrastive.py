"""An RBM's gradient: the statistics of Markov chains minus those of a batch.

A chain goes on from its hidden state, which is drawn from a field that the gradient needs anyway.
"""

import math
from typing import Any

import numpy as np

from .. import _kernels, _keys
from .._backend import Array, cast, device_of, namespace, zeros_like
from .._tree import Leaves
from ._gibbs import Machine, unflattened
from ._jumps import MAX_TARGETS, Jumps
from ._shares import Share, rows_in

# Streams of random numbers beside the sweeps', which count up from 0.
_START, _FIRST_VISIBLE, _LAST_HIDDEN, _JUMP, _GUIDES = -2, -3, -4, -5, -6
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
    chains = chains_in(carry)
    count = (rbm.n_chains or share.rows) if chains is None else chains.shape[0]
    own, sweeps = share.of(count), rbm.gibbs_steps
    balances = (
        rbm.balance_modes and rbm.persistent and isinstance(carry, dict) and "chains" in carry
    )

    machine = rbm._machine(params, own.start)

    def take(span: range) -> Array:
        return machine.visible.read("x", share.take(span)[0])

    batch = share.take(share.of(share.rows))
    data = machine.visible.read("x", batch[0])
    masses = _masses(share, batch, count, rbm.persistent, machine.visible.bias)
    if chains is None or sweeps > 1 or balances:
        machine = machine.prepared()
    if chains is None:
        starts = data if count == share.rows else take(own)
        hidden = machine.hidden.given(starts, _keys.derive(key, _START))
    else:
        chains = machine.hidden.read("chains", chains)
        hidden = rows_in(chains, own)
    if balances and key % math.ceil((rbm.n_hidden / _WIDE) ** 2) == 0:
        targets = take(range(min(share.rows, MAX_TARGETS)))
        hidden = _jumped(machine, targets, chains, own, key)
    for number in range(sweeps):
        field = machine.visible.field(hidden)
        stream = 2 * number + 1 if number else _FIRST_VISIBLE
        visible = machine.visible.activate(field, _keys.derive(key, stream))
        if number < sweeps - 1:
            hidden = machine.hidden.given(visible, _keys.derive(key, 2 * number + 2))
    grads, hidden = _statistics(machine, data, visible, key, masses)
    if balances:
        excess = machine.visible.activate(field) - machine.visible.features(visible)
        _use_visible_means(grads, masses[1] * _kernels.column_sums(excess), chains)
    if share.parts > 1:
        grads, visible, hidden = _gather(machine, share, count, grads, visible, hidden)
    carry = {"visible": machine.visible.features(visible)}
    return unflattened(grads, params), carry | {"chains" if rbm.persistent else "hidden": hidden}


def _masses(
    share: Share, batch: tuple[Array, ...], count: int, is_persistent: bool, like: Array
) -> tuple[Array | float, Array | float]:
    """How much each of this share's rows counts in the gradient, and each of its chains."""
    if len(batch) == 1:
        return 1 / share.rows, 1 / count
    # The phases must weigh the same, or a batch's total weight would add noise of its own.
    weights = cast(share.take(range(share.rows))[1], like.dtype)
    of_chains = (
        namespace(like).mean(weights) if is_persistent else rows_in(weights, share.of(count))
    )
    return cast(batch[1], like.dtype) / share.rows, of_chains / count


def _jumped(machine: Machine, targets: Array, chains: Array, own: range, key: int) -> Array:
    """The chains in ``own`` after a jump to the targets, or to a few chains that stay as guides.

    So once one chain has found a heavy mode that is like no row, the others soon follow.
    """
    xp, count, hidden = namespace(chains), chains.shape[0], rows_in(chains, own)
    first, guides = _keys.derive(key, _GUIDES) % count, min(count, MAX_TARGETS) // 8
    jumps = Jumps(machine, targets, rows_in(chains, range(first, first + guides)))
    numbers = xp.arange(own.start, own.stop, device=device_of(chains))
    is_guide = ((numbers - first) % count < guides)[:, None]
    return xp.where(is_guide, hidden, jumps.move(hidden, _keys.derive(key, _JUMP, 0)))


def _statistics(
    machine: Machine, data: Array, chains: Array, key: int, masses: tuple[Any, Any]
) -> tuple[Leaves, Array]:
    """The chains' statistics minus the data's, by their masses, and the next hidden states."""
    xp, rows = namespace(data), data.shape[0]
    # Both phases go through each product together, as the rows of one matrix.
    visible = xp.concat([data, chains])
    field = machine.hidden.field(visible)
    states = machine.hidden.activate(field[rows:, :], _keys.derive(key, _LAST_HIDDEN))
    hidden, weights = machine.hidden.activate(field), zeros_like(field, (visible.shape[0],))
    weights[:rows], weights[rows:] = -masses[0], masses[1]
    visible_bias = machine.visible.sums(weights[:, None], visible)[0, :]
    hidden_bias = machine.hidden.sums(weights[:, None], hidden)[0, :]
    hidden *= weights[:, None]
    weight = machine.visible.sums(hidden, visible)
    return {"weight": weight, "visible_bias": visible_bias, "hidden_bias": hidden_bias}, states


def _use_visible_means(grads: Leaves, change: Array, earlier: Array) -> None:
    """Count the chains' visible means in place of their draws. The expected gradient is the same.

    A unit that is seldom on is off in every chain at most steps, but its mean in grey data is above
    0. An optimizer that follows signs would raise its inputs until a mode far from the data forms.
    """
    grads["visible_bias"] += change
    grads["weight"] += (_kernels.column_sums(earlier) / earlier.shape[0])[:, None] * change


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
