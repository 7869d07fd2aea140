"""What `psd.fit` chooses for an RBM when it is not told."""

import math
from typing import Any, NamedTuple

from .. import optim
from .._backend import Array, namespace
from ._gaussian import Gaussian
from ._potts import Potts
from ._trust_region import TrustRegion

_BATCH_SIZE = 250
# Jumps between some modes are rare, and the modes' weights settle only after hundreds of them.
FEWEST_STEPS = 3000
# Noise adds up as the root of the number of steps, so longer runs take shorter ones than these.
_USUAL_STEPS, _SHORT_STEPS = 1500, 250
# Nats for each pair of a visible and a hidden unit that both change within a step.
_LIMIT = 0.08
# The most that a step moves a typical weight and a bias between binary units.
_WEIGHT_STEP, _BIAS_STEP = 0.05, 0.1
# The penalties and the weight decay act as priors on the weights, which each row of data weakens.
# With few rows for each column, chance correlations are strong and need tighter ones.
_L1, _L2, _CHANCE_L2, _DECAY, _CHANCE_DECAY = 0.15, 3.0, 0.7, 0.1, 0.15
_MOST_L1, _MOST_L2, _MOST_DECAY = 1e-3, 0.3, 5.0
# Uneven weights make a batch worth fewer rows. It grows to make up for that, up to so many times.
_MOST_GROWTH = 8


class _Kind(NamedTuple):
    """Factors on the step, the reach and the priors, for one kind of visible unit."""

    step: float = 1
    reach: float = 1
    warmup: int = 0  # steps, lest the first long ones saturate every hidden unit
    decay: float = 0
    l1: float = 0
    l2: float = 0
    pseudocount: float = 0  # rows in which all classes are equally likely


# Gaussian weights are in units of the noise, and so grow several times as large. A Potts weight
# acts only where its class is present, and decay would spare those of rare classes.
_KINDS = {Gaussian: _Kind(4, 15, warmup=50, decay=8), Potts: _Kind(3, l2=1, pseudocount=3)}
_TWO_STATES = _Kind(l1=1)


def batch_size(weights: Array | None) -> int:
    """For rows whose weights have a mean of 1."""
    growth = 1.0 if weights is None else float(namespace(weights).mean(weights**2))
    return round(_BATCH_SIZE * min(growth, _MOST_GROWTH))


def optimizer(rbm: Any, rows: float, steps: int, batch_size: int) -> TrustRegion:
    """RMSspectral in a trust region. Momentum helps networks, but it outruns persistent chains."""
    # A smaller batch has more noise. A weight between spins acts as four between binary units.
    pace, width = math.sqrt(min(batch_size, _BATCH_SIZE) / _BATCH_SIZE), rbm.visible_units.width
    kind = _KINDS.get(type(rbm.visible_units), _TWO_STATES)
    rate = pace * math.sqrt(_USUAL_STEPS / max(steps, _SHORT_STEPS))
    prior = kind.decay * _DECAY + _CHANCE_DECAY * rbm.n_visible / rows
    decay = min(pace * prior * (rbm.n_visible * rbm.n_hidden) ** 0.75 / rows, _MOST_DECAY)
    for_weight = optim.steepest(
        kind.step * rate * _WEIGHT_STEP / width**2,
        optim.Spectral(rank=30),
        preconditioner=optim.Preconditioner(decay=0.95, damping=3e-3),
        rms=1.0,
        weight_decay=decay * width**2,
    )
    for_biases = optim.rmsprop(kind.step * rate * _BIAS_STEP / width, damping=1e-2)
    both = optim.partition({"weight": for_weight}, default=for_biases)
    l1 = 0.0 if rbm.l1 else kind.l1 * min(_L1 * rbm.n_hidden**0.5 / rows, _MOST_L1) * width**2
    l2 = min(_L2 / rows + _CHANCE_L2 * (rbm.n_visible / rows) ** 2, _MOST_L2)
    # Chains that restart from the data do not see what a long step does further off.
    limit = (kind.reach if rbm.persistent else 1) * rate * _LIMIT / width**2
    schedule = optim.CosineDecay(1.0, steps, warmup=min(kind.warmup, steps // 4))
    return TrustRegion(both, limit, schedule, l1, kind.l2 * l2, kind.pseudocount / rows)
