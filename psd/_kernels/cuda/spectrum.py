"""Arithmetic on a few singular values, in one launch where CuPy's operators would take a dozen."""

from typing import Any

from ..._backend import Array
from .launch import blocks_for, launch


def _over_entries(name: str, *args: Any) -> None:
    out: Array = args[-1]
    launch(name, out.dtype, blocks_for(out.size), *args, out.size, out.shape[1])


def drop_noise(*args: Any) -> None:
    """Fill the last two arguments with the values and vectors that are kept."""
    _over_entries("drop_noise", *args)


def levelling_factor(*args: Any) -> None:
    """Fill the last two arguments with the weight and the factor."""
    _over_entries("levelling_factor", *args)
