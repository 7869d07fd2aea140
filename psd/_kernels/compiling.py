"""How long each thread has spent on compiling and loading kernels, and who hears of it."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator


class _Tally(threading.local):
    seconds = 0.0
    listener: Callable[[], None] | None = None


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


@contextlib.contextmanager
def at_first_miss(listener: Callable[[], None]) -> Iterator[None]:
    """Call ``listener`` if the block needs a CPU kernel that the disk cache lacks but can keep."""
    _tally.listener = listener
    try:
        yield
    finally:
        _tally.listener = None


def note_miss() -> None:
    """Tell the listener, once."""
    listener, _tally.listener = _tally.listener, None
    if listener:
        listener()
