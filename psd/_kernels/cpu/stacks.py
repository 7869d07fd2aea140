"""Whole operators on small matrices, where NumPy's calls would cost more than the arithmetic.

A task takes some matrices of a flat stack in turn. It copies each to its thread's workspace, tall
and scaled to a peak of 1, in rows of whole vectors.
"""

import functools
import math
from typing import Any

import numpy as np

from ..._backend import Array
from . import simd, small
from .compiler import compiled, inline, subroutine
from .memory import SLOT_BYTES, full, in_workspace, item, lanes, load, never_inline, store
from .products import MULTIPLY_ADDS_PER_ENTRY, share
from .small import square_side
from .team import parallel, thread_count
from .tiles import TILE_ROWS, clear, copy_run, dense_tile, put_tile, row_starts, zero_tile

_FEW_COLUMNS, _SERIAL_ENTRIES = 8, 2**15
_SLOT_SIZE, _MAX_TASKS = SLOT_BYTES // 8, 64
# Tells `_rooms` the dtype.
_FLOAT64 = np.empty(0)
# The Gram matrix squares the condition number. Up to these, it resolves a float64 matrix's
# singular values, and gives a float32 matrix orthonormal vectors.
_VALUES_CONDITION, _VECTORS_CONDITION = 1e3, 1e4

Shape = tuple[int, int]


@functools.lru_cache(maxsize=256)
def plan_stack(shape: tuple[int, ...], itemsize: int) -> tuple[int, int] | None:
    """The number of tasks and their work, or None if a matrix would not fit `_rooms`."""
    long, pitch = max(shape[-2:]), square_side(min(shape[-2:]), itemsize)
    if (max(long, pitch) + pitch + 1) * pitch > _SLOT_SIZE:
        return None
    count = math.prod(shape[:-2])
    return min(count, _MAX_TASKS), 8 * count * long * pitch * pitch // MULTIPLY_ADDS_PER_ENTRY


@inline
def _numbers(task: int, stack: Array, shape: Shape) -> range:
    count = stack.size // (shape[0] * shape[1])
    first, last = share(task, min(count, _MAX_TASKS), count, 1)
    return range(first, last)


@subroutine
def _rooms(workspace: int, like: Array, shape: Shape) -> tuple[Array, ...]:
    """A tall matrix, a square and a row; then the other slot as two squares, and as spare rows."""
    long, pitch = max(shape), square_side(min(shape), like.itemsize)
    size = (long + pitch + 1) * pitch
    one = in_workspace(workspace, 0, like, _SLOT_SIZE)
    other = in_workspace(workspace, 1, like, _SLOT_SIZE)
    first, second = one[:size].reshape(-1, pitch), other[:size].reshape(-1, pitch)
    work = other[: 2 * pitch * pitch].reshape(2, pitch, pitch)
    return first[:long], first[long:-1], first[-1, : min(shape)], work, second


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
def _strides(shape: Shape) -> tuple[int, int]:
    """Down and across the matrix or its transpose, whichever is tall."""
    return (1, shape[1]) if shape[0] < shape[1] else (shape[1], 1)


@subroutine
def _copy_in(stack: Array, number: int, shape: Shape, tall: Array, gram: Array) -> float:
    """Also fill ``gram``. Returns the peak that was divided out."""
    never_inline()
    size, side, peaks = shape[0] * shape[1], min(shape), full(stack, 0)
    for at in range(0, size, lanes(stack)):
        peaks = simd.larger_magnitude(peaks, load(stack, number * size + at, size - at))
    (down, across), peak = _strides(shape), simd.max(peaks) + 1e-300
    clear(tall, 0, tall.size)
    clear(gram, 0, gram.size)
    factor = 1 / peak
    for i in range(len(tall)):
        for j in range(side):
            tall[i, j] = item(stack, number * size + i * down + j * across) * factor
    _multiply(tall, 1, len(gram), tall, side, gram)
    return peak


@subroutine
def _copy_out(
    tall: Array, factor: float, out: Array, number: int, shape: Shape, steps: Any
) -> None:
    """To one matrix of a flat stack, whose entries lie ``steps`` apart down and across ``tall``."""
    start, pitch = number * shape[0] * shape[1], tall.shape[1]
    for i in range(len(tall)):
        for j in range(min(shape)):
            out[start + i * steps[0] + j * steps[1]] = factor * item(tall, i * pitch + j)


