"""One pass for the range of an array and whether it is finite."""

from ..._backend import Array
from . import simd
from .compiler import compiled
from .memory import full, item, lanes, load


@compiled
def extremes(x: Array) -> tuple[float, float]:
    """Of a flat array that is not empty. Both are NaN if an entry is not finite."""
    low = high = full(x, item(x, 0))
    zeros = full(x, 0)
    for at in range(0, x.size, lanes(x)):
        entries = simd.where(simd.first_lanes(low, x.size - at), load(x, at, x.size - at), low)
        low = simd.where(low > entries, entries, low)
        high = simd.where(entries > high, entries, high)
        zeros += 0.0 * entries
    return simd.sum(zeros) - simd.max(0.0 - low), simd.sum(zeros) + simd.max(high)
