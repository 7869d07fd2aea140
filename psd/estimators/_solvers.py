"""Minimising a perceptron's objective: by `psd.fit` over batches, or by SciPy's L-BFGS."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
from sklearn.exceptions import ConvergenceWarning

from .._tree import Leaves
from ..training import Run, fit
from ..training._run import RunState
from ._inputs import is_auto
from ._objective import Objective
from ._plan import Plan
from ._progress import Progress


class Memory(NamedTuple):
    """What the next ``partial_fit`` goes on from."""

    kind: tuple[Any, ...]  # all that the form of the state depends on
    state: RunState | None
    brake: float
    best: float
    stalled: int


@dataclass
class Descent:
    """One stochastic run over some of an objective's rows."""

    objective: Objective
    rows: np.ndarray
    plan: Plan
    progress: Progress
    random: np.random.RandomState
    _state: RunState | None = None
    _loss_sum: float = 0.0
    _batches: Iterator[np.ndarray] = field(init=False)

    def run(self, memory: Memory | None) -> Memory:
        """Train, and leave the weights in ``progress``."""
        plan, progress, mlp = self.plan, self.progress, self.plan.mlp
        kind = mlp.solver, mlp.momentum == 0, mlp.beta_1 == 0, progress.layers[0]["weight"].dtype
        if plan.streams and memory and memory.kind == kind:
            _, self._state, plan.brake, progress.best, progress.stalled = memory
        self._batches = self._endless_batches()
        self._set_inverse_scaling()
        try:
            self._fit()
        except KeyboardInterrupt:
            if plan.streams:
                raise
            warnings.warn("Training interrupted by user.", stacklevel=2)
        else:
            if not (plan.streams or plan.anneals or progress.has_stalled):
                _warn_unfinished(f"Maximum iterations ({plan.epochs}) reached")
        return Memory(kind, self._state, plan.brake, progress.best, progress.stalled)

    def _fit(self) -> None:
        plan, layers, scaling = self.plan, self.progress.layers, self.objective.scaling
        # Our own steps are bounded, so a leap in the loss is a batch with an outlier, not a fault.
        is_bounded = plan.is_spectral and is_auto(plan.mlp.learning_rate_init)
        limits: dict[str, Any] = {"divergence_factor": math.inf} if is_bounded else {}
        fit(
            self._gradient,
            params=scaling.from_raw(layers) if scaling else layers,
            state=self._state,
            optimizer=plan.optimizer(),
            steps=plan.epochs * plan.per_epoch,
            # Reports are counted from a stream's very first step.
            report_every=plan.per_epoch + (self._state.step if self._state else 0),
            callbacks=[self._end_epoch],
            progress=False,
            **limits,
        )

    def _endless_batches(self) -> Iterator[np.ndarray]:
        """The batches that scikit-learn draws from the same ``random_state``."""
        order, size = self.rows, self.plan.batch_size
        while True:
            if self.plan.mlp.shuffle:
                order = order[self.random.permutation(len(order))]
            yield from (order[start : start + size] for start in range(0, len(order), size))

    def _gradient(self, layers: list[Leaves], *_: Any) -> tuple[float, list[Leaves]]:
        rows = next(self._batches)
        loss, grads = self.objective(layers, rows)
        self._loss_sum += loss * len(rows)
        return loss, grads

    def _end_epoch(self, run: Run) -> bool:
        """Record it, set the next one's step size, and say whether to stop."""
        plan, progress, mlp = self.plan, self.progress, self.plan.mlp
        progress.note(self.objective.raw(run.params), self._loss_sum / plan.rows, plan.rows)
        self._state, self._loss_sum = run.state, 0.0
        self._set_inverse_scaling()
        if plan.anneals:
            # So a run that stalls has cooled down by the time that it stops.
            plan.brake = min(max(2 - 2 * progress.stalled / (mlp.n_iter_no_change + 1), 0.1), 1)
        if not progress.has_stalled:
            return False
        if mlp.learning_rate == "adaptive" and plan.brake * plan.peak(1) > 1e-6:
            plan.brake, progress.stalled = plan.brake / 5, 0
            progress.say_stalled("Dividing the learning rate by 5.")
            return False
        progress.say_stalled("Stopping.")
        return True

    def _set_inverse_scaling(self) -> None:
        mlp = self.plan.mlp
        if mlp.learning_rate == "invscaling":
            self.plan.brake = (mlp.t_ + 1) ** -float(mlp.power_t)


def _packed(layers: list[Leaves]) -> np.ndarray:
    return np.concatenate([array.ravel() for own in layers for array in own.values()], dtype=float)


def _unpacked(vector: np.ndarray, like: list[Leaves]) -> list[Leaves]:
    sizes = [array.size for own in like for array in own.values()]
    parts = iter(np.split(vector, np.cumsum(sizes)))
    return [
        {name: next(parts).reshape(array.shape).astype(array.dtype) for name, array in own.items()}
        for own in like
    ]


def run_lbfgs(objective: Objective, rows: np.ndarray, limit: int, progress: Progress) -> None:
    """Train on all the rows at once, and leave the weights in ``progress``."""
    mlp, start = progress.mlp, progress.layers
    batch = rows if len(rows) < len(objective.y) else slice(None)

    def value_and_gradient(vector: np.ndarray) -> tuple[float, np.ndarray]:
        loss, grads = objective(_unpacked(vector, start), batch)
        return loss, _packed(grads)

    def end_iteration(intermediate_result: Any) -> None:
        progress.note(_unpacked(intermediate_result.x, start), intermediate_result.fun, len(rows))
        if mlp.early_stopping and progress.has_stalled:
            raise StopIteration

    # A line search may try a point that overflows, and then turns back.
    with np.errstate(over="ignore", invalid="ignore"):
        result = scipy.optimize.minimize(
            value_and_gradient,
            _packed(start),
            method="L-BFGS-B",
            jac=True,
            callback=end_iteration,
            options={"maxfun": mlp.max_fun, "maxiter": limit, "gtol": progress.tolerance},
        )
    mlp.loss_ = float(result.fun)
    if not np.isfinite(mlp.loss_):
        raise ValueError("the loss is not finite with solver='lbfgs'; scale the data first")
    if not result.success and not (mlp.early_stopping and progress.has_stalled):
        _warn_unfinished(f"lbfgs stopped after {result.nit} iterations ({result.message})")


def _warn_unfinished(reason: str) -> None:
    warnings.warn(f"{reason} and the optimization hasn't converged yet.", ConvergenceWarning, 2)
