"""The seconds that a run spends on training."""

import time

from .. import _kernels


class Clock:
    """A stopwatch that does not count the compiling or loading of kernels."""

    def __init__(self, seconds: float) -> None:
        self._offset = seconds - self._now()

    @staticmethod
    def _now() -> float:
        return time.perf_counter() - _kernels.compile_seconds()

    def read(self) -> float:
        """The seconds so far."""
        return self._offset + self._now()
