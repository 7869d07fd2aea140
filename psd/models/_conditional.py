"""Draws from an RBM in which some visible units are held at given values."""

import math
from typing import Any

import numpy as np

from .. import _checks, _kernels, _keys
from .._backend import Array, asarray_like, cast, namespace, require_same_place, reshaped, to_numpy
from . import _partition
from ._annealing import with_gumbel_noise
from ._gibbs import Layer, Machine
from ._rows import row_slices
from ._sampling import Options, samples
from ._shares import rows_in

# Rows are weighed against hidden states in tables of at most this side.
_SIDE = 1024


def conditional_samples(
    machine: Machine, given: Any, observed: Any, count: int, key: int, options: Options
) -> Array:
    """Rows of data that equal ``given`` where ``observed`` is True. It checks those two."""
    layer, xp = machine.visible, namespace(machine.visible.bias)
    given, observed = _checked(layer, given, observed, count)
    draw = _given_one_row if given.shape[0] == 1 else _given_many_rows
    draws = layer.write(draw(machine, layer.read("given", given), observed, count, key, options))
    # Measurements would not come back from their states bit for bit.
    return xp.where(observed, cast(given, draws.dtype), draws)


def _checked(layer: Layer, given: Any, observed: Any, count: int) -> tuple[Array, Array]:
    """Both with one row, or both with ``count``. What is not observed may be anything, even NaN."""
    if given is None or observed is None:
        raise TypeError("given and observed go together: the values, and a mask of those to hold")
    given, observed = _checks.numeric("given", given), _checks.array("observed", observed)
    xp, size, arrays = namespace(layer.bias), layer.n_units, {"given": given, "observed": observed}
    require_same_place({"params": layer.bias} | arrays)
    if observed.dtype != xp.bool:
        raise TypeError(f"observed must be a mask of booleans, not of {observed.dtype}")
    for name, x in arrays.items():
        rows = 1 if (entries := math.prod(x.shape)) == size else count
        if entries != rows * size or (rows > 1 and x.shape[0] != rows):
            raise ValueError(f"{name} must have shape ({size},) or {count, size}, not {x.shape}")
        arrays[name] = reshaped(x, (rows, size))
    given, observed = xp.broadcast_arrays(*arrays.values())
    # 1 is a state of every kind of unit.
    given = xp.where(observed, given, xp.ones_like(given))
    return layer.units._checked("given", given, size), observed


def _observed_features(layer: Layer, states: Array, observed: Array) -> Array:
    """Zeros for the units that are not observed."""
    xp, features = namespace(states), reshaped(layer.features(states), (*observed.shape, -1))
    return reshaped(xp.where(observed[..., None], features, 0.0), (states.shape[0], layer.size))


def _given_one_row(
    machine: Machine, given: Array, observed: Array, count: int, key: int, options: Options
) -> Array:
    """The free units form a smaller RBM, whose hidden bias has the observed ones' field."""
    (visible, hidden), xp, is_free = machine, namespace(given), ~to_numpy(observed)[0]
    if not is_free.any():
        return xp.broadcast_to(given, (count, len(is_free)))

    def columns(x: Array, numbers: np.ndarray) -> Array:
        return xp.take(x, asarray_like(numbers, x), axis=-1)

    units, features = np.flatnonzero(is_free), np.flatnonzero(is_free.repeat(visible.units._span))
    params = {k: columns(x, features) for k, x in visible.params.items() if k != "hidden_bias"}
    held = hidden.field(_observed_features(visible, given, observed))
    params["hidden_bias"] = hidden.bias + held[0, :]
    if (start := options.start) is not None:
        options = options._replace(start=columns(reshaped(start, (-1, len(is_free))), units))
    draws = samples(Machine.of(visible.units, hidden.units, params), count, key, options)
    return columns(draws, np.maximum(is_free.cumsum() - 1, 0))


def _given_many_rows(
    machine: Machine, given: Array, observed: Array, count: int, key: int, options: Options
) -> Array:
    """Draw each row's hidden state from a list, by the likelihood of what is observed.

    The list has every state, which is exact, or else the model's own samples, and sweeps follow.
    """
    machine, xp, method = machine.prepared(), namespace(given), options.method
    (visible, hidden), draws, pool = machine, xp.zeros_like(given), None
    if method == "exact" and hidden.size > _partition.MAX_EXACT_UNITS:
        raise ValueError(
            f'with a row of given for each sample, method="exact" needs at most '
            f"{_partition.MAX_EXACT_UNITS} hidden units, not {hidden.size}"
        )
    # A row and a state cost as much as 10 terms of the exact sum, and each feature a 20th of one.
    terms = 2**hidden.size * max(count, _SIDE) * (10 + visible.size // 20)
    is_exact = method == "exact" or (method == "auto" and terms <= _partition.QUICK_TERMS)
    if not is_exact and method != "gibbs":
        pool = hidden.given(samples(machine, options.n_chains, key, options), _keys.derive(key, -1))
    for rows in row_slices(count, max(visible.size, _SIDE)):
        held, mask, own_key = given[rows, :], observed[rows, :], _keys.derive(key, -2, rows.start)
        if method != "gibbs":
            h = _likely_hidden(machine, held, mask, pool, _keys.derive(own_key, -1))
            v = visible.given(h, _keys.derive(own_key, -2))
        elif options.start is None:
            v = visible.independent(held.shape[0], own_key)
        else:
            v = visible.read("start", rows_in(options.start, range(rows.start, rows.stop)))
        for number in range(0 if is_exact else options.burn_in + options.thin):
            v = machine.sweep(xp.where(mask, held, v), own_key, number, number + 1)
        draws[rows, :] = v
    return draws


def _likely_hidden(
    machine: Machine, given: Array, observed: Array, pool: Array | None, key: int
) -> Array:
    """For each row, one of the pool's hidden states or else of all, by Gumbel's trick in blocks."""
    (visible, hidden), xp, span = machine.in_float64(), namespace(given), machine[0].units._span
    features = cast(_observed_features(machine.visible, given, observed), xp.float64)
    chosen, best = xp.zeros_like(hidden.bias), -math.inf
    total = 2**hidden.size if pool is None else pool.shape[0]
    for rows in row_slices(total, max(visible.size, _SIDE)):
        if pool is None:
            block = hidden.units._states(np.arange(rows.start, rows.stop), hidden.size, chosen)
        else:
            block = cast(pool[rows, :], xp.float64)
        inputs = visible.field(block) + visible.bias
        sums = visible.units._log_sum(reshaped(inputs, (-1, span)), xp.zeros_like(inputs[0, :span]))
        sums = reshaped(sums, (block.shape[0], -1))
        logits = _kernels.matmul(features, inputs.T)
        logits -= _kernels.matmul(cast(observed, xp.float64), sums.T)
        if pool is None:
            logits += block @ hidden.bias + xp.sum(sums, axis=1)
        logits = with_gumbel_noise(logits, _keys.derive(key, rows.start))
        peaks, winners = xp.max(logits, axis=1), xp.take(block, xp.argmax(logits, axis=1), axis=0)
        chosen, best = xp.where((peaks > best)[:, None], winners, chosen), xp.maximum(peaks, best)
    return cast(chosen, machine.hidden.bias.dtype)
