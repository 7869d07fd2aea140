"""The processes that make one run together, and how any of them stops all the others.

Ranks have two collectives, each on a communicator of its own: `add` for numbers, and `gather`.
A rank that fails cannot know which of the two the others will come to next, so it goes to both at
once with the news. Whoever hears it in one then goes to the other, and nothing is left pending.
"""

import contextlib
import functools
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..._extras import import_extra
from .._divergence import DivergenceError
from .._run import Run

Value = TypeVar("Value")


class Ranks:
    """The communicator for a run without MPI. With MPI, ranks call these in the same order."""

    number, count = 0, 1

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, in their order."""
        return [value]

    def from_first(self, function: Callable[[], Value]) -> Value:
        """What a function returns on rank 0, which alone calls it."""
        if self.number > 0:
            return self.gather(None)[0]  # type: ignore[return-value]
        self.gather(value := function())
        return value

    def add(self, vector: np.ndarray) -> None:
        """Replace a vector by its sum over the ranks. Its last entry is not the caller's."""

    def fail(self, error: BaseException) -> None:
        """Make every later collective raise this error, on all ranks."""


class _Failure(NamedTuple):
    """An exception on its way to the other ranks. Not all can be pickled."""

    rank: int
    text: str
    pickled: bytes
    is_divergence: bool

    @classmethod
    def of(cls, rank: int, error: BaseException) -> "_Failure":
        text, pickled = "".join(traceback.format_exception_only(error)).strip(), b""
        if isinstance(error, DivergenceError):
            # Each rank has a run of its own to put in.
            error = DivergenceError(str(error), error.step, error.parameter, None)  # type: ignore[arg-type]
        with contextlib.suppress(Exception):
            if isinstance(getattr(error, "run", None), Run):
                # It is from a failed save, and the run may hold code that does not pickle.
                error = type(error)(*error.args)
            pickled = pickle.dumps(error)
        return cls(rank, text, pickled, isinstance(error, DivergenceError))

    def as_error(self) -> BaseException:
        try:
            error = pickle.loads(self.pickled)
        except Exception:
            error = RuntimeError(self.text)
        error.add_note(f"This was raised on rank {self.rank}.")
        return error


class _Communicator(Ranks):
    def __init__(self, comm: Any, held_signals: list[Callable[[], Any]]) -> None:
        self.number, self.count = comm.Get_rank(), comm.Get_size()
        self._values, self._sums = comm.Dup(), comm.Dup()
        self._held_signals = held_signals
        # The vector with which to join a sum after a failure, which may have been for memory.
        self._alarm = np.ones(1)
        self._cause: _Failure | None = None

    def gather(self, value: Value) -> list[Value]:
        self._require_going()
        values = self._values.allgather(value)
        if any(isinstance(x, _Failure) for x in values):
            self._start_sum(self._alarm).Wait()
            raise self._settle(values).as_error()
        return values

    def add(self, vector: np.ndarray) -> None:
        if (vector.size, vector.dtype) != (self._alarm.size, self._alarm.dtype):
            # All ranks must agree on the vector with which one that fails joins the next sum.
            alarm = np.zeros_like(vector)
            alarm[-1] = 1
            self.gather(None)
            self._alarm = alarm
        self._require_going()
        vector[-1] = 0
        # The standard requires that all ranks get identical sums.
        self._start_sum(vector).Wait()
        if vector[-1]:
            raise self._settle(self._values.allgather(None)).as_error()

    def fail(self, error: BaseException) -> None:
        """Tell the others, unless the news came from them. Raise theirs if it takes precedence."""
        if self._cause is None:
            own, request = _Failure.of(self.number, error), self._start_sum(self._alarm)
            cause = self._settle(self._values.allgather(own))
            request.Wait()
            # A program that catches one kind of error must take the same path on every rank.
            if cause.text != own.text and type(other := cause.as_error()) is not type(error):
                raise other

    def leave(self) -> None:
        """Wait for rank 0, which may be saving: one rank's exit can end the whole job."""
        self._values.Barrier()
        self._values.Free()
        self._sums.Free()

    def _start_sum(self, vector: np.ndarray) -> Any:
        return self._sums.Iallreduce(sys.modules["mpi4py.MPI"].IN_PLACE, vector)

    def _require_going(self) -> None:
        if self._cause:
            raise self._cause.as_error()
        _deliver(self._held_signals)

    def _settle(self, values: list[Any]) -> _Failure:
        """The one cause for all. A sweep goes on after a divergence, so any other comes first."""
        failures = (x for x in values if isinstance(x, _Failure))
        self._cause = min(failures, key=lambda failure: failure.is_divergence)
        return self._cause


def _deliver(held_signals: list[Callable[[], Any]]) -> None:
    while held_signals:
        held_signals.pop(0)()


@contextlib.contextmanager
def _holding_signals() -> Iterator[list[Callable[[], Any]]]:
    """Put off the handlers that may raise: within a collective, the others would hang."""
    held: list[Callable[[], Any]] = []
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    handlers: dict[int, Any] = {n: h for n in numbers if callable(h := signal.getsignal(n))}

    def hold(number: int, frame: Any) -> None:
        held.append(functools.partial(handlers[number], number, frame))

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield held
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    _deliver(held)


def _checked_size(comm: Any) -> int:
    import_extra("mpi4py", "comm=")
    # Importing this would start MPI, and whoever has a communicator has done so.
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(comm, mpi.Intracomm):
        raise TypeError(f"comm must be an mpi4py Intracomm, such as MPI.COMM_WORLD, not {comm!r}")
    if not comm:
        raise ValueError("comm is a null communicator: this process is no member, or it was freed")
    return comm.Get_size()


@contextlib.contextmanager
def joined(comm: Any) -> Iterator[Ranks]:
    """A block that all the ranks of a communicator leave alike: normally, or with one error."""
    if comm is None or _checked_size(comm) == 1:
        yield Ranks()
        return
    with _holding_signals() as held:
        ranks = _Communicator(comm, held)
        try:
            yield ranks
            ranks.gather(None)
        except BaseException as error:
            ranks.fail(error)
            raise
        finally:
            ranks.leave()
