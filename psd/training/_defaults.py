"""What `psd.fit` chooses when it is not told. The docs give the measurements behind it."""

import math

from .. import optim
from .._backend import Array
from .._tree import Leaves
from ..models import RBM, Conv, Model, Network

# AdamSpectral's step size at a batch of 100, in a short run, for a matrix of moderate size.
_NETWORK_RATE = 6e-3
_SHORT_RUN, _MODERATE_SIDE = 1000, 1024
_HOLD = 0.3


def default_batch_size(model: Model, data: tuple[Array, ...]) -> int:
    """A batch whose gradient costs about as much as a spectral step, if the data has the rows."""
    if not isinstance(model, Network) or any(isinstance(layer, Conv) for layer in model.layers):
        return 100
    return min(max(data[0].shape[0] // 100, 32), 500)


def default_optimizer(
    model: Model, params: Leaves, data: tuple[Array, ...], steps: int, batch_size: int
) -> optim.Optimizer:
    """One that suits the model, with a schedule that ends after ``steps``."""
    if isinstance(model, RBM):
        # Momentum helps networks, but it outruns persistent chains.
        return optim.rmsspectral(optim.LinearDecay(2.5e-4, steps, hold=0.5))
    units = model._units(*data) if isinstance(model, Network) else dict.fromkeys(params, 1.0)
    rate = (
        _NETWORK_RATE * math.sqrt(min(max(batch_size, 25), 500) / 100)
        if data
        else 3 * _NETWORK_RATE
    )
    rate *= min(_SHORT_RUN / steps, 1.0) ** 0.25
    schedules = {}
    for name, param in params.items():
        # At a fixed size of its entries, a step's spectral norm grows as the root of the side.
        side = max(param.shape[0], math.prod(param.shape[1:])) if param.ndim > 1 else 1
        peak = rate * units[name] * math.sqrt(min(_MODERATE_SIDE / side, 1.0))
        schedules[name] = optim.LinearDecay(peak, steps, hold=_HOLD)
    return optim.adamspectral(schedules)
