"""A feed-forward network: a list of layers, a loss, and the one backpropagation loop."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from .. import _checks, _keys, _tree
from .._backend import Array, cast, namespace, require_same_place
from .._foreign import across_bridge
from .._keys import Rng
from .._kinds import storable
from .._tree import Leaves
from . import _network_defaults
from ._layers import Dense, Layer, Logistic, Shape
from ._losses import LOSSES
from ._model import Model
from ._rows import as_input, host_sample, require_finite_rows, reshaped, row_slices
from ._shares import layer_key
from ._stages import Stage, is_pair, stages_of

Penalty: TypeAlias = float | Callable[[Leaves], tuple[Any, Mapping[str, Array]]]


def _needs_float64(x: Array, y: Array) -> bool:
    """Whether a regression's gradients, which optimizers square, would overflow float32."""
    return bool(host_sample(y).var(axis=0).max() * max(np.abs(host_sample(x)).max(), 1) > 1e17)


@storable("network")
@dataclass(frozen=True)
class Network(Model):
    """Layers applied in turn, with a loss on the last one's output.

    Parameters are named ``"0.weight"``, ``"0.bias"``, ``"1.weight"``, ..., counting only the layers
    that have any.

    Parameters
    ----------
    input_shape : int or tuple of ints
        Of one row. Images are (height, width, channels).
    layers : sequence of Layer
    loss : {"cross_entropy", "logistic", "squared_error"}
        Softmax cross-entropy takes class numbers. The logistic loss takes, for each output, 0 and
        1, -1 and 1, or a probability. Squared error is half the squared distance.
    penalty : float or function
        A number ``c`` adds ``c / 2`` times the squares of all weights, but not biases. A function
        takes the parameters and returns its value and a dict of its gradients, for any of them.

    Examples
    --------
    >>> from psd.models import AveragePool, Conv, Dense, Network, Tanh
    >>> net = Network((8, 8, 1), [Conv(4, 3, padding="valid"), Tanh(), AveragePool(2), Dense(10)])
    >>> net.param_shapes()
    {'0.weight': (4, 3, 3, 1), '0.bias': (4,), '1.weight': (10, 36), '1.bias': (10,)}
    """

    input_shape: Any
    layers: Sequence[Layer]
    loss: str = "cross_entropy"
    penalty: Penalty = 0.0
    takes_views = True

    def __post_init__(self) -> None:
        shape = self.input_shape if np.iterable(self.input_shape) else (self.input_shape,)
        if not isinstance(self.layers, Sequence) or not all(
            isinstance(x, Layer) for x in self.layers
        ):
            raise TypeError(f"layers must be a list of Layer instances, not {self.layers!r}")
        _checks.store(
            self,
            input_shape=tuple(_checks.count("input_shape", size) for size in shape),
            layers=tuple(self.layers),
            loss=_checks.choice("loss", self.loss, LOSSES),
            penalty=self.penalty
            if callable(self.penalty)
            else _checks.number("penalty", self.penalty),
        )
        if not self.param_shapes():
            raise ValueError("layers must include one that has parameters")
        if self.loss == "cross_entropy" and self._width < 2:
            raise ValueError(
                'cross_entropy needs two or more outputs; for one, use loss="logistic"'
            )

    @functools.cached_property
    def _stages(self) -> list[Stage]:
        return stages_of(self.layers, self.input_shape)

    @functools.cached_property
    def _width(self) -> int:
        return math.prod(self._stages[-1].output_shape)

    @functools.cached_property
    def _shapes(self) -> dict[str, Shape]:
        return {s.prefix + name: shape for s in self._stages for name, shape in s.shapes.items()}

    def param_shapes(self) -> dict[str, Shape]:
        """The name and shape of every parameter."""
        return dict(self._shapes)

    @across_bridge
    def init(self, rng: Rng = 0, data: tuple[Any, Any] | None = None) -> Leaves:
        """Normal weights of variance ``1 / inputs``, and zero biases, in float32.

        With ``data=(x, y)``, as in `psd.fit`, the first layer makes up for inputs far from unit
        size, weights make up for logistic units, and a regression's last layer starts at the
        targets' mean and spread. Targets too large for float32 give float64.
        """
        return self.initial_params(() if data is None else self.check_data(data), rng)

    @across_bridge
    def loss_and_grad(
        self, params: Leaves, x: Any, y: Any, rng: Rng = None
    ) -> tuple[Array, Leaves]:
        """The rows' mean loss plus the penalty, and its gradients. ``rng`` is for dropout."""
        params, batch = self.check_params(params), self.check_data((x, y))
        # Fresh entropy takes as long as half of a small network's gradient.
        seed = 0 if rng is None and not any(stage.draws for stage in self._stages) else rng
        loss, grads, _ = self.batch_gradient(params, batch, None, _keys.key_of(seed))
        return loss, grads

    @across_bridge
    def apply(self, params: Leaves, x: Any) -> Array:
        """The last layer's output for each row, such as logits. Rows are taken a few at a time."""
        parts = self._outputs(self.check_params(params), self._checked_rows(x))
        outputs = [outputs for _, outputs in parts]
        joined = namespace(outputs[0]).concat(outputs)
        return reshaped(joined, (joined.shape[0], *self._stages[-1].output_shape))

    @across_bridge
    def predict(self, params: Leaves, x: Any) -> Array:
        """Class numbers, 0 and 1, or values, as suits the loss; (rows,) for one output."""
        parts = self._outputs(self.check_params(params), self._checked_rows(x))
        predictions = [LOSSES[self.loss].predict(outputs) for _, outputs in parts]
        return namespace(predictions[0]).concat(predictions)

    @across_bridge
    def evaluate(self, params: Leaves, x: Any, y: Any) -> dict[str, float]:
        """The mean ``"loss"``, without penalty or dropout, and for classes the ``"accuracy"``."""
        return self.scores(self.check_params(params), self.check_data((x, y)))

    def default_batch_size(self, data: tuple[Array, ...]) -> int:
        """See `Model.default_batch_size`."""
        return _network_defaults.batch_size(self, data)

    def default_steps(self, data: tuple[Array, ...], batch_size: int) -> int:
        """See `Model.default_steps`."""
        return _network_defaults.steps(self, data, batch_size)

    def default_optimizer(
        self, params: Leaves, data: tuple[Array, ...], steps: int, batch_size: int
    ) -> Any:
        """See `Model.default_optimizer`."""
        return _network_defaults.optimizer(self, params, data, steps, batch_size)

    def _checked_rows(self, x: Any) -> Array:
        x, shape = _checks.numeric("x", x), self.input_shape
        row = x.shape[1:]
        # Flat rows and images stand for each other, but (C, H, W) must not pass for (H, W, C).
        is_flat = math.prod(row) == math.prod(shape) and 1 in (len(row), len(shape))
        if x.ndim < 2 or not (is_flat or shape in (row, (*row, 1))):
            raise ValueError(
                f"x must have shape (rows, {', '.join(map(str, shape))}), not {x.shape}"
            )
        require_finite_rows("x", x)
        return x

    def check_data(self, data: tuple[Any, ...]) -> tuple[Array, ...]:
        """See `Model.check_data`."""
        if len(data) != 2:
            raise TypeError(f"a network takes two arrays, x and y, not {len(data)}")
        x, y = self._checked_rows(data[0]), _checks.numeric("y", data[1])
        require_same_place({"x": x, "y": y})
        if y.shape[:1] != x.shape[:1]:
            raise ValueError(f"x has {x.shape[0]} rows, but y has shape {y.shape}")
        LOSSES[self.loss].check(y, self._width)
        return x, y

    def _units(self, *data: Array) -> dict[str, float]:
        """How large each parameter should be for this data, if 1 suits standardised data."""
        units = dict.fromkeys(self.param_shapes(), 1.0)
        if not data:
            return units
        x, y = map(host_sample, data)
        size = math.sqrt(np.mean(x * x)) or 1.0
        for name in units:
            if name.startswith("0.") and name.endswith("weight"):
                units[name] = min(max(size, 0.25), 2.0) / size
        if any(isinstance(layer, Logistic) for layer in self.layers):
            # Its slope is at most a quarter.
            units = {name: 2.5 * unit for name, unit in units.items()}
        if self.loss == "squared_error":
            for name in self._stages[-1].shapes:
                units[self._stages[-1].prefix + name] *= math.sqrt(y.var(axis=0).mean()) or 1.0
        return units

    def initial_params(self, data: tuple[Array, ...], key: Rng) -> Leaves:
        """See `Model.initial_params`."""
        generator, units = np.random.default_rng(_keys.key_of(key)), self._units(*data)
        params = {name: np.zeros(shape, np.float32) for name, shape in self.param_shapes().items()}
        for name, param in params.items():
            if param.ndim > 1:
                deviation = units[name] / math.sqrt(param[0].size)
                param += deviation * generator.standard_normal(param.shape, np.float32)
        last = self._stages[-1]
        if data and self.loss == "squared_error" and isinstance(last.layer, Dense):
            params[last.prefix + "bias"] += host_sample(data[1]).mean(axis=0).ravel()
        if data and self.loss == "squared_error" and _needs_float64(*data):
            return {name: param.astype(float) for name, param in params.items()}
        return params

    def _forward(self, params: Leaves, x: Array, key: int | None) -> tuple[Array, list[Any]]:
        x, tape = as_input("x", x, next(iter(params.values())), self.input_shape), []
        for number, stage in enumerate(self._stages):
            own = stage.own(params)
            x, saved = stage.forward(own, x, layer_key(key, number) if key and stage.draws else key)
            if key is not None:
                tape.append((own, saved))
        return x, tape

    def batch_gradient(
        self, params: Leaves, batch: tuple[Array, ...], carry: None, key: int
    ) -> tuple[Array, Leaves, None]:
        """See `Model.batch_gradient`."""
        outputs, tape = self._forward(params, batch[0], key)
        rows, grads = outputs.shape[0], dict.fromkeys(params)
        total, gradient = LOSSES[self.loss].value_and_gradient(
            reshaped(outputs, (rows, self._width)), batch[1]
        )
        gradient = reshaped(gradient / rows, outputs.shape)
        for stage in reversed(self._stages):
            is_first = bool(stage.shapes) and stage.prefix == "0."
            own, saved = tape.pop()
            gradient, own = stage.backward(own, saved, gradient, not is_first)
            for name in own:
                grads[stage.prefix + name] = own[name]
            if is_first:
                break
        loss = total / rows
        if self.penalty:
            value, extra = self._penalty(params)
            loss, grads = loss + value, grads | {name: grads[name] + extra[name] for name in extra}
        return loss, grads, None

    def _penalty(self, params: Leaves) -> tuple[Array, Leaves]:
        first = next(iter(params.values()))
        xp = namespace(first)
        if not callable(self.penalty):
            grads = {name: self.penalty * param for name, param in params.items() if param.ndim > 1}
            return sum(xp.sum(params[name] * grads[name]) for name in grads) / 2, grads
        result = self.penalty(dict(params))
        if not is_pair(result) or not isinstance(result[1], Mapping):
            raise TypeError("penalty must return (value, grads), with a dict")
        value, own = xp.asarray(result[0], dtype=first.dtype), result[1]
        if value.shape != ():
            raise ValueError(f"penalty's value must be one number, not of shape {value.shape}")
        named = {name: param for name, param in params.items() if name in own}
        try:
            return value[()], _tree.flatten_gradients(own, named) if own else {}
        except (TypeError, ValueError) as error:
            raise type(error)(f"penalty: {error}") from None

    def _outputs(self, params: Leaves, x: Array) -> Iterator[tuple[slice, Array]]:
        widest = max(math.prod(stage.output_shape) for stage in self._stages)
        for rows in row_slices(x.shape[0], max(widest, math.prod(self.input_shape))):
            outputs, _ = self._forward(params, x[rows, ...], None)
            yield rows, reshaped(outputs, (outputs.shape[0], self._width))

    def scores(self, params: Leaves, data: tuple[Array, ...]) -> dict[str, float]:
        """See `Model.scores`."""
        (x, y), loss, xp = data, LOSSES[self.loss], namespace(data[0])
        sums: dict[str, Any] = {"loss": 0.0}
        for rows, outputs in self._outputs(params, x):
            sums["loss"] += cast(loss.value_and_gradient(outputs, y[rows, ...])[0], xp.float64)
            if (hits := loss.hits(outputs, y[rows, ...])) is not None:
                right = xp.sum(cast(hits, xp.float64)) / hits.shape[1]
                sums["accuracy"] = sums.get("accuracy", 0.0) + right
        return {name: float(total) / x.shape[0] for name, total in sums.items()}
