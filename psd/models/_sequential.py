"""Layers applied in turn: the one forward loop and the one backpropagation loop."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _checks, _kernels, _tree
from .._backend import Array, cast
from .._kinds import storable
from .._tree import Leaves
from ._image_layers import fused
from ._layers import Dropout, Layer, Shape
from ._shares import layer_key


class Stage:
    """A layer at its place in a sequence, where ``prefix`` comes before the names of its arrays."""

    def __init__(self, layer: Layer, input_shape: Shape, prefix: str) -> None:
        self.layer, self.input_shape, self.prefix = layer, input_shape, prefix
        self.output_shape = tuple(layer.output_shape(input_shape))
        self.shapes = layer.param_shapes(input_shape)
        self.state = self._checked("initial_state", layer.initial_state(input_shape))
        if both := sorted(self.shapes.keys() & self.state.keys()):
            raise ValueError(f"{self.name} has {both} both as parameters and as state")
        self.full_names = {name: prefix + name for name in (*self.shapes, *self.state)}
        self.is_random = isinstance(layer, Dropout | Sequential)

    @property
    def name(self) -> str:
        return type(self.layer).__name__

    def own(self, params: Leaves) -> Leaves:
        """The layer's arrays, under its own names for them."""
        return {name: params[full_name] for name, full_name in self.full_names.items()}

    def initial_params(self, rng: np.random.Generator) -> Leaves:
        params = self.layer.initial_params(self.input_shape, rng)
        return self._checked("initial_params", params, self.shapes)

    def next_state(self, own: Leaves, saved: Any) -> Leaves:
        """All of the state after a step, with the entries that stay as they were."""
        old = {name: own[name] for name in self.state}
        new = old | self._checked("next_state", self.layer.next_state(own, saved))
        self._checked("next_state", new, {name: array.shape for name, array in old.items()})
        return {name: cast(array, old[name].dtype) for name, array in new.items()}

    def forward(self, own: Leaves, x: Array, key: int | None) -> tuple[Array, Any]:
        return self.layer.forward(own, x, key)

    def backward(
        self, own: Leaves, saved: Any, gradient: Array, wants_input: bool
    ) -> tuple[Array | None, Leaves]:
        return self.layer.backward(own, saved, gradient, wants_input)

    def _checked(self, method: str, arrays: Any, shapes: dict[str, Shape] | None = None) -> Leaves:
        """What a method returned, as float arrays of the promised names and shapes."""
        where = f"{self.name}.{method}(...)"
        if not isinstance(arrays, Mapping):
            raise TypeError(f"{where} must give a dict of arrays, not {type(arrays).__name__}")
        arrays = _tree.as_floats(where, dict(arrays))
        if shapes is not None:
            _tree.require_shapes(where, arrays, shapes)
        return arrays


class _UsersStage(Stage):
    """Checks each pass of a user's layer, so that a mistake is named here and not by a kernel."""

    def __init__(self, layer: Layer, input_shape: Shape, prefix: str) -> None:
        super().__init__(layer, input_shape, prefix)
        self.is_random = True

    def forward(self, own: Leaves, x: Array, key: int | None) -> tuple[Array, Any]:
        result = super().forward(own, x, key)
        if not is_pair(result):
            raise TypeError(f"{self.name}.forward must return (output, saved)")
        return self._rows("forward", result[0], x, self.output_shape), result[1]

    def backward(
        self, own: Leaves, saved: Any, gradient: Array, wants_input: bool
    ) -> tuple[Array | None, Leaves]:
        result = super().backward(own, saved, gradient, wants_input)
        if not is_pair(result):
            raise TypeError(f"{self.name}.backward must return (gradient, grads), with a dict")
        grads = self._checked("backward", result[1], self.shapes)
        grads = {name: cast(array, gradient.dtype) for name, array in grads.items()}
        if not wants_input:
            return None, grads
        return self._rows("backward", result[0], gradient, self.input_shape), grads

    def _rows(self, method: str, result: Array, given: Array, row_shape: Shape) -> Array:
        shape, wanted = getattr(result, "shape", None), (given.shape[0], *row_shape)
        if shape != wanted:
            raise ValueError(
                f"{self.name}.{method} returned shape {shape}, but should return {wanted}; "
                "a layer that changes the shape says so in output_shape"
            )
        return cast(result, given.dtype)


def is_pair(result: Any) -> bool:
    """Whether a user's function returned two things. An array of two rows would unpack too."""
    return isinstance(result, tuple | list) and len(result) == 2


def without_caches(instance: Any) -> dict[str, Any]:
    """The attributes to pickle. Cached ones would tie the pickle to this release's internals."""
    return {
        name: value
        for name, value in vars(instance).items()
        if not isinstance(getattr(type(instance), name, None), functools.cached_property)
    }


def _placed(layers: Sequence[Layer], shape: Shape) -> list[Stage]:
    stages: list[Stage] = []
    for layer in layers:
        kind = Stage if type(layer).__module__.startswith(f"{__package__}.") else _UsersStage
        stages.append(kind(layer, shape, f"{sum(bool(s.full_names) for s in stages)}."))
        shape = stages[-1].output_shape
    return stages


