"""How many threads the kernels and LAPACK may use, and whose they are."""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from threadpoolctl import ThreadpoolController

from .dispatch import compiling

_blas_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child must inherit neither a held lock nor a lowered limit.
    os.register_at_fork(
        before=_blas_lock.acquire,
        after_in_parent=_blas_lock.release,
        after_in_child=_blas_lock.release,
    )


@functools.cache
def _blas() -> ThreadpoolController:
    with compiling():
        return ThreadpoolController().select(user_api="blas")


def usable_cores() -> int:
    """How many cores the calling thread may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _requested_threads() -> int:
    """The user's limit, or 0 if there is none."""
    libraries = _blas().lib_controllers
    if libraries and (limit := libraries[0].get_num_threads()):
        return limit
    # threadpoolctl cannot see Apple's Accelerate. The variable may list one number for each level.
    setting = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(setting) if setting.isdecimal() else 0


def allowed_threads() -> int:
    """As many as BLAS may use, so that the usual limits apply to the kernels too."""
    cores = usable_cores()
    return min(_requested_threads() or cores, cores)


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keep BLAS to one thread for a block.

    Its limit holds for the whole process, so blocks that have to lower it take turns.
    """
    with _blas_lock:
        if any((library.get_num_threads() or 1) > 1 for library in _blas().lib_controllers):
            with _blas().limit(limits=1):
                yield
            return
    yield


class OpenMP(NamedTuple):
    """Another library's threads: the addresses of two of its functions, and their number."""

    gomp_parallel: int
    get_thread_num: int
    threads: int


borrowed: ContextVar[OpenMP | None] = ContextVar("borrowed", default=None)


@functools.cache
def openmp_of(library: str, threads: int) -> OpenMP | None:
    """The OpenMP threads of the shared library at this path, if any, for kernels to be `borrowed`.

    They spin for milliseconds after their own work, and would keep ours from the cores.
    """
    # The search covers what the library links, so it finds that runtime among several.
    runtime, names = ctypes.CDLL(library), ("GOMP_parallel", "omp_get_thread_num")
    run, number = (ctypes.cast(getattr(runtime, x, 0), ctypes.c_void_p).value for x in names)
    return OpenMP(run, number, threads) if run and number else None
