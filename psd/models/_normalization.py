"""Batch normalisation and layer normalisation."""

import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .. import _checks, _kernels
from .._backend import Array, asarray_like, cast, namespace, take_rows, to_numpy
from .._kinds import storable
from .._tree import Leaves
from ._layers import Fusing, Shape

# The share of a batch in the running statistics. It is PyTorch's.
_MOMENTUM = 0.1
# A pass of a calibration makes this many outputs of the widest layer. It goes on to so many rows.
_CALIBRATION_ENTRIES, _CALIBRATION_ROWS = 2**22, 1000


class Batch(NamedTuple):
    """What `BatchNorm` must know about its rows, and the layers around it need not.

    Attributes
    ----------
    weights : array of shape (rows,), or None
        Their mean over the whole batch is 1.
    mean_over_ranks : function or None
        From an array for this MPI rank's rows to its mean over the ranks, by their numbers of rows.
    calibration : (float, int) or None
        In a calibration, these rows' share of all so far, and the size of a batch in training.
    """

    weights: Array | None = None
    mean_over_ranks: Callable[[Array], Array] | None = None
    calibration: tuple[float, int] | None = None

    def pooled(self, values: Array) -> Array:
        """The mean over the ranks, if there are several."""
        return self.mean_over_ranks(values) if self.mean_over_ranks else values

    def weighted(self, weights: Array) -> "Batch":
        """With these weights for the rows. If all are 0, the rows count equally."""
        mean = self.pooled(namespace(weights).mean(weights, keepdims=True))
        is_empty = cast(mean == 0, weights.dtype)
        return self._replace(weights=(weights + is_empty) / (mean + is_empty))

    def weights_for(self, x: Array) -> Array | None:
        """The weights in the dtype of ``x``."""
        return None if self.weights is None else cast(self.weights, x.dtype)

    def moments(self, x: Array) -> tuple[Array, Array]:
        """Each channel's mean and variance over the whole batch, in float64."""
        own_mean, own_variance = _kernels.moments(x, self.weights_for(x))
        if not self.mean_over_ranks:
            return own_mean, own_variance
        share = 1.0 if self.weights is None else namespace(x).mean(self.weights)
        mean = self.pooled(share * own_mean)
        return mean, self.pooled(share * (own_variance + (own_mean - mean) ** 2))

    def forward(self, layer: Any, params: Leaves, x: Array, key: int | None) -> tuple[Array, Any]:
        """The layer's forward pass on these rows."""
        token = _BATCH.set(self)
        try:
            return layer.forward(params, x, key)
        finally:
            _BATCH.reset(token)


_BATCH: ContextVar[Batch] = ContextVar("batch", default=Batch())  # noqa: B039, it is immutable


