"""An RBM's two conditional distributions, and the Gibbs sweep that is built on them.

Visible *states* are whatever `Layer.read` makes of data: class numbers, for Potts units. They may
be joined, picked and swapped as rows, but only their layer turns them into numbers. Log weights
leave out the units' base measure, which is the same in every machine. Nothing here is checked.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from .. import _kernels, _keys
from .._backend import Array, cast, namespace, reshaped, zeros_like
from .._tree import Leaves
from ._rows import CHUNK_ENTRIES, row_slices
from ._units import Units

# The parameters that every RBM has. The others belong to its visible units.
COMMON = "weight", "visible_bias", "hidden_bias"


def flattened(params: Leaves) -> Leaves:
    """Parameters or gradients with one axis for all the visible features."""
    if (weight := params["weight"]).ndim == 2:
        return params
    weight, bias = reshaped(weight, (weight.shape[0], -1)), reshaped(params["visible_bias"], (-1,))
    return params | {"weight": weight, "visible_bias": bias}


def unflattened(leaves: Leaves, params: Leaves) -> Leaves:
    """The inverse of `flattened`, to the shapes of ``params``."""
    return {name: reshaped(x, params[name].shape) for name, x in leaves.items()}


@dataclass(slots=True)
class Layer:
    """One layer's units, given the other layer's."""

    units: Units
    other: Units
    weight: Array  # (the other layer's features, this one's)
    bias: Array
    params: Leaves  # all of the machine's, as some units have others of their own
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

    def without_bias(self) -> "Layer":
        """The same layer, for fields that are its whole input."""
        return replace(self, bias=zeros_like(self.bias, self.bias.shape))

    def read(self, name: str, x: Array) -> Array:
        """The states for checked rows of data."""
        return self.units._read(name, x, self.bias, self.params)

    def write(self, states: Array) -> Array:
        """States or means, in the form of data."""
        return self.units._write(states, self.params)

    def features(self, states: Array) -> Array:
        """States as dense floats, of shape (rows, size)."""
        return self.units._features(states, self.bias)

    def times(self, states: Array, matrix: Array) -> Array:
        """``features(states) @ matrix``. It also takes means."""
        return self.units._times(states, matrix)

    def field(self, other: Array) -> Array:
        """What the other layer's states or means add to the bias."""
        field = _kernels.small_layer(other, self.weight, self.bias, _kernels.FIELD, 0.0, 0, 0)
        return self.other._times(other, self.factor or self.weight) if field is None else field

    def activate(self, field: Array, key: int | None = None, beta: float = 1.0) -> Array:
        """A draw of the states, or without a key the means of the features."""
        return self.units._activate(field, self.bias, key, self.first_row, beta)

    def given(self, other: Array, key: int | None = None) -> Array:
        """`activate` for the field of the other layer."""
        if rule := self.units._rules[key is not None]:
            units = _kernels.small_layer(
                other, self.weight, self.bias, rule, self.units.low, key or 0, self.first_row
            )
            if units is not None:
                return units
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
        params = flattened(params)
        weight = params["weight"]
        return cls(
            Layer(visible, hidden, weight, params["visible_bias"], params, first_chain),
            Layer(hidden, visible, weight.T, params["hidden_bias"], params, first_chain),
        )

    def prepared(self) -> "Machine":
        """The same machine, which from now on is faster over many sweeps."""
        for layer in self:
            layer.factor = layer.factor or layer.other._factor(layer.weight)
        return self

    def in_float64(self) -> "Machine":
        """The same machine, for sums that must be exact."""
        (visible, hidden), float64 = self, namespace(self.visible.bias).float64
        params = {name: cast(x, float64) for name, x in visible.params.items()}
        return Machine.of(visible.units, hidden.units, params, visible.first_row)

    def swapped(self) -> "Machine":
        """The same distribution, with the roles of the layers exchanged."""
        return Machine(self.hidden, self.visible)

    def sweep(self, visible: Array, key: int, first: int, last: int) -> Array:
        """Run the sweeps numbered from ``first`` up to ``last``."""
        self.prepared()
        if self.visible.units._rules[1] and self.hidden.units._rules[1]:
            layers = [(x.factor, x.bias, x.units._rules[1], x.units.low) for x in self]
            halves, first_row = range(2 * first, 2 * last), self.visible.first_row
            if (ends := _kernels.small_sweeps(visible, layers, key, halves, first_row)) is not None:
                return ends
        for number in range(first, last):
            hidden = self.hidden.given(visible, _keys.derive(key, 2 * number))
            visible = self.visible.given(hidden, _keys.derive(key, 2 * number + 1))
        return visible

    def log_weight(self, visible: Array) -> Array:
        """The logarithm of each row's weight with the hidden units summed out, in float64."""
        own = self.visible.times(visible, self.visible.bias[:, None])[:, 0]
        return self.hidden.log_sum(self.hidden.field(visible)) + own

    def free_energy(self, visible: Array) -> Array:
        """Minus `log_weight`, with the base measure."""
        return -self.visible.units._with_base(
            self.log_weight(visible), visible, self.visible.params
        )

    def squared_errors(self, visible: Array) -> Array:
        """From each row to its mean-field reconstruction, in the data's units."""
        layer = self.visible
        errors = layer.given(self.hidden.given(visible)) - layer.features(visible)
        errors = layer.units._in_data_units(errors, layer.params)
        return namespace(errors).vecdot(errors, errors)

    def by_chunks(self, name: str, x: Array, function: Callable[[Array], Array]) -> Array:
        """Apply a function of visible states to a data set of any size and dtype."""
        layer, (hidden, visible) = self.visible, self.visible.weight.shape
        if x.shape[0] * (hidden + visible) <= CHUNK_ENTRIES:
            return function(layer.units._read(name, x, layer.bias, layer.params))
        slices = row_slices(x.shape[0], max(hidden, visible), x)
        return namespace(x).concat([function(layer.read(name, x[rows, ...])) for rows in slices])


def log_sum_exp(terms: Array) -> Array:
    """``log(sum(exp(terms)))`` of a vector, with no overflow."""
    xp = namespace(terms)
    largest = xp.max(terms)
    # Smaller terms add nothing, and subnormal ones are slow.
    return largest + xp.log(xp.sum(xp.exp(xp.maximum(terms - largest, -50.0))))
