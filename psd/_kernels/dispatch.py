"""Which compiled kernels serve an array."""

import functools
import importlib
from typing import Any

import numpy as np

from .._backend import Array, on_host
from .allocation import aligned_empty
from .compiling import compiling

_FLOATS = np.dtype(np.float32), np.dtype(np.float64)


@functools.cache
def _load(back_end: str) -> Any:
    # On first use, because importing Numba takes longer than all the rest of the package.
    with compiling():
        return importlib.import_module(f"{__package__}.{back_end}")


def tuned_for(array: Array) -> Any:
    """The module of kernels for this array, or None where the portable definitions serve."""
    if type(array) is np.ndarray and array.dtype in _FLOATS and array.size:
        return _load("cpu")
    return cuda_kernels(array)


def cuda_kernels(array: Array) -> Any:
    """The GPU's kernels, some of which only spare it launches, or None."""
    if not on_host(array) and array.dtype.char in "fd" and array.size:
        return _load("cuda")
    return None


def as_flat(like: Array, *arrays: Array | None) -> list[Array | None]:
    """Vectors for an elementwise kernel, which itself checks nothing."""
    shape, dtype, vectors = like.shape, like.dtype, []
    for array in arrays:
        if array is not None and (array.shape != shape or array.dtype != dtype):
            raise ValueError(
                f"expected shape {shape} and dtype {dtype}, not {array.shape} and {array.dtype}"
            )
        vectors.append(None if array is None else array.ravel())
    return vectors


def empty_like(like: Array, shape: tuple[int, ...]) -> Array:
    """Room for a kernel's result, with the dtype of ``like``."""
    allocate = aligned_empty if isinstance(like, np.ndarray) else _load("cuda").empty
    return allocate(shape, like.dtype)


def empty_flat(like: Array) -> Array:
    """Room for a kernel's result, with the size and dtype of ``like``."""
    return empty_like(like, (like.size,))
