"""Layers that take any shape: each has its forward pass beside its backward pass."""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

from .. import _checks, _kernels
from .._backend import Array, namespace, zeros_like
from .._kinds import storable
from .._tree import Leaves
from ._rows import reshaped
from ._shares import position

Shape: TypeAlias = tuple[int, ...]


class Layer:
    """One stage of a `Network`. Subclass it to add your own.

    Shapes are those of one row; arrays have the rows on their first axis.
    """

    def output_shape(self, shape: Shape) -> Shape:
        """The shape of the output, or a ValueError if the input does not suit."""
        return shape

    def param_shapes(self, shape: Shape) -> dict[str, Shape]:
        """The layer's parameters. Those with two or more axes start random, and the rest at 0."""
        return {}

    def forward(self, params: Leaves, x: Array, key: int | None) -> tuple[Array, Any]:
        """The output, and whatever `backward` needs. ``key`` is a seed in training, else None."""
        raise NotImplementedError

    def backward(
        self, params: Leaves, saved: Any, gradient: Array, wants_input: bool
    ) -> tuple[Array | None, Leaves]:
        """From the output's gradient, the input's (or None if unwanted) and the parameters'."""
        raise NotImplementedError


@storable("dense")
@dataclass(frozen=True)
class Dense(Layer):
    """``x @ weight.T + bias``, on the flattened input."""

    units: int

    def __post_init__(self) -> None:
        _checks.store(self, units=_checks.count("units", self.units))

    def output_shape(self, shape: Shape) -> Shape:
        """One entry for each unit."""
        return (self.units,)

    def param_shapes(self, shape: Shape) -> dict[str, Shape]:
        """``weight`` is (out, in)."""
        return {"weight": (self.units, math.prod(shape)), "bias": (self.units,)}

    def forward(self, params: Leaves, x: Array, key: int | None) -> tuple[Array, Any]:
        """See `Layer.forward`."""
        rows = x if x.ndim == 2 else namespace(x).reshape(x, (x.shape[0], -1))
        output = _kernels.matmul(rows, params["weight"].T, sparse="left")
        output += params["bias"]
        return output, (rows, x.shape)

    def backward(
        self, params: Leaves, saved: Any, gradient: Array, wants_input: bool
    ) -> tuple[Array | None, Leaves]:
        """See `Layer.backward`."""
        rows, shape = saved
        weight = _kernels.matmul(gradient.T, rows, sparse="right")
        grads = {"weight": weight, "bias": _kernels.column_sums(gradient)}
        if not wants_input:
            return None, grads
        return reshaped(_kernels.matmul(gradient, params["weight"], sparse="left"), shape), grads


class _Elementwise(Layer):
    """A layer without parameters whose derivative follows from its output."""

    def _value(self, x: Array) -> Array:
        raise NotImplementedError

    def _chain(self, output: Array, gradient: Array) -> Array:
        raise NotImplementedError

    def forward(self, params: Leaves, x: Array, key: int | None) -> tuple[Array, Any]:
        output = self._value(x)
        return output, output

    def backward(
        self, params: Leaves, saved: Any, gradient: Array, wants_input: bool
    ) -> tuple[Array | None, Leaves]:
        return self._chain(saved, gradient), {}


def _as_matrix(x: Array) -> Array:
    return namespace(x).reshape(x, (x.shape[0], -1))


def logistic(x: Array) -> Array:
    """``1 / (1 + exp(-x))``, with no overflow."""
    rows = _as_matrix(x)
    means = _kernels.activate(rows, zeros_like(x, rows.shape[1:]), gain=1.0, off=0.0)
    return namespace(x).reshape(means, x.shape)


@storable("relu")
@dataclass(frozen=True)
class ReLU(_Elementwise):
    """``max(x, 0)``."""

    def _value(self, x: Array) -> Array:
        return _kernels.gate(x, x)

    def _chain(self, output: Array, gradient: Array) -> Array:
        return _kernels.gate(gradient, output)


@storable("logistic")
@dataclass(frozen=True)
class Logistic(_Elementwise):
    """``1 / (1 + exp(-x))``."""

    def _value(self, x: Array) -> Array:
        return logistic(x)

    def _chain(self, output: Array, gradient: Array) -> Array:
        return _kernels.sigmoid_backward(gradient, output, 0.0)


@storable("tanh")
@dataclass(frozen=True)
class Tanh(_Elementwise):
    """``tanh(x)``."""

    def _value(self, x: Array) -> Array:
        return namespace(x).tanh(x)

    def _chain(self, output: Array, gradient: Array) -> Array:
        return _kernels.sigmoid_backward(gradient, output, -1.0)


@storable("dropout")
@dataclass(frozen=True)
class Dropout(Layer):
    """In training, zero each entry with probability ``rate`` and scale up the rest."""

    rate: float = 0.5

    def __post_init__(self) -> None:
        _checks.store(self, rate=_checks.number("dropout rate", self.rate, below=1))

    def forward(self, params: Leaves, x: Array, key: int | None) -> tuple[Array, Any]:
        """See `Layer.forward`."""
        if key is None or self.rate == 0:
            return x, 1.0
        field = zeros_like(x, (x.shape[0], math.prod(x.shape[1:])))
        log_odds = field[0, :] + math.log((1 - self.rate) / self.rate)
        kept = _kernels.activate(field, log_odds, 1.0, 0.0, *position(key))
        mask = namespace(x).reshape(kept, x.shape)
        mask /= 1 - self.rate
        return x * mask, mask

    def backward(
        self, params: Leaves, saved: Any, gradient: Array, wants_input: bool
    ) -> tuple[Array | None, Leaves]:
        """See `Layer.backward`."""
        return gradient * saved, {}


ACTIVATIONS = {"relu": ReLU, "logistic": Logistic, "tanh": Tanh}
