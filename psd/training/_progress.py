"""How far a run has come, kept so that an interrupt at any moment finds it consistent."""

import math
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .. import _kernels, _tree
from .._tree import Leaves
from ._divergence import Watch
from ._run import Best, LoopState, Run, RunState

_COLUMNS = "step", "epoch", "seconds", "loss"
# Copying a longer one at every report would make a run's time grow as the square of its length.
_SHORT_HISTORY = 1000


def _now() -> float:
    """A clock that stands still while kernels are compiled or loaded."""
    return time.perf_counter() - _kernels.compile_seconds()


class _LentHistory(dict[str, list[float]]):
    """Unlike a plain dict, it can be referred to weakly."""


class Progress:
    """All that changes in a run. Steps write to no array, and a change counts by one assignment.

    Attributes
    ----------
    latest, sound : (parameters, RunState)
        After the last step, and after the last one that the watch has passed.
    answered : int or None
        The step at which the callbacks last let the run go on.
    best : Best or None
        Kept only for a run with patience.
    waypoints : list of parameters
        After a quarter and a half of a run of the default length, to judge whether it settles.
    """

    def __init__(self, start: Leaves, run: Run, divergence_factor: float) -> None:
        """``run`` is the way so far from the parameters ``start``."""
        assert run.origin is not None
        self.first_step, self._report_every = run.origin.first_step, run.origin.report_every
        peaks = {name: _kernels.largest_magnitude(param) for name, param in start.items()}
        self.start = start
        self.watch = Watch(peaks, divergence_factor, run)
        self.latest = self.sound = _tree.flatten("params", run.params), run.state
        self.answered = None if run.loop_state.awaits_callbacks else run.state.step
        self.best = run.loop_state.best
        self.waypoints: list[Leaves] = []
        length = run.origin.last_step - self.first_step
        marks = [self.first_step + length // share for share in (4, 2)]
        self._marks = marks if "steps" in run.origin.defaults and self.step < marks[0] else []
        self._run = run
        self.history = {name: list(run.history.get(name, ())) for name in (*_COLUMNS, *run.history)}
        self._entries = len(self.history["step"])
        self.restart_clock()

    @property
    def step(self) -> int:
        """How many steps have been taken."""
        return self.latest[1].step

    @property
    def has_reported(self) -> bool:
        """Whether the history ends at the last sound step."""
        return self._entries > 0 and self.history["step"][self._entries - 1] == self.sound[1].step

    @property
    def awaits_callbacks(self) -> bool:
        """Whether the callbacks have yet to let the run go on from that entry."""
        return self.has_reported and self.answered != self.sound[1].step

    def restart_clock(self) -> None:
        """Leave out the time since the last sound step."""
        self._clock_offset = self.sound[1].seconds - _now()

    def accept(self) -> None:
        """Take the latest step to be sound."""
        params, (own, key, carry, _, step) = self.latest
        self.adopt(params, RunState(own, key, carry, self._clock_offset + _now(), step))
        if self._marks:
            self.waypoints += [params for at in self._marks[len(self.waypoints) :] if at <= step]

    def adopt(self, params: Leaves, state: RunState) -> None:
        """Take another version of the last sound step, such as another rank's."""
        self.sound = self.latest = params, state

    def losses(self) -> list[float]:
        """Those since the last regular report. A longer run will not report at this one's end."""
        step = self.sound[1].step
        if self.has_reported and step % self._report_every == 0:
            return []
        return [loss for at, loss in self.watch.losses.items() if at <= step]

    def report(self, values: dict[str, float]) -> None:
        """Add an entry to the history. A column that some entries lack has NaN for them."""
        state = self.sound[1]
        entry = {"step": state.step, "seconds": state.seconds} | values
        for name in self.history | entry:
            column = self.history.setdefault(name, [])
            column += [math.nan] * (self._entries - len(column)) + [entry.get(name, math.nan)]
        self._entries += 1
        if state.step % self._report_every == 0:
            self.watch.losses = {}

    def keep_if_best(self, loss: float) -> None:
        """Compare the last sound step, which has this validation loss, with the best so far."""
        if loss < (self.best.loss if self.best else math.inf):
            self.best = Best(loss, *self.sound)

    def go_back_to_best(self) -> None:
        """Make it the run's last step, but keep the history."""
        if self.best and self.best.state.step < self.step:
            self.sound = self.latest = self.best.params, self.best.state

    def show(self, callback: Callable[[Run], Any]) -> Any:
        """Call it with the run so far. A long history is copied only if the callback keeps it."""
        if self._entries <= _SHORT_HISTORY:
            return callback(self.snapshot())
        kept = weakref.ref(lent := _LentHistory(self.history))
        try:
            return callback(self._with_history(lent))
        finally:
            del lent
            if (history := kept()) is not None:
                history.update(self.snapshot().history)

    def snapshot(self) -> Run:
        """The run up to the last sound step."""
        columns = self.history.items()
        return self._with_history({name: column[: self._entries] for name, column in columns})

    def _with_history(self, history: dict[str, list[float]]) -> Run:
        (params, state), first_loss = self.sound, self.watch.first_loss
        return replace(
            self._run,
            params=_tree.unflatten(self._run.params, params),
            state=state,
            history=history,
            loop_state=LoopState(first_loss, self.losses(), self.awaits_callbacks, best=self.best),
        )
