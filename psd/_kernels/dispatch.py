"""Which compiled kernels serve an array, and how long they took to compile."""

import contextlib
import functools
import importlib
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._backend import Array, on_host
from .allocation import aligned_empty

_FLOATS = np.dtype(np.float32), np.dtype(np.float64)
# Below this size, aligning a result costs more than it saves in one pass over it.
_MIN_ALIGNED_ENTRIES = 2**16


class _CompileTime(threading.local):
    seconds = 0.0


_compile_time = _CompileTime()


def compile_seconds() -> float:
    """The time that the calling thread has spent on compiling and loading kernels."""
    return _compile_time.seconds


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Count the time of a block, once even where blocks nest."""
    before, start = _compile_time.seconds, time.perf_counter()
    try:
        yield
    finally:
        _compile_time.seconds = before + time.perf_counter() - start


class JitDisabledError(Exception):
    """The user has set ``NUMBA_DISABLE_JIT``."""


@functools.cache
@compiling()
def _cpu() -> Any:
    # On first use, because importing Numba takes longer than all the rest of the package.
    try:
        return importlib.import_module(f"{__package__}.cpu")
    except JitDisabledError:
        return None
    except Exception as error:
        # A change inside Numba can show as any kind of exception.
        warnings.warn(
            "psd's compiled kernels do not work with the installed Numba, so slower NumPy code "
            f"runs in their place. The cause is {type(error).__name__}: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return None


@functools.cache
@compiling()
def _cuda() -> Any:
    return importlib.import_module(f"{__package__}.cuda")


def kernels_for(array: Array) -> Any:
    """The module of kernels for this array, or None where the portable definitions serve."""
    if type(array) is np.ndarray:
        return _cpu() if array.dtype in _FLOATS and array.size else None
    return cuda_kernels(array)


def cpu_kernels(array: Array) -> Any:
    """The CPU's kernels, for what the GPU leaves to its libraries, or None."""
    return _cpu() if type(array) is np.ndarray and array.dtype in _FLOATS and array.size else None


def cuda_kernels(array: Array) -> Any:
    """The GPU's kernels, some of which only spare it launches, or None."""
    if not on_host(array) and array.dtype.char in "fd" and array.size:
        return _cuda()
    return None


def replayed(function: Callable[..., Any], like: Array) -> Callable[..., Any]:
    """``function``, or on a GPU one that repeats its launches without running its Python.

    It must be long-lived, get all its arrays as arguments, read none of them, and keep nothing.
    Arguments may nest in tuples, lists and dicts. Arrays and numbers may change from call to call,
    and any other object counts by its identity.
    """
    if type(like) is np.ndarray or on_host(like):
        return function
    return functools.partial(_cuda().replay, function)


def called_afresh(function: Callable[..., Any], *args: Any) -> Any:
    """``function(*args)``, which gives a number. A replay calls it again, so it may be any code."""
    recording = getattr(args[-1], "recording", None)
    return recording.compute(function, *args) if recording else function(*args)


def allocator(like: Array, size: int) -> Callable[[tuple[int, ...], np.dtype], Array]:
    """What gives room for elementwise results, of at most this size, beside ``like``."""
    if type(like) is np.ndarray:
        return np.empty if size < _MIN_ALIGNED_ENTRIES else aligned_empty
    return _cuda().empty


def empty_like(like: Array, shape: tuple[int, ...], dtype: np.dtype | None = None) -> Array:
    """Room for a kernel's result, by default with the dtype of ``like``."""
    allocate = aligned_empty if isinstance(like, np.ndarray) else _cuda().empty
    return allocate(shape, like.dtype if dtype is None else dtype)
