"""Whole operators on small matrices, where NumPy's calls would cost more than the arithmetic.

A task takes some matrices of a stack in turn. It copies each, tall and scaled to a peak of 1,
into rows of whole vectors.
"""

from typing import Any

import numpy as np

from ..._backend import Array
from ..allocation import aligned_empty
from . import small
from .compiler import inline, subroutine
from .memory import item, lanes, load, never_inline, store
from .products import MULTIPLY_ADDS_PER_ENTRY, share
from .team import parallel, thread_count
from .tiles import TILE_ROWS, clear, dense_tile, put_tile, row_starts, zero_tile


@subroutine
def _multiply(left: Array, stride: int, step: int, right: Array, rows: int, out: Array) -> None:
    """Fill ``rows`` rows of ``out``. In ``left``, rows lie ``stride`` apart, entries ``step``."""
    never_inline()
    (inner, pitch), width = right.shape, lanes(out)
    for i in range(0, rows, TILE_ROWS):
        starts = row_starts(i * stride, stride, rows - i)
        for j in range(0, pitch, width):
            sums = dense_tile(zero_tile(out), left, starts, step, right, j, pitch, range(inner))
            put_tile(out, i * pitch + j, pitch, rows - i, width, sums, False)


@inline
def _strides(matrix: Array) -> tuple[int, int]:
    """Down and across the matrix or its transpose, whichever is tall."""
    return (1, matrix.shape[1]) if len(matrix) < matrix.shape[1] else (matrix.shape[1], 1)


