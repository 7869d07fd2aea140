"""An RBM's default optimizer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import _checks, _kernels
from .._backend import Array, namespace, zeros_like
from .._foreign import across_bridge
from .._kernels import Direction, column_sums, descend, matmul, mix, replayed
from .._kinds import storable
from .._tree import Leaves
from ..optim._optimizer import Peaks
from ..optim._schedules import rate_at
from ..optim._stepping import Stepper, is_built_in
from ._gibbs import COMMON, flattened, unflattened

_BIAS_SHARE = 0.2
_MEANS_MEMORY = 10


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
        if not is_built_in(self.optimizer) or not callable(self.schedule):
            raise TypeError("a trust region needs one of psd's optimizers and a schedule")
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
        grads = {name: x for name, x in grads.items() if x is not None}
        return self._stepper(params, state)(params, grads, state, {"carry": carry})[:2]

    def _stepper(self, params: Leaves, state: TrustRegionState) -> Stepper:
        """The step as a loop calls it."""
        if not isinstance(state, TrustRegionState):
            raise TypeError(f"state must come from the optimizer's init or step, not {type(state)}")
        plan = self.optimizer._plan(flattened(params))
        plan.require_state(flattened(params), state.inner)
        return replayed(self._step, params["weight"] if plan.is_replayable else None)

    def _step(
        self, params: Leaves, grads: Leaves, state: TrustRegionState, extras: dict[str, Any]
    ) -> tuple[Leaves, TrustRegionState, Peaks]:
        carry, old = extras["carry"], flattened(params)
        chains = [carry["visible"], carry["chains" if "chains" in carry else "hidden"]]
        newest = 1 / _kernels.called_afresh(min, _MEANS_MEMORY, state.step + 1)
        mu, nu = means = [
            mix(1 - newest, mean, newest / states.shape[0], column_sums(states))
            for mean, states in zip(state.means, chains, strict=True)
        ]
        grads = self._centred(old["weight"], flattened(grads), mu, nu, params["weight"].shape[-1])
        moved, inner, _ = self.optimizer._plan(old).move(old, grads, state.inner, {})

        steps = {name: mix(1.0, moved[name], -1.0, x) for name, x in old.items()}
        dw, *_ = parts = [steps[name] for name in COMMON]
        # What the centring turns into changes of the two biases.
        shifts = matmul(nu[None, :], dw)[0, :], matmul(dw, mu[:, None])[:, 0]
        earlier, fraction = state.chains or chains, rate_at(self.schedule, "", state.step)
        found = _kernels.shortenings(parts, shifts, chains, earlier, self.limit, _BIAS_SHARE)
        # The units' own parameters do not move the chains, and so are not shortened.
        factors, new, peaks = {name: found[i] for i, name in enumerate(COMMON)}, dict(old), Peaks()
        for name, shift in zip(COMMON[1:], shifts, strict=True):
            new[name], _ = _plus(new[name], -fraction, shift, factors["weight"])
        for name, step in steps.items():
            new[name], peak = _plus(new[name], fraction, step, factors.get(name, 1.0))
            peaks.add(name, peak)
        state = TrustRegionState(state.step + 1, inner, means, chains)
        return unflattened(new, params), state, peaks

    def _centred(self, weight: Array, grads: Leaves, mu: Array, nu: Array, classes: int) -> Leaves:
        """The gradients of the centred energy, with the priors'."""
        gradient, for_a, for_b = (grads[name] for name in COMMON)
        signs = namespace(weight).sign(weight) if self.l1 else weight
        # Each pass adds a penalty's gradient, and takes away one layer's part in the centring.
        gradient, _ = _plus(gradient, -1.0, signs, -self.l1, for_b[:, None], mu[:, None], 1)
        gradient, _ = _plus(gradient, -1.0, weight, -self.l2, nu[:, None], for_a[:, None], 1)
        if self.smoothing:
            for_a = for_a + self.smoothing * (mu - 1 / classes)
        return grads | {"weight": gradient, "visible_bias": for_a}

    def _has_stopped(self, step: int) -> bool:
        return self.schedule(step) == 0


def _plus(x: Array, rate: float, *direction: Any) -> tuple[Array, Array]:
    """``x + rate * Direction(*direction)`` and its peak, in one pass."""
    return descend(x, Direction(*direction), None, 1.0, -rate)
