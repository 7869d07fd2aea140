"""What `psd.fit` chooses for an RBM when it is not told."""

import math
from typing import Any

from .. import optim
from .._backend import Array
from .._tree import Leaves

# RMSspectral's step size at a batch of 250, in a short run, times the root of the weights' number.
_RBM_RATE = 0.25
_VISIBLE_RATE = 0.04
# An RBM's weight decay for each weight per row of data, and its limits. With less, training leaves
# heavy modes that its chains never visit.
_RBM_DECAY, _LEAST_RBM_DECAY, _MOST_RBM_DECAY = 0.08, 0.5, 16.0


def batch_size(rbm: Any, data: tuple[Array, ...]) -> int:
    """A batch whose gradient costs about as much as a spectral step."""
    return 250


def steps(model: Any, data: tuple[Array, ...], batch_size: int) -> int:
    """Ten epochs."""
    return 10 * math.ceil(data[0].shape[0] / batch_size)


def optimizer(
    rbm: Any, params: Leaves, data: tuple[Array, ...], steps: int, batch_size: int
) -> Any:
    """RMSspectral: momentum helps networks, but it outruns persistent chains."""
    rows, weights = data[0].shape[0], rbm.n_visible * rbm.n_hidden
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
