"""Layers in their places in a network, held to the shapes that they promise."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .. import _tree
from .._backend import Array, cast
from .._tree import Leaves
from ._image_layers import fused
from ._layers import Layer, Shape


class Stage(NamedTuple):
    """A layer and its shapes. A user's layer that slips is named here, not by a later kernel."""

    layer: Layer
    shapes: dict[str, Shape]  # of its parameters, by the layer's own names
    prefix: str
    input_shape: Shape
    output_shape: Shape

    def forward(self, params: Leaves, x: Array, key: int | None) -> tuple[Array, Any]:
        """`Layer.forward`, given all of the network's parameters."""
        result = self.layer.forward(self._own(params), x, key)
        if not is_pair(result):
            raise TypeError(f"{self._name}.forward must return (output, saved)")
        return self._rows("forward", result[0], x, self.output_shape), result[1]

    def backward(
        self, params: Leaves, saved: Any, gradient: Array, wants_input: bool
    ) -> tuple[Array | None, Leaves]:
        """`Layer.backward`, with the network's names for the parameters."""
        result = self.layer.backward(self._own(params), saved, gradient, wants_input)
        if not is_pair(result) or not isinstance(result[1], Mapping):
            raise TypeError(f"{self._name}.backward must return (gradient, grads), with a dict")
        for_input, own = result
        _tree.require_shapes(f"{self._name}'s gradients", own, self.shapes)
        grads = {self.prefix + name: cast(own[name], gradient.dtype) for name in own}
        if not wants_input:
            return None, grads
        return self._rows("backward", for_input, gradient, self.input_shape), grads

    @property
    def _name(self) -> str:
        return type(self.layer).__name__

    def _own(self, params: Leaves) -> Leaves:
        return {name: params[self.prefix + name] for name in self.shapes}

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
        stages.append(Stage(layer, layer.param_shapes(shape), f"{number}.", shape, output_shape))
        shape = output_shape
    return stages


def stages_of(layers: Sequence[Layer], input_shape: Shape) -> list[Stage]:
    """The stages that compute these layers fastest."""
    # First as given, so that an error names a layer that the user wrote.
    _placed(layers, input_shape)
    return _placed(fused(tuple(layers)), input_shape)
