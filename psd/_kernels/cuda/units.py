"""Binary and rectified units, and the counter-based noise that drives them."""

from typing import Any

from ..._backend import Array
from .launch import blocks_for_packs, blocks_for_warps, launch


def _over_entries(name: str, matrix: Array, *args: Any) -> None:
    sizes = matrix.size, matrix.shape[1]
    launch(name, matrix.dtype, blocks_for_packs(matrix), matrix, *args, *sizes)


def gate(values: Array, gates: Array, out: Array) -> None:
    """Fill ``out`` with the values whose gates are positive."""
    launch("gate", out.dtype, blocks_for_packs(out), values, gates, out, out.size)


def add_noise(matrix: Array, *args: Any) -> None:
    """Add uniform noise in place."""
    _over_entries("add_noise", matrix, *args)


def activate(field: Array, *args: Any) -> None:
    """Fill the last argument with draws or means."""
    _over_entries("activate", field, *args)


def softplus_sums(field: Array, *args: Any) -> None:
    """Fill the last argument with each row's sum."""
    launch("softplus_sums", field.dtype, blocks_for_warps(len(field)), field, *args, *field.shape)
