"""Factorisations of tall matrices, and the power method. Nothing here waits for the device."""

import cupy
import numpy as np

from ..._backend import Array
from .launch import blocks_for, launch
from .program import SHARED_DOUBLES

_GRAM_TILE = 32
# One block adds the parts of a Gram matrix, so there must be few.
_MAX_PARTS = 32


def _workspace_size(side: int) -> int:
    return 2 * side * (side + 1)


def _spill(side: int) -> Array | None:
    """Room for a one-block kernel's matrices, if shared memory is too small for them."""
    size = _workspace_size(side)
    return cupy.empty(size, np.float64) if size > SHARED_DOUBLES else None


def _by_factor(name: str, tall: Array, setting: float, *outputs: Array) -> Array:
    """``tall`` times the factor that the named kernel makes of its Gram matrix."""
    (rows, side), dtype = tall.shape, tall.dtype
    tiles = blocks_for(side, _GRAM_TILE) ** 2
    count = min(blocks_for(rows, 2 * _GRAM_TILE), blocks_for(4 * _MAX_PARTS, tiles), _MAX_PARTS)
    parts, factor = cupy.empty((count, side, side), np.float64), cupy.empty(side**2, np.float64)
    out = cupy.empty(tall.shape, dtype)
    launch("gram_parts", dtype, count * tiles, tall, rows, side, count, parts)
    launch(name, dtype, 1, parts, count, side, _spill(side), setting, factor, *outputs)
    launch("transform", dtype, blocks_for(out.size), tall, factor, rows, side, out)
    return out


def cholesky_qr(tall: Array, shift: float) -> Array:
    """``tall @ inv(L).T`` for ``L L.T = gram + shift * diag(gram)``."""
    return _by_factor("cholesky_factor", tall, shift)


def gram_svd(tall: Array, resolution: float) -> tuple[Array, Array, Array]:
    """``U, s, V``. ``U`` divides by no less than ``resolution`` times the largest value."""
    side = tall.shape[1]
    values, right = cupy.empty(side, tall.dtype), cupy.empty((side, side), tall.dtype)
    return _by_factor("gram_factors", tall, resolution, values, right), values, right


def square_svd(square: Array) -> tuple[Array, Array, Array]:
    """``U, s, V`` of a small square matrix."""
    side, dtype = len(square), square.dtype
    left, values, right = (cupy.empty(shape, dtype) for shape in (square.shape, side, square.shape))
    launch("square_svd", dtype, 1, square, side, _spill(side), left, values, right)
    return left, values, right


def residual_norm(
    matrix: Array, right: Array, values: Array, rank: int, steps: int, exhausted: float
) -> Array:
    """The norm of ``matrix`` outside the first ``rank`` columns of ``right``."""
    length, dtype = len(right), matrix.dtype
    basis, probe = cupy.empty((rank + 1 + 2 * steps, length), dtype), cupy.empty(length, dtype)
    room, norm = (
        cupy.empty(max(rank + 2, _workspace_size(steps)), np.float64),
        cupy.empty((), dtype),
    )
    known = values, rank, length
    launch("lanczos_start", dtype, blocks_for((rank + 1) * length), right, *known, basis, probe)
    for step in range(steps):
        back, outputs = (matrix @ probe) @ matrix, (basis, room, probe, norm)
        launch("lanczos_step", dtype, 1, back, *known, step, steps, exhausted, *outputs)
    return norm
