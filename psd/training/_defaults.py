"""What `psd.fit` chooses when it is not told. The docs give the measurements behind it."""

import math

from .. import optim
from .._backend import Array
from .._tree import Leaves
from ..models import RBM, Conv, Model, Network

# AdamSpectral's step size at a batch of 100, in a short run, times the root of a unit's inputs.
_NETWORK_RATE = 0.17
_SHORT_RUN = 1000
# Fewer inputs than these do not lengthen the step of a dense matrix, and of anything else.
_FEWEST_DENSE_INPUTS, _FEWEST_INPUTS = 16, 256
_HOLD = 0.3


def default_batch_size(model: Model, data: tuple[Array, ...]) -> int:
    """A batch whose gradient costs about as much as a spectral step, if the data has the rows."""
    if not isinstance(model, Network):
        return 100
    # A filter is used at every pixel, so convolutions get there with fewer rows.
    largest = 100 if any(isinstance(layer, Conv) for layer in model.layers) else 500
    return min(max(data[0].shape[0] // 100, 32), largest)


def default_optimizer(
    model: Model, params: Leaves, data: tuple[Array, ...], steps: int, batch_size: int
) -> optim.Optimizer:
    """One that suits the model, with a schedule that ends after ``steps``."""
    if isinstance(model, RBM):
        # Momentum helps networks, but it outruns persistent chains.
        return optim.rmsspectral(
            optim.LinearDecay(0.14 / math.sqrt(model.n_visible * model.n_hidden), steps, hold=0.5)
        )
    units = model._units(*data) if isinstance(model, Network) else dict.fromkeys(params, 1.0)
    # Larger batches have less noise and bear longer steps; long runs gain from shorter ones.
    rate = _NETWORK_RATE * math.sqrt(min(max(batch_size, 50), 500) / 100 if data else 5)
    rate *= min(_SHORT_RUN / steps, 1.0) ** 0.25
    if isinstance(model, Network) and len(model.layers) == 1:
        # A linear model has no other layer to share the way with.
        rate *= 4
    schedules = {}
    for name, param in params.items():
        # Weights start at one over the root of their inputs, and steps keep in proportion.
        fewest = _FEWEST_DENSE_INPUTS if param.ndim == 2 else _FEWEST_INPUTS
        peak = rate * units[name] / math.sqrt(max(math.prod(param.shape[1:]), fewest))
        schedules[name] = optim.LinearDecay(peak, steps, hold=_HOLD)
    return optim.adamspectral(schedules)
