"""What a layer is, and the layers that take rows of any shape."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from .. import _checks, _kernels
from .._backend import Array, is_sparse, namespace, reshaped, zeros_like
from .._kinds import storable
from .._tree import Leaves
from ._shares import position

Shape: TypeAlias = tuple[int, ...]


class Layer:
    """One stage of a `Network`. Subclass it to add your own.

    A layer needs `forward` and `backward`. The other methods have defaults that suit a layer which
    keeps the shape and has neither parameters nor state. A ``shape`` is that of one row, and every
    array has its rows on the first axis.
    """

    def output_shape(self, shape: Shape) -> Shape:
        """The shape of one row of the output. Raises ValueError if the input does not suit.

        Parameters
        ----------
        shape : tuple of ints
            The shape of one row of the input.
        """
        return shape

    def param_shapes(self, shape: Shape) -> dict[str, Shape]:
        """The name and shape of each parameter that the optimizer trains.

        Parameters
        ----------
        shape : tuple of ints
            The shape of one row of the input.
        """
        return {}

    def initial_params(self, shape: Shape, rng: np.random.Generator) -> Leaves:
        """NumPy arrays from which to train, one for each entry of `param_shapes`.

        By default an array of shape (out, ...) with two or more axes is drawn from a normal
        distribution of variance ``1 / inputs``, and any other array is zero.

        Parameters
        ----------
        shape : tuple of ints
            The shape of one row of the input, whose entries can be taken to have a size near 1.
        rng : numpy.random.Generator
        """
        return {
            name: 1 / math.sqrt(math.prod(size[1:])) * rng.standard_normal(size, np.float32)
            if len(size) > 1
            else np.zeros(size, np.float32)
            for name, size in self.param_shapes(shape).items()
        }

    def initial_state(self, shape: Shape) -> Leaves:
        """NumPy arrays that the layer keeps but the optimizer does not train, by name.

        Running statistics are an example. The arrays are stored among the parameters, so `forward`
        finds them in ``params``, and only `next_state` changes them.

        Parameters
        ----------
        shape : tuple of ints
            The shape of one row of the input.
        """
        return {}

    def forward(self, params: Leaves, x: Array, key: int | None) -> tuple[Array, Any]:
        """Compute the output. Do not write to the arguments.

        Parameters
        ----------
        params : dict of arrays
            The layer's own parameters and state.
        x : array of shape (rows, *shape)
        key : int or None
            A seed for random numbers in training, and None in prediction.

        Returns
        -------
        output : array of shape (rows, *output_shape)
        saved : object
            Whatever `backward` and `next_state` need.
        """
        raise NotImplementedError

    def backward(
        self, params: Leaves, saved: Any, gradient: Array, wants_input: bool
    ) -> tuple[Array | None, Leaves]:
        """Pass the loss's gradient back through the layer. Do not write to the arguments.

        Parameters
        ----------
        params : dict of arrays
            As given to `forward`.
        saved : object
            As returned by `forward`.
        gradient : array of shape (rows, *output_shape)
            The gradient with respect to the output.
        wants_input : bool
            False if nothing needs the gradient with respect to the input.

        Returns
        -------
        gradient : array of shape (rows, *shape)
            With respect to the input. It may be None if ``wants_input`` is false.
        grads : dict of arrays
            One for each entry of `param_shapes`.
        """
        raise NotImplementedError

    def next_state(self, params: Leaves, saved: Any) -> Leaves:
        """The entries of the state that a training step changes, with their new values.

        Parameters
        ----------
        params : dict of arrays
            As given to `forward`, so with the state from before the step.
        saved : object
            As returned by `forward`.
        """
        return {}


class Fusing(Layer):
    """A layer whose ``_pass`` is its forward pass, with keywords for the work of later layers."""

    _pass: Callable[..., tuple[Array, Any]]

    def forward(self, params: Leaves, x: Array, key: int | None) -> tuple[Array, Any]:
        return self._pass(params, x, key)


@storable("dense")
@dataclass(frozen=True)
class Dense(Fusing):
    """``x @ weight.T + bias`` on flattened rows, with ``weight`` of shape (units, inputs).

    Parameters
    ----------
    units : int
        The number of outputs.
    """

    units: int

    def __post_init__(self) -> None:
        _checks.store(self, units=_checks.count("units", self.units))

    def output_shape(self, shape: Shape) -> Shape:
        return (self.units,)

    def param_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"weight": (self.units, math.prod(shape)), "bias": (self.units,)}

    def _pass(
        self, params: Leaves, x: Array, key: int | None, activation: str | None = None
    ) -> tuple[Array, Any]:
        rows = x if x.ndim == 2 else reshaped(x, (x.shape[0], -1))
        output, sums = _kernels.dense(rows, params["weight"], params["bias"], activation)
        return output, (rows, x.shape, sums, activation)

    def backward(
        self, params: Leaves, saved: Any, gradient: Array, wants_input: bool
    ) -> tuple[Array | None, Leaves]:
        rows, shape, sums, name = saved
        if name:
            gradient, bias, _ = _kernels.activation_backward(gradient, sums, name, params["bias"])
        else:
            bias = _kernels.column_sums(gradient)
        if is_sparse(rows):
            weight = _kernels.contiguous((rows.T @ gradient).T)
        else:
            weight = _kernels.matmul(gradient.T, rows, "right")
        for_rows = _kernels.matmul(gradient, params["weight"], "left") if wants_input else None
        return reshaped(for_rows, shape), {"weight": weight, "bias": bias}


class Activation(Layer):
    """A function of each entry, which the kernels know by its name."""

    name: ClassVar[str]

    def forward(self, params: Leaves, x: Array, key: int | None) -> tuple[Array, Any]:
        return _kernels.activation(x, self.name), x

    def backward(
        self, params: Leaves, saved: Any, gradient: Array, wants_input: bool
    ) -> tuple[Array | None, Leaves]:
        return _kernels.activation_backward(gradient, saved, self.name)[0], {}


@storable("relu")
@dataclass(frozen=True)
class ReLU(Activation):
    """``max(x, 0)``."""

    name = "relu"


@storable("logistic")
@dataclass(frozen=True)
class Logistic(Activation):
    """``1 / (1 + exp(-x))``."""

    name = "logistic"


@storable("tanh")
@dataclass(frozen=True)
class Tanh(Activation):
    """``tanh(x)``."""

    name = "tanh"


@storable("gelu")
@dataclass(frozen=True)
class GELU(Activation):
    """``x * Φ(x)``, where ``Φ`` is the standard normal distribution function."""

    name = "gelu"


@storable("silu")
@dataclass(frozen=True)
class SiLU(Activation):
    """``x / (1 + exp(-x))``."""

    name = "silu"


@storable("dropout")
@dataclass(frozen=True)
class Dropout(Layer):
    """In training, set entries to zero at random, and scale up the rest to keep the mean.

    Parameters
    ----------
    rate : float in [0, 1)
        The probability that an entry is set to zero.
    """

    rate: float = 0.5

    def __post_init__(self) -> None:
        _checks.store(self, rate=_checks.number("dropout rate", self.rate, below=1))

    def forward(self, params: Leaves, x: Array, key: int | None) -> tuple[Array, Any]:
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
        return gradient * saved, {}


ACTIVATIONS = {kind.name: kind for kind in (ReLU, Logistic, Tanh, GELU, SiLU)}
