"""How long each thread has spent on compiling and loading kernels."""

import contextlib
import threading
import time
from collections.abc import Iterator


class _Tally(threading.local):
    seconds = 0.0


_tally = _Tally()


def compile_seconds() -> float:
    """The calling thread's total so far."""
    return _tally.seconds


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Count the time of a block, once even where blocks nest."""
    before, start = _tally.seconds, time.perf_counter()
    try:
        yield
    finally:
        _tally.seconds = before + time.perf_counter() - start
