"""A feed-forward network: a sequence of layers with a loss."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _checks, _kernels, _keys
from .._backend import (
    Array,
    cast,
    is_sparse,
    namespace,
    on_host,
    require_same_place,
    reshaped,
    zeros_like,
)
from .._foreign import across_bridge
from .._keys import Rng
from .._kinds import storable
from .._tree import Leaves
from . import _network_defaults
from ._layers import Dense, Layer, Shape
from ._losses import (
    LOSSES,
    Loss,
    LossFunction,
    Penalty,
    UsersLoss,
    penalty_of,
    relative_weights,
    weighted,
)
from ._model import Model, with_shapes
from ._network_inputs import INPUT_UNITS, checked_rows
from ._normalization import Batch, BatchNorm, calibration_batches
from ._rows import as_input, row_slices
from ._sequential import Sequential, Stage, without_caches
from ._shares import Share, key_from_row


@storable("network")
@dataclass(frozen=True)
class Network(Model):
    """Layers applied in turn, with a loss on the last one's output.

    Parameters are named ``"0.weight"``, ``"0.bias"``, ``"1.weight"``, ..., counting only the layers
    that have any. For `psd.fit`, the data is ``x, y``, with or without ``sample_weight``.

    Parameters
    ----------
    input_shape : int or tuple of ints
        The shape of one row. Images are (height, width, channels).
    layers : sequence of Layer
    loss : {"cross_entropy", "logistic", "squared_error", "poisson"} or function
        Softmax cross-entropy takes class numbers, or each class's probability. The logistic loss
        takes, for each output, 0 and 1, -1 and 1, or a probability. Squared error is half the
        squared distance. The Poisson loss takes counts, and the outputs are the logarithms of their
        means. A function takes ``(outputs, y)``, and returns each row's loss, of shape (rows,),
        and its gradient, with the shape of the outputs.
    penalty : float or function
        A number ``c`` adds ``c / 2`` times the squares of all weights, but not biases. A function
        takes the parameters and returns its value and a dict of its gradients, for any of them.
    label_smoothing : float in [0, 1)
        In training, this share of each label is spread evenly over the classes. It is for the
        cross-entropy and the logistic loss.

    Examples
    --------
    >>> from psd.models import AveragePool, Conv, Dense, Network, Tanh
    >>> net = Network((8, 8, 1), [Conv(4, 3, padding="valid"), Tanh(), AveragePool(2), Dense(10)])
    >>> net.param_shapes()
    {'0.weight': (4, 3, 3, 1), '0.bias': (4,), '1.weight': (10, 36), '1.bias': (10,)}
    """

    input_shape: Any
    layers: Sequence[Layer]
    loss: str | LossFunction = "cross_entropy"
    penalty: Penalty = 0.0
    label_smoothing: float = 0.0

    takes_views = True
    __getstate__ = without_caches

    def __post_init__(self) -> None:
        shape = self.input_shape if np.iterable(self.input_shape) else (self.input_shape,)
        _checks.store(
            self,
            input_shape=tuple(_checks.count("input_shape", size) for size in shape),
            layers=self._body.layers,
            loss=self.loss if callable(self.loss) else _checks.choice("loss", self.loss, LOSSES),
            label_smoothing=_checks.number("label_smoothing", self.label_smoothing, below=1),
            penalty=self.penalty
            if callable(self.penalty)
            else _checks.number("penalty", self.penalty),
        )
        if self.label_smoothing and self.loss not in ("cross_entropy", "logistic"):
            raise ValueError('label_smoothing needs loss="cross_entropy" or "logistic"')
        if not self._body.param_shapes(self.input_shape):
            raise ValueError("layers must include one that has parameters")
        if self.loss == "cross_entropy" and self._width < 2:
            raise ValueError(
                'cross_entropy needs two or more outputs; for one, use loss="logistic"'
            )

    @across_bridge
    def init(self, rng: Rng = 0, data: tuple[Any, ...] | None = None) -> Leaves:
        """Parameters from which to train, as each layer's `Layer.initial_params` draws them.

        Parameters
        ----------
        rng : int, numpy.random.Generator or None
        data : (x, y), (x, y, sample_weight) or None
            Without data, the parameters are float32 and suit inputs of a size near 1. With data,
            they are scaled to suit it, as in `psd.fit`, and are float64 if it needs that.

        Returns
        -------
        dict of arrays
            With the names and shapes of `param_shapes`. If the network must standardise its
            input itself, there are also ``"input_mean"`` and ``"input_spread"``, never trained.
        """
        return self.initial_params(() if data is None else self.check_data(data), rng)

    @across_bridge
    def loss_and_grad(
        self, params: Leaves, x: Any, y: Any, rng: Rng = None, *, sample_weight: Any = None
    ) -> tuple[Array, Leaves]:
        """The rows' mean loss plus the penalty, and its gradient, with the layers as in training.

        Parameters
        ----------
        params : dict of arrays
        x : array of shape (rows, *input_shape), or a SciPy sparse matrix of flat rows
        y : array of shape (rows,) or (rows, outputs)
        rng : int, numpy.random.Generator or None
            For dropout.
        sample_weight : array of shape (rows,) or None
            Makes the mean a weighted one. Only the ratios of the weights matter.

        Returns
        -------
        loss : array of shape ()
        grads : dict of arrays
            With the names and shapes of ``params``. Those of the layers' state are zeros.
        """
        data = (x, y) if sample_weight is None else (x, y, sample_weight)
        params, batch = self.check_params(params), self.check_data(data)
        # Fresh entropy takes as long as half of a small network's gradient.
        key = _keys.key_of(rng) if self._is_random or rng is not None else 0
        return self.batch_gradient(params, batch, None, key)[:2]

    @across_bridge
    def apply(self, params: Leaves, x: Any) -> Array:
        """The last layer's output, such as logits, of shape (rows, ...).

        Parameters
        ----------
        params : dict of arrays
        x : array of shape (rows, *input_shape), or a SciPy sparse matrix of flat rows
        """
        outputs = self._by_chunks(self.check_params(params), checked_rows(x, self.input_shape))
        return reshaped(outputs, (outputs.shape[0], *self._output_shape))

    @across_bridge
    def predict(self, params: Leaves, x: Any) -> Array:
        """The most likely targets: class numbers, 0 and 1, values or mean counts, by the loss.

        Parameters
        ----------
        params : dict of arrays
        x : array of shape (rows, *input_shape), or a SciPy sparse matrix of flat rows

        Returns
        -------
        array of shape (rows,) for class numbers or one output, and else (rows, outputs)
        """

        def predictions(outputs: Array, *_: Any) -> Array:
            # NaN would pass for class 0.
            if not math.isfinite(_kernels.largest_magnitude(outputs)):
                raise ValueError(
                    f"the network's outputs for this x are not finite in {outputs.dtype}, which "
                    "is the precision of params"
                )
            return self._loss.predict(outputs)

        params, x = self.check_params(params), checked_rows(x, self.input_shape)
        return self._by_chunks(params, x, predictions)

    @across_bridge
    def evaluate(
        self, params: Leaves, x: Any, y: Any, *, sample_weight: Any = None
    ) -> dict[str, float]:
        """The mean ``"loss"``, as in prediction, and for classes the ``"accuracy"``.

        Parameters
        ----------
        params : dict of arrays
        x : array of shape (rows, *input_shape), or a SciPy sparse matrix of flat rows
        y : array of shape (rows,) or (rows, outputs)
        sample_weight : array of shape (rows,) or None
            Makes the means weighted ones.
        """
        data = (x, y) if sample_weight is None else (x, y, sample_weight)
        return self.scores(self.check_params(params), self.check_data(data))

    @across_bridge
    def input_gradient(self, params: Leaves, x: Any, y: Any = None, *, output: Any = None) -> Array:
        """How each row's output, or its loss, changes with the row, in prediction.

        Parameters
        ----------
        params : dict of arrays
        x : array of shape (rows, *input_shape), or a SciPy sparse matrix of flat rows
        y : array of shape (rows,) or (rows, outputs), or None
            With targets, the gradient is that of each row's own loss.
        output : int or None
            The number of the output, as `apply` gives it, whose gradient is wanted. The default is
            that of each row's predicted class under the cross-entropy, and else the outputs' sum.

        Returns
        -------
        array with the shape of ``x``
        """
        params = self.check_params(params)
        x, y = (checked_rows(x, self.input_shape), None) if y is None else self.check_data((x, y))
        if output is not None:
            if y is not None:
                raise TypeError("give y or output, not both")
            if (output := _checks.count("output", output, minimum=0)) >= self._width:
                raise ValueError(f"output must be below {self._width}, not {output}")

        def gradients(outputs: Array, rows: slice, saved: Any) -> Array:
            if y is not None:
                gradient = self._loss.terms_and_gradient(outputs, y[rows, ...])[1]
            elif output is not None:
                gradient = zeros_like(outputs, outputs.shape)
                gradient[:, output] = 1
            else:
                gradient = self._loss.of_interest(outputs)
            found = self._backward(params, saved, gradient, True)[0]
            return found / params[INPUT_UNITS[1]] if INPUT_UNITS[1] in params else found

        return reshaped(self._by_chunks(params, x, gradients), x.shape)

    # The methods that `psd.fit` calls. `Model` describes them.

    def param_shapes(self) -> dict[str, Shape]:
        return dict(self._shapes)

    @functools.cached_property
    def state_names(self) -> tuple[str, ...]:
        return tuple(self._body.initial_state(self.input_shape))

    def check_params(self, params: Any) -> Leaves:
        if not (isinstance(params, (dict, Mapping)) and INPUT_UNITS[0] in params):
            return super().check_params(params)
        return with_shapes(params, self._shapes | dict.fromkeys(INPUT_UNITS, self.input_shape[-1:]))

    def check_data(self, data: tuple[Any, ...]) -> tuple[Array, ...]:
        if len(data) not in (2, 3):
            raise TypeError(
                f"a network takes x and y, and perhaps sample_weight, not {len(data)} arrays"
            )
        x, y = checked_rows(data[0], self.input_shape), _checks.numeric("y", data[1])
        require_same_place({"x": x, "y": y})
        if y.shape[:1] != x.shape[:1]:
            raise ValueError(f"x has {x.shape[0]} rows, but y has shape {y.shape}")
        self._loss.check(y, self._width)
        return (x, y) if len(data) == 2 else (x, y, relative_weights(data[2], y))

    def initial_params(self, data: tuple[Array, ...], key: Rng) -> Leaves:
        rng, shape = np.random.default_rng(_keys.key_of(key)), self.input_shape
        arrays = self._body.initial_params(shape, rng) | self._body.initial_state(shape)
        params = {name: np.array(arrays[name], np.float32) for name in self._shapes}
        return _network_defaults.scaled_start(self, params, data) if data else params

    def batch_gradient(
        self, params: Leaves, batch: tuple[Array, ...], carry: Leaves | None, key: int
    ) -> tuple[Array, Leaves, Leaves | None]:
        self._require_rows(batch[0].shape[0], carry)
        return self._gradient(params, batch, key, Batch())

    def split_gradient(
        self, params: Leaves, share: Share, carry: Leaves | None, key: int
    ) -> tuple[Array | None, Leaves, Leaves | None]:
        if not self.state_names:
            return super().split_gradient(params, share, carry, key)
        if share.rows < share.parts or not self._can_split:
            return self.batch_gradient(params, share.take(range(share.rows)), carry, key)
        self._require_rows(share.rows, carry)
        own = share.of(share.rows)

        def means(*arrays: Array) -> list[Array]:
            return share.sum(arrays, arrays, weight=len(own) / share.rows)

        batch = Batch(mean_over_ranks=lambda array: means(array)[0])
        own_key = key_from_row(key, own.start)
        loss, grads, carry = self._gradient(params, share.take(own), own_key, batch)
        names = sorted(self._body.param_shapes(self.input_shape))
        loss, *sums = means(loss, *map(grads.get, names))
        return loss, grads | dict(zip(names, sums, strict=True)), carry

    def _require_rows(self, rows: int, carry: Leaves | None) -> None:
        """Refuse one value for each channel. Later in a run, it is only the end of an epoch."""
        if rows == 1 and carry is None and any(math.prod(s[:-1]) == 1 for s in self._normalized):
            raise ValueError(
                "BatchNorm makes a batch of one row all zeros; use a larger batch_size or LayerNorm"
            )

    def _gradient(
        self, params: Leaves, data: tuple[Array, ...], key: int, batch: Batch
    ) -> tuple[Array, Leaves, Leaves | None]:
        (x, y, *weights), carry, rows = data, None, data[0].shape[0]
        batch = batch.weighted(weights[0]) if weights and self._normalized else batch
        outputs, saved = batch.forward(self._body, params, self._as_input(params, x), key)
        flat = reshaped(outputs, (rows, self._width))
        if self.label_smoothing:
            y = self._loss.smoothed(y, flat, self.label_smoothing)
        terms, gradient = self._loss.terms_and_gradient(flat, y)
        if weights:
            terms, gradient = weighted(terms, weights[0]), weighted(gradient, weights[0])
        # Not over the batch's own total weight: that would bias the mean, and might be 0.
        loss, gradient = namespace(terms).sum(terms) / rows, gradient / rows
        _, grads = self._backward(params, saved, gradient, False)
        if self.penalty:
            value, extra = penalty_of(self.penalty, params, self.state_names)
            loss += value
            grads |= {name: grads[name] + extra[name] for name in extra if name in grads}
        if self.state_names:
            # Zeros suit any optimizer, and `after_step` overwrites whatever it makes of them.
            carry = {name: params[name] for name in self.state_names}
            carry |= self._body.next_state(params, saved)
            grads |= {name: zeros_like(array, array.shape) for name, array in carry.items()}
        return loss, {name: grads.get(name) for name in params}, carry

    def after_step(self, params: Leaves, carry: Leaves | None) -> Leaves:
        return params | carry if carry else params

    def calibrated(self, params: Leaves, data: tuple[Array, ...], batch_size: int) -> Leaves:
        """The parameters, with each `BatchNorm`'s statistics measured afresh on some of the rows.

        Parameters
        ----------
        params : dict of arrays
        data : (x, y) or (x, y, sample_weight)
        batch_size : int
            That of training.
        """
        if not self._normalized:
            return params
        # Each `BatchNorm` writes to its statistics.
        params = params | {name: params[name] + 0.0 for name in self.state_names}
        for x, batch in calibration_batches(data, batch_size, self._widest):
            batch.forward(self._body, params, self._as_input(params, x), None)
        return params

    def scores(self, params: Leaves, data: tuple[Array, ...]) -> dict[str, float]:
        (x, y, *weights), xp = data, namespace(data[1])
        sums: dict[str, Any] = {}

        def add(outputs: Array, rows: slice, _: Any) -> None:
            for name, terms in self._loss.scores(outputs, y[rows, ...]).items():
                terms = cast(terms, xp.float64)
                total = xp.sum(weighted(terms, weights[0][rows]) if weights else terms)
                sums[name] = sums[name] + total if name in sums else total

        self._by_chunks(params, x, add)
        return {name: float(total) / x.shape[0] for name, total in sums.items()}

    def default_batch_size(self, data: tuple[Array, ...]) -> int:
        return _network_defaults.batch_size(self, data)

    def default_steps(self, data: tuple[Array, ...], batch_size: int) -> int:
        return _network_defaults.steps(self, data, batch_size)

    def default_optimizer(
        self, params: Leaves, data: tuple[Array, ...], steps: int, batch_size: int
    ) -> Any:
        return _network_defaults.optimizer(self, params, data, steps, batch_size)

    @functools.cached_property
    def _body(self) -> Sequential:
        return Sequential(self.layers)

    @functools.cached_property
    def _loss(self) -> Loss:
        loss = self.loss
        return UsersLoss(loss, self._output_shape) if callable(loss) else LOSSES[loss]

    @functools.cached_property
    def _can_split(self) -> bool:
        """Whether all MPI ranks get the same state from their own rows. A user's might differ."""
        known = Layer.next_state, BatchNorm.next_state
        stages = [stage for _, stage in self._stages if type(stage.layer).next_state in known]
        return sum(len(stage.state) for stage in stages) == len(self.state_names)

    @functools.cached_property
    def _stages(self) -> list[tuple[str, Stage]]:
        """The innermost layers in order, each with the prefix of its parameters' names."""
        return list(self._body._flat_stages(self.input_shape))

    @functools.cached_property
    def _shapes(self) -> dict[str, Shape]:
        state = self._body.initial_state(self.input_shape)
        return self._body.param_shapes(self.input_shape) | {k: x.shape for k, x in state.items()}

    @functools.cached_property
    def _output_shape(self) -> Shape:
        return self._body.output_shape(self.input_shape)

    @functools.cached_property
    def _width(self) -> int:
        return math.prod(self._output_shape)

    @functools.cached_property
    def _widest(self) -> int:
        """The most entries that a layer makes of one row."""
        inputs = [stage.input_shape for _, stage in self._stages[1:] if not stage.is_absorbed]
        return max(map(math.prod, [*inputs, self._output_shape]))

    @functools.cached_property
    def _normalized(self) -> list[Shape]:
        """The shape of a row at each `BatchNorm`."""
        return [s.input_shape for _, s in self._stages if isinstance(s.layer, BatchNorm)]

    @functools.cached_property
    def _is_random(self) -> bool:
        return any(stage.is_random for stage in self._body._stages(self.input_shape))

    @functools.cached_property
    def _takes_sparse(self) -> bool:
        """Whether the rows go straight to a dense layer. Any other needs them as a dense array."""
        first: Layer = self._body
        while type(first) is Sequential and first.layers:
            first = first.layers[0]
        return isinstance(first, Dense)

    def _as_input(self, params: Leaves, x: Array) -> Array:
        like = next(iter(params.values()))
        if is_sparse(x):
            if self._takes_sparse:
                return as_input("x", x, like, x.shape[1:])
            x = x.toarray()
        x = as_input("x", x, like, self.input_shape)
        if INPUT_UNITS[0] in params:
            mean, spread = (params[name] for name in INPUT_UNITS)
            return _kernels.activation(x, None, None, 1 / spread, mean)
        return x

    def _backward(
        self, params: Leaves, saved: Any, gradient: Array, wants_input: bool
    ) -> tuple[Array, Leaves]:
        gradient = reshaped(gradient, (gradient.shape[0], *self._output_shape))
        return self._body.backward(params, saved, gradient, wants_input)

    def _by_chunks(
        self, params: Leaves, x: Array, use: Callable[..., Array] | None = None
    ) -> Array:
        """The flat outputs in prediction, or what ``use(outputs, rows, saved)`` makes of them.

        It takes a few rows at a time, so that memory does not grow with their number.
        """
        inputs = 0 if is_sparse(x) and self._takes_sparse else math.prod(self.input_shape)
        # A convolution lays out its filters for each pass, so the host takes more images at once.
        widest = self._widest // (4 if len(self.input_shape) == 3 and on_host(x) else 1)
        parts = []
        for rows in row_slices(x.shape[0], max(inputs, widest), x):
            outputs, saved = self._body.forward(params, self._as_input(params, x[rows, ...]), None)
            outputs = reshaped(outputs, (outputs.shape[0], self._width))
            parts.append(use(outputs, rows, saved) if use else outputs)
            del saved
        return parts[0] if len(parts) == 1 or parts[0] is None else namespace(outputs).concat(parts)
