"""A feed-forward network: a sequence of layers with a loss."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _checks, _kernels, _keys
from .._backend import Array, cast, joined_rows, namespace, require_same_place, reshaped, zeros_like
from .._foreign import across_bridge
from .._keys import Rng
from .._kinds import storable
from .._tree import Leaves
from . import _network_defaults
from ._layers import Layer, Shape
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
from ._network_body import Body
from ._network_inputs import INPUT_UNITS, checked_rows
from ._normalization import Batch, calibration_batches
from ._sequential import Sequential, without_caches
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
            layers=Sequential(self.layers).layers,
            loss=self.loss if callable(self.loss) else _checks.choice("loss", self.loss, LOSSES),
            label_smoothing=_checks.number("label_smoothing", self.label_smoothing, below=1),
            penalty=self.penalty
            if callable(self.penalty)
            else _checks.number("penalty", self.penalty),
        )
        if self.label_smoothing and self.loss not in ("cross_entropy", "logistic"):
            raise ValueError('label_smoothing needs loss="cross_entropy" or "logistic"')
        if not self._body.trained:
            raise ValueError("layers must include one that has parameters")
        if self.loss == "cross_entropy" and self._body.width < 2:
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
        key = _keys.key_of(rng) if self._body.is_random or rng is not None else 0
        self._require_rows(batch[0].shape[0])
        return self._replayed(batch[0])(params, batch, key, Batch(), False)[:2]

    @across_bridge
    def apply(self, params: Leaves, x: Any) -> Array:
        """The last layer's output, such as logits, of shape (rows, ...).

        Parameters
        ----------
        params : dict of arrays
        x : array of shape (rows, *input_shape), or a SciPy sparse matrix of flat rows
        """
        params, x = self.check_params(params), checked_rows(x, self.input_shape)
        outputs = joined_rows(self._body.by_chunks(params, x, lambda outputs, *_: outputs))
        return reshaped(outputs, (x.shape[0], *self._body.output_shape))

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
        return joined_rows(self._body.by_chunks(params, x, predictions))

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
            if (output := _checks.count("output", output, minimum=0)) >= self._body.width:
                raise ValueError(f"output must be below {self._body.width}, not {output}")

        def gradients(outputs: Array, saved: Any, rows: slice) -> Array:
            if y is not None:
                gradient = self._loss.terms_and_gradient(outputs, y[rows, ...])[1]
            elif output is not None:
                gradient = zeros_like(outputs, outputs.shape)
                gradient[:, output] = 1
            else:
                gradient = self._loss.of_interest(outputs)
            return self._body.backward(params, saved, gradient, True)[0]

        return reshaped(joined_rows(self._body.by_chunks(params, x, gradients)), x.shape)

    # The methods that `psd.fit` calls. `Model` describes them.

    def param_shapes(self) -> dict[str, Shape]:
        return dict(self._body.shapes)

    @functools.cached_property
    def state_names(self) -> tuple[str, ...]:
        return tuple(self._body.state)

    def check_params(self, params: Any) -> Leaves:
        shapes = self._body.shapes
        if isinstance(params, (dict, Mapping)) and INPUT_UNITS[0] in params:
            shapes = shapes | dict.fromkeys(INPUT_UNITS, self.input_shape[-1:])
        return with_shapes(params, shapes)

    def check_data(self, data: tuple[Any, ...]) -> tuple[Array, ...]:
        if len(data) not in (2, 3):
            raise TypeError(
                f"a network takes x and y, and perhaps sample_weight, not {len(data)} arrays"
            )
        x, y = checked_rows(data[0], self.input_shape), _checks.numeric("y", data[1])
        require_same_place({"x": x, "y": y})
        if y.shape[:1] != x.shape[:1]:
            raise ValueError(f"x has {x.shape[0]} rows, but y has shape {y.shape}")
        self._loss.check(y, self._body.width)
        return (x, y) if len(data) == 2 else (x, y, relative_weights(data[2], y))

    def initial_params(self, data: tuple[Array, ...], key: Rng) -> Leaves:
        rng = np.random.default_rng(_keys.key_of(key))
        arrays = self._body.layers.initial_params(self.input_shape, rng) | self._body.state
        params = {name: np.array(arrays[name], np.float32) for name in self._body.shapes}
        return _network_defaults.scaled_start(self, params, data) if data else params

    def batch_gradient(
        self, params: Leaves, batch: tuple[Array, ...], carry: Leaves | None, key: int
    ) -> tuple[Array, Leaves, Leaves | None]:
        self._require_rows(batch[0].shape[0], carry)
        return self._replayed(batch[0])(params, batch, key, Batch())

    def split_gradient(
        self, params: Leaves, share: Share, carry: Leaves | None, key: int
    ) -> tuple[Array | None, Leaves, Leaves | None]:
        if not self.state_names:
            return super().split_gradient(params, share, carry, key)
        if share.rows < share.parts or not self._body.can_split:
            return self.batch_gradient(params, share.take(range(share.rows)), carry, key)
        self._require_rows(share.rows, carry)
        own = share.of(share.rows)

        def means(*arrays: Array) -> list[Array]:
            return share.sum(arrays, arrays, weight=len(own) / share.rows)

        batch = Batch(mean_over_ranks=lambda array: means(array)[0])
        own_key = key_from_row(key, own.start)
        loss, grads, carry = self._gradient(params, share.take(own), own_key, batch)
        names = sorted(self._body.trained)
        loss, *sums = means(loss, *map(grads.get, names))
        return loss, grads | dict(zip(names, sums, strict=True)), carry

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
        if not self._body.normalized:
            return params
        # Each `BatchNorm` writes to its statistics.
        params = params | {name: params[name] + 0.0 for name in self.state_names}
        for x, batch in calibration_batches(data, batch_size, self._body.widest):
            batch.forward(self._body, params, x, None)
        return params

    def scores(self, params: Leaves, data: tuple[Array, ...]) -> dict[str, float]:
        (x, y, *weights), xp = data, namespace(data[1])
        sums: dict[str, Any] = {}

        def add(outputs: Array, _: Any, rows: slice) -> None:
            for name, terms in self._loss.scores(outputs, y[rows, ...]).items():
                terms = cast(terms, xp.float64)
                total = xp.sum(weighted(terms, weights[0][rows]) if weights else terms)
                sums[name] = sums[name] + total if name in sums else total

        self._body.by_chunks(params, x, add)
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
    def _body(self) -> Body:
        return Body(Sequential(self.layers), self.input_shape)

    @functools.cached_property
    def _loss(self) -> Loss:
        loss = self.loss
        return UsersLoss(loss, self._body.output_shape) if callable(loss) else LOSSES[loss]

    def _require_rows(self, rows: int, carry: Leaves | None = None) -> None:
        """Refuse one value for each channel. Later in a run, it is only the end of an epoch."""
        values = (rows * math.prod(shape[:-1]) for shape in self._body.normalized)
        if rows == 1 and carry is None and 1 in values:
            raise ValueError(
                "BatchNorm makes a batch of one row all zeros; use a larger batch_size or LayerNorm"
            )

    def _replayed(self, x: Array) -> Any:
        """`_gradient`, which a GPU may replay if it runs none of the user's code."""
        is_ours = self._body.is_built_in and not (callable(self.loss) or callable(self.penalty))
        return _kernels.replayed(self._gradient, x) if is_ours else self._gradient

    def _gradient(
        self, params: Leaves, data: tuple[Array, ...], key: int, batch: Batch, carries: bool = True
    ) -> tuple[Array, Leaves, Leaves | None]:
        (x, y, *weights), body, rows = data, self._body, data[0].shape[0]
        batch = batch.weighted(weights[0]) if weights and body.normalized else batch
        outputs, saved = batch.forward(body, params, x, key)
        if self.label_smoothing:
            y = self._loss.smoothed(y, outputs, self.label_smoothing)
        terms, gradient = self._loss.terms_and_gradient(outputs, y)
        if weights:
            terms, gradient = weighted(terms, weights[0]), weighted(gradient, weights[0])
        # Not over the batch's own total weight: that would bias the mean, and might be 0.
        loss, gradient = namespace(terms).sum(terms) / rows, gradient / rows
        _, grads = body.backward(params, saved, gradient, False)
        if self.penalty:
            value, extra = penalty_of(self.penalty, params, self.state_names)
            loss += value
            grads |= {name: grads[name] + extra[name] for name in extra if name in grads}
        # Zeros suit any optimizer, and `after_step` overwrites whatever it makes of them.
        state = {name: params[name] for name in body.state}
        grads |= {name: zeros_like(array, array.shape) for name, array in state.items()}
        carry = state | body.layers.next_state(params, saved) if state and carries else None
        return loss, {name: grads.get(name) for name in params}, carry
