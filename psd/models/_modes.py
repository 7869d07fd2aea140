"""Finding an RBM's heavy modes, wherever they are.

Training lowers the energy only where its chains go. It can leave a mode that looks like no data and
outweighs all the rest, and annealing between the data and independent units never meets it.
"""

from typing import NamedTuple

import numpy as np

from .. import _keys
from .._backend import Array, asarray_like, cast, namespace, take_rows, to_numpy, zeros_like
from ._gibbs import Layer, Machine

_STARTS_PER_LAYER = 100
_SWEEPS, _MEAN_FIELD_SWEEPS = 100, 10
# How many nats a mode's mean-field bound may lie below a weight that it could rival.
RIVALRY = 5.0


class Modes(NamedTuple):
    """The heaviest mode that was found, and its rivals."""

    means: Array  # of the visible units, a row for each; the heaviest is first
    log_weight: float  # the heaviest's mean-field bound: log Z is certainly no less


def _noise(layer: Layer, key: int) -> Array:
    """States whose densities run from all off to all on."""
    blank = zeros_like(layer.bias, layer.bias.shape)
    levels = asarray_like(np.linspace(-2, 2, _STARTS_PER_LAYER) ** 3, blank, blank.dtype)
    return Layer(layer.weight, blank, layer.off, 1.0).activate(levels[:, None] + blank, key)


def _entropy(means: Array, off: float) -> Array:
    xp = namespace(means)
    on = (cast(means, xp.float64) - off) / (1 - off)
    return -xp.sum(on * xp.log(on + 1e-300) + (1 - on) * xp.log(1 - on + 1e-300), axis=1)


def heavy_modes(machine: Machine, key: int) -> Modes:
    """Let noise in either layer fall into modes, and weigh each by its mean-field bound."""
    visible, hidden = machine.visible, machine.hidden
    starts = (
        _noise(visible, _keys.derive(key, -2)),
        visible.given(_noise(hidden, _keys.derive(key, -3))),
    )
    means = machine.sweep(namespace(visible.bias).concat(starts), key, 0, _SWEEPS)
    for _ in range(_MEAN_FIELD_SWEEPS):
        means = visible.given(hidden.given(means))
    # The log weight is convex, so at the means it is below its average over independent units.
    bounds = to_numpy(machine.log_weight(means) + _entropy(means, visible.off))
    order = np.argsort(-bounds)
    rivals = order[bounds[order] >= bounds[order[0]] - RIVALRY]
    return Modes(take_rows(means, asarray_like(rivals, means)), float(bounds[order[0]]))
