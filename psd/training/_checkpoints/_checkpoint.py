"""The file that keeps a run while it trains. It wraps the loop, which knows nothing of it."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ... import _checks
from .._divergence import DivergenceError
from .._loop import Loop
from .._progress import Progress
from .._run import Run
from . import _resuming, _storage
from ._files import checked_path, locked
from ._resuming import MakeLoop

# Saves are this many seconds apart, or more where they would take over a hundredth of the time.
_LEAST_SECONDS, _WORK_PER_SAVE = 5.0, 100


def _place(run: Run) -> tuple[int, int, bool]:
    return run.state.step, len(run.history.get("step", ())), run.loop_state.awaits_callbacks


class Checkpoint:
    """A path whose lock the caller holds, the run that was found there, and when to write next."""

    def __init__(self, path: Path, every: int | None) -> None:
        self.path = path
        self.every = None if every is None else _checks.count("checkpoint_every", every)
        self.saved = _storage.read(path) if path.exists() else None
        self._written = self.saved and _place(self.saved)
        self._due = time.monotonic() + _LEAST_SECONDS

    def require_same_call(self, start: Run, make_loop: MakeLoop) -> None:
        """Refuse the file unless its run began as ``start`` does."""
        saved, self.saved = self.saved, None
        if saved:
            _storage.refuse(self.path, _resuming.changes(saved, start, make_loop))

    def train(self, loop: Loop, progress: Progress, make_loop: MakeLoop) -> None:
        """Run a loop, and save as it goes. ``make_loop`` makes the one for a trial step."""

        def save() -> None:
            loop.verify(progress)
            self._update(progress.snapshot(), make_loop)
            progress.restart_clock()

        # Show that the path can be written, before there is any work to lose.
        if progress.step < loop.last_step:
            self._write(progress.snapshot(), make_loop)
            progress.restart_clock()
        try:
            with contextlib.closing(loop.steps(progress)) as steps:
                for _ in steps:
                    if self._is_due(progress.step):
                        save()
            save()
        except DivergenceError:
            # The last sound weights may be large already, and must not displace better ones.
            raise
        except BaseException:
            # The progress is consistent wherever an interrupt lands.
            with contextlib.suppress(DivergenceError):
                loop.verify(progress)
                self._update(progress.snapshot(), make_loop)
            raise

    def _is_due(self, step: int) -> bool:
        return step % self.every == 0 if self.every else time.monotonic() >= self._due

    def _update(self, run: Run, make_loop: MakeLoop) -> None:
        """Save, unless the file has all of it. If that fails, the error carries the run."""
        try:
            if _place(run) != self._written:
                self._write(run, make_loop)
        except OSError as error:
            vars(error)["run"] = run
            error.add_note(f"The run up to step {run.state.step} is in this error's `run`.")
            raise

    def _write(self, run: Run, make_loop: MakeLoop) -> None:
        began = time.monotonic()
        try:
            # The user's code may be what has just failed, and the run must be saved all the same.
            with contextlib.suppress(Exception):
                if _resuming.needs_trial(run):
                    trial = _resuming.trial_step(make_loop, run)
                    run = replace(run, loop_state=run.loop_state._replace(trial=trial))
        finally:
            _storage.write(self.path, run)
        self._written, now = _place(run), time.monotonic()
        self._due = now + max(_LEAST_SECONDS, _WORK_PER_SAVE * (now - began))


@contextlib.contextmanager
def opened(given: Any, every: int | None) -> Iterator[Checkpoint]:
    """The checkpoint at a path, which no other run can write until the block ends."""
    with locked(path := checked_path("checkpoint", given)):
        yield Checkpoint(path, every)
