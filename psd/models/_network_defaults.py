"""What `psd.fit` and the estimators choose for a network. docs/training.md lists the choices."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from .. import _checks, optim
from .._backend import Array, is_sparse, namespace, reshaped, to_numpy
from .._tree import Leaves
from ..optim._geometries import ADAM_RMS
from ..optim._standardized import Coordinates, inverse
from ._columns import Columns, input_columns, target_columns
from ._image_layers import Conv
from ._layers import Dense, Dropout, Logistic, Shape
from ._network_inputs import (
    INPUT_UNITS,
    adds_to_input,
    input_units,
    sample_of,
    some_rows,
    whitening,
)
from ._normalization import BatchNorm, LayerNorm

# AdamSpectral's step size at a batch of 100, in a short run, times the root of a unit's inputs.
_RATE = 0.17
# The share of a run for which the step size holds, before it falls to 0.
HOLD = 0.3
# The least length of a run, at a batch of this many rows.
STEPS, BATCH = 1000, 200
# Networks with more weights than this get shorter runs.
_WIDE = 50_000
# A run of up to this many epochs sees each row too seldom to need a penalty.
SHORT_RUN = 6
# The L2 penalty, as a multiple of the residuals' size and of `Defaults.chance`.
_PENALTY = 0.3
# The rest is for networks whose filters are normalised. At a batch of 100, a step moves a filter by
# this share of its size, a normalised bias by this much, and the last layer by this share.
_TURN, _SHIFT, _HEAD_TURN = 0.03, 0.03, 0.022
# The decay of the filters' momentum, the last layer's size at the start, and the epochs of a run.
_FILTER_MOMENTUM, _HEAD_SIZE, _NORMALIZED_EPOCHS = 0.8, 0.1, 4


def batch_size(model: Any, data: tuple[Array, ...]) -> int:
    """A batch whose gradient costs about as much as a spectral step, if the data has the rows."""
    # A filter is used at every pixel, so convolutions get there with fewer rows.
    if _normalized_filters(model):
        return min(max(data[0].shape[0] // 250, 32), 200)
    return min(max(data[0].shape[0] // 100, 32), 100 if _has(model, Conv) else 500)


def steps(model: Any, data: tuple[Array, ...], batch_size: int, epochs: int = 10) -> int:
    """At least ``epochs``, and on small data enough whole epochs for the loss to settle."""
    rows, least = data[0].shape[0], float(STEPS)
    if _normalized_filters(model):
        epochs = _NORMALIZED_EPOCHS
    elif not _has(model, Conv):
        # Small batches take shorter steps, so they need more.
        least = _settling_steps(model) * math.sqrt(BATCH / effective_batch(batch_size, rows))
    per_epoch = math.ceil(rows / batch_size)
    return per_epoch * max(math.ceil(least / per_epoch), epochs)


def scaled_start(model: Any, params: Leaves, data: tuple[Array, ...]) -> Leaves:
    """The layers' own start, which suits standardised data, changed to suit this data."""
    units = input_units(model, data)
    params = Defaults.of(model, _with_images(data), is_standardized=bool(units)).start(params)
    units |= whitening(model, data, units)
    return params | {name: x.astype(next(iter(params.values())).dtype) for name, x in units.items()}


def _with_images(data: tuple[Array, ...]) -> tuple[Array, ...]:
    """The data, with flat rows of pixels marked as images by one more axis.

    Many rows of many grey values from 0 to 1 need neither a unit for each column nor a penalty, and
    train faster without them.
    """
    x = data[0]
    if x.ndim != 2 or is_sparse(x) or x.shape[1] < 256 or x.shape[0] < 20 * x.shape[1]:
        return data
    sample = sample_of(data)
    is_grey = np.any((sample > 0) & (sample < 1), axis=0)
    are_pixels = sample.min() >= 0 and sample.max() <= 1 and is_grey.mean() > 0.5
    return (x[..., None], *data[1:]) if are_pixels else data


def _after_fixed_layers(model: Any, data: tuple[Array, ...]) -> np.ndarray:
    """A sample of what the first layer with parameters gets: one before it may change the unit."""
    fixed = list(itertools.takewhile(lambda pair: not pair[1].shapes, model._body.stages))
    if not fixed or any(stage.state for _, stage in fixed):
        return sample_of(data)
    rows = _checks.floats("x", some_rows(data))
    rows = reshaped(rows, (rows.shape[0], *model.input_shape))
    for _, stage in fixed:
        rows = stage.layer.forward({}, rows, None)[0]
    return to_numpy(rows).astype(float)


