"""Arithmetic on a few singular values, in one launch where CuPy's operators would take a dozen."""

from typing import Any

from ..._backend import Array
from .launch import blocks_for, launch


def drop_noise(*args: Any) -> None:
    """Fill the last two arguments with the values and vectors that are kept."""
    out: Array = args[-1]
    launch("drop_noise", out.dtype, blocks_for(out.size), *args, out.size, out.shape[1])


def levelling_factor(*args: Any) -> None:
    """Fill the last two arguments with the weight and the factor."""
    out: Array = args[-1]
    launch("levelling_factor", out.dtype, blocks_for(out.size), *args, out.size)