@parallel
def svd(
    task: int,
    workspace: int,
    stack: Array,
    shape: Shape,
    left: Array,
    values: Array,
    right: Array,
) -> None:
    """The leading ``U, s, V`` of each matrix or its transpose, whichever is tall."""
    tall, gram, own, work, result = _rooms(workspace, _FLOAT64, shape)
    side, rank = len(own), values.shape[1]
    for number in _numbers(task, stack, shape):
        peak = _copy_in(stack, number, shape, tall, gram)
        clear(work, 0, work.size)
        small.gram_factors(gram, side, 1e-8, work, own)
        for k in range(rank):
            values[number, k] = peak * own[k] if own[k] * _VECTORS_CONDITION > own[0] else math.nan
        _copy_out(gram[:side], 1.0, right, number, (side, rank), (rank, 1))
        copy_run(work, gram.size, gram, 0, gram.size, False)
        _multiply(tall, len(gram), 1, gram[:side], len(tall), result)
        _copy_out(result[: len(tall)], 1.0, left, number, (len(tall), rank), (rank, 1))


@parallel
def truncated_sharp(
    task: int, workspace: int, stack: Array, shape: Shape, rank: int, scales: bool, out: Array
) -> None:
    """Algorithm 5 with an exact SVD."""
    tall, gram, values, work, result = _rooms(workspace, _FLOAT64, shape)
    side, pitch = len(values), len(gram)
    for number in _numbers(task, stack, shape):
        peak = _copy_in(stack, number, shape, tall, gram)
        # Float32's rounding, or the Gram matrix's, which can grow as fast as its sums.
        noise, total = 0.0, 0.0
        for k in range(side):
            noise += gram[k, k] * max(2.0**-44, 2.0**-53 * len(tall))
        clear(work, 0, work.size)
        small.gram_factors(gram, side, 1e-8, work, values)
        for k in range(side):
            value = values[min(k, rank)]
            is_real = value * value > noise
            total += value if is_real and k < rank else 0.0
            gain = 1 / value if is_real else 0.0
            for j in range(side):
                work[0, k, j] = gain * item(gram, j * pitch + k)
        _multiply(gram, pitch, 1, work[0, :side], side, work[1])
        copy_run(work, gram.size, gram, 0, gram.size, False)
        _multiply(tall, pitch, 1, gram[:side], len(tall), result)
        is_hard = out.itemsize == 8 and values[min(rank, side - 1)] * _VALUES_CONDITION < values[0]
        scale = math.nan if is_hard else total * peak if scales else peak / peak
        _copy_out(result[: len(tall)], scale, out, number, shape, _strides(shape))


@parallel
def spectral_norm(task: int, workspace: int, stack: Array, shape: Shape, out: Array) -> None:
    """Each matrix's largest singular value."""
    tall, gram, row, work, _ = _rooms(workspace, _FLOAT64, shape)
    for number in _numbers(task, stack, shape):
        peak, bands = _copy_in(stack, number, shape, tall, gram), work[0]
        clear(bands, 0, bands.size)
        small.tridiagonalize(gram, 0, len(row), bands, 1, -math.inf)
        error = 1e-15 if out.itemsize == 8 else 1e-8
        out[number] = peak * math.sqrt(small.greatest_of_bands(bands, len(row), error))


@parallel
def newton_schulz(
    task: int, workspace: int, stack: Array, shape: Shape, quintics: Array, out: Array
) -> None:
    """Apply odd quintics in turn to the singular values of ``x / ‖x‖_F``."""
    tall, gram, row, _, spare = _rooms(workspace, out, shape)
    side, pitch, width = len(row), len(gram), lanes(out)
    result, factor = spare[: len(tall)], spare[len(tall) : len(tall) + side]
    for number in _numbers(task, stack, shape):
        _copy_in(stack, number, shape, tall, gram)
        trace = 0.0
        for i in range(side):
            trace += gram[i, i]
        for step in range(len(quintics)):
            # The first step also divides by the Frobenius norm.
            scale = 1 / math.sqrt(trace) if trace and not step else 1.0
            if step:
                _multiply(tall, 1, pitch, tall, side, gram)
            _multiply(gram, pitch, 1, gram[:side], side, factor)
            b, c = quintics[step, 1] * scale, quintics[step, 2] * scale
            for at in range(0, factor.size, width):
                inner = c * (scale * scale * load(factor, at, width)) + b * load(gram, at, width)
                store(factor, at, width, scale * scale * inner)
            for i in range(side):
                factor[i, i] += quintics[step, 0] * scale
            _multiply(tall, pitch, 1, factor, len(tall), result)
            tall, result = result, tall
        _copy_out(tall, 1.0, out, number, shape, _strides(shape))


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