def optimizer(
    model: Any, params: Leaves, data: tuple[Array, ...], steps: int, batch_size: int
) -> Any:
    """AdamSpectral in standardised coordinates, with a schedule that ends after ``steps``."""
    defaults = Defaults.of(model, _with_images(data), INPUT_UNITS[0] in params)
    rows = data[0].shape[0]
    sizes = defaults.step_sizes(steps, effective_batch(batch_size, rows))
    sizes = dict.fromkeys(params, 0.0) | sizes
    inner = optim.adamspectral({k: optim.LinearDecay(x, steps, HOLD) for k, x in sizes.items()})
    if _normalized_filters(model):
        pace = _pace(steps, effective_batch(batch_size, rows))
        inner = optim.partition(_speedrun_groups(model, pace, steps), default=inner)
    scaling, penalty = defaults.scaling(), defaults.noise_penalty(steps * batch_size / rows)
    if scaling == optim.Scaling():
        return inner
    return optim.Standardized(inner, scaling, noise_penalty=penalty, warmup=min(steps, STEPS) // 2)


def _normalized_filters(model: Any) -> dict[str, Shape]:
    """The names and shapes of the trained filters whose size a `BatchNorm` cancels."""
    stages = [pair for pair in model._body.stages if pair[1].full_names]
    return {
        prefix + "weight": stage.shapes["weight"]
        for (prefix, stage), (_, after) in itertools.pairwise(stages)
        if isinstance(stage.layer, Conv) and stage.shapes and isinstance(after.layer, BatchNorm)
    }


def _speedrun_groups(model: Any, pace: float, steps: int) -> dict[str, Any]:
    """The optimizers of normalised filters, their biases and the last layer, after airbench."""
    groups, turn = {}, _TURN * pace
    # Steps lengthen a filter, so later ones would turn it less. This decay holds its length: a step
    # adds turn² to the square of that, and momentum repeats it.
    decay = turn**2 * (1 + _FILTER_MOMENTUM) / (1 - _FILTER_MOMENTUM) / 2
    for name, shape in _normalized_filters(model).items():
        rate = turn / ADAM_RMS / math.sqrt(math.prod(shape[1:]))
        schedule = optim.LinearDecay(rate, steps)
        groups[name] = optim.adamspectral(schedule, _FILTER_MOMENTUM, weight_decay=decay / rate)
    norms = (prefix for prefix, stage in model._body.stages if isinstance(stage.layer, BatchNorm))
    rates = {prefix + "bias": _SHIFT * pace for prefix in norms}
    if head := _head(model):
        # However short the run, it must have time to grow to twice a layer's usual size.
        rates[head] = max(_HEAD_TURN * pace, 4 / steps) / math.sqrt(model.param_shapes()[head][1])
    adam = {k: optim.adam(optim.LinearDecay(x, steps), decay=0.99) for k, x in rates.items()}
    return groups | adam


def _head(model: Any) -> str | None:
    """The name of the last layer's weight, if that is dense and follows normalised filters."""
    prefix, stage = model._body.stages[-1]
    is_head = isinstance(stage.layer, Dense) and _normalized_filters(model)
    return prefix + "weight" if is_head else None


def _pace(steps: int, batch_size: int) -> float:
    """Larger batches have less noise and bear longer steps; long runs gain from shorter ones."""
    return math.sqrt(min(max(batch_size, 50), 500) / 100) * min(STEPS / steps, 1) ** 0.25


def _has(model: Any, kind: type) -> bool:
    return any(isinstance(stage.layer, kind) for _, stage in model._body.stages)


def _settling_steps(model: Any) -> float:
    """About how long a dense network takes. A wide one settles sooner."""
    weights = sum(map(math.prod, model.param_shapes().values()))
    return STEPS * min(max(math.sqrt(_WIDE / weights), 1 / 3), 1)


def _has_offset(mean: np.ndarray, spread: np.ndarray) -> bool:
    """Whether float32 would keep under four digits of a column's variation."""
    return bool(np.any((spread > 0) & (np.abs(mean) > 1e3 * spread)))


def effective_batch(batch_size: int, rows: int) -> int:
    """However few the rows, all of them together give a gradient without noise."""
    return max(batch_size, BATCH) if batch_size >= rows else batch_size


@dataclass(frozen=True)
class Defaults:
    """The choices for one network that depend on its data.

    Attributes
    ----------
    model : Network
    inputs : Columns, or float
        A table's columns, or the one factor by which images are to be divided.
    targets : Columns, or None for classes
    has_offset : bool
        Whether the inputs lie so far from 0 that float32 would round their differences away.
    """

    model: Any
    inputs: Columns | float
    targets: Columns | None
    has_offset: bool = False

    @classmethod
    def of(cls, model: Any, data: tuple[Array, ...], is_standardized: bool = False) -> Self:
        """Measure checked data: ``x``, ``y`` and perhaps weights."""
        x, y, *weights = data
        is_regression = model.loss in ("squared_error", "poisson")
        if adds_to_input(model) and not is_sparse(x):
            y = _checks.floats("y", reshaped(y, x.shape)) - _checks.floats("x", x)
        targets = target_columns(y, *weights) if is_regression else None
        skipped = (Dropout, BatchNorm, LayerNorm) if is_standardized else Dropout
        first = next(
            (s.layer for _, s in model._body.stages if not isinstance(s.layer, skipped)), None
        )
        if isinstance(first, Dense) and x.ndim == 2:
            columns = input_columns(x, *weights)
            if not is_standardized:
                return cls(model, columns, targets)
            left = columns._replace(mean=0 * columns.mean, spread=np.sign(columns.spread))
            return cls(model, left, targets, _has_offset(columns.mean, columns.spread))
        # Pixels share a unit, and need no change if it is near 1.
        sample = _after_fixed_layers(model, data)
        size = math.sqrt(np.mean(np.square(sample, dtype=float))) or 1.0
        is_frozen = isinstance(first, Conv) and first.frozen
        if is_standardized or is_frozen or isinstance(first, BatchNorm | LayerNorm):
            factor = 1.0
        else:
            factor = size / min(max(size, 0.25), 2.0)
            if isinstance(first, Dense) and (factor != 1 or sample.std() < size / 10):
                return cls(model, input_columns(x, *weights), targets)
        # Standardising takes the mean from float32 with no rounding.
        is_exact = is_standardized and x.dtype == namespace(x).float32
        has_offset = not is_exact and _has_offset(sample.mean(axis=0), sample.std(axis=0))
        return cls(model, factor, targets, has_offset)

    def scaling(self) -> optim.Scaling:
        """The coordinates in which to step."""
        first, stage = self._layers[0]
        fields: dict[str, Any] = {}
        if isinstance(self.inputs, Columns):
            fields = {"input_mean": self.inputs.mean, "input_spread": self.inputs.spread}
        elif self.inputs != 1 and len(stage.shapes.get("weight", ())) > 1:
            fields = {"input_spread": [self.inputs]}
        return optim.Scaling(first if fields else None, **fields, **self._output_scaling())

    def _output_scaling(self) -> dict[str, Any]:
        if self.targets is None:
            return {}
        (last, stage), mean, spread = (
            self.model._body.stages[-1],
            self.targets.mean,
            self.targets.spread,
        )
        if not isinstance(stage.layer, Dense):
            # Its parameters serve many outputs each.
            mean, spread = mean.mean(keepdims=True), np.sqrt(np.mean(spread**2, keepdims=True))
        units = spread**2
        if self.model.loss == "poisson":
            units = np.where(mean > 0, mean, 1.0)
            mean, spread = np.log(units), np.ones_like(units)
        if not {"weight", "bias"} <= stage.shapes.keys():
            return {"loss_units": units}
        return {"last": last, "output_mean": mean, "output_spread": spread, "loss_units": units}

    def start(self, params: Leaves) -> Leaves:
        """Raw parameters, from NumPy ones that suit standardised data."""
        dtype = np.result_type(self.dtype, *params.values())
        params = {name: param.astype(float) for name, param in params.items()}
        for prefix, stage in self._layers:
            if isinstance(stage.layer, Dense | Conv):
                params[prefix + "weight"] *= self.weight_size
        if head := _head(self.model):
            params[head] *= _HEAD_SIZE
        if isinstance(self.inputs, Columns):
            prefix = self._layers[0][0]
            units, inputs = params[prefix + "weight"].shape
            # Training seldom visits a rare column, so it would keep the noise that it starts with.
            params[prefix + "weight"] *= np.sqrt(np.minimum(self.inputs.variance, 1))
            if len(self._layers) > 1:
                # With few inputs, units that all bend at the mean would be much alike.
                params[prefix + "bias"] += np.linspace(-1, 1, units) * math.sqrt(3 / inputs)
        params = Coordinates(self.scaling(), next(iter(params.values()))).raw(params)
        return {name: param.astype(dtype) for name, param in params.items()}

    @property
    def dtype(self) -> type:
        """float32, unless it would lose the data to an offset, or overflow a squared gradient."""
        measured = [each for each in (self.inputs, self.targets) if isinstance(each, Columns)]
        if self.has_offset or any(_has_offset(each.mean, each.spread) for each in measured):
            return np.float64
        inputs = self.inputs.spread if isinstance(self.inputs, Columns) else np.array([self.inputs])
        targets = self.targets.spread if self.targets else np.ones(1)
        digits = [np.abs(np.log10(s[s > 0])).max(initial=0) for s in (inputs, targets)]
        return np.float64 if digits[0] + 2 * digits[1] > 15 else np.float32

    def step_sizes(self, steps: int, batch_size: int) -> dict[str, float]:
        """AdamSpectral's for each parameter, in the coordinates of `scaling`."""
        rate = _RATE * self.weight_size * _pace(steps, batch_size)
        if self.is_table:
            # A run that is too short to settle must hurry.
            rate *= min(max(_settling_steps(self.model) / steps, 1) ** 0.25, 2)
        if len(self.model._body.stages) == 1:
            # A linear model has no other layer to share the way with.
            rate *= 4
        # Weights start at one over the root of their inputs, and steps keep in proportion.
        sizes = {
            name: rate / math.sqrt(max(math.prod(shape[1:]), 16 if len(shape) == 2 else 256))
            for name, shape in self.model.param_shapes().items()
        }
        if self.is_table:
            # With few columns, the first layer must move far to place each unit's bend.
            prefix, columns = self._layers[0][0], self.columns
            sizes[prefix + "weight"] = rate / 3 / math.sqrt(max(columns, 1))
            sizes[prefix + "bias"] = rate / math.sqrt(min(max(columns, 16), 256))
        return sizes

    def noise_penalty(self, epochs: float) -> float:
        """That of `psd.optim.Standardized`, for a run of this length.

        A linear model, and one with a penalty of its own, should reach the minimum that it has.
        """
        if self.model.penalty:
            return 0.0
        # Depth makes a large output cheap, but a stronger penalty would pull a deep network to 0.
        depth = min(len(self._layers) - 1, 3)
        penalty = _PENALTY * self.chance * math.sqrt(depth) / self.weight_size**1.5
        if self.targets is None:
            # The residuals of probabilities are about a fifth of what their loss suggests.
            penalty /= 5
        elif self.model.loss == "poisson":
            # Those of rare counts are several times their mean, which is the loss's unit.
            penalty *= max(float(np.mean(self.targets.spread * inverse(self.targets.mean))), 1)
        return penalty * max(1 - SHORT_RUN / epochs, 0)

    @property
    def is_table(self) -> bool:
        """Whether each input has a unit of its own."""
        return isinstance(self.inputs, Columns)

    @property
    def columns(self) -> float:
        """The number of a table's columns, in which a rare one counts for less."""
        return float(self.inputs.variance.sum()) if isinstance(self.inputs, Columns) else 0.0

    @property
    def chance(self) -> float:
        """How strongly a hidden unit can correlate with pure noise: ``sqrt(columns / rows)``.

        Collinear columns count as the few directions that they span. It is less with under 8
        columns, where units cannot single out rows and a curve needs large weights.
        """
        if not isinstance(self.inputs, Columns):
            return 0.0
        columns = max(self.columns - self.inputs.repeated, 0)
        return math.sqrt(min(columns / self.inputs.rows, 1)) * min(columns / 8, 1) ** 2

    @property
    def weight_size(self) -> float:
        """Logistic units need larger weights, since their slope is at most a quarter."""
        return 2.5 if _has(self.model, Logistic) else 1.0

    @property
    def _layers(self) -> list[tuple[str, Any]]:
        """Those with parameters. Normalisation counts only if there is nothing else."""
        trained = [pair for pair in self.model._body.stages if pair[1].shapes]
        return [p for p in trained if not isinstance(p[1].layer, BatchNorm | LayerNorm)] or trained
