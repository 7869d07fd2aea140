"""A move that proposes a hidden state near some other row, and so can land in another mode."""

from .. import _kernels, _keys
from .._backend import Array, cast, device_of, namespace, zeros_like
from ._gibbs import Machine, floored_exp, log_sum_exp
from ._shares import rows_in
from ._units import Binary

# Jumps aim at no more rows than this, so that one costs about as much as a sweep.
MAX_TARGETS = 256
# How fast a row's weight as a neighbour falls with its squared distance, over the nearest row's.
_NEIGHBOUR_FALLOFF = 4.0
# The inverse temperatures of the proposals: some models need broad ones, and others sharp ones.
_BROADEST, _SHARPEST = 0.55, 0.95


def _mix_with_neighbours(inputs: Array, means: Array) -> Array:
    """Each row of ``inputs``, averaged with those of the few rows that have the nearest means."""
    xp, products = namespace(means), _kernels.gram(means.T)
    squares = xp.vecdot(means, means)
    distances = squares[:, None] + squares - 2 * products
    numbers = xp.arange(means.shape[0], device=device_of(means))
    nearest = xp.min(xp.where(numbers[:, None] == numbers, xp.inf, distances), axis=1)
    # Copies of a row are at distance 0, but for rounding.
    excess = xp.maximum(distances / (xp.abs(nearest[:, None]) + 0.05) - 1, 0.0)
    weights = floored_exp(-_NEIGHBOUR_FALLOFF * excess)
    return _kernels.matmul(weights / xp.sum(weights, axis=1, keepdims=True), inputs)


class Jumps:
    """Moves between modes that leave a machine's distribution as it is.

    The proposal ``q`` is a mixture with one component for each target row ``v``: independent hidden
    units, as in ``p(h | v)`` but smoothed. Each of the ``guides``, which are hidden states, adds
    one more. A chain goes from ``h`` to a draw ``g`` with the odds ``p(g) q(h) / (p(h) q(g))``
    (Barker's rule), where ``p`` has the visible units summed out.
    """

    def __init__(self, machine: Machine, targets: Array, guides: Array | None = None) -> None:
        xp, hidden = namespace(targets), machine.hidden
        field = hidden.field(targets)
        inputs = _mix_with_neighbours(field, hidden.activate(field)) + hidden.bias
        numbers = xp.arange(field.shape[0], dtype=field.dtype, device=device_of(field))
        inputs *= (_BROADEST + (_SHARPEST - _BROADEST) / field.shape[0] * numbers)[:, None]
        # About one unit in a proposal flips however sure it is, to find modes beside the rows.
        sure = hidden.units._input_with_odds(hidden.size + 1)
        inputs = xp.clip(inputs, -sure, sure)
        if guides is not None:
            inputs = xp.concat([inputs, xp.where(guides > 0, xp.ones_like(guides), -1.0) * sure])
        self._machine, self._units, self._inputs = machine, hidden.without_bias(), inputs
        self._log_sums = cast(self._units.log_sum(inputs), inputs.dtype)

    def move(self, chains: Array, key: int) -> Array:
        """The chains' hidden states after one proposal each."""
        xp, count, first_row = namespace(chains), chains.shape[0], self._units.first_row
        # A random shift gives each chain every component with the same probability.
        first = (key + first_row) % self._inputs.shape[0]
        components = rows_in(self._inputs, range(first, first + count))
        proposals = self._units.activate(components, _keys.derive(key, 0))
        both = xp.concat([chains, proposals])
        log_q = log_sum_exp(_kernels.matmul(both, self._inputs.T) - self._log_sums)
        log_ratios = self._machine.swapped().log_weight(both) - cast(log_q, xp.float64)
        log_odds = (log_ratios[count:] - log_ratios[:count])[:, None]
        no_bias = zeros_like(log_odds, (1,))
        accepts = Binary()._activate(log_odds, no_bias, _keys.derive(key, 1), first_row)
        return xp.where(accepts > 0, proposals, chains)
