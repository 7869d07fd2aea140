"""Layers for images of shape (H, W, C): convolution and pooling."""

import functools
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeAlias

import numpy as np

from .. import _checks, _kernels
from .._backend import Array, reshaped
from .._kernels import Axis, Window
from .._kinds import storable
from .._tree import Leaves
from ._layers import Fusing, Layer, Shape

Pair: TypeAlias = int | tuple[int, int]


def _pair(name: str, value: Any, minimum: int = 1) -> tuple[int, int]:
    values = value if isinstance(value, tuple | list) else (value, value)
    if len(values) != 2:
        raise ValueError(f"{name} must be an integer or a pair of them, not {value!r}")
    return _checks.count(name, values[0], minimum), _checks.count(name, values[1], minimum)


def _padding(value: Any) -> Any:
    if isinstance(value, str):
        return "same" if _checks.choice("padding", value, ("same", "valid")) == "same" else (0, 0)
    return _pair("padding", value, minimum=0)


def _axis(length: int, size: int, stride: int, padding: int | None) -> Axis:
    if padding is not None:
        return Axis(length, size, stride, padding, (length + 2 * padding - size) // stride + 1)
    positions = -(-length // stride)
    missing = max((positions - 1) * stride + size - length, 0)
    return Axis(length, size, stride, missing // 2, positions)


@functools.lru_cache(maxsize=256)
def _sliding(shape: Shape, size: Any, stride: Any, padding: Any) -> Window:
    paddings = (None, None) if padding == "same" else padding
    return Window(*map(_axis, shape[:2], size, stride, paddings))


def _positions(layer: "Conv | _Pooling", shape: Shape) -> Shape:
    if len(shape) != 3:
        raise ValueError(f"{layer} needs images of shape (height, width, channels), not {shape}")
    if min(positions := tuple(axis.positions for axis in layer._window(shape))) < 1:
        raise ValueError(f"{layer} does not fit in images of {shape[0]} x {shape[1]} pixels")
    return positions


class _Pooling(Layer):
    takes_max: ClassVar[bool]

    def _window(self, shape: Shape) -> Window:
        raise NotImplementedError

    def forward(self, params: Leaves, x: Array, key: int | None) -> tuple[Array, Any]:
        window = self._window(x.shape[1:])
        output, winners = _kernels.pool(x, window, self.takes_max)
        return output, (window, winners)

    def backward(
        self, params: Leaves, saved: Any, gradient: Array, wants_input: bool
    ) -> tuple[Array | None, Leaves]:
        return _kernels.unpool(reshaped(gradient, saved[0].output_shape(gradient)), *saved), {}


@dataclass(frozen=True)
class _Pool(_Pooling):
    size: Pair = 2
    stride: Pair | None = None
    padding: Pair | str = 0

    def __post_init__(self) -> None:
        size, padding = _pair("size", self.size), _padding(self.padding)
        if padding != "same" and (padding[0] >= size[0] or padding[1] >= size[1]):
            raise ValueError(f"padding {padding} must be smaller than the window, {size}")
        stride = size if self.stride is None else _pair("stride", self.stride)
        _checks.store(self, size=size, stride=stride, padding=padding)

    def _window(self, shape: Shape) -> Window:
        return _sliding(shape, self.size, self.stride, self.padding)

    def output_shape(self, shape: Shape) -> Shape:
        return *_positions(self, shape), shape[2]


@storable("max_pool")
@dataclass(frozen=True)
class MaxPool(_Pool):
    """The largest pixel in each window, for each channel of images (rows, H, W, C).

    If several pixels are equally large, the first one gets the gradient.

    Parameters
    ----------
    size : int, or a pair for height and width
    stride : int, pair or None
        The distance between windows. None is the same as ``size``.
    padding : "same", "valid", int or pair
        As for `Conv`, but the added pixels take no part in the maximum.
    """

    takes_max = True


@storable("average_pool")
@dataclass(frozen=True)
class AveragePool(_Pool):
    """The mean of each window, for each channel of images (rows, H, W, C).

    Parameters
    ----------
    size : int, or a pair for height and width
    stride : int, pair or None
        The distance between windows. None is the same as ``size``.
    padding : "same", "valid", int or pair
        As for `Conv`, but the added pixels take no part in the mean.
    """

    takes_max = False


class _GlobalPool(_Pooling):
    def _window(self, shape: Shape) -> Window:
        return _sliding(shape, shape[:2], (1, 1), (0, 0))

    def output_shape(self, shape: Shape) -> Shape:
        _positions(self, shape)
        return shape[2:]

    def forward(self, params: Leaves, x: Array, key: int | None) -> tuple[Array, Any]:
        output, saved = super().forward(params, x, key)
        return output[:, 0, 0, :], saved


@storable("global_max_pool")
@dataclass(frozen=True)
class GlobalMaxPool(_GlobalPool):
    """Each channel's largest pixel: from images (rows, H, W, C) to rows (rows, C)."""

    takes_max = True


@storable("global_average_pool")
@dataclass(frozen=True)
class GlobalAveragePool(_GlobalPool):
    """Each channel's mean: from images (rows, H, W, C) to rows (rows, C)."""

    takes_max = False


@storable("conv")
@dataclass(frozen=True)
class Conv(Fusing):
    """A convolution of images (rows, H, W, C), with ``weight`` of shape (channels, kh, kw, C).

    As in PyTorch, the filters are not flipped.

    Parameters
    ----------
    channels : int
        The number of filters.
    kernel_size, stride : int, or a pair for height and width
    padding : "same", "valid", int or pair
        The number of zeros added on each side. "valid" adds none. "same" adds enough for
        ``ceil(length / stride)`` positions; if that number is odd, the extra zero comes last.
    bias : bool
        Whether each filter has a ``bias``. A `BatchNorm` that follows would cancel it.
    frozen : bool
        Whether the filters and the bias are state, which training leaves as it is.
    start : {"random", "identity", "whitening"}
        With "identity", the first filters each copy one channel of the input. "whitening" is for a
        network's first layer: given data, the filters start as the principal components of its
        patches, scaled to a variance of 1, and each is followed by its negative.
    """

    channels: int
    kernel_size: Pair = 3
    stride: Pair = 1
    padding: Pair | str = "same"
    bias: bool = True
    frozen: bool = False
    start: str = "random"

    def __post_init__(self) -> None:
        _checks.store(
            self,
            channels=_checks.count("channels", self.channels),
            kernel_size=_pair("kernel_size", self.kernel_size),
            stride=_pair("stride", self.stride),
            padding=_padding(self.padding),
            bias=_checks.flag("bias", self.bias),
            frozen=_checks.flag("frozen", self.frozen),
            start=_checks.choice("start", self.start, ("random", "identity", "whitening")),
        )

    def _window(self, shape: Shape) -> Window:
        return _sliding(shape, self.kernel_size, self.stride, self.padding)

    def output_shape(self, shape: Shape) -> Shape:
        return *_positions(self, shape), self.channels

    def param_shapes(self, shape: Shape) -> dict[str, Shape]:
        size = _pair("kernel_size", self.kernel_size)
        bias = {"bias": (self.channels,)} if self.bias else {}
        return {} if self.frozen else {"weight": (self.channels, *size, shape[2]), **bias}

    def initial_params(self, shape: Shape, rng: np.random.Generator) -> Leaves:
        params = super().initial_params(shape, rng)
        if self.start == "identity" and params:
            weight = params["weight"][: shape[2]]
            height, width = weight.shape[1:3]
            weight[:] = 0
            weight[:, (height - 1) // 2, (width - 1) // 2] = np.eye(len(weight), shape[2])
        return params

    def initial_state(self, shape: Shape) -> Leaves:
        if not self.frozen:
            return {}
        return replace(self, frozen=False).initial_params(shape, np.random.default_rng(0))

    def _pass(
        self,
        params: Leaves,
        x: Array,
        key: int | None,
        activation: str | None = None,
        pooling: Window | None = None,
    ) -> tuple[Array, Any]:
        window = self._window(x.shape[1:])
        arguments = x, params["weight"], params.get("bias"), window, pooling, activation == "relu"
        output, winners = _kernels.convolve(*arguments)
        return output, (x, window, pooling, winners, output, activation)

    def backward(
        self, params: Leaves, saved: Any, gradient: Array, wants_input: bool
    ) -> tuple[Array | None, Leaves]:
        x, window, pooling, winners, output, activation = saved
        if activation:
            # A ReLU's output has the same slope as its input.
            gradient = _kernels.activation_backward(gradient, output, activation)[0]
        arguments = x, params["weight"], gradient, window, pooling, winners, wants_input
        for_input, weight, bias = _kernels.convolve_backward(*arguments)
        grads = {"weight": weight, "bias": bias} if self.bias else {"weight": weight}
        return for_input, {} if self.frozen else grads