@subroutine
def _copy_in(matrix: Array, tall: Array) -> float:
    """Return the peak that was divided out."""
    (down, across), peak = _strides(matrix), 1e-300
    for at in range(matrix.size):
        peak = max(peak, abs(item(matrix, at)))
    clear(tall, 0, tall.size)
    factor = 1 / peak
    for i in range(len(tall)):
        for j in range(matrix.size // len(tall)):
            tall[i, j] = item(matrix, i * down + j * across) * factor
    return peak


@subroutine
def _copy_out(tall: Array, factor: float, out: Array, start: int, strides: Any, side: int) -> None:
    for i in range(len(tall)):
        for j in range(side):
            out[start + i * strides[0] + j * strides[1]] = factor * item(
                tall, i * tall.shape[1] + j
            )


@parallel
def _truncated_sharp(
    task: int, stack: Array, rule: Any, talls: Array, squares: Array, values: Array, out: Array
) -> None:
    (rank, scales, of_entries), side, pitch = rule, values.shape[1], talls.shape[3]
    tall, result, gram, factor = talls[task, 0], talls[task, 1], squares[task, 0], squares[task, 1]
    first, last = share(task, len(talls), len(stack), 1)
    for number in range(first, last):
        matrix, own = stack[number], values[number]
        peak = _copy_in(matrix, tall)
        clear(squares[task], 0, 3 * pitch * pitch)
        _multiply(tall, 1, pitch, tall, side, gram)
        small.gram_factors(gram, side, 0.0, squares[task, 1:], own)
        frobenius, total = 0.0, 0.0
        for k in range(side):
            frobenius += own[k] * own[k]
        for k in range(side):
            if own[k] <= of_entries * np.sqrt(frobenius):
                own[k] = 0.0
            total += own[k] if k < rank else 0.0
        floor = own[rank] if rank < side else 0.0
        for k in range(side):
            gain = 1 / max(own[k], floor) if own[k] > 0 else 0.0
            for j in range(side):
                factor[k, j] = gain * item(gram, j * pitch + k)
        _multiply(gram, pitch, 1, factor[:side], side, squares[task, 2])
        _multiply(tall, pitch, 1, squares[task, 2, :side], len(tall), result)
        scale = total * peak if scales else 1.0
        _copy_out(result, scale, out, number * matrix.size, _strides(matrix), side)
        for k in range(side):
            own[k] *= peak


@parallel
def _spectral_norm(task: int, stack: Array, talls: Array, squares: Array, out: Array) -> None:
    tall, gram, side, pitch = talls[task, 0], squares[task, 0], min(stack[0].shape), talls.shape[3]
    first, last = share(task, len(talls), len(stack), 1)
    for number in range(first, last):
        peak = _copy_in(stack[number], tall)
        clear(squares[task], 0, 2 * pitch * pitch)
        _multiply(tall, 1, pitch, tall, side, gram)
        out[number] = peak * np.sqrt(small.greatest_eigenvalue(gram, side, squares[task, 1]))


@parallel
def _newton_schulz(
    task: int, stack: Array, quintics: Array, talls: Array, squares: Array, out: Array
) -> None:
    side, pitch, width = squares.shape[2], squares.shape[3], lanes(out)
    gram, factor = squares[task, 0], squares[task, 1]
    first, last = share(task, len(talls), len(stack), 1)
    for number in range(first, last):
        matrix, tall, result = stack[number], talls[task, 0], talls[task, 1]
        _copy_in(matrix, tall)
        for step in range(len(quintics)):
            _multiply(tall, 1, pitch, tall, side, gram)
            _multiply(gram, pitch, 1, gram, side, factor)
            # The first step also divides by the Frobenius norm.
            squared_norm = 1.0 if step else 0.0
            for i in range(0 if step else side):
                squared_norm += gram[i, i]
            scale = 1 / np.sqrt(squared_norm) if squared_norm else 1.0
            b, c = quintics[step, 1] * scale, quintics[step, 2] * scale
            for at in range(0, gram.size, width):
                inner = c * (scale * scale * load(factor, at, width)) + b * load(gram, at, width)
                store(factor, at, width, scale * scale * inner)
            for i in range(side):
                factor[i, i] += quintics[step, 0] * scale
            _multiply(tall, pitch, 1, factor, len(tall), result)
            tall, result = result, tall
        _copy_out(tall, 1.0, out, number * matrix.size, _strides(matrix), side)


def _plan(stack: Array, dtype: np.dtype) -> tuple[int, int, Array]:
    """The number of tasks, their work, and room for two tall matrices each."""
    long, side = max(stack.shape[1:]), min(stack.shape[1:])
    pitch, tasks = small.padded(side, dtype.itemsize), min(len(stack), 4 * thread_count())
    work = 8 * len(stack) * long * pitch * pitch // MULTIPLY_ADDS_PER_ENTRY
    return tasks, work, aligned_empty((tasks, 2, long, pitch), dtype)


def truncated_sharp(stack: Array, rank: int, scales: bool, of_entries: float, out: Array) -> Array:
    """Fill the flat ``out``, and return the singular values in float64."""
    tasks, work, talls = _plan(stack, np.dtype(float))
    squares = aligned_empty((tasks, 3, talls.shape[3], talls.shape[3]), talls.dtype)
    values = np.empty((len(stack), min(stack.shape[1:])))
    _truncated_sharp(tasks, work, stack, (rank, scales, of_entries), talls, squares, values, out)
    return values


def spectral_norm(stack: Array, out: Array) -> None:
    """Fill ``out`` with each matrix's largest singular value."""
    tasks, work, talls = _plan(stack, np.dtype(float))
    squares = aligned_empty((tasks, 2, talls.shape[3], talls.shape[3]), talls.dtype)
    _spectral_norm(tasks, work, stack, talls, squares, out)


def newton_schulz(stack: Array, quintics: Array, out: Array) -> None:
    """Fill the flat ``out`` with each matrix after the polynomials."""
    tasks, work, talls = _plan(stack, stack.dtype)
    squares = aligned_empty((tasks, 2, min(stack.shape[1:]), talls.shape[3]), stack.dtype)
    _newton_schulz(tasks, work, stack, quintics, talls, squares, out)
