"""Ready lists of layers."""

from collections.abc import Sequence

import numpy as np

from .. import _checks
from ._image_layers import Conv, GlobalMaxPool, MaxPool, Pair
from ._layers import ACTIVATIONS, GELU, Dense, Dropout, Layer
from ._losses import LossFunction, Penalty
from ._network import Network
from ._normalization import BatchNorm
from ._sequential import Residual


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
    activation : {"relu", "logistic", "tanh", "gelu", "silu"}
    loss, penalty, label_smoothing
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
        loss: str | LossFunction = "cross_entropy",
        *,
        dropout: float = 0.0,
        penalty: Penalty = 0.0,
        label_smoothing: float = 0.0,
    ) -> None:
        inputs, *rest = _sizes("sizes", sizes, least=2)
        super().__init__(
            inputs, _dense_layers(rest, activation, dropout), loss, penalty, label_smoothing
        )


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
    activation, loss, dropout, penalty, label_smoothing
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
        loss: str | LossFunction = "cross_entropy",
        *,
        dropout: float = 0.0,
        penalty: Penalty = 0.0,
        label_smoothing: float = 0.0,
    ) -> None:
        blocks = [
            layer
            for count in _sizes("channels", channels, least=1)
            for layer in (Conv(count, kernel_size), MaxPool(2), _activation(activation))
        ]
        head = _dense_layers(_sizes("dense", dense, least=1), activation, dropout)
        super().__init__(input_shape, blocks + head, loss, penalty, label_smoothing)


class ResNet(Network):
    """A small residual network for images, after Jordan's CIFAR-10 speedrun.

    Frozen 2 x 2 filters whiten the images. Each block is a 3 x 3 convolution with 2 x 2 max
    pooling, then another without; in the last block, that one is a residual pair. Batch
    normalisation and GELU follow each. Global max pooling and a dense layer give the outputs.

    Parameters
    ----------
    input_shape : (height, width, channels)
    channels : list of ints
        The number of filters in each block. A block halves the height and width, rounding up.
    classes : int
        The number of outputs.
    loss, penalty
        As for `Network`.
    label_smoothing : float in [0, 1), or None
        As for `Network`. The default is 0.2 under the cross-entropy, and else 0.

    Examples
    --------
    >>> net = psd.models.ResNet((8, 8, 1), channels=[8, 16], classes=10)
    >>> net.apply(net.init(rng=0), np.ones((5, 8, 8, 1))).shape
    (5, 10)
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        channels: Sequence[int],
        classes: int,
        loss: str | LossFunction = "cross_entropy",
        *,
        penalty: Penalty = 0.0,
        label_smoothing: float | None = None,
    ) -> None:
        if len(shape := _sizes("input_shape", input_shape, least=3)) > 3:
            raise ValueError(f"input_shape must be (height, width, channels), not {input_shape}")
        *sides, colours = shape
        patch = min(sides[0], 2), min(sides[1], 2)
        # Each colour's mean over a patch, and the five strongest edges. The rest is mostly noise.
        axes = min(patch[0] * patch[1] * colours, colours + 5)
        layers = [Conv(2 * axes, patch, padding="valid", frozen=True, start="whitening"), GELU()]
        sides = [side - size + 1 for side, size in zip(sides, patch, strict=True)]
        after = [BatchNorm(scale=False), GELU()]
        for number, count in enumerate(channels := _sizes("channels", channels, least=1), 1):
            # Pooling drops an odd side's last pixel, so more padding moves that off the image.
            padding = 1 + sides[0] % 2, 1 + sides[1] % 2
            sides = [(side + 1) // 2 for side in sides]
            layers += [
                Conv(count, padding=padding, bias=False, start="identity"),
                MaxPool(2),
                *after,
            ]
            # Depth is cheapest where the images are smallest.
            if number == len(channels):
                layers += [Residual([Conv(count, bias=False), *after] * 2)]
            else:
                layers += [Conv(count, bias=False, start="identity"), *after]
        layers += [GlobalMaxPool(), Dense(_checks.count("classes", classes))]
        if label_smoothing is None:
            label_smoothing = 0.2 if loss == "cross_entropy" else 0.0
        super().__init__(shape, layers, loss, penalty, label_smoothing)
