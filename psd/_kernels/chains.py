"""The parts of an RBM's trust region and of its jumps that would take a GPU dozens of launches."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .._backend import Array, asarray_like, cast, device_of, namespace, take_rows, zeros_like
from .dispatch import cuda_kernels
from .products import matmul
from .units import activate, key_words

# Smaller terms add nothing to a sum of at least 1, and subnormal ones are slow.
_LEAST_EXPONENT = -50.0


class Guides(NamedTuple):
    """Consecutive chains, whose numbers start over at the end."""

    first: int
    number: int
    chains: int


def shortenings(
    step: Sequence[Array],
    shifts: Sequence[Array],
    chains: Sequence[Array],
    earlier: Sequence[Array],
    limit: float,
    bias_share: float,
) -> Array:
    """The factors, at most 1, that bring the three parts of a `TrustRegion` step within reach.

    ``step`` is ``dW, da, db``, and ``shifts`` is ``ν @ dW, dW @ μ``. ``chains`` and ``earlier`` are
    the visible features and hidden states of this step and of the last.
    """
    (dw, da, db), (from_nu, from_mu), (v, h) = step, shifts, chains
    # Chains that restart from the data are fewer at an epoch's last batch.
    fields, compared = matmul(h, dw, "left"), min(v.shape[0], earlier[0].shape[0])
    if cuda := cuda_kernels(fields):
        inputs = *chains, *earlier, da, db, *shifts, compared, *dw.shape
        measures = cuda.by_rows("measure_chains", (len(v), 5), fields, *inputs)
        return cuda.by_rows("shortenings", (1, 3), measures, len(v), compared, limit, bias_share)[0]
    xp = namespace(fields)
    for now, before in zip(chains, earlier, strict=True):
        moves = now[:compared, :] - before[:compared, :]
        limit *= math.sqrt(1 + float(xp.sum(xp.vecdot(moves, moves))) / compared)
    by_weight = xp.vecdot(v, fields) - xp.vecdot(v, from_nu) - xp.vecdot(h, from_mu)
    spreads = xp.std(xp.stack([by_weight, xp.vecdot(v, da), xp.vecdot(h, db)]), axis=1)
    reaches = asarray_like([limit, bias_share * limit, bias_share * limit], spreads, spreads.dtype)
    return reaches / xp.maximum(spreads, reaches)


def neighbour_weights(products: Array, falloff: float) -> Array:
    """From the Gram matrix of some rows: for each, the shares of itself and of the nearest few."""
    if cuda := cuda_kernels(products):
        return cuda.by_rows("neighbour_weights", products.shape, products, falloff)
    xp = namespace(products)
    squares, numbers = xp.linalg.diagonal(products), _numbers(products.shape[0], products)
    distances = squares[:, None] + squares - 2 * products
    nearest = xp.min(xp.where(numbers[:, None] == numbers, xp.inf, distances), axis=1)
    # Copies of a row are at distance 0, but for rounding.
    exponents = falloff - distances * (falloff / (xp.abs(nearest[:, None]) + 0.05))
    weights = xp.exp(xp.clip(exponents, _LEAST_EXPONENT, 0.0))
    return weights / xp.sum(weights, axis=1, keepdims=True)


def proposal_inputs(
    fields: Array,
    bias: Array,
    chains: Array,
    guides: Guides,
    gains: tuple[float, float],
    sure: float,
    shift: int,
) -> Array:
    """A row of inputs, up to ``sure`` in size, for each field and each guide; rolled by ``shift``.

    The fields' factors rise evenly from the first of the ``gains`` towards the second.
    """
    targets, step = fields.shape[0], (gains[1] - gains[0]) / fields.shape[0]
    rows = targets + guides.number
    if cuda := cuda_kernels(fields):
        inputs = fields, bias, chains, *guides, gains[0], step, sure, shift % rows
        return cuda.by_rows("proposal_inputs", (rows, len(bias)), *inputs)
    xp, numbers = namespace(fields), _numbers(rows, fields)
    inputs = (fields + bias) * (gains[0] + step * cast(numbers[:targets, None], fields.dtype))
    states = take_rows(chains, (numbers[: guides.number] + guides.first) % guides.chains)
    inputs = xp.concat([inputs, xp.where(states > 0, xp.full_like(states, sure), -sure)])
    return take_rows(xp.clip(inputs, -sure, sure), (numbers + shift % rows) % rows)


def accepted(
    both: Array,
    log_p: Array,
    terms: Array,
    log_sums: Array,
    guides: Guides,
    key: int,
    first_row: int,
) -> Array:
    """Barker's choice between ``both``'s first half, the chains, and its second. Guides stay.

    A row's weight in the proposal is ``sum(exp(terms - log_sums))``. The logarithms are in float64.
    """
    rows = both.shape[0] // 2
    if cuda := cuda_kernels(both):
        inputs = both, log_p, terms, log_sums, len(log_sums), *guides, *key_words(key), first_row
        return cuda.by_rows("accepted", (rows, both.shape[1]), *inputs)
    xp, terms = namespace(both), terms - cast(log_sums, terms.dtype)
    peaks = xp.max(terms, axis=1)
    sums = xp.sum(xp.exp(xp.maximum(terms - peaks[:, None], _LEAST_EXPONENT)), axis=1)
    log_ratios = log_p - cast(peaks + xp.log(sums), xp.float64)
    log_odds = (log_ratios[rows:] - log_ratios[:rows])[:, None]
    accepts = activate(log_odds, zeros_like(log_odds, (1,)), 1.0, 0.0, key, first_row) > 0
    is_free = (_numbers(rows, both) + first_row - guides.first) % guides.chains >= guides.number
    return xp.where(accepts & is_free[:, None], both[rows:, :], both[:rows, :])


def _numbers(count: int, like: Array) -> Array:
    return namespace(like).arange(count, device=device_of(like))
