"""The one training loop. It knows a model and an optimizer only by their contracts."""

import functools
import itertools
import math
import statistics
from collections.abc import Generator, Mapping
from typing import Any

import numpy as np

from .. import _keys, _tree
from .._backend import Array
from .._tree import Leaves, Tree
from ..models import Model
from ..models._model import checked_gradient
from ..models._progress import Bar, progress_bar
from ..optim._optimizer import Peaks
from ..optim._stepping import named_keywords
from ._divergence import DivergenceError, Fault
from ._progress import Progress
from ._run import Run, RunState, reports_since
from ._setup import NOISE, Setup
from ._validation import reported_loss, require_loss, scores_within


class Loop:
    """The steps and reports of one call of `psd.fit`, with the optimizer of ``run``."""

    def __init__(self, setup: Setup, run: Run) -> None:
        self.call, self.model, self.batches = setup.call, setup.model, setup.batches
        self.model_tree, self.user_tree = setup.model_tree, setup.user_tree
        self.report_every, self.last_step = setup.origin.report_every, setup.origin.last_step
        self.validation, self.shows_bar = setup.validation, self.call.progress
        self.is_watched = self.validation.is_given or bool(self.call.callbacks)
        self._optimizer_step = self.call.stepper(run)
        self._keywords = named_keywords(run.optimizer, run.params) & {"loss", "carry", "objective"}
        self._noise_key = _keys.derive(setup.key, NOISE)
        self._constrains = type(self.model).after_step is not Model.after_step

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
        if self.call.patience and not progress.awaits_callbacks:
            self._check_patience(progress)
            progress.go_back_to_best()

    def step(
        self, params: Leaves, state: RunState
    ) -> tuple[Leaves, RunState, Array, Leaves, Peaks]:
        """One step from any point: the next params and state, and the loss, gradients and peaks.

        Nothing is checked, or read from a device.
        """
        batch, key = self._batch(state.step), _keys.derive(self._noise_key, state.step)
        loss, grads, carry = self._gradient(params, batch, state.carry, key)
        extras = self._extras(params, batch) if self.call.extras else {}
        if self._keywords:
            objective = functools.partial(self._objective, batch, state.carry, key)
            offered = {"loss": loss, "carry": carry, "objective": objective}
            extras = {name: offered[name] for name in self._keywords} | extras
        params, own, peaks = self._optimizer_step(params, grads, state.optimizer, extras)
        if self._constrains:
            params = self._changed_by("after_step", params, carry)
        if state.step + 1 == self.last_step and self.call.optimizer is None:
            batches = map(self.batches.at, itertools.count(self.last_step))
            key = _keys.derive(key, -1, -1)
            params = self._changed_by("finished", params, batches, self.last_step, key)
        state = RunState(own, state.key, carry, state.seconds, state.step + 1)
        return params, state, loss, grads, peaks

    def gradient(self, params: Leaves, state: RunState) -> tuple[Array | None, Leaves, Tree]:
        """The loss, the gradients and the carry that the next step would have at any point."""
        key = _keys.derive(self._noise_key, state.step)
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
        params, state, loss, _, peaks = self.step(*progress.latest)
        is_due = progress.watch.note(state.step, loss, peaks)
        progress.latest = params, state
        if is_due or self._reports_at(state.step):
            self.verify(progress)

    def _batch(self, step: int) -> Any:
        return self.batches.at(step)

    def _batch_gradient(self, params: Tree, batch: Any, carry: Tree, key: int) -> Any:
        return self.model.batch_gradient(params, batch, carry, key)

    # The watch reports an overflow, with the step and the parameter.
    @np.errstate(over="ignore", invalid="ignore")
    def _gradient(
        self, params: Leaves, batch: Any, carry: Tree, key: int
    ) -> tuple[Array | None, Leaves, Tree]:
        tree = _tree.unflatten(self.model_tree, params)
        return checked_gradient(self._batch_gradient(tree, batch, carry, key), params, tree)

    def _objective(self, batch: Any, carry: Tree, key: int, point: Tree) -> tuple[Array, Tree]:
        loss, grads, _ = self._gradient(params := _tree.flatten("params", point), batch, carry, key)
        return loss, _tree.unflatten(self.user_tree, dict.fromkeys(params) | grads)

    def _extras(self, params: Leaves, batch: Any) -> dict[str, Any]:
        assert self.call.extras
        extras = self.call.extras(_tree.unflatten(self.user_tree, params), batch)
        if not isinstance(extras, Mapping):
            raise TypeError(f"extras must return a dict of keywords, not {type(extras).__name__}")
        return dict(extras)

    def _changed_by(self, hook: str, params: Leaves, *args: Any) -> Leaves:
        kept = getattr(self.model, hook)(_tree.unflatten(self.model_tree, params), *args)
        return _tree.flatten(f"{hook}'s params", kept)

    def _reports_at(self, step: int) -> bool:
        return step % self.report_every == 0 or step == self.last_step

    def _report(self, progress: Progress, bar: Bar) -> bool:
        """Add an entry to the history, and say whether to stop."""
        patience = self.call.patience
        if not progress.has_reported:
            calibrates = type(self.model).calibrated is not Model.calibrated
            if calibrates and (self.is_watched or progress.step == self.last_step):
                progress.adopt(self._calibrated(progress.sound[0]), progress.sound[1])
            scores = self._scores(progress)
            if patience:
                progress.keep_if_best(reported_loss(scores))
            progress.report({"epoch": progress.step / self.batches.per_epoch} | scores)
            if not bar.disable:
                bar.set_postfix(scores, refresh=False)
        if progress.awaits_callbacks:
            if self._wants_to_stop(progress):
                return True
            progress.answered = progress.step
        progress.restart_clock()
        return patience is not None and reports_since(progress.best, progress.history) >= patience

    def _calibrated(self, params: Leaves) -> Leaves:
        return self._changed_by("calibrated", params, self.batches.sample, self.batches.usual_rows)

    def _check_patience(self, progress: Progress) -> None:
        if progress.best is None:
            raise ValueError("patience= found no best report: no validation loss was finite")
        scores, losses = progress.history.get("validation_score"), progress.history["loss"]
        if scores and scores[-1] > scores[0] and losses[-1] < losses[0]:
            score = functools.partial(self.validation, training_seconds=math.inf)
            require_loss(lambda x: reported_loss(score(x)), progress.start, progress.sound[0])

    def _wants_to_stop(self, progress: Progress) -> bool:
        wishes = [progress.show(callback) for callback in self.call.callbacks]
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
        is_thorough = self.call.patience or state.step == self.last_step
        return {"loss": loss} | self.validation(params, math.inf if is_thorough else state.seconds)
