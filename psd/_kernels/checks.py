"""Passes that check arguments. Most arguments are small, so what counts is the cost of a call."""

import math
from collections.abc import Collection

from .._backend import Array, cast, is_numpy, namespace
from .dispatch import cpu_kernels


def extremes(x: Array) -> tuple[Array, Array]:
    """The least and the greatest entry. One at least is not finite if an entry is not."""
    if (cpu := cpu_kernels(x)) and x.flags.c_contiguous:
        return cpu.extremes(x.ravel())
    if is_numpy(x):
        return x.min(), x.max()
    xp = namespace(x)
    numbers = cast(x, xp.uint8) if x.dtype == xp.bool else x
    return xp.min(numbers), xp.max(numbers)


def are_finite_floats(arrays: Collection[Array]) -> bool:
    """A shortcut for small NumPy arrays of one dtype. For any others it is False."""
    if not (cpu := cpu_kernels(next(iter(arrays)))):
        return False
    for x in arrays:
        if not 0 < x.size <= 2**15 or not math.isfinite(cpu.extremes(x.ravel())[0]):
            return False
    return True
