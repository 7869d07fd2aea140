"""An RBM's two conditional distributions, and the Markov chain moves that are built on them.

A sweep draws each layer given the other, and explores one mode. A jump proposes a hidden state near
some other row, and can land in another mode. Nothing here checks its arguments.
"""

from typing import NamedTuple

from .. import _kernels, _keys
from .._backend import Array, cast, device_of, namespace, zeros_like
from ._shares import rows_in
from ._units import Binary, Units

# Jumps aim at no more rows than this, so that one costs about as much as a sweep.
MAX_TARGETS = 256
# How fast a row's weight as a neighbour falls with its squared distance, over the nearest row's.
_NEIGHBOUR_FALLOFF = 4.0
# The inverse temperatures of the proposals: some models need broad ones, and others sharp ones.
_BROADEST, _SHARPEST = 0.55, 0.95


class Layer(NamedTuple):
    """One layer's units, given the other layer's."""

    units: Units
    weight: Array  # (other, own)
    bias: Array
    has_sparse_input: bool
    first_row: int = 0  # the number of its first chain, which fixes the draws
    factor: _kernels.Factor | None = None

    @property
    def size(self) -> int:
        """How many units there are."""
        return self.bias.shape[0]

    def prepared(self) -> "Layer":
        """The same layer, faster from its second `field` on."""
        return self._replace(factor=self.factor or _kernels.factor(self.weight))

    def without_bias(self) -> "Layer":
        """The same layer, for fields that are its whole input."""
        return self._replace(bias=zeros_like(self.bias, self.bias.shape))

    def field(self, other: Array) -> Array:
        """What the other layer adds to the bias."""
        sparse = self.has_sparse_input
        return _kernels.matmul(other, self.factor or self.weight, "left" if sparse else None)

    def activate(self, field: Array, key: int | None = None, beta: float = 1.0) -> Array:
        """A draw of the units, or without a key their means."""
        return self.units._activate(field, self.bias, key, self.first_row, beta)

    def given(self, other: Array, key: int | None = None) -> Array:
        """`activate` for the field of the other layer."""
        return self.activate(self.field(other), key)

    def log_sum(self, field: Array) -> Array:
        """``log sum exp((field + bias) @ state)`` over the layer's states, for each row."""
        return self.units._log_sum(field, self.bias)


class Machine(NamedTuple):
    """An RBM with its parameters."""

    visible: Layer
    hidden: Layer

    def prepared(self) -> "Machine":
        """The same machine, faster over many sweeps."""
        return Machine(self.visible.prepared(), self.hidden.prepared())

    def in_float64(self) -> "Machine":
        """The same machine, for sums that must be exact."""
        float64 = namespace(self.visible.bias).float64
        weight = cast(self.visible.weight, float64)
        visible, hidden = (x._replace(bias=cast(x.bias, float64), factor=None) for x in self)
        return Machine(visible._replace(weight=weight), hidden._replace(weight=weight.T))

    def swapped(self) -> "Machine":
        """The same distribution, with the roles of the layers exchanged."""
        return Machine(self.hidden, self.visible)

    def sweep(self, visible: Array, key: int, first: int, last: int) -> Array:
        """Run the sweeps numbered from ``first`` up to ``last``."""
        for number in range(first, last):
            hidden = self.hidden.given(visible, _keys.derive(key, 2 * number))
            visible = self.visible.given(hidden, _keys.derive(key, 2 * number + 1))
        return visible

    def log_weight(self, visible: Array) -> Array:
        """Minus the free energy of each row, in float64."""
        own = _kernels.matmul(visible, self.visible.bias[:, None])[:, 0]
        return self.hidden.log_sum(self.hidden.field(visible)) + cast(own, namespace(own).float64)


def log_sum_exp(terms: Array) -> Array:
    """``log(sum(exp(terms)))`` along the last axis, with no overflow."""
    xp = namespace(terms)
    largest = xp.max(terms, axis=-1, keepdims=True)
    return largest[..., 0] + xp.log(xp.sum(_exp(terms - largest), axis=-1))


def _exp(exponents: Array) -> Array:
    # Terms this small add nothing to a sum of at least 1, and subnormal ones are slow.
    xp = namespace(exponents)
    return xp.exp(xp.maximum(exponents, -50.0))


def _mix_with_neighbours(inputs: Array, means: Array) -> Array:
    """Each row of ``inputs``, averaged with those of the few rows that have the nearest means."""
    xp, products = namespace(means), _kernels.gram(means.T)
    squares = xp.vecdot(means, means)
    distances = squares[:, None] + squares - 2 * products
    numbers = xp.arange(means.shape[0], device=device_of(means))
    nearest = xp.min(xp.where(numbers[:, None] == numbers, xp.inf, distances), axis=1)
    # Copies of a row are at distance 0, but for rounding.
    excess = xp.maximum(distances / (xp.abs(nearest[:, None]) + 0.05) - 1, 0.0)
    weights = _exp(-_NEIGHBOUR_FALLOFF * excess)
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
