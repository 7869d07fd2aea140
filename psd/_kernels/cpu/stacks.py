"""Whole operators on small matrices, where NumPy's calls would cost more than the arithmetic.

A task takes some matrices of a stack in turn. It copies each, tall and scaled to a peak of 1,
into rows of whole vectors.
"""

import functools
import math
from typing import Any

import numpy as np

from ..._backend import Array
from ..allocation import aligned_empty
from . import simd, small
from .compiler import compiled, inline, subroutine
from .memory import full, item, lanes, load, never_inline, store
from .products import MULTIPLY_ADDS_PER_ENTRY, share
from .team import parallel, thread_count
from .tiles import TILE_ROWS, clear, dense_tile, put_tile, row_starts, zero_tile

_FLOAT64 = np.dtype(float)
_FEW_COLUMNS, _SERIAL_ENTRIES = 8, 2**15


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


@subroutine
def _decompose(matrix: Array, tall: Array, squares: Array, values: Array) -> float:
    """As `_copy_in`. Then ``V`` is in ``squares[0]``, and ``V / values`` in ``squares[2]``."""
    never_inline()
    peak = _copy_in(matrix, tall)
    clear(squares, 0, squares.size)
    _multiply(tall, 1, tall.shape[1], tall, len(values), squares[0])
    small.gram_factors(squares[0], len(values), 1e-8, squares[1:], values)
    return peak


@parallel
def _svd(
    task: int, stack: Array, talls: Array, squares: Array, left: Array, values: Array, right: Array
) -> None:
    side, pitch = min(stack[0].shape), talls.shape[3]
    tall, result, rank = talls[task, 0], talls[task, 1], values.shape[1]
    first, last = share(task, len(talls), len(stack), 1)
    for number in range(first, last):
        own = result[0, :side]
        peak = _decompose(stack[number], tall, squares[task], own)
        for k in range(rank):
            values[number, k] = peak * own[k]
        _multiply(tall, pitch, 1, squares[task, 2, :side], len(tall), result)
        _copy_out(result, 1.0, left, number * len(tall) * rank, (rank, 1), rank)
        _copy_out(squares[task, 0, :side], 1.0, right, number * side * rank, (rank, 1), rank)


@parallel
def _truncated_sharp(
    task: int, stack: Array, talls: Array, squares: Array, rule: Any, values: Array, out: Array
) -> None:
    (rank, scales, of_entries), side, pitch = rule, values.shape[1], talls.shape[3]
    tall, result, gram, factor = talls[task, 0], talls[task, 1], squares[task, 0], squares[task, 1]
    first, last = share(task, len(talls), len(stack), 1)
    for number in range(first, last):
        matrix, own = stack[number], values[number]
        peak = _decompose(matrix, tall, squares[task], own)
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
        small.tridiagonalize(gram, 0, side, squares[task, 1], 1, -math.inf)
        error = 1e-15 if out.itemsize == 8 else 1e-8
        out[number] = peak * np.sqrt(small.greatest_of_bands(squares[task, 1], side, error))


@parallel
def _newton_schulz(
    task: int, stack: Array, talls: Array, squares: Array, quintics: Array, out: Array
) -> None:
    side, pitch, width = min(stack[0].shape), squares.shape[3], lanes(out)
    gram, factor = squares[task, 0, :side], squares[task, 1, :side]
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


@functools.lru_cache(maxsize=256)
def _plan(shape: tuple[int, ...], itemsize: int, threads: int) -> tuple[int, int, Any, Any]:
    """The number of tasks, their work, and the shapes of their tall and square matrices."""
    count, long, side = shape[0], max(shape[1:]), min(shape[1:])
    pitch, tasks = small.square_side(side, itemsize), min(count, 4 * threads)
    work = 8 * count * long * pitch * pitch // MULTIPLY_ADDS_PER_ENTRY
    return tasks, work, (tasks, 2, long, pitch), (tasks, 3, pitch, pitch)


def _launch(kernel: Any, dtype: np.dtype, stack: Array, *args: Any) -> None:
    threads = thread_count() if len(stack) > 1 else 1
    tasks, work, talls, squares = _plan(stack.shape, dtype.itemsize, threads)
    kernel(tasks, work, stack, aligned_empty(talls, dtype), aligned_empty(squares, dtype), *args)


def svd(stack: Array, left: Array, values: Array, right: Array) -> None:
    """Fill in the leading ``U, s, V`` of each matrix or its transpose, whichever is tall."""
    _launch(_svd, _FLOAT64, stack, left, values, right)


def truncated_sharp(stack: Array, rank: int, scales: bool, of_entries: float, out: Array) -> Array:
    """Fill the flat ``out``, and return the singular values in float64."""
    values = np.empty((len(stack), min(stack.shape[1:])))
    _launch(_truncated_sharp, _FLOAT64, stack, (rank, scales, of_entries), values, out)
    return values


def spectral_norm(stack: Array, out: Array) -> None:
    """Fill ``out`` with each matrix's largest singular value."""
    _launch(_spectral_norm, _FLOAT64, stack, out)


def newton_schulz(stack: Array, quintics: Array, out: Array) -> None:
    """Fill the flat ``out`` with each matrix after the polynomials."""
    _launch(_newton_schulz, stack.dtype, stack, quintics, out)


@compiled
def _weigh_signs(x: Array, columns: int, first: int, last: int, out: Array) -> float:
    """For some rows of a flat array. Returns a number that is finite if their results are."""
    width, check = lanes(x), 0.0
    for start in range(first * columns, last * columns, columns):
        total, stop = 0.0, start + columns
        if columns < _FEW_COLUMNS:
            for at in range(start, stop):
                total += abs(item(x, at))
            for at in range(start, stop):
                out[at] = math.copysign(total, item(x, at)) * (item(x, at) != 0) + 0.0
        else:
            # Short sums keep rounding errors small.
            for piece in range(start, stop, 64 * width):
                part = full(x, 0)
                for at in range(piece, min(piece + 64 * width, stop), width):
                    part += simd.abs(load(x, at, stop - at))
                total += simd.sum(part)
            for at in range(start, stop, width):
                entries, weight = load(x, at, stop - at), full(x, total)
                negative = simd.where(entries == 0.0, 0.0, 0.0 - weight)
                store(out, at, stop - at, simd.where(entries > 0.0, weight, negative))
        check += 0 * x.dtype.type(total)
    return check


@parallel
def _weighted_signs(task: int, x: Array, columns: int, checks: Array, out: Array) -> None:
    first, last = share(task, len(checks), len(x) // columns, 1)
    checks[task] = _weigh_signs(x, columns, first, last, out)


def weighted_signs(x: Array, columns: int, out: Array) -> bool:
    """Fill ``out`` with each row's signs times its sum of magnitudes. True if all are finite."""
    if x.size <= _SERIAL_ENTRIES:
        return _weigh_signs(x, columns, 0, x.size // columns, out) == 0
    checks = np.empty(4 * thread_count())
    _weighted_signs(len(checks), x.size, x, columns, checks, out)
    return not np.count_nonzero(checks)
