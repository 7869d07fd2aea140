"""Passes that check arguments. Most arguments are small, so what counts is the cost of a call."""

import math
from collections.abc import Collection

from .._backend import Array, is_numpy, namespace
from .dispatch import cpu_kernels

# Beyond this many entries, a pass on all threads is faster.
_SMALL = 2**15


def extremes(x: Array) -> tuple[float, float]:
    """The least and the greatest entry. One at least is not finite if an entry is not."""
    if (cpu := cpu_kernels(x)) and x.flags.c_contiguous:
        return cpu.extremes(x.ravel())
    xp = namespace(x)
    if x.dtype == xp.bool:
        return float(xp.all(x)), float(xp.any(x))
    return (float(x.min()), float(x.max())) if is_numpy(x) else (float(xp.min(x)), float(xp.max(x)))


def are_finite_floats(arrays: Collection[Array]) -> bool:
    """A shortcut for NumPy arrays of one dtype. For any others it is False."""
    if not (cpu := cpu_kernels(next(iter(arrays)))):
        return False
    for x in arrays:
        if 0 < x.size <= _SMALL:
            peak = cpu.extremes(x.ravel())[0]
        else:
            peak = cpu.largest_magnitude(x.ravel("K")) if x.size and x.flags.forc else math.nan
        if not math.isfinite(peak):
            return False
    return True
