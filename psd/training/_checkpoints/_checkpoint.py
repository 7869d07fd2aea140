"""The file that keeps a run while it trains. Every save of `psd.fit` goes through here."""

import itertools
import time
from typing import Any

from ... import _checks
from .._files import checked_path
from .._run import Run
from . import _resuming, _storage
from ._archive import CheckpointError

# Saves are this many seconds apart, or more where they would take over a hundredth of the time.
_LEAST_SECONDS, _WORK_PER_SAVE = 5.0, 100


def _place(run: Run) -> tuple[int, int, bool]:
    return run.state.step, len(run.history.get("step", ())), run.bookmark.awaits_callbacks


class Checkpoint:
    """A path, the run that was found there, and when to write next."""

    def __init__(self, path: Any, every: int | None) -> None:
        self.path = checked_path("checkpoint", path)
        self.every = None if every is None else _checks.count("checkpoint_every", every)
        self._stamp = self._read_stamp()
        self.saved = _storage.read(self.path) if self._stamp else None
        self._written = self.saved and _place(self.saved)
        self._due = time.monotonic() + _LEAST_SECONDS

    def resume(self, start: Run, replay: _resuming.Replay) -> Run:
        """The run to go on from: the file's if it began as ``start`` does, or else ``start``."""
        saved, self.saved = self.saved, None
        if not saved:
            return start
        _storage.refuse(self.path, _resuming.changes(saved, start, replay))
        return _resuming.resumed(saved, start)

    def begin(self, run: Run) -> None:
        """Show that the path can be written, before there is any work to lose."""
        if run.origin and run.state.step < run.origin.last_step:
            self._write(run)

    def is_due(self, step: int) -> bool:
        """Whether to save after this step."""
        return step % self.every == 0 if self.every else time.monotonic() >= self._due

    def update(self, run: Run) -> None:
        """Save, unless the file has all of it. If that fails, the error carries the run."""
        try:
            if _place(run) != self._written:
                self._write(run)
        except (OSError, CheckpointError) as error:
            vars(error)["run"] = run
            error.add_note(f"The run up to step {run.state.step} is in this error's `run`.")
            raise

    def _write(self, run: Run) -> None:
        began = time.monotonic()
        if self._read_stamp() not in (self._stamp, None):
            # Something else has written there since, such as another job with the same path.
            found = _storage.read(self.path)
            changes = _storage.changes_of_method(found, run), _resuming.changes_of_input(found, run)
            _storage.refuse(self.path, itertools.chain(*changes))
        _storage.write(self.path, run)
        self._stamp, self._written, now = self._read_stamp(), _place(run), time.monotonic()
        self._due = now + max(_LEAST_SECONDS, _WORK_PER_SAVE * (now - began))

    def _read_stamp(self) -> tuple[int, int, int] | None:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns
