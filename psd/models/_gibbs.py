"""The unchecked mathematics of an RBM: its two conditionals, and sweeps between them."""

from typing import NamedTuple

import numpy as np

from .. import _kernels, _keys
from .._backend import Array, cast, namespace, to_numpy
from ._rows import chunks


class Layer(NamedTuple):
    """One layer's units, given the other layer's."""

    weight: Array  # (other, own)
    bias: Array
    off: float  # the value of a unit that is not 1: 0 or -1
    beta: float
    factor: _kernels.Factor | None = None
    first_row: int = 0  # the number of its first chain, which fixes the draws

    def prepared(self) -> "Layer":
        """The same layer, faster from its second `field` on."""
        return self._replace(factor=self.factor or _kernels.factor(self.weight))

    def field(self, other: Array) -> Array:
        """What the other layer adds to the bias."""
        return _kernels.matmul(
            other, self.factor or self.weight, sparse="left" if self.off == 0 else None
        )

    def activate(self, field: Array, key: int | None = None) -> Array:
        """A draw of the units, or without a key their means."""
        gain = self.beta * (1 - self.off)
        return _kernels.activate(field, self.bias, gain, self.off, key, self.first_row)

    def given(self, other: Array, key: int | None = None) -> Array:
        """`activate` for the field of the other layer."""
        return self.activate(self.field(other), key)

    def log_sum(self, field: Array) -> Array:
        """``log sum exp(beta * (field + bias) @ state)`` over the layer's states, for each row."""
        sums = _kernels.softplus_sums(field, self.bias, self.beta * (1 - self.off))
        if self.off == 0:
            return sums
        xp = namespace(field)
        inputs = xp.sum(field, axis=1, dtype=xp.float64) + xp.sum(self.bias, dtype=xp.float64)
        return sums + self.beta * self.off * inputs


class Machine(NamedTuple):
    """An RBM with its parameters, at one temperature."""

    visible: Layer
    hidden: Layer

    def prepared(self) -> "Machine":
        """The same machine, faster over many sweeps."""
        return Machine(self.visible.prepared(), self.hidden.prepared())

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
        """Minus ``beta`` times the free energy of each row, in float64."""
        own = self.visible.beta * _kernels.matmul(visible, self.visible.bias[:, None])[:, 0]
        return self.hidden.log_sum(self.hidden.field(visible)) + cast(own, namespace(own).float64)


def machine(params: dict[str, Array], off: float, beta: float = 1.0, first_row: int = 0) -> Machine:
    """Bind checked parameters."""
    weight = params["weight"]
    return Machine(
        Layer(weight, params["visible_bias"], off, beta, None, first_row),
        Layer(weight.T, params["hidden_bias"], off, beta, None, first_row),
    )


def independent_bias(x: Array, off: float) -> Array:
    """The NumPy biases of independent units that have the means of a data set."""
    xp, rows = namespace(x), x.shape[0]
    sums = sum(to_numpy(xp.sum(cast(c, xp.float32), axis=0)).astype(float) for c in chunks(x))
    # One more row of each state keeps the bias of a constant pixel finite.
    on = ((np.ravel(sums) - off * rows) / (1 - off) + 1) / (rows + 2)
    return np.log(on / (1 - on)) / (1 - off)
