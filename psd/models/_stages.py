"""Layers in their places in a network, held to the shapes that they promise."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .. import _tree
from .._backend import Array, cast
from .._tree import Leaves
from ._image_layers import fused
from ._layers import Dropout, Layer, Shape


@dataclass(frozen=True)
class Stage:
    """A layer, its shapes, and the network's names for its parameters."""

    layer: Layer
    shapes: dict[str, Shape]  # of its parameters, by the layer's own names
    prefix: str
    input_shape: Shape
    output_shape: Shape
    draws: bool = True  # whether it may use its key

    def own(self, params: Leaves) -> Leaves:
        """The layer's parameters, out of all of the network's."""
        return {name: params[self.prefix + name] for name in self.shapes}

    def forward(self, own: Leaves, x: Array, key: int | None) -> tuple[Array, Any]:
        """`Layer.forward`."""
        return self.layer.forward(own, x, key)

    def backward(
        self, own: Leaves, saved: Any, gradient: Array, wants_input: bool
    ) -> tuple[Array | None, Leaves]:
        """`Layer.backward`."""
        return self.layer.backward(own, saved, gradient, wants_input)


class _CheckedStage(Stage):
    """For a user's layer, so that a slip is named here and not by a later kernel."""

    def forward(self, own: Leaves, x: Array, key: int | None) -> tuple[Array, Any]:
        result = super().forward(own, x, key)
        if not is_pair(result):
            raise TypeError(f"{self._name}.forward must return (output, saved)")
        return self._rows("forward", result[0], x, self.output_shape), result[1]

    def backward(
        self, own: Leaves, saved: Any, gradient: Array, wants_input: bool
    ) -> tuple[Array | None, Leaves]:
        result = super().backward(own, saved, gradient, wants_input)
        if not is_pair(result) or not isinstance(result[1], Mapping):
            raise TypeError(f"{self._name}.backward must return (gradient, grads), with a dict")
        _tree.require_shapes(f"{self._name}'s gradients", result[1], self.shapes)
        grads = {name: cast(array, gradient.dtype) for name, array in result[1].items()}
        if not wants_input:
            return None, grads
        return self._rows("backward", result[0], gradient, self.input_shape), grads

    @property
    def _name(self) -> str:
        return type(self.layer).__name__

    def _rows(self, method: str, result: Array, given: Array, row_shape: Shape) -> Array:
        shape, wanted = getattr(result, "shape", None), (given.shape[0], *row_shape)
        if shape != wanted:
            raise ValueError(
                f"{self._name}.{method} returned shape {shape}, but should return {wanted}; "
                "a layer that changes the shape says so in output_shape"
            )
        return cast(result, given.dtype)


def is_pair(result: Any) -> bool:
    """Whether a user's function returned two things. An array of two rows would unpack too."""
    return isinstance(result, tuple | list) and len(result) == 2


def _placed(layers: Sequence[Layer], shape: Shape) -> list[Stage]:
    stages: list[Stage] = []
    for layer in layers:
        output_shape, number = tuple(layer.output_shape(shape)), sum(bool(s.shapes) for s in stages)
        kind = Stage if type(layer).__module__.startswith(f"{__package__}.") else _CheckedStage
        shapes, draws = layer.param_shapes(shape), kind is not Stage or type(layer) is Dropout
        stages.append(kind(layer, shapes, f"{number}.", shape, output_shape, draws))
        shape = output_shape
    return stages


def stages_of(layers: Sequence[Layer], input_shape: Shape) -> list[Stage]:
    """The stages that compute these layers fastest."""
    # First as given, so that an error names a layer that the user wrote.
    _placed(layers, input_shape)
    return _placed(fused(tuple(layers)), input_shape)
