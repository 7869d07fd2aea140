"""The one training loop. It knows a model and an optimizer only by their contracts."""

import itertools
import math
import statistics
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .. import _keys, _tree
from .._backend import Array
from .._tree import Leaves, Tree
from ..models import Model
from ..models._model import checked_gradient
from ..models._progress import Bar, progress_bar
from ..optim._stepping import Stepper
from ._batches import Batches
from ._divergence import DivergenceError, Fault
from ._patience import require_loss
from ._progress import Progress
from ._run import Run, RunState
from ._validation import Validation, scores_within


class Step(NamedTuple):
    """The outcome of one step, not yet checked."""

    params: Leaves
    state: RunState
    loss: Array | None
    grads: Leaves
    peaks: Leaves  # each new parameter's largest magnitude, still on its device


@dataclass(frozen=True)
class Loop:
    """The checked settings of one call of `psd.fit`."""

    model: Model
    model_tree: Tree  # the parameters' structure as the model takes them
    user_tree: Tree  # and as the user gave them
    optimizer_step: Stepper
    keywords: Sequence[str]  # those of "loss", "carry" and "objective" that the optimizer takes
    batches: Batches
    noise_key: int
    extras: Callable[[Tree, tuple[Array, ...]], Mapping[str, Any]] | None
    validation: Validation
    patience: int | None
    callbacks: Sequence[Callable[[Run], bool | None]]
    report_every: int
    last_step: int
    finishes: bool  # whether `Model.finished` follows the last step
    shows_bar: bool | None

    def steps(self, progress: Progress) -> Generator[None, None, None]:
        """Train to the last step, or until a callback or patience stops it. Yield after each."""
        total, done = self.last_step - progress.first_step, progress.step - progress.first_step
        with progress_bar(self.shows_bar, total=total, initial=done, unit="step") as bar:
            # A resumed run may have stopped before its report, or in the middle of it.
            owes_report = (done and self._reports_at(progress.step)) or progress.awaits_callbacks
            stops = owes_report and self._report(progress, bar)
            while not stops and progress.step < self.last_step:
                self._advance(progress)
                bar.update()
                stops = self._reports_at(progress.step) and self._report(progress, bar)
                yield
        if self.patience and not progress.awaits_callbacks:
            self._check_patience(progress)
            progress.go_back_to_best()

    def step(self, params: Leaves, state: RunState) -> Step:
        """One step from any point. It changes nothing."""
        batch, key = self._batch(state.step), _keys.derive(self.noise_key, state.step)
        loss, grads, carry = self._gradient(params, batch, state.carry, key)

        def objective(point: Tree) -> tuple[Array | None, Tree]:
            loss, grads, _ = self._gradient(_tree.flatten("params", point), batch, state.carry, key)
            return loss, _tree.unflatten(self.user_tree, dict.fromkeys(params) | grads)

        offered = {"loss": loss, "carry": carry, "objective": objective}
        extras = {name: offered[name] for name in self.keywords} | self._extras(params, batch)
        params, optimizer_state, peaks = self.optimizer_step(params, grads, state.optimizer, extras)
        if type(self.model).after_step is not Model.after_step:
            kept = self.model.after_step(_tree.unflatten(self.model_tree, params), carry)
            params = _tree.flatten("after_step's params", kept)
        if self.finishes and state.step + 1 == self.last_step:
            batches = map(self.batches.at, itertools.count(self.last_step))
            tree = _tree.unflatten(self.model_tree, params)
            kept = self.model.finished(tree, batches, self.last_step, _keys.derive(key, -1, -1))
            params = _tree.flatten("finished's params", kept)
        state = RunState(optimizer_state, state.key, carry, state.seconds, state.step + 1)
        return Step(params, state, loss, grads, peaks)

    def gradient(self, params: Leaves, state: RunState) -> tuple[Array | None, Leaves, Tree]:
        """The loss, the gradients and the carry that the next step would have at any point."""
        key = _keys.derive(self.noise_key, state.step)
        return self._gradient(params, self._batch(state.step), state.carry, key)

    def verify(self, progress: Progress) -> None:
        """Accept the steps since the last call as sound, or raise `DivergenceError`."""
        if progress.latest is progress.sound:
            return
        # Batches differ, so a loss is high only if the starting weights did better on its batch.
        while (fault := self._fault(progress)) and not self.batches.is_full:
            state = progress.latest[1]._replace(step=fault.batch, carry=None)
            loss = self.gradient(progress.start, state)[0]
            if loss is None or not progress.watch.allows(float(loss)):
                break
        if fault:
            raise DivergenceError(*fault[:3], progress.snapshot())
        progress.accept()

    def _fault(self, progress: Progress) -> Fault | None:
        # Reading waits for the device, so the clock counts all the queued steps.
        fault = progress.watch.read()
        if not fault and progress.step == self.last_step and progress.watch.has_large_weights:
            # A step's loss is from before it, so no loss has yet judged the last weights.
            loss = self.gradient(*progress.latest)[0]
            fault = progress.watch.judge(None if loss is None else float(loss))
            return fault and fault._replace(batch=progress.step)
        return fault

    def _advance(self, progress: Progress) -> None:
        step = self.step(*progress.latest)
        progress.watch.note(step.state.step, step.loss, step.peaks)
        progress.latest = step.params, step.state
        if progress.watch.is_due or self._reports_at(progress.step):
            self.verify(progress)

    def _batch(self, step: int) -> Any:
        return self.batches.at(step)

    def _batch_gradient(self, params: Tree, batch: Any, carry: Tree, key: int) -> Any:
        return self.model.batch_gradient(params, batch, carry, key)

    def _gradient(
        self, params: Leaves, batch: Any, carry: Tree, key: int
    ) -> tuple[Array | None, Leaves, Tree]:
        # The watch reports an overflow, with the step and the parameter.
        with np.errstate(over="ignore", invalid="ignore"):
            tree = _tree.unflatten(self.model_tree, params)
            return checked_gradient(self._batch_gradient(tree, batch, carry, key), params, tree)

    def _extras(self, params: Leaves, batch: Any) -> dict[str, Any]:
        if self.extras is None:
            return {}
        extras = self.extras(_tree.unflatten(self.user_tree, params), batch)
        if not isinstance(extras, Mapping):
            raise TypeError(f"extras must return a dict of keywords, not {type(extras).__name__}")
        return dict(extras)

    def _reports_at(self, step: int) -> bool:
        return step % self.report_every == 0 or step == self.last_step

    def _report(self, progress: Progress, bar: Bar) -> bool:
        """Add an entry to the history, and say whether to stop."""
        if not progress.has_reported:
            is_seen = self.validation.is_given or self.callbacks or progress.step == self.last_step
            if type(self.model).calibrated is not Model.calibrated:
                progress.adopt(
                    self._calibrated(progress.sound[0], bool(is_seen)), progress.sound[1]
                )
            scores = self._scores(progress)
            if self.patience:
                progress.keep_if_best(scores)
            progress.report({"epoch": progress.step / self.batches.per_epoch} | scores)
            if not bar.disable:
                bar.set_postfix(scores, refresh=False)
        if progress.awaits_callbacks:
            if self._wants_to_stop(progress):
                return True
            progress.answered = progress.step
        progress.restart_clock()
        return self.patience is not None and progress.reports_since_best >= self.patience

    def _calibrated(self, params: Leaves, is_seen: bool) -> Leaves:
        if not is_seen:
            return params
        tree, size = (
            _tree.unflatten(self.model_tree, params),
            min(self.batches.size, self.batches.rows),
        )
        return _tree.flatten("calibrated", self.model.calibrated(tree, self.batches.sample, size))

    def _check_patience(self, progress: Progress) -> None:
        require_loss(self.validation, progress.start, progress.snapshot().history)

    def _wants_to_stop(self, progress: Progress) -> bool:
        wishes = [progress.show(callback) for callback in self.callbacks]
        return any(isinstance(wish, bool | np.bool_) and wish for wish in wishes)

    def _scores(self, progress: Progress) -> dict[str, float]:
        params, state = progress.sound
        if losses := progress.losses():
            loss = statistics.fmean(losses)
        else:
            tree, batch = _tree.unflatten(self.model_tree, params), self.batches.at(state.step - 1)
            scores = scores_within(self.model, tree, batch, seconds=0.0)
            loss = float(scores.get("loss", next(iter(scores.values()), math.nan)))
        # A stop must not depend on the clock, so with patience no score is left out.
        is_thorough = self.patience or state.step == self.last_step
        return {"loss": loss} | self.validation(params, math.inf if is_thorough else state.seconds)
