"""Ready lists of layers."""

from collections.abc import Sequence

import numpy as np

from .. import _checks
from ._image_layers import Conv, MaxPool, Pair
from ._layers import ACTIVATIONS, Dense, Dropout, Layer
from ._network import Network, Penalty


def _sizes(name: str, sizes: Sequence[int], least: int) -> list[int]:
    if not np.iterable(sizes) or len(sizes) < least:
        raise ValueError(f"{name} must be a list of at least {least} sizes, not {sizes!r}")
    return [_checks.count(name, size) for size in sizes]


def _activation(name: str) -> Layer:
    return ACTIVATIONS[_checks.choice("activation", name, ACTIVATIONS)]()


def _dense_layers(sizes: list[int], activation: str, dropout: float) -> list[Layer]:
    after = [_activation(activation), *([Dropout(dropout)] if Dropout(dropout).rate else [])]
    return [layer for size in sizes[:-1] for layer in (Dense(size), *after)] + [Dense(sizes[-1])]


class MLP(Network):
    """A multilayer perceptron. With no hidden layer it is a linear model.

    Parameters
    ----------
    sizes : list of ints
        The number of inputs, of units in each hidden layer, and of outputs.
    activation : {"relu", "logistic", "tanh"}
    loss, penalty
        As for `Network`.
    dropout : float in [0, 1)
        The rate of `Dropout` after each hidden layer.

    Examples
    --------
    >>> x, y = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), np.array([0, 1, 1, 0])
    >>> net = psd.models.MLP([2, 16, 2])
    >>> net.predict(psd.fit(net, x, y, steps=200).params, x)
    array([0, 1, 1, 0])
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str = "relu",
        loss: str = "cross_entropy",
        *,
        dropout: float = 0.0,
        penalty: Penalty = 0.0,
    ) -> None:
        inputs, *rest = _sizes("sizes", sizes, least=2)
        super().__init__(inputs, _dense_layers(rest, activation, dropout), loss, penalty)


class CNN(Network):
    """Blocks of "same" convolution, 2 x 2 max pooling and activation, then dense layers.

    Parameters
    ----------
    input_shape : (height, width, channels)
    channels : list of ints
        The number of filters in each block. A block halves the height and width, rounding down.
    dense : list of ints
        The number of units in each hidden dense layer, and then the number of outputs.
    kernel_size : int, or a pair for height and width
    activation, loss, dropout, penalty
        As for `MLP`.

    Examples
    --------
    >>> net = psd.models.CNN((8, 8, 1), channels=[4], dense=[10], kernel_size=3)
    >>> net.apply(net.init(rng=0), np.ones((5, 8, 8, 1))).shape
    (5, 10)
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        channels: Sequence[int],
        dense: Sequence[int],
        kernel_size: Pair = 5,
        activation: str = "relu",
        loss: str = "cross_entropy",
        *,
        dropout: float = 0.0,
        penalty: Penalty = 0.0,
    ) -> None:
        blocks = [
            layer
            for count in _sizes("channels", channels, least=1)
            for layer in (Conv(count, kernel_size), MaxPool(2), _activation(activation))
        ]
        head = _dense_layers(_sizes("dense", dense, least=1), activation, dropout)
        super().__init__(input_shape, blocks + head, loss, penalty)
