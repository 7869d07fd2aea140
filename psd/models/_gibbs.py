"""An RBM's two conditional distributions, and the Gibbs sweep that is built on them.

Visible *states* are whatever `Layer.read` makes of data: class numbers, for Potts units. They may
be joined, picked and swapped as rows, but only their layer turns them into numbers. Log weights
leave out the units' base measure, which is the same in every machine. Nothing here is checked.
"""

from collections.abc import Callable
from typing import NamedTuple

from .. import _kernels, _keys
from .._backend import Array, cast, namespace, reshaped, zeros_like
from .._tree import Leaves
from ._rows import row_slices
from ._units import Binary, Spin, Units

# The parameters that every RBM has. The others belong to its visible units.
COMMON = "weight", "visible_bias", "hidden_bias"


def flattened(params: Leaves) -> Leaves:
    """Parameters or gradients with one axis for all the visible features."""
    weight, bias = params["weight"], params["visible_bias"]
    if weight.ndim == 2:
        return params
    rows, size = weight.shape[0], weight.shape[1] * weight.shape[2]
    return params | {
        "weight": reshaped(weight, (rows, size)),
        "visible_bias": reshaped(bias, (size,)),
    }


def unflattened(leaves: Leaves, params: Leaves) -> Leaves:
    """The inverse of `flattened`, to the shapes of ``params``."""
    return {name: reshaped(x, params[name].shape) for name, x in leaves.items()}


class Layer(NamedTuple):
    """One layer's units, given the other layer's."""

    units: Units
    other: Units
    weight: Array  # (the other layer's features, this one's)
    bias: Array
    own: Leaves  # the parameters that only these units have
    first_row: int = 0  # the number of its first chain, which fixes the draws
    factor: _kernels.Factor | None = None

    @property
    def size(self) -> int:
        """How many features there are: one for each unit, or for each class of each."""
        return self.bias.shape[0]

    @property
    def n_units(self) -> int:
        """How many units there are."""
        return self.size // self.units._span

    def prepared(self) -> "Layer":
        """The same layer, faster from its second `field` on."""
        return self._replace(factor=self.factor or self.other._factor(self.weight))

    def without_bias(self) -> "Layer":
        """The same layer, for fields that are its whole input."""
        return self._replace(bias=zeros_like(self.bias, self.bias.shape))

    def read(self, name: str, x: Array) -> Array:
        """The states for checked rows of data."""
        return self.units._read(name, x, self.bias, self.n_units, self.own)

    def write(self, states: Array) -> Array:
        """States or means, in the form of data."""
        return self.units._write(states, self.own)

    def features(self, states: Array) -> Array:
        """States as dense floats, of shape (rows, size)."""
        return self.units._features(states, self.bias)

    def times(self, states: Array, matrix: Array) -> Array:
        """``features(states) @ matrix``. It also takes means."""
        return self.units._times(states, matrix)

    def sums(self, weights: Array, states: Array) -> Array:
        """``weights.T @ features(states)``."""
        return self.units._sums(weights, states)

    def field(self, other: Array) -> Array:
        """What the other layer's states or means add to the bias."""
        return self.other._times(other, self.factor or self.weight)

    def activate(self, field: Array, key: int | None = None, beta: float = 1.0) -> Array:
        """A draw of the states, or without a key the means of the features."""
        return self.units._activate(field, self.bias, key, self.first_row, beta)

    def given(self, other: Array, key: int | None = None) -> Array:
        """`activate` for the field of the other layer."""
        return self.activate(self.field(other), key)

    def independent(self, count: int, key: int) -> Array:
        """Draws from the bias alone."""
        return self.activate(zeros_like(self.bias, (count, self.size)), key)

    def log_sum(self, field: Array) -> Array:
        """``log sum exp((field + bias) @ features)`` over the layer's states, for each row."""
        return self.units._log_sum(field, self.bias)


