"""What `psd.fit` chooses for a network when it is not told."""

import math
from typing import Any

import numpy as np

from .. import optim
from .._backend import Array, is_sparse
from .._tree import Leaves
from ._image_layers import Conv
from ._layers import Dense, Logistic
from ._rows import host_sample

# AdamSpectral's step size at a batch of 100, in a short run, times the root of a unit's inputs.
_NETWORK_RATE = 0.17
# Fewer inputs than these do not lengthen the step of a dense matrix, and of anything else.
_FEWEST_DENSE_INPUTS, _FEWEST_INPUTS = 16, 256


def _samples(data: tuple[Array, ...]) -> tuple[Array, Array]:
    x, y = data[:2]
    return x[:: math.ceil(x.shape[0] / 256)].astype(float) if is_sparse(x) else host_sample(
        x
    ), host_sample(y)


def _units(model: Any, data: tuple[Array, ...]) -> dict[str, float]:
    """How large each parameter should be for this data, if 1 suits standardised data."""
    units, (x, y) = dict.fromkeys(model.param_shapes(), 1.0), _samples(data)
    size = math.sqrt((x.power(2) if is_sparse(x) else x * x).mean()) or 1.0
    prefix, first = next((prefix, stage) for prefix, stage in model._stages if stage.shapes)
    if "weight" in first.shapes:
        units[prefix + "weight"] = min(max(size, 0.25), 2.0) / size
    if any(isinstance(stage.layer, Logistic) for _, stage in model._stages):
        # Its slope is at most a quarter.
        units = {name: 2.5 * unit for name, unit in units.items()}
    if model.loss == "squared_error":
        prefix, last = model._stages[-1]
        for name in last.shapes:
            units[prefix + name] *= math.sqrt(y.var(axis=0).mean()) or 1.0
    return units | dict.fromkeys(model.state_names, 1.0)


def scaled_start(model: Any, params: Leaves, data: tuple[Array, ...]) -> Leaves:
    """The layers' own start, which suits standardised data, changed to suit this data."""
    units, (prefix, last) = _units(model, data), model._stages[-1]
    params = {name: np.asarray(units[name] * param) for name, param in params.items()}
    if model.loss != "squared_error":
        return params
    x, y = _samples(data)
    if isinstance(last.layer, Dense):
        params[prefix + "bias"] += y.mean(axis=0).ravel()
    # Optimizers square the gradients, which might overflow float32.
    if y.var(axis=0).max() * max(abs(x).max(), 1) > 1e17:
        return {name: param.astype(float) for name, param in params.items()}
    return params


def batch_size(model: Any, data: tuple[Array, ...]) -> int:
    """A batch whose gradient costs about as much as a spectral step, if the data has the rows."""
    # A filter is used at every pixel, so convolutions get there with fewer rows.
    largest = 100 if any(isinstance(stage.layer, Conv) for _, stage in model._stages) else 500
    return min(max(data[0].shape[0] // 100, 32), largest)


def steps(model: Any, data: tuple[Array, ...], batch_size: int) -> int:
    """Ten epochs."""
    return 10 * math.ceil(data[0].shape[0] / batch_size)


def _peaks(
    model: Any, params: Leaves, data: tuple[Array, ...], steps: int, batch_size: int
) -> dict[str, float]:
    """AdamSpectral's step sizes.

    Larger batches have less noise and bear longer steps; long runs gain from shorter ones.
    """
    units = _units(model, data)
    rate = _NETWORK_RATE * math.sqrt(min(max(batch_size, 50), 500) / 100)
    rate *= min(1000 / steps, 1.0) ** 0.25
    if len(model._stages) == 1:
        # A linear model has no other layer to share the way with.
        rate *= 4
    peaks = {}
    for name, param in params.items():
        # Weights start at one over the root of their inputs, and steps keep in proportion.
        fewest = _FEWEST_DENSE_INPUTS if param.ndim == 2 else _FEWEST_INPUTS
        peaks[name] = rate * units[name] / math.sqrt(max(math.prod(param.shape[1:]), fewest))
    return peaks


def optimizer(
    model: Any, params: Leaves, data: tuple[Array, ...], steps: int, batch_size: int
) -> Any:
    """AdamSpectral, with a schedule that ends after ``steps``."""
    peaks = _peaks(model, params, data, steps, batch_size).items()
    return optim.adamspectral({name: optim.LinearDecay(x, steps, hold=0.3) for name, x in peaks})
