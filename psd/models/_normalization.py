"""Batch normalisation and layer normalisation."""

import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .. import _checks, _kernels
from .._backend import (
    Array,
    asarray_like,
    cast,
    namespace,
    reshaped,
    take_rows,
    to_numpy,
    zeros_like,
)
from .._kinds import storable
from .._tree import Leaves
from ._layers import GELU, Layer, ReLU, Shape, SiLU
from ._rows import row_slices

# The share of a batch in the running statistics. It is PyTorch's.
_MOMENTUM = 0.1
# A calibration takes enough rows for this many outputs of the widest layer, and at least so many.
_CALIBRATION_ENTRIES, _CALIBRATION_ROWS = 2**22, 1000


class Batch(NamedTuple):
    """What `BatchNorm` must know about its rows, and the layers around it need not.

    Attributes
    ----------
    weights : array of shape (rows,), or None
        Their mean over the whole batch is 1.
    mean_over_ranks : function
        From an array for this MPI rank's rows to its mean over the ranks, by their numbers of rows.
    calibration : float or None
        In a calibration, this batch's share of all the rows so far.
    """

    weights: Array | None = None
    mean_over_ranks: Callable[[Array], Array] = lambda values: values
    calibration: float | None = None

    def weighted(self, weights: Array | None) -> "Batch":
        """With these weights for the rows. If all are 0, the rows count equally."""
        if weights is None:
            return self
        xp = namespace(weights)
        mean = self.mean_over_ranks(xp.mean(weights, keepdims=True))
        is_empty = cast(mean == 0, weights.dtype)
        return self._replace(weights=(weights + is_empty) / (mean + is_empty))

    def moments(self, x: Array) -> tuple[Array, Array]:
        """Each channel's mean and variance over the whole batch, in float64."""
        weights = None if self.weights is None else cast(self.weights, x.dtype)
        own_mean, own_variance = _kernels.moments(x, weights)
        share = 1.0 if weights is None else namespace(x).mean(self.weights)
        mean = self.mean_over_ranks(share * own_mean)
        return mean, self.mean_over_ranks(share * (own_variance + (own_mean - mean) ** 2))

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Describe the rows of the forward passes in this block."""
        token = _BATCH.set(self)
        try:
            yield
        finally:
            _BATCH.reset(token)


_BATCH: ContextVar[Batch] = ContextVar("batch", default=Batch())  # noqa: B039, it is immutable


def calibration_batches(
    data: tuple[Array, ...], batch_size: int, widest: int
) -> Iterator[tuple[Array, Batch]]:
    """The rows on which to measure the statistics, for a network whose layers are so wide."""
    x, _, *given = data
    weights = to_numpy(given[0]) if given else np.ones(x.shape[0])
    # At random, since the rows may be sorted by class, or take the classes in turn.
    rows = np.random.default_rng(0).permutation(np.flatnonzero(weights))
    rows = rows[: max(_CALIBRATION_ENTRIES // widest, _CALIBRATION_ROWS)]
    size, total = max(next(row_slices(len(rows), widest)).stop, batch_size), 0.0
    for some in np.array_split(rows, max(len(rows) // size, 1)):
        total += (weight := float(weights[some].sum()))
        numbers, batch = asarray_like(some, x), Batch(calibration=weight / total)
        yield take_rows(x, numbers), batch.weighted(take_rows(given[0], numbers) if given else None)


@dataclass(frozen=True)
class _Norm(Layer):
    scale: bool = True
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        if not (epsilon := _checks.number("epsilon", self.epsilon)):
            raise ValueError("epsilon must be above 0, or a constant input would give NaN")
        _checks.store(self, scale=_checks.flag("scale", self.scale), epsilon=epsilon)

    def param_shapes(self, shape: Shape) -> dict[str, Shape]:
        return dict.fromkeys(("scale", "bias") if self.scale else ("bias",), shape[-1:])

    def initial_params(self, shape: Shape, rng: np.random.Generator) -> Leaves:
        first = {"scale": 1, "bias": 0}
        return {name: np.full(shape[-1], first[name], "f") for name in self.param_shapes(shape)}


@storable("batch_norm")
@dataclass(frozen=True)
class BatchNorm(_Norm):
    """``(x - mean) / sqrt(variance + epsilon) * scale + bias`` for each entry of the last axis.

    In training, the mean and the variance are those of the batch, over its rows and pixels. They
    follow the sample weights, and span all MPI ranks. In prediction they are the state ``"mean"``
    and ``"variance"``, which `psd.fit` measures for the parameters that it returns.

    Parameters
    ----------
    scale : bool
        Whether to learn ``scale``. Otherwise it is 1.
    epsilon : float

    Examples
    --------
    >>> from psd.models import BatchNorm, Dense, Network, ReLU
    >>> Network(4, [Dense(8), BatchNorm(), ReLU(), Dense(2)]).state_names
    ('1.mean', '1.variance')
    """

    def initial_state(self, shape: Shape) -> Leaves:
        return {"mean": np.zeros(shape[-1], "f"), "variance": np.ones(shape[-1], "f")}

    def forward(self, params: Leaves, x: Array, key: int | None) -> tuple[Array, Any]:
        batch: Batch | None = _BATCH.get()
        if batch and (key is not None or batch.calibration is not None):
            mean, variance = batch.moments(x)
            if batch.calibration is not None:
                # `Network.calibrated` has made copies for this.
                merged = _merged(params, mean, variance, batch.calibration)
                params["mean"][...], params["variance"][...] = merged.values()
        else:
            batch, mean, variance = None, params["mean"], params["variance"]
        gain = params.get("scale", 1.0) * (variance + self.epsilon) ** -0.5
        arguments = x, mean, gain, params["bias"], getattr(self, "activation", None)
        return _kernels.normalize(*arguments), (arguments, variance, batch)

    def backward(
        self, params: Leaves, saved: Any, gradient: Array, wants_input: bool
    ) -> tuple[Array | None, Leaves]:
        arguments, variance, batch = saved
        (x, mean, gain, bias, activation), variance = arguments, variance + self.epsilon
        inner, sums = _kernels.normalize_backward(x, mean, gain, bias, activation, gradient)
        grads = {"bias": cast(sums[0, :], x.dtype)}
        if self.scale:
            grads["scale"] = cast(sums[1, :] * variance**-0.5, x.dtype)
        if not wants_input or batch is None:
            return inner * gain if wants_input else None, grads
        # Each row also acts on the others, through the mean and through the variance.
        pulls = batch.mean_over_ranks(sums) * (-gain / math.prod(x.shape[:-1]))
        weights = None if batch.weights is None else cast(batch.weights, x.dtype)
        slope, offset = pulls[1, :] / variance, pulls[0, :]
        return _kernels.centered_sum(inner, gain, x, mean, slope, offset, weights), grads

    def next_state(self, params: Leaves, saved: Any) -> Leaves:
        (_, mean, *_), variance, _ = saved
        return _merged(params, mean, variance, _MOMENTUM)


def _merged(params: Leaves, mean: Array, variance: Array, share: float) -> Leaves:
    """The statistics of the earlier rows together with a batch. One row is batch enough."""
    old_mean, old_variance = (cast(params[name], mean.dtype) for name in ("mean", "variance"))
    gap = mean - old_mean
    new = {
        "mean": (1 - share) * old_mean + share * mean,
        "variance": (1 - share) * (old_variance + share * gap * gap) + share * variance,
    }
    return {name: cast(values, params[name].dtype) for name, values in new.items()}


@dataclass(frozen=True)
class _FusedBatchNorm(BatchNorm):
    """A batch normalisation and the activation that follows it, in one pass."""

    activation: str | None = None


def with_activation(norm: BatchNorm, layer: Layer) -> Layer | None:
    """One layer that does the work of both, or None if the kernels cannot."""
    names: dict[type, str] = {ReLU: "relu", GELU: "gelu", SiLU: "silu"}
    name = names.get(type(layer))
    return _FusedBatchNorm(**vars(norm), activation=name) if name else None


@storable("layer_norm")
@dataclass(frozen=True)
class LayerNorm(_Norm):
    """``(x - mean) / sqrt(variance + epsilon) * scale + bias``, by the last axis's own statistics.

    So each row of a table, or each pixel of an image, is normalised alone, and training and
    prediction are the same.

    Parameters
    ----------
    scale : bool
        Whether to learn ``scale``. Otherwise it is 1.
    epsilon : float
    """

    def output_shape(self, shape: Shape) -> Shape:
        if shape[-1] == 1:
            raise ValueError(f"LayerNorm would erase rows of shape {shape}, whose last axis is 1")
        return shape

    def forward(self, params: Leaves, x: Array, key: int | None) -> tuple[Array, Any]:
        rows = reshaped(x, (-1, x.shape[-1]))
        # A product gives the means of short rows several times faster than `mean`.
        even = zeros_like(x, (x.shape[-1], 1)) + 1 / x.shape[-1]
        z = rows - _kernels.matmul(rows, even)
        # This takes out the rounding of a large mean.
        z -= _kernels.matmul(z, even)
        gain = (_kernels.matmul(z * z, even) + self.epsilon) ** -0.5
        z *= gain
        output = z * params.get("scale", 1.0)
        output += params["bias"]
        return reshaped(output, x.shape), (z, gain, even)

    def backward(
        self, params: Leaves, saved: Any, gradient: Array, wants_input: bool
    ) -> tuple[Array | None, Leaves]:
        z, gain, even = saved
        rows = reshaped(gradient, z.shape)
        grads = {"bias": _kernels.column_sums(rows)}
        if self.scale:
            grads["scale"] = _kernels.column_sums(rows * z)
            rows = rows * params["scale"]
        if not wants_input:
            return None, grads
        result = rows - z * _kernels.matmul(rows * z, even)
        result -= _kernels.matmul(rows, even)
        result *= gain
        return reshaped(result, gradient.shape), grads
