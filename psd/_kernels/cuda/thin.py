"""Factorisations of tall matrices, and the power method. Nothing here waits for the device.

Each function also takes a stack of matrices.
"""

import numpy as np

from ..._backend import Array
from ..steps import Stack
from .launch import blocks_for, empty, launch, matmul
from .program import SHARED_DOUBLES

_GRAM_TILE = 32
# One block adds the parts of a Gram matrix, so there must be few.
_MAX_PARTS = 32


def _workspace_size(side: int) -> int:
    return 2 * side * (side + 1)


def _spill(stack: Stack, side: int) -> Array | None:
    """Room for a one-block kernel's matrices, if shared memory is too small for them."""
    size = _workspace_size(side)
    return empty((*stack, size), np.float64) if size > SHARED_DOUBLES else None


def _by_factor(name: str, tall: Array, setting: float, *outputs: Array) -> Array:
    """``tall`` times the factor that the named kernel makes of its Gram matrix."""
    stack, (rows, side), dtype = tall.shape[:-2], tall.shape[-2:], tall.dtype
    tiles = blocks_for(side, _GRAM_TILE) ** 2
    count = min(blocks_for(rows, 2 * _GRAM_TILE), blocks_for(4 * _MAX_PARTS, tiles), _MAX_PARTS)
    parts, factor = (empty((*stack, n, side, side), np.float64) for n in (count, 1))
    out, spill = empty(tall.shape, dtype), _spill(stack, side)
    launch("gram_parts", dtype, count * tiles, tall, rows, side, count, parts, stack=stack)
    launch(name, dtype, 1, parts, count, side, spill, setting, factor, *outputs, stack=stack)
    launch("transform", dtype, blocks_for(rows * side), tall, factor, rows, side, out, stack=stack)
    return out


def cholesky_qr(tall: Array, shift: float) -> Array:
    """``tall @ inv(L).T`` for ``L L.T = gram + shift * diag(gram)``."""
    return _by_factor("cholesky_factor", tall, shift)


def gram_svd(tall: Array, resolution: float) -> tuple[Array, Array, Array]:
    """``U, s, V``. ``U`` divides by no less than ``resolution`` times the largest value."""
    *stack, _, side = tall.shape
    values = empty((*stack, side), tall.dtype)
    right = empty((*stack, side, side), tall.dtype)
    return _by_factor("gram_factors", tall, resolution, values, right), values, right


def square_svd(square: Array) -> tuple[Array, Array, Array]:
    """``U, s, V`` of a small square matrix."""
    shape, stack, side, dtype = square.shape, square.shape[:-2], square.shape[-1], square.dtype
    left, values, right = (empty(each, dtype) for each in (shape, shape[:-1], shape))
    launch(
        "square_svd", dtype, 1, square, side, _spill(stack, side), left, values, right, stack=stack
    )
    return left, values, right


def residual_norm(
    matrix: Array, right: Array, values: Array, rank: int, steps: int, exhausted: float
) -> Array:
    """The norm of ``matrix`` outside the first ``rank`` columns of ``right``."""
    stack, length, dtype = matrix.shape[:-2], matrix.shape[-1], matrix.dtype
    basis = empty((*stack, rank + 1 + 2 * steps, length), dtype)
    probe, norm = empty((*stack, length, 1), dtype), empty(stack, dtype)
    room = empty((*stack, rank + _workspace_size(steps)), np.float64)
    known, blocks = (values, values.shape[-1], rank, length, steps), blocks_for((rank + 1) * length)
    launch("lanczos_start", dtype, blocks, right, *known, basis, probe, stack=stack)
    for step in range(steps):
        back, outputs = matmul(matmul(matrix, probe).mT, matrix), (basis, room, probe, norm)
        launch("lanczos_step", dtype, 1, back, *known, step, exhausted, *outputs, stack=stack)
    return norm
