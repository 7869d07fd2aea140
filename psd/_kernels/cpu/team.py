"""A team of threads that share the tasks of one kernel.

A training step is a dozen kernels of about 100 microseconds each. Waking a Python thread takes
as long as that, and Numba's own thread pools abort after a fork or under two callers. So helpers
wait in compiled code and take task numbers from a shared board. The caller takes tasks too and
never waits for a helper to arrive. Each thread starts on its own range of tasks, so it finds in
its cache what it wrote in the last kernel; only then does it take from the others'. What a
task computes does not depend on who runs it, so results are the same for any number of threads.

Within `threads.openmp_of`, another library's threads take the helpers' place.
"""

import atexit
import functools
import inspect
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._backend import Array
from ..allocation import aligned_empty
from ..threads import OpenMP, allowed_threads, borrowed
from . import atomics
from .compiler import compiled, subroutine
from .memory import WORKSPACE_BYTES

# The board is an array of 64-bit words, at these positions.
# Each thread's range of tasks, first << 32 | last, has its own cache lines.
_HELPERS, _GOMP_PARALLEL, _OMP_THREAD_NUMBER, _WORKSPACES, _OWNED = 0, 1, 2, 3, 8
_UNFINISHED, _FUNCTION, _ARGUMENTS, _THREADS, _FAILED = range(16, 21)
_RANGES, _RANGE_WORDS = 32, 16
_MAX_THREADS = 64
_BOARD_WORDS = _RANGES + _MAX_THREADS * _RANGE_WORDS
# About a millisecond: enough to bridge the Python between two kernels.
_IDLE_POLLS = 3000
# Below this many array entries, or their equal in arithmetic, one thread is faster.
_SMALL_WORK = 30_000
# Asking BLAS for its limit costs as much as a small kernel, so an answer is kept this long.
_LIMIT_KEPT_SECONDS = 0.004

# The addresses of a function and of its arguments.
Bound = tuple[int, int]
# The board, how many threads may share a job, and the address of the caller's workspace.
Team = tuple[Array, int, int]


@subroutine
def _take_tasks(board: Array, rank: int, workspace: int) -> int:
    """Run tasks until none is unclaimed, and return how many."""
    done, threads = 0, atomics.read(board, _THREADS)
    for distance in range(threads):
        word = _RANGES + (rank + distance) % threads * _RANGE_WORDS
        while True:
            span = atomics.read(board, word)
            first, last = span >> 32, span & 0xFFFFFFFF
            if first == last:
                break
            number, rest = (last - 1, span - 1) if distance else (first, span + (1 << 32))
            # The job cannot end, nor its words change, while this thread holds a claim.
            if atomics.replace(board, word, span, rest):
                if atomics.run_task(board[_FUNCTION], board[_ARGUMENTS], number, workspace):
                    board[_FAILED] = 1
                done += 1
    if done:
        atomics.add(board, _UNFINISHED, -done)
    return done


@compiled
def _help(board: Array, rank: int, workspace: int) -> None:
    idle = 0
    while idle < _IDLE_POLLS and rank <= atomics.read(board, _HELPERS):
        idle += 1
        if atomics.read(board, _UNFINISHED) and _take_tasks(board, rank, workspace):
            idle = 0
        atomics.yield_core()


@subroutine
def _join(board: Array) -> None:
    """What each of OpenMP's threads does. Its number gives it the same range in every kernel."""
    rank = atomics.run_task(board[_OMP_THREAD_NUMBER], 0, 0, 0) & 0xFFFFFFFF
    if rank < board[_THREADS]:
        _take_tasks(board, rank, board[_WORKSPACES] + rank * WORKSPACE_BYTES)


_bind_join = atomics.binder(_join, 0)


