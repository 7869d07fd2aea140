"""Passes for the range of an array, and for whether many are finite."""

import math

import numpy as np

from ..._backend import Array
from . import simd
from .compiler import compiled
from .lists import all_plain, listed
from .memory import full, item, lanes, load
from .steps import largest_magnitudes

# Beyond this many entries, a pass on all threads is faster.
_SMALL = 2**15
_LIKE = {4: np.empty(0, np.float32), 8: np.empty(0, np.float64)}


@compiled
def extremes(x: Array) -> tuple[float, float]:
    """Of a flat array that is not empty. Both are NaN if an entry is not finite."""
    low = high = first = full(x, item(x, 0))
    zeros = full(x, 0)
    for at in range(0, x.size, lanes(x)):
        entries = simd.where(simd.first_lanes(low, x.size - at), load(x, at, x.size - at), first)
        low = simd.where(low > entries, entries, low)
        high = simd.where(entries > high, entries, high)
        zeros += 0.0 * entries
    return simd.sum(zeros) - simd.max(0.0 - low), simd.sum(zeros) + simd.max(high)


@compiled
def _count_large(arrays: int, count: int, like: Array) -> float:
    """How many are too large to read here. It is NaN if one is unlike the first or not finite."""
    if not all_plain(arrays, count, 0):
        return math.nan
    large, peak = 0, full(like, 0)
    for index in range(count):
        x = listed(arrays, index, like)
        large += x.size > _SMALL
        for at in range(0, 0 if x.size > _SMALL else x.size, lanes(x)):
            peak = simd.larger_magnitude(peak, load(x, at, x.size - at))
    return large + 0.0 * simd.max(peak)


def are_finite(arrays: list[Array]) -> bool:
    """Whether all are contiguous, of the first one's class and dtype, and finite."""
    if (large := _count_large(id(arrays), len(arrays), _LIKE[arrays[0].itemsize])) > 0:
        return all(map(math.isfinite, largest_magnitudes(arrays)))
    return large == 0
