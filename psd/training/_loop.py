"""The one training loop."""

import contextlib
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _keys, _tree
from .._backend import Array
from .._tree import Leaves, Tree
from ..models import Model
from ..models._progress import Bar, progress_bar
from ..optim._optimizer import Rule, advance
from ._batches import Batches
from ._checkpoints import Checkpoint
from ._course import Course
from ._divergence import DivergenceError
from ._mpi import Lockstep, Ranks, Split
from ._run import Run, RunState


@dataclass(frozen=True)
class Loop:
    """The checked settings of one call of `psd.fit`."""

    model: Model
    rules: Mapping[str, Rule]
    batches: Batches
    template: Tree
    noise_key: int
    extras: Callable[[Tree, tuple[Array, ...]], Mapping[str, Any]] | None
    validate: Callable[[Leaves], dict[str, float]]
    callbacks: Sequence[Callable[[Run], bool | None]]
    report_every: int
    last_step: int
    progress: bool | None
    checkpoint: Checkpoint | None
    ranks: Ranks
    split: Split | None = None

    def run(self, course: Course) -> Run:
        """Go on to the last step, or until a callback asks to stop."""
        total, done = self.last_step - course.first_step, course.step - course.first_step
        try:
            with progress_bar(self.progress, total=total, initial=done, unit="step") as bar:
                self._train(course, bar)
            self._save(course)
        except DivergenceError as error:
            # One from another rank comes without a run.
            error.run = error.run or course.snapshot()
            # The last sound weights may be large already, and must not displace better ones.
            raise
        except BaseException:
            # The course is consistent wherever an interrupt lands, and none of this meets a rank.
            if self.checkpoint:
                with contextlib.suppress(DivergenceError):
                    self._verify(course)
                    self._save(course)
            raise
        return course.snapshot()

    def _train(self, course: Course, bar: Bar) -> None:
        # A resumed run may have stopped before its report, or in the middle of it.
        owes_report = course.step > course.first_step and self._reports_at(course.step)
        stops = (owes_report or course.awaits_callbacks) and self._report(course, bar)
        lockstep = Lockstep(self.ranks, course.step) if self.ranks.count > 1 else None
        while not stops and course.step < self.last_step:
            self._step(course)
            reports = self._reports_at(course.step)
            saves = self.checkpoint is not None and self.checkpoint.is_due(course.step)
            if reports or saves or lockstep or course.watch.is_due:
                self._verify(course)
            if lockstep:
                lockstep.follow(course, reports)
            bar.update()
            stops = reports and self._report(course, bar)
            if saves:
                self._save(course)
        if lockstep:
            lockstep.finish(course)

    def _reports_at(self, step: int) -> bool:
        return step % self.report_every == 0 or step == self.last_step

    def _gradient(
        self, params: Leaves, state: RunState, batch: tuple[Array, ...], split: Split | None = None
    ) -> tuple[Array | None, Leaves, Array | None]:
        key = _keys.derive(self.noise_key, state.step)
        # The watch reports an overflow, with the step and the parameter.
        with np.errstate(over="ignore", invalid="ignore"):
            if split:
                return split.gradient(params, state, key)
            return self.model._gradient(params, batch, key, state.chains)

    def _step(self, course: Course) -> None:
        params, state = course.latest
        batch = course.batch = () if self.split and not self.extras else self.batches.at(state.step)
        loss, grads, chains = self._gradient(params, state, batch, self.split)
        extras = self._extras(params, batch)
        params, optimizer_state, peaks = advance(
            self.rules, params, grads, state.optimizer, **extras
        )
        course.watch.note(optimizer_state.step, loss, peaks)
        state = RunState(optimizer_state, state.key, chains, state.seconds, state.scales)
        course.latest = params, state

    def _extras(self, params: Leaves, batch: tuple[Array, ...]) -> Mapping[str, Any]:
        if self.extras is None:
            return {}
        extras = self.extras(_tree.unflatten(self.template, params), batch)
        if not isinstance(extras, Mapping):
            raise TypeError(f"extras must return a dict of keywords, not {type(extras).__name__}")
        return extras

    def _last_batch(self, course: Course) -> tuple[Array, ...]:
        return course.batch or self.batches.at(course.step - 1)

    def _verify(self, course: Course) -> None:
        """Accept the steps since the last call as sound, or raise `DivergenceError`."""
        if course.latest is course.sound:
            return
        # Reading waits for the device, so the clock counts all the queued steps.
        fault = course.watch.read()
        if not fault and course.step == self.last_step and course.watch.has_doubts:
            # A step's loss is from before it, so none has seen the last weights.
            loss = self._gradient(*course.latest, self._last_batch(course))[0]
            fault = course.watch.judge(None if loss is None else float(loss))
        if fault:
            raise DivergenceError(*fault, course.snapshot())
        course.accept()

    def _report(self, course: Course, bar: Bar) -> bool:
        """Add an entry to the history, and say whether a callback wants to stop."""
        if not course.has_reported:
            scores = self.ranks.from_first(lambda: self._scores(course))
            course.report({"epoch": course.step / self.batches.per_epoch} | scores)
            if not bar.disable:
                bar.set_postfix(scores, refresh=False)
        if course.awaits_callbacks:
            if self.ranks.from_first(lambda: self._wants_to_stop(course)):
                return True
            course.answered = course.step
        course.restart_clock()
        return False

    def _wants_to_stop(self, course: Course) -> bool:
        wishes = [course.show(callback) for callback in self.callbacks]
        return any(isinstance(wish, bool | np.bool_) and wish for wish in wishes)

    def _scores(self, course: Course) -> dict[str, float]:
        params = course.sound[0]
        if losses := course.losses():
            loss = statistics.fmean(losses)
        else:
            loss = self.model._scores(params, *self._last_batch(course))["loss"]
        return {"loss": loss} | self.validate(params)

    def _save(self, course: Course) -> None:
        if self.checkpoint:
            self.checkpoint.update(course.snapshot())
            course.restart_clock()