def calibration_batches(
    data: tuple[Array, ...], batch_size: int, widest: int
) -> Iterator[tuple[Array, Batch]]:
    """The rows on which to measure the statistics, for a network whose layers are so wide."""
    x, _, *given = data
    weights = to_numpy(given[0]) if given else np.ones(x.shape[0])
    size, total = max(_CALIBRATION_ENTRIES // widest, batch_size), 0.0
    # At random, since the rows may be sorted by class, or take the classes in turn.
    rows = np.random.default_rng(0).permutation(np.flatnonzero(weights))
    rows = rows[: max(size, _CALIBRATION_ROWS)]
    for some in np.array_split(rows, max(len(rows) // size, 1)):
        total += (weight := float(weights[some].sum()))
        numbers, batch = asarray_like(some, x), Batch(calibration=(weight / total, batch_size))
        batch = batch.weighted(take_rows(given[0], numbers)) if given else batch
        yield take_rows(x, numbers), batch


@dataclass(frozen=True)
class _Norm(Fusing):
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

    def _grads(self, scale: Array, bias: Array) -> Leaves:
        return {"scale": scale, "bias": bias} if self.scale else {"bias": bias}


@storable("batch_norm")
@dataclass(frozen=True)
class BatchNorm(_Norm):
    """``(x - mean) / sqrt(variance + epsilon) * scale + bias`` for each entry of the last axis.

    In training, the mean and the variance are those of the batch, over its rows and pixels. They
    follow the sample weights, and span all MPI ranks. In prediction they are the state ``"mean"``
    and ``"variance"``, which `psd.fit` measures for the parameters that it returns. A channel that
    is constant in some batches, as a rare category is, gets the variance of the other batches.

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

    def _pass(
        self, params: Leaves, x: Array, key: int | None, activation: str | None = None
    ) -> tuple[Array, Any]:
        batch = _BATCH.get()
        is_measured = key is not None or batch.calibration is not None
        mean, variance = batch.moments(x) if is_measured else (params["mean"], params["variance"])
        if batch.calibration:
            variance = _calibrate(params, x, mean, variance, *batch.calibration)
        inverse = (cast(variance, x.dtype) + self.epsilon) ** -0.5
        gain = params["scale"] * inverse if self.scale else inverse
        # What rounding takes from the mean goes to the shift.
        center = cast(mean, x.dtype)
        excess = cast(center - mean, x.dtype) if is_measured else None
        shift = params["bias"] + excess * gain if is_measured else params["bias"]
        arguments = x, activation, shift, gain, center
        return _kernels.activation(*arguments), (arguments, inverse, excess, batch, mean, variance)

    def backward(
        self, params: Leaves, saved: Any, gradient: Array, wants_input: bool
    ) -> tuple[Array | None, Leaves]:
        (x, _, _, gain, center), inverse, excess, batch, *_ = saved
        for_x, for_bias, for_gain = _kernels.activation_backward(gradient, *saved[0])
        for_scale = (for_gain if excess is None else for_gain + excess * for_bias) * inverse
        if wants_input and excess is not None:
            # Each row also acts on the others, through the mean and through the variance.
            pull = gain / -math.prod(x.shape[:-1])
            slope = batch.pooled(for_scale) * inverse * pull
            shift = batch.pooled(for_bias) * pull + excess * slope
            for_x = _kernels.add_affine(for_x, x, shift, slope, center, batch.weights_for(x))
        return for_x, self._grads(for_scale, for_bias)

    def next_state(self, params: Leaves, saved: Any) -> Leaves:
        *_, mean, variance = saved
        return _merged(params, mean, variance, _MOMENTUM)


def _calibrate(
    params: Leaves, x: Array, mean: Array, variance: Array, share: float, batch_size: int
) -> Array:
    """Add these rows to the statistics in ``params``, in place, and return their own variance.

    That is the variance in the batches in which a channel varies. In the others it is normalised to
    0, so training never saw the gain that a rare column would get from the variance of all rows.
    """
    xp, count = namespace(x), max(x.shape[0] // batch_size, 1)
    batches = xp.reshape(x[: x.shape[0] // count * count, ...], (count, -1, x.shape[-1]))
    varying = xp.sum(cast(xp.any(batches != batches[:, :1, :], axis=1), mean.dtype), axis=0)
    rarity = count / xp.where(varying > 0, varying, count)
    # Nothing was learnt of a constant channel, so a new value in it must not be magnified.
    variance = xp.where(variance > 0, variance * rarity, 1.0)
    params["mean"][...], params["variance"][...] = _merged(params, mean, variance, share).values()
    return variance


def _merged(params: Leaves, mean: Array, variance: Array, share: float) -> Leaves:
    """The statistics of the earlier rows together with a batch. One row is batch enough."""
    old_mean, old_variance = (cast(params[name], mean.dtype) for name in ("mean", "variance"))
    gap = mean - old_mean
    new = {
        "mean": (1 - share) * old_mean + share * mean,
        "variance": (1 - share) * (old_variance + share * gap * gap) + share * variance,
    }
    return {name: cast(values, params[name].dtype) for name, values in new.items()}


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

    def _pass(
        self, params: Leaves, x: Array, key: int | None, activation: str | None = None
    ) -> tuple[Array, Any]:
        z, gains = _kernels.standardize(x, self.epsilon)
        arguments = z, activation, params["bias"], params.get("scale")
        return _kernels.activation(*arguments), (arguments, gains)

    def backward(
        self, params: Leaves, saved: Any, gradient: Array, wants_input: bool
    ) -> tuple[Array | None, Leaves]:
        arguments, gains = saved
        for_z, for_bias, for_scale = _kernels.activation_backward(gradient, *arguments)
        for_x = _kernels.standardize_backward(for_z, arguments[0], gains) if wants_input else None
        return for_x, self._grads(for_scale, for_bias)