@storable("sequential")
@dataclass(frozen=True)
class Sequential(Layer):
    """Layers applied in turn, as one layer.

    The layers that have parameters or state are numbered from 0, and the number comes before each
    name: ``"0.weight"``, or ``"2.0.weight"`` for a sequence inside another.

    Parameters
    ----------
    layers : sequence of Layer

    Examples
    --------
    >>> from psd.models import Dense, Network, Sequential, Tanh
    >>> list(Network(4, [Sequential([Dense(8), Tanh(), Dense(4)]), Dense(2)]).param_shapes())
    ['0.0.weight', '0.0.bias', '0.1.weight', '0.1.bias', '1.weight', '1.bias']
    """

    layers: Sequence[Layer]

    __getstate__ = without_caches

    def __post_init__(self) -> None:
        layers = self.layers
        if not isinstance(layers, Sequence) or not all(isinstance(x, Layer) for x in layers):
            raise TypeError(f"layers must be a list of Layer instances, not {layers!r}")
        _checks.store(self, layers=tuple(layers))

    @functools.cached_property
    def _stages_by_shape(self) -> dict[Shape, list[Stage]]:
        return {}

    def _stages(self, shape: Shape) -> list[Stage]:
        if (stages := self._stages_by_shape.get(shape)) is None:
            # First as given, so that an error names a layer that the user wrote.
            _placed(self.layers, shape)
            stages = self._stages_by_shape[shape] = _placed(fused(self.layers), shape)
        return stages

    def _flat_stages(self, shape: Shape, prefix: str = "") -> Iterator[tuple[str, Stage]]:
        """The innermost stages in order, each with all that comes before its arrays' names."""
        for stage in self._stages(shape):
            if isinstance(stage.layer, Sequential):
                yield from stage.layer._flat_stages(stage.input_shape, prefix + stage.prefix)
            else:
                yield prefix + stage.prefix, stage

    def output_shape(self, shape: Shape) -> Shape:
        return self._stages(shape)[-1].output_shape if self.layers else shape

    def param_shapes(self, shape: Shape) -> dict[str, Shape]:
        return _joined((stage, stage.shapes) for stage in self._stages(shape))

    def initial_params(self, shape: Shape, rng: np.random.Generator) -> Leaves:
        return _joined((stage, stage.initial_params(rng)) for stage in self._stages(shape))

    def initial_state(self, shape: Shape) -> Leaves:
        return _joined((stage, stage.state) for stage in self._stages(shape))

    def forward(self, params: Leaves, x: Array, key: int | None) -> tuple[Array, Any]:
        passes = []
        for number, stage in enumerate(self._stages(x.shape[1:])):
            own = stage.own(params)
            own_key = layer_key(key, number) if stage.is_random and key is not None else key
            x, saved = stage.forward(own, x, own_key)
            passes.append((stage, own, saved))
        return x, passes

    def backward(
        self, params: Leaves, saved: Any, gradient: Array, wants_input: bool
    ) -> tuple[Array | None, Leaves]:
        first = 0
        # Unless the input's gradient is wanted, there is no work before the first trained layer.
        while not wants_input and first < len(saved) and not saved[first][0].shapes:
            first += 1
        grads = {}
        for number in reversed(range(first, len(saved))):
            stage, own, kept = saved[number]
            gradient, found = stage.backward(own, kept, gradient, wants_input or number > first)
            for name in found:
                grads[stage.full_names[name]] = found[name]
        return gradient if wants_input else None, grads

    def next_state(self, params: Leaves, saved: Any) -> Leaves:
        stateful = ((stage, own, kept) for stage, own, kept in saved if stage.state)
        return _joined((stage, stage.next_state(own, kept)) for stage, own, kept in stateful)


@storable("residual")
@dataclass(frozen=True)
class Residual(Sequential):
    """``x`` plus the output of some layers, which must keep its shape.

    Parameters
    ----------
    layers : sequence of Layer
        Their parameters are named as in `Sequential`.

    Examples
    --------
    >>> from psd.models import GELU, Dense, LayerNorm, Network, Residual
    >>> block = Residual([LayerNorm(), Dense(64), GELU(), Dense(16)])
    >>> net = Network(4, [Dense(16), block, block, Dense(2)])
    >>> net.param_shapes()["2.1.weight"]
    (64, 16)
    """

    def output_shape(self, shape: Shape) -> Shape:
        if (inner := super().output_shape(shape)) != shape:
            raise ValueError(f"a Residual's layers must keep the shape {shape}, but give {inner}")
        return shape

    def forward(self, params: Leaves, x: Array, key: int | None) -> tuple[Array, Any]:
        output, saved = super().forward(params, x, key)
        return _kernels.mix(1.0, x, 1.0, output), saved

    def backward(
        self, params: Leaves, saved: Any, gradient: Array, wants_input: bool
    ) -> tuple[Array | None, Leaves]:
        inner, grads = super().backward(params, saved, gradient, wants_input)
        return _kernels.mix(1.0, gradient, 1.0, inner) if wants_input else None, grads


def _joined(parts: Iterator[tuple[Stage, Mapping[str, Any]]]) -> dict[str, Any]:
    """The stages' dicts as one, under the sequence's names."""
    return {stage.full_names[name]: value for stage, own in parts for name, value in own.items()}
