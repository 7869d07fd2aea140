"""A network's layers on its own input: what follows from their shapes, and the passes of rows."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from .. import _kernels
from .._backend import Array, is_sparse, on_host, reshaped
from .._tree import Leaves
from ._layers import Dense, Layer, Shape
from ._network_inputs import INPUT_UNITS
from ._normalization import BatchNorm
from ._rows import as_input, row_slices
from ._sequential import Sequential, Stage


def _walk(layers: Sequential, shape: Shape, prefix: str = "") -> Iterator[tuple[str, Stage]]:
    for stage in layers._stages(shape):
        yield prefix + stage.prefix, stage
        if isinstance(stage.layer, Sequential):
            yield from _walk(stage.layer, stage.input_shape, prefix + stage.prefix)


class Body:
    """Layers that take rows of one shape, and give flat rows of ``width`` outputs.

    Attributes
    ----------
    stages : list of (str, Stage)
        The innermost layers in order, each with the prefix of its arrays' names.
    shapes : dict
        Of the parameters and the state.
    widest : int
        The most entries that a layer makes of one row.
    normalized : list of shapes
        Of a row at each `BatchNorm`.
    can_split : bool
        Whether all MPI ranks get the same state from their own rows. A user's might differ.
    takes_sparse : bool
        Whether the rows go straight to a dense layer. Any other needs them as a dense array.
    """

    def __init__(self, layers: Sequential, shape: Shape) -> None:
        self.layers, self.input_shape, self.output_shape = layers, shape, layers.output_shape(shape)
        self.trained, self.state = layers.param_shapes(shape), layers.initial_state(shape)
        self.shapes = self.trained | {name: array.shape for name, array in self.state.items()}
        walk = list(_walk(layers, shape))
        self.stages = [pair for pair in walk if not isinstance(pair[1].layer, Sequential)]
        self.is_built_in = all(stage.methods is stage.layer for _, stage in walk)
        self.is_random = any(stage.is_random for _, stage in walk)
        stages, self.width = [stage for _, stage in self.stages], math.prod(self.output_shape)
        inputs = (math.prod(stage.input_shape) for stage in stages[1:] if not stage.is_absorbed)
        self.widest = max([self.width, *inputs])
        self.normalized = [s.input_shape for s in stages if isinstance(s.layer, BatchNorm)]
        known = Layer.next_state, BatchNorm.next_state
        shared = sum(len(stage.state) for stage in stages if type(stage.layer).next_state in known)
        self.can_split = shared == len(self.state)
        first = next((s.layer for _, s in walk if type(s.layer) is not Sequential), None)
        self.takes_sparse = isinstance(first, Dense)

    def forward(self, params: Leaves, x: Array, key: int | None) -> tuple[Array, Any]:
        """As a layer's, for checked rows of any dtype."""
        like = next(iter(params.values()))
        if not is_sparse(x):
            x = as_input("x", x, like, self.input_shape)
        elif self.takes_sparse:
            x = as_input("x", x, like, x.shape[1:])
        else:
            x = as_input("x", x.toarray(), like, self.input_shape)
        if INPUT_UNITS[0] in params:
            mean, spread = (params[name] for name in INPUT_UNITS)
            x = _kernels.activation(x, None, scale=1 / spread, center=mean)
        outputs, saved = self.layers.forward(params, x, key)
        return reshaped(outputs, (outputs.shape[0], self.width)), saved

    def backward(
        self, params: Leaves, saved: Any, gradient: Array, wants_input: bool
    ) -> tuple[Array, Leaves]:
        """As a layer's."""
        gradient = reshaped(gradient, (gradient.shape[0], *self.output_shape))
        for_x, grads = self.layers.backward(params, saved, gradient, wants_input)
        is_scaled = wants_input and INPUT_UNITS[1] in params
        return for_x / params[INPUT_UNITS[1]] if is_scaled else for_x, grads

    def by_chunks(self, params: Leaves, x: Array, use: Callable[..., Any]) -> list[Any]:
        """``use(outputs, saved, rows)`` in prediction, a few rows at a time to save memory."""
        inputs = 0 if self.takes_sparse and is_sparse(x) else math.prod(self.input_shape)
        # A convolution lays out its filters for each pass, so the host takes more images at once.
        widest = self.widest // 4 if len(self.input_shape) == 3 and on_host(x) else self.widest
        slices = row_slices(x.shape[0], max(inputs, widest), x)
        return [use(*self.forward(params, x[rows, ...], None), rows) for rows in slices]