class Machine(NamedTuple):
    """An RBM with its parameters."""

    visible: Layer
    hidden: Layer

    @classmethod
    def of(cls, visible: Units, hidden: Units, params: Leaves, first_chain: int = 0) -> "Machine":
        """From the layers' units and checked parameters."""
        own = dict(flattened(params))
        weight, visible_bias, hidden_bias = map(own.pop, COMMON)
        return cls(
            Layer(visible, hidden, weight, visible_bias, own, first_chain),
            Layer(hidden, visible, weight.T, hidden_bias, {}, first_chain),
        )

    def prepared(self) -> "Machine":
        """The same machine, faster over many sweeps."""
        return Machine(self.visible.prepared(), self.hidden.prepared())

    def in_float64(self) -> "Machine":
        """The same machine, for sums that must be exact."""
        (visible, hidden), float64 = self, namespace(self.visible.bias).float64
        params = dict(zip(COMMON, (visible.weight, visible.bias, hidden.bias), strict=True))
        params = {name: cast(x, float64) for name, x in (params | visible.own).items()}
        return Machine.of(visible.units, hidden.units, params, visible.first_row)

    def swapped(self) -> "Machine":
        """The same distribution, with the roles of the layers exchanged."""
        return Machine(self.hidden, self.visible)

    def sweep(self, visible: Array, key: int, first: int, last: int) -> Array:
        """Run the sweeps numbered from ``first`` up to ``last``."""
        units, halves = self.visible.units, range(2 * first, 2 * last)
        is_plain = type(units) is type(self.hidden.units) in (Binary, Spin)
        if is_plain and _kernels.has_sweep_kernel(visible, self.visible.weight):
            layers = [(x.factor or _kernels.factor(x.weight), x.bias) for x in self]
            return _kernels.sweep(visible, layers, units.low, key, halves, self.visible.first_row)
        for number in range(first, last):
            hidden = self.hidden.given(visible, _keys.derive(key, 2 * number))
            visible = self.visible.given(hidden, _keys.derive(key, 2 * number + 1))
        return visible

    def log_weight(self, visible: Array) -> Array:
        """The logarithm of each row's weight with the hidden units summed out, in float64."""
        own = self.visible.times(visible, self.visible.bias[:, None])[:, 0]
        return self.hidden.log_sum(self.hidden.field(visible)) + cast(own, namespace(own).float64)

    def free_energy(self, visible: Array) -> Array:
        """Minus `log_weight`, with the base measure."""
        return -self.log_weight(visible) - self.visible.units._log_base(visible, self.visible.own)

    def squared_errors(self, visible: Array) -> Array:
        """From each row to its mean-field reconstruction, in the data's units and in float64."""
        layer, xp = self.visible, namespace(visible)
        ends = layer.given(self.hidden.given(visible)), layer.features(visible)
        difference = reshaped(layer.write(ends[0]) - layer.write(ends[1]), ends[0].shape)
        if layer.own:
            # The squares of measurements may overflow float32.
            difference = cast(difference, xp.float64)
        return cast(xp.vecdot(difference, difference), xp.float64)

    def by_chunks(self, name: str, x: Array, function: Callable[[Array], Array]) -> Array:
        """Apply a function of visible states to a data set of any size and dtype."""
        slices = row_slices(x.shape[0], max(self.hidden.weight.shape))
        results = [function(self.visible.read(name, x[rows, ...])) for rows in slices]
        return results[0] if len(results) == 1 else namespace(x).concat(results)


def log_sum_exp(terms: Array) -> Array:
    """``log(sum(exp(terms)))`` along the last axis, with no overflow."""
    xp = namespace(terms)
    largest = xp.max(terms, axis=-1, keepdims=True)
    return largest[..., 0] + xp.log(xp.sum(floored_exp(terms - largest), axis=-1))


def floored_exp(exponents: Array) -> Array:
    """Terms for a sum of at least 1. Smaller ones add nothing, and subnormal ones are slow."""
    xp = namespace(exponents)
    return xp.exp(xp.maximum(exponents, -50.0))
