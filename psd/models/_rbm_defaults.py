"""What `psd.fit` chooses for an RBM when it is not told."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .. import _checks, _kernels, optim
from .._backend import Array, namespace, to_numpy, zeros_like
from .._foreign import across_bridge
from .._kinds import storable
from .._tree import Leaves
from ..optim._stepping import is_optimizer, stepper
from ._gaussian import Gaussian
from ._gibbs import COMMON, flattened, unflattened
from ._potts import Potts
from ._rows import chunks

BATCH_SIZE = 250
# Jumps between some modes are rare, and the modes' weights settle only after hundreds of them.
_FEWEST_STEPS = 3000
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
_BIAS_SHARE = 0.2
_MEANS_MEMORY = 10
# Uneven weights make a batch worth fewer rows. It grows to make up for that, up to so many times.
_MOST_GROWTH = 8
# Weights with a smaller sum than this are shares, of the whole or of classes, and not counts.
_FEWEST_GROUPS = 20
_PROBED_ROWS = 32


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


def rows_per_row(x: Array, weights: Any) -> float:
    """How many independent rows a row of the mean weight is worth.

    Weights are counts. If all are below 1, then either every row shares its count with copies, as
    sequences may, or the weights have arbitrary units and the heaviest row counts as one.
    """
    weights = to_numpy(_checks.numeric("sample_weight", weights)).astype(float)
    heaviest, rows = float(weights.max()), np.argsort(-weights)[:_PROBED_ROWS].tolist()
    # Some copies may have been held out, so a quarter of those that a weight implies will do.
    are_counts = heaviest >= 1 or (
        weights.sum() >= _FEWEST_GROUPS and all(_copies(x, i) * heaviest >= 0.25 for i in rows)
    )
    return float(np.mean(weights / heaviest)) * (heaviest if are_counts else 1)


def _copies(x: Array, i: int) -> int:
    """How many rows differ from this one in at most a third as many places as the average row."""
    count, axes = namespace(x).count_nonzero, tuple(range(1, x.ndim))
    distances = np.concat([to_numpy(count(part != x[i, ...], axis=axes)) for part in chunks(x)])
    return np.count_nonzero(distances <= distances.mean() / 3)


def batch_size(weights: Array | None) -> int:
    """For rows whose weights have a mean of 1."""
    growth = 1.0 if weights is None else float(namespace(weights).mean(weights**2))
    return round(BATCH_SIZE * min(growth, _MOST_GROWTH))


def steps(rows: int, batch_size: int) -> int:
    """Ten epochs, or on small data more."""
    return max(10 * math.ceil(rows / batch_size), _FEWEST_STEPS)


def optimizer(rbm: Any, rows: float, steps: int, batch_size: int) -> "TrustRegion":
    """RMSspectral in a trust region. Momentum helps networks, but it outruns persistent chains."""
    # A smaller batch has more noise. A weight between spins acts as four between binary units.
    pace, width = math.sqrt(min(batch_size, BATCH_SIZE) / BATCH_SIZE), rbm.visible_units.width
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


@storable("trust_region_state")
class TrustRegionState(NamedTuple):
    """The inner optimizer's state, and for each layer the chains' running means and last states."""

    step: int
    inner: Any
    means: list[Array]
    chains: list[Array] | None


@storable("trust_region")
@dataclass(frozen=True)
class TrustRegion:
    """An RBM's default optimizer, which keeps another's steps within the reach of the chains.

    With the chains' mean states ``μ`` and ``ν``, the inner optimizer steps on the energy
    ``-(h - ν) @ W @ (v - μ) - a @ v - b @ h`` (Melchior, Fischer and Wiskott 2016), so that a
    change of ``W`` does not also act as a change of the biases. Then each step is scaled::

        spread = the standard deviation, over the chains, of the change that it makes in the energy
        reach = limit * sqrt((1 + |v - last step's v|²) * (1 + |h - last step's h|²))
        step ← schedule(t) * min(1, reach / spread) * step

    The squared distances are means over the chains. They count the units that have changed, so
    chains that hardly move allow only short steps. The biases get a fifth of the reach. The loss
    has the penalty ``l1 * sum(abs(W)) + l2 * sum(W**2) / 2``. The biases of Potts units act as
    if the part ``smoothing`` were added to the rows, with every class equally likely.
    """

    optimizer: Any
    limit: float
    schedule: Callable[[int], float]
    l1: float = 0.0
    l2: float = 0.0
    smoothing: float = 0.0

    def __post_init__(self) -> None:
        if not is_optimizer(self.optimizer) or not callable(self.schedule):
            raise TypeError("a trust region needs an optimizer and a schedule")
        numbers = {name: getattr(self, name) for name in ("limit", "l1", "l2", "smoothing")}
        _checks.store(self, **{name: _checks.number(name, x) for name, x in numbers.items()})

    def init(self, params: Leaves) -> TrustRegionState:
        """The state before the first step."""
        params = flattened(params)
        biases = params["visible_bias"], params["hidden_bias"]
        means = [zeros_like(bias, bias.shape) for bias in biases]
        return TrustRegionState(0, self.optimizer.init(params), means, None)

    @across_bridge
    def step(
        self, params: Leaves, grads: Leaves, state: TrustRegionState, carry: dict[str, Array]
    ) -> tuple[Leaves, TrustRegionState]:
        """One step, with the carry from the same call of `RBM.batch_gradient` as ``grads``."""
        xp, given, params = namespace(params["weight"]), params, flattened(params)
        grads = flattened({name: x for name, x in grads.items() if x is not None})
        v, h = chains = [carry["visible"], carry["chains" if "chains" in carry else "hidden"]]
        newest = 1 / min(state.step + 1, _MEANS_MEMORY)
        mu, nu = means = [
            mean + newest * (_kernels.column_sums(states) / states.shape[0] - mean)
            for mean, states in zip(state.means, chains, strict=True)
        ]
        gradient = _kernels.mix(1.0, grads["weight"], self.l1, xp.sign(params["weight"]))
        if self.l2:
            gradient = _kernels.mix(1.0, gradient, self.l2, params["weight"])
        gradient -= _kernels.matmul(
            xp.stack([grads["hidden_bias"], nu], axis=1), xp.stack([mu, grads["visible_bias"]])
        )
        if self.smoothing:
            excess = mu - 1 / given["visible_bias"].shape[-1]
            grads = grads | {"visible_bias": grads["visible_bias"] + self.smoothing * excess}
        inner_step = stepper(self.optimizer, params, state.inner)
        moved, inner, _ = inner_step(params, grads | {"weight": gradient}, state.inner, {})
        dw, da, db = (moved[k] - params[k] for k in COMMON)

        reach, fraction = self._reach(chains, state.chains or chains), self.schedule(state.step)
        fields = _kernels.matmul(h, dw, "left") - _times(dw.T, nu)
        dw *= fraction * _shortening(xp.vecdot(fields, v) - _times(fields, mu), reach)
        da *= fraction * _shortening(_times(v, da), _BIAS_SHARE * reach)
        db *= fraction * _shortening(_times(h, db), _BIAS_SHARE * reach)
        # The units' own parameters do not move the chains.
        own = {k: x + fraction * (moved[k] - x) for k, x in params.items() if k not in COMMON}
        params = own | {
            "weight": params["weight"] + dw,
            "visible_bias": params["visible_bias"] + da - _times(dw.T, nu),
            "hidden_bias": params["hidden_bias"] + db - _times(dw, mu),
        }
        return unflattened(params, given), TrustRegionState(state.step + 1, inner, means, chains)

    def _reach(self, chains: list[Array], earlier: list[Array]) -> Array:
        # Chains that restart from the data are fewer at an epoch's last batch.
        xp, n = namespace(chains[0]), min(chains[0].shape[0], earlier[0].shape[0])
        v, h = (now[:n, :] - before[:n, :] for now, before in zip(chains, earlier, strict=True))
        return self.limit * xp.sqrt((1 + xp.mean(xp.vecdot(v, v))) * (1 + xp.mean(xp.vecdot(h, h))))

    def _has_stopped(self, step: int) -> bool:
        return self.schedule(step) == 0


def _times(matrix: Array, vector: Array) -> Array:
    return _kernels.matmul(matrix, vector[:, None])[:, 0]


def _shortening(changes: Array, reach: Array) -> Array:
    """The factor, at most 1, that brings the spread of the changes within reach."""
    xp = namespace(changes)
    spread = xp.sqrt(xp.mean((changes - xp.mean(changes)) ** 2))
    return reach / xp.maximum(spread, reach)
