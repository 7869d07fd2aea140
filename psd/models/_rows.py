"""Passes over the rows of a data set, which may be too large to copy whole."""

import math
from collections.abc import Iterator

import numpy as np

from .. import _checks, _kernels
from .._backend import Array, cast, holds_floats, on_host, require_same_place, reshaped

# A pass takes this many entries at a time: few for a CPU's cache, or enough to fill a GPU.
CHUNK_ENTRIES, _DEVICE_ENTRIES = 2**20, 2**25


def row_slices(rows: int, entries_per_row: int, like: Array | None = None) -> list[slice]:
    """Consecutive slices that cover the rows, each of a size that suits the device of ``like``."""
    if 0 < rows * entries_per_row <= CHUNK_ENTRIES:
        return [slice(0, rows)]
    entries = CHUNK_ENTRIES if like is None or on_host(like) else _DEVICE_ENTRIES
    size = max(entries // max(entries_per_row, 1), 1)
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def chunks(x: Array) -> Iterator[Array]:
    """Views of consecutive rows, each of a bounded size."""
    return (x[rows, ...] for rows in row_slices(x.shape[0], math.prod(x.shape[1:]), x))


def finite_range(name: str, x: Array) -> tuple[float, float]:
    """The least and greatest entry of a data set, which must be finite and have rows."""
    if x.shape[0] == 0:
        raise ValueError(f"{name} has no rows")
    least, most = _kernels.extremes(x)
    if not -math.inf < least <= most < math.inf:
        _checks.require_finite(name, least + most)
    return least, most


def require_finite_rows(name: str, x: Array) -> None:
    """As `finite_range`, without the range: one pass on all threads, and none for integers."""
    if x.shape[0] == 0:
        raise ValueError(f"{name} has no rows")
    if not _kernels.are_finite_floats([x]) and holds_floats(x):
        for chunk in chunks(x):
            _checks.require_finite(name, _kernels.largest_magnitude(chunk))


def as_input(name: str, x: Array, like: Array, row_shape: tuple[int, ...]) -> Array:
    """Rows of data, in the dtype of the parameter ``like`` and the shape that a model takes."""
    if type(x) is np.ndarray is type(like) and x.dtype is like.dtype and x.shape[1:] == row_shape:
        return x
    require_same_place({"params": like, name: x})
    return reshaped(cast(x, like.dtype), (x.shape[0], *row_shape))
