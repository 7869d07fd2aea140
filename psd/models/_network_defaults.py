"""What `psd.fit` chooses for a network when it is not told."""

import math
from typing import Any

from .. import optim
from .._backend import Array
from .._tree import Leaves
from ._image_layers import Conv

# AdamSpectral's step size at a batch of 100, in a short run, times the root of a unit's inputs.
_NETWORK_RATE = 0.17
# Fewer inputs than these do not lengthen the step of a dense matrix, and of anything else.
_FEWEST_DENSE_INPUTS, _FEWEST_INPUTS = 16, 256


def batch_size(model: Any, data: tuple[Array, ...]) -> int:
    """A batch whose gradient costs about as much as a spectral step, if the data has the rows."""
    # A filter is used at every pixel, so convolutions get there with fewer rows.
    largest = 100 if any(isinstance(layer, Conv) for layer in model.layers) else 500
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
    units = model._units(*data)
    rate = _NETWORK_RATE * math.sqrt(min(max(batch_size, 50), 500) / 100)
    rate *= min(1000 / steps, 1.0) ** 0.25
    if len(model.layers) == 1:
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