@subroutine
def _run_job(team: Team, count: int, task: Bound, join: Bound) -> int:
    failed, (board, threads, workspace), (function, arguments) = 0, team, task
    if not (count > 1 and threads > 1 and atomics.replace(board, _OWNED, 0, 1)):
        for number in range(count):
            failed |= atomics.run_task(function, arguments, number, workspace)
        return failed
    threads = board[_HELPERS] + 1
    board[_FUNCTION], board[_ARGUMENTS], board[_THREADS] = function, arguments, threads
    board[_FAILED], board[_UNFINISHED] = 0, count
    for rank in range(threads):
        word, first, last = _RANGES + rank * _RANGE_WORDS, count * rank, count * (rank + 1)
        atomics.replace(board, word, board[word], first // threads << 32 | last // threads)
    if board[_GOMP_PARALLEL]:
        atomics.run_on_openmp(board[_GOMP_PARALLEL], join[0], join[1])
    else:
        _take_tasks(board, 0, workspace)
    while atomics.read(board, _UNFINISHED):
        atomics.yield_core()
    failed = board[_FAILED]
    atomics.add(board, _OWNED, -1)
    return failed


class _Workspace(threading.local):
    """Memory for the temporaries of whatever task a thread is running."""

    def __init__(self) -> None:
        self.memory = aligned_empty((WORKSPACE_BYTES,), np.dtype(np.uint8))
        self.address = self.memory.ctypes.data


_workspace = _Workspace()


class _Team:
    """The helper threads, which sleep when no kernel has come for a while."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.board = np.zeros(_BOARD_WORDS, np.int64)
        self.helpers: list[tuple[threading.Thread, threading.Event]] = []
        self.lock = threading.Lock()
        self.size, self.awake_until = 1, 0.0

    def wake(self) -> None:
        self.awake_until = time.monotonic() + _LIMIT_KEPT_SECONDS
        self.size = min(allowed_threads(), _MAX_THREADS)
        wanted = self.size - 1
        # Helpers poll this word, so a needless write would cost each a cache miss.
        if self.board[_HELPERS] != wanted:
            self.board[_HELPERS] = wanted
        if len(self.helpers) < wanted:
            self._start_helpers(wanted)
        for _, called in self.helpers[:wanted]:
            if not called.is_set():
                called.set()

    def _start_helpers(self, wanted: int) -> None:
        # Compile here: a helper that held Numba's lock during a fork would hang the child.
        _help(np.zeros_like(self.board), 1, 0)
        with self.lock:
            for rank in range(len(self.helpers) + 1, wanted + 1):
                called = threading.Event()
                arguments = self.helpers, rank, called
                thread = threading.Thread(target=self._serve, args=arguments, daemon=True)
                try:
                    thread.start()
                except RuntimeError:
                    # Threads have run out, or Python is exiting. The others take this one's tasks.
                    return
                self.helpers.append((thread, called))

    def _serve(self, helpers: list[Any], rank: int, called: threading.Event) -> None:
        while helpers is self.helpers and called.wait():
            _help(self.board, rank, _workspace.address)
            called.clear()
            self.awake_until = 0.0

    def stop(self) -> None:
        with self.lock:
            helpers, self.helpers = self.helpers, []
            self.board[_HELPERS] = 0
            for thread, called in helpers:
                called.set()
                thread.join()
            self.awake_until = 0.0


_team = _Team()
# No helper may be inside compiled code when the interpreter frees it.
atexit.register(_team.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_team.stop, after_in_child=_team.reset)


@functools.cache
def _board_for(openmp: OpenMP) -> Array:
    """A board for borrowed threads. Their workspaces follow it in the same array."""
    size = min(openmp.threads, _MAX_THREADS)
    board = aligned_empty((_BOARD_WORDS + size * WORKSPACE_BYTES // 8,), np.dtype(np.int64))
    board[:_BOARD_WORDS] = 0
    board[_HELPERS], board[_GOMP_PARALLEL] = size - 1, openmp.gomp_parallel
    board[_OMP_THREAD_NUMBER] = openmp.get_thread_num
    board[_WORKSPACES] = board[_BOARD_WORDS:].ctypes.data
    return board


def thread_count() -> int:
    """How many threads will share the next kernel."""
    if openmp := borrowed.get():
        return min(openmp.threads, _MAX_THREADS)
    if time.monotonic() > _team.awake_until:
        _team.wake()
    return _team.size


def team_for(work: int) -> Team:
    """The team for a job of this size, in array entries."""
    if work <= _SMALL_WORK:
        return _team.board, 1, _workspace.address
    board = _board_for(openmp) if (openmp := borrowed.get()) else _team.board
    return board, thread_count(), _workspace.address


def job(task: Callable[..., None], compiler: Any = subroutine) -> Any:
    """Turn ``task(number, *args)`` into ``launch(team, count, args)``, which kernels may call.

    A task whose second parameter is named ``workspace`` gets that of its thread, for
    `in_workspace`. While the team is busy, the caller runs every number itself.
    """
    takes_workspace = "workspace" in inspect.signature(task).parameters
    bind = atomics.binder(subroutine(task), 1 + takes_workspace)
    failure = f"{task.__name__} went out of bounds"

    def launch(team: Team, count: int, args: tuple[Any, ...]) -> None:
        if _run_job(team, count, bind(args), _bind_join((team[0],))):
            raise IndexError(failure)

    # Numba names symbols and cache files after the function.
    launch.__module__, launch.__qualname__ = task.__module__, f"launch{task.__name__}"
    return compiler(launch)


def parallel(task: Callable[..., None]) -> Callable[..., None]:
    """A `job` that Python calls as ``kernel(count, work, *args)``; see `team_for`."""
    launch = job(task, compiled)

    def kernel(count: int, work: int, *args: Any) -> None:
        launch(team_for(work if count > 1 else 0), count, args)

    return kernel
