"""Passes that check arguments. Most arguments are small, so what counts is the cost of a call."""

from typing import Any

from .._backend import Array, is_numpy, namespace
from .dispatch import cpu_kernels


def extremes(x: Array) -> tuple[float, float]:
    """The least and the greatest entry. One at least is not finite if an entry is not."""
    if (cpu := cpu_kernels(x)) and x.flags.c_contiguous:
        return cpu.extremes(x.ravel())
    xp = namespace(x)
    if x.dtype == xp.bool:
        return float(xp.all(x)), float(xp.any(x))
    return (float(x.min()), float(x.max())) if is_numpy(x) else (float(xp.min(x)), float(xp.max(x)))


def are_finite_floats(arrays: list[Any]) -> bool:
    """A shortcut for contiguous NumPy arrays of one dtype. For anything else it is False."""
    return (cpu := cpu_kernels(arrays[0])) is not None and cpu.are_finite(arrays)
