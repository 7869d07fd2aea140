"""What `psd.fit` chooses when it is not told. docs/training.md gives the evidence."""

import math
from collections.abc import Mapping

from .. import optim
from .._backend import Array
from .._tree import Leaves
from ..models import RBM, Conv, Model, Network
from ..optim._geometries import ADAM_RMS

# AdamSpectral's step size at a batch of 100, in a short run, times the root of a unit's inputs.
_NETWORK_RATE = 0.17
# Fewer inputs than these do not lengthen the step of a dense matrix, and of anything else.
_FEWEST_DENSE_INPUTS, _FEWEST_INPUTS = 16, 256
# RMSspectral's step size at a batch of 250, in a short run, times the root of the weights' number.
_RBM_RATE = 0.25
_VISIBLE_RATE = 0.04
# An RBM's weight decay for each weight per row of data, and its limits. With less, training leaves
# heavy modes that its chains never visit.
_RBM_DECAY, _LEAST_RBM_DECAY, _MOST_RBM_DECAY = 0.08, 0.5, 16.0


def default_batch_size(model: Model, data: tuple[Array, ...]) -> int:
    """A batch whose gradient costs about as much as a spectral step, if the data has the rows."""
    if isinstance(model, RBM):
        return 250
    if not isinstance(model, Network):
        return 100
    # A filter is used at every pixel, so convolutions get there with fewer rows.
    largest = 100 if any(isinstance(layer, Conv) for layer in model.layers) else 500
    return min(max(data[0].shape[0] // 100, 32), largest)


def _for_rbm(rbm: RBM, rows: int, steps: int, batch_size: int) -> optim.Optimizer:
    """RMSspectral: momentum helps networks, but it outruns persistent chains."""
    weights = rbm.n_visible * rbm.n_hidden
    # A weight between spins has the effect of four times that weight between binary units.
    gain = 4 if rbm.units == "spin" else 1
    pace = math.sqrt(min(batch_size, 250) / 250) * min(600 / steps, 1.0) ** 0.35 / gain
    decay = gain * min(max(_RBM_DECAY * weights / rows, _LEAST_RBM_DECAY), _MOST_RBM_DECAY)
    schedule = optim.LinearDecay(pace * _RBM_RATE / math.sqrt(weights), steps)
    # `flat` follows signs, so faint grey would lift a dark pixel's bias until a new mode forms.
    for_visible = optim.rmsprop(optim.LinearDecay(pace * _VISIBLE_RATE, steps), damping=1e-2)
    return optim.partition(
        {"weight": optim.rmsspectral(schedule, weight_decay=decay), "visible_bias": for_visible},
        default=optim.rmsspectral(schedule),
    )


def _peaks(
    model: Model, params: Leaves, data: tuple[Array, ...], steps: int, batch_size: int
) -> dict[str, float]:
    """AdamSpectral's step sizes.

    Larger batches have less noise and bear longer steps; long runs gain from shorter ones.
    """
    units = model._units(*data) if isinstance(model, Network) else dict.fromkeys(params, 1.0)
    rate = _NETWORK_RATE * math.sqrt(min(max(batch_size, 50), 500) / 100 if data else 5)
    rate *= min(1000 / steps, 1.0) ** 0.25
    if isinstance(model, Network) and len(model.layers) == 1:
        # A linear model has no other layer to share the way with.
        rate *= 4
    peaks = {}
    for name, param in params.items():
        # Weights start at one over the root of their inputs, and steps keep in proportion.
        fewest = _FEWEST_DENSE_INPUTS if param.ndim == 2 else _FEWEST_INPUTS
        peaks[name] = rate * units[name] / math.sqrt(max(math.prod(param.shape[1:]), fewest))
    return peaks


def default_moves(
    model: Model, params: Leaves, data: tuple[Array, ...], steps: int, batch_size: int
) -> dict[str, float]:
    """How far the default optimizer's first step moves a typical entry, at a scale of 1."""
    peaks = _peaks(model, params, data, steps, batch_size)
    return {name: peaks[name] * (ADAM_RMS if p.ndim > 1 else 1) for name, p in params.items()}


def default_optimizer(
    model: Model,
    params: Leaves,
    data: tuple[Array, ...],
    steps: int,
    batch_size: int,
    scales: Mapping[str, float] | None = None,
) -> optim.Optimizer:
    """One that suits the model, with a schedule that ends after ``steps``."""
    if isinstance(model, RBM):
        return _for_rbm(model, data[0].shape[0], steps, batch_size)
    return optim.adamspectral(
        {
            name: optim.LinearDecay(peak * (scales or {}).get(name, 1.0), steps, hold=0.3)
            for name, peak in _peaks(model, params, data, steps, batch_size).items()
        }
    )
