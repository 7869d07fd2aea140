"""Layers applied in turn: the one forward loop and the one backpropagation loop."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _checks, _tree
from .._backend import Array, cast
from .._kinds import storable
from .._tree import Leaves
from ._image_layers import Conv, MaxPool
from ._layers import ACTIVATIONS, Dense, Dropout, Layer, ReLU, Shape
from ._normalization import BatchNorm, LayerNorm
from ._shares import layer_key


class Stage:
    """A layer at its place in a sequence, where ``prefix`` comes before the names of its arrays.

    Attributes
    ----------
    fused : dict
        Keywords by which ``forward`` also does the work of the layers that follow this one.
    is_absorbed : bool
        Whether an earlier layer does this one's work.
    """

    def __init__(self, layer: Layer, input_shape: Shape, prefix: str) -> None:
        self.layer, self.input_shape, self.prefix = layer, input_shape, prefix
        is_ours = type(layer).__module__.startswith(f"{__package__}.")
        self.methods: Any = layer if is_ours else _Checked(layer, input_shape)
        self.output_shape = tuple(layer.output_shape(input_shape))
        self.shapes = layer.param_shapes(input_shape)
        self.state = self.methods.initial_state(input_shape)
        self.full_names = {name: prefix + name for name in (*self.shapes, *self.state)}
        self.is_random = not is_ours or isinstance(layer, Dropout | Sequential)
        self.fused: dict[str, Any] = {}
        self.forward, self.is_absorbed = self.methods.forward, False

    def absorb(self, follower: "Stage") -> None:
        """Take on the work of the next stage, if the kernels can do both in one pass."""
        kind, layer, keywords = type(self.layer), follower.layer, {}
        takes_any = kind in (Dense, BatchNorm, LayerNorm) and type(layer) in ACTIVATIONS.values()
        if takes_any or (kind is Conv and type(layer) is ReLU):
            keywords["activation"] = layer.name  # type: ignore[attr-defined]
        # A ReLU keeps order, so it may as well follow the pooling. Windows that overlap would each
        # filter their shared pixels again.
        elif kind is Conv and type(layer) is MaxPool and layer.size == layer.stride:
            keywords["pooling"] = layer._window(follower.input_shape)
        if keywords.keys() - self.fused.keys():
            self.fused |= keywords
            self.forward = functools.partial(self.methods._pass, **self.fused)
            follower.is_absorbed = True


class _Checked:
    """A user's layer, with each result checked, so that no mistake reaches a kernel unnamed."""

    def __init__(self, layer: Layer, shape: Shape) -> None:
        self.layer, self.name, self.shapes = layer, type(layer).__name__, layer.param_shapes(shape)
        self.input_shape, self.output_shape = shape, tuple(layer.output_shape(shape))

    def initial_params(self, shape: Shape, rng: np.random.Generator) -> Leaves:
        return self._arrays("initial_params", self.layer.initial_params(shape, rng), self.shapes)

    def initial_state(self, shape: Shape) -> Leaves:
        state = self._arrays("initial_state", self.layer.initial_state(shape))
        if both := sorted(self.shapes.keys() & state.keys()):
            raise ValueError(f"{self.name} has {both} both as parameters and as state")
        return state

    def forward(self, params: Leaves, x: Array, key: int | None) -> tuple[Array, Any]:
        if not is_pair(result := self.layer.forward(params, x, key)):
            raise TypeError(f"{self.name}.forward must return (output, saved)")
        return self._rows("forward", result[0], x, self.output_shape), result[1]

    def backward(
        self, params: Leaves, saved: Any, gradient: Array, wants_input: bool
    ) -> tuple[Array | None, Leaves]:
        if not is_pair(result := self.layer.backward(params, saved, gradient, wants_input)):
            raise TypeError(f"{self.name}.backward must return (gradient, grads), with a dict")
        grads = self._arrays("backward", result[1], self.shapes)
        grads = {name: cast(array, gradient.dtype) for name, array in grads.items()}
        if not wants_input:
            return None, grads
        return self._rows("backward", result[0], gradient, self.input_shape), grads

    def next_state(self, params: Leaves, saved: Any) -> Leaves:
        old = {name: array for name, array in params.items() if name not in self.shapes}
        new = old | self._arrays("next_state", self.layer.next_state(params, saved))
        self._arrays("next_state", new, {name: array.shape for name, array in old.items()})
        return {name: cast(array, old[name].dtype) for name, array in new.items()}

    def _arrays(self, method: str, arrays: Any, shapes: dict[str, Shape] | None = None) -> Leaves:
        """What a method returned, as float arrays of the promised names and shapes."""
        where = f"{self.name}.{method}(...)"
        if not isinstance(arrays, Mapping):
            raise TypeError(f"{where} must give a dict of arrays, not {type(arrays).__name__}")
        arrays = _tree.as_floats(where, dict(arrays))
        if shapes is not None:
            _tree.require_shapes(where, arrays, shapes)
        return arrays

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
        stage = Stage(layer, shape, f"{sum(bool(s.full_names) for s in stages)}.")
        if working := [earlier for earlier in stages if not earlier.is_absorbed]:
            working[-1].absorb(stage)
        stages.append(stage)
        shape = stage.output_shape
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
            stages = self._stages_by_shape[shape] = _placed(self.layers, shape)
        return stages

    def output_shape(self, shape: Shape) -> Shape:
        return self._stages(shape)[-1].output_shape if self.layers else shape

    def param_shapes(self, shape: Shape) -> dict[str, Shape]:
        return _joined((stage, stage.shapes) for stage in self._stages(shape))

    def initial_params(self, shape: Shape, rng: np.random.Generator) -> Leaves:
        return _joined(
            (s, s.methods.initial_params(s.input_shape, rng)) for s in self._stages(shape)
        )

    def initial_state(self, shape: Shape) -> Leaves:
        return _joined((stage, stage.state) for stage in self._stages(shape))

    def forward(self, params: Leaves, x: Array, key: int | None) -> tuple[Array, Any]:
        passes = []
        for number, stage in enumerate(self._stages(x.shape[1:])):
            if not stage.is_absorbed:
                own = {name: params[full_name] for name, full_name in stage.full_names.items()}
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
            is_wanted = wants_input or number > first
            gradient, found = stage.methods.backward(own, kept, gradient, is_wanted)
            for name in found:
                grads[stage.full_names[name]] = found[name]
        return gradient if wants_input else None, grads

    def next_state(self, params: Leaves, saved: Any) -> Leaves:
        return _joined((s, s.methods.next_state(own, kept)) for s, own, kept in saved if s.state)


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
        return x + output, saved

    def backward(
        self, params: Leaves, saved: Any, gradient: Array, wants_input: bool
    ) -> tuple[Array | None, Leaves]:
        inner, grads = super().backward(params, saved, gradient, wants_input)
        return gradient + inner if wants_input else None, grads


def _joined(parts: Iterator[tuple[Stage, Mapping[str, Any]]]) -> dict[str, Any]:
    """The stages' dicts as one, under the sequence's names."""
    return {stage.full_names[name]: value for stage, own in parts for name, value in own.items()}
