"""Products that read rows where they lie: the power method, and products of a few long rows."""

import math
from collections.abc import Iterator

import numpy as np

from ..._backend import Array
from . import simd, small
from .compiler import compiled
from .memory import full, lanes, load, prefetch, store
from .products import ceil_div, copy_transposed, share
from .small import COUPLINGS, DIAGONAL, dot_rows, mix_rows
from .team import parallel
from .tiles import clear

# Fixed, so that the order of the sum does not depend on the number of threads.
_MAX_ROW_BLOCKS = 16
_PIECE = 1024


@parallel
def _row_products(task: int, left: Array, right: Array, symmetric: bool, parts: Array) -> None:
    (rows, inner), columns, width = left.shape, len(right), lanes(left)
    first, last = share(task, len(parts), inner, width)
    for start in range(first, last, _PIECE):
        stop = min(start + _PIECE, last)
        for i in range(0, rows, 2):
            for k in range(i if symmetric else 0, columns, 2):
                # Two rows meet two rows. Past the edge the last one repeats.
                a, b = i * inner, min(i + 1, rows - 1) * inner
                c, d = k * inner, min(k + 1, columns - 1) * inner
                s0 = s1 = s2 = s3 = full(left, 0)
                for j in range(start, stop, width):
                    x0, x1 = load(left, a + j, stop - j), load(left, b + j, stop - j)
                    y0, y1 = load(right, c + j, stop - j), load(right, d + j, stop - j)
                    s0, s1, s2, s3 = s0 + x0 * y0, s1 + x0 * y1, s2 + x1 * y0, s3 + x1 * y1
                for corner, sums in enumerate((s0, s1, s2, s3)):
                    row, column = i + corner // 2, k + corner % 2
                    if row < rows and column < columns:
                        parts[task, row, column] += simd.sum(sums)
                        if symmetric and k > i:
                            parts[task, column, row] = parts[task, row, column]


def row_products(left: Array, right: Array, symmetric: bool) -> Array:
    """``left @ right.T``, both row-major. A tile would first have to transpose the long rows."""
    tasks = min(2 * ceil_div(left.shape[1], 8 * _PIECE), _MAX_ROW_BLOCKS)
    parts = np.zeros((tasks, len(left), len(right)), left.dtype)
    _row_products(tasks, left.size * len(right) // 16, left, right, symmetric, parts)
    return np.add.reduce(parts)


@parallel
def _gram_matvec(
    task: int, matrix: Array, vector: Array, scale: float, product: Array, parts: Array
) -> None:
    (rows, columns), width = matrix.shape, lanes(matrix)
    height = (rows + len(parts) - 1) // len(parts)
    bottom = min(task * height + height, rows)
    clear(parts, task * parts.shape[1], parts.shape[1])
    for i in range(task * height, bottom, 2):
        # Two rows at a time halve the traffic to the vector and the sum.
        paired = i + 1 < bottom
        upper, lower = i * columns, (i + paired) * columns
        upper_sum = lower_sum = full(matrix, 0)
        for j in range(0, columns, width):
            entries = load(vector, j, columns - j)
            upper_sum += entries * load(matrix, upper + j, columns - j)
            lower_sum += entries * load(matrix, lower + j, columns - j)
        product[i], product[i + paired] = scale * simd.sum(upper_sum), scale * simd.sum(lower_sum)
        upper_weight, lower_weight = product[i], product[i + paired] * paired
        for j in range(0, columns, width):
            # This loop reads from the cache, so memory is free to bring the next two rows.
            prefetch(matrix, lower + columns + j)
            prefetch(matrix, lower + 2 * columns + j)
            at = task * parts.shape[1] + j
            part = load(parts, at, width) + upper_weight * load(matrix, upper + j, columns - j)
            store(parts, at, width, part + lower_weight * load(matrix, lower + j, columns - j))


@compiled
def _copy_columns(matrix: Array, count: int, rows: Array, pitch: int) -> None:
    copy_transposed(matrix, 0, matrix.shape[1], len(matrix), count, rows, 0, pitch)


@compiled
def _extend_bands(
    parts: Array, scale: float, vectors: Array, bands: Array, step: int, exhausted: float
) -> bool:
    """Lanczos's recurrence, on the last three vectors in turn and orthogonal to the others."""
    known = len(vectors) - 3
    previous, current, fresh = known + (step + 2) % 3, known + step % 3, known + (step + 1) % 3
    mix_rows(vectors, fresh, 0.0, vectors, previous, -bands[COUPLINGS, max(step - 1, 0)])
    for part in range(len(parts)):
        mix_rows(vectors, fresh, 1.0, parts, part, scale)
    for k in range(known):
        mix_rows(vectors, fresh, 1.0, vectors, k, -dot_rows(vectors, fresh, vectors, k))
    bands[DIAGONAL, step] = overlap = dot_rows(vectors, fresh, vectors, current)
    mix_rows(vectors, fresh, 1.0, vectors, current, -overlap)
    bands[COUPLINGS, step] = length = math.sqrt(dot_rows(vectors, fresh, vectors, fresh))
    mix_rows(vectors, fresh, 1 / length if length else 0.0, vectors, fresh, 0.0)
    return length <= exhausted * max(overlap, bands[DIAGONAL, 0])


def _lanczos(
    matrix: Array, scale: float, columns: Array, known: int, bands: Array, exhausted: float
) -> Iterator[int]:
    """Fill ``bands`` for the Gram matrix of ``scale * matrix``, and yield each step's number.

    It starts from ``columns[:, known]``, stays clear of the columns before it, and ends early if
    a new direction is ``exhausted``.
    """
    rows, pitch = len(matrix), small.padded(matrix.shape[1], matrix.itemsize)
    tasks = min(_MAX_ROW_BLOCKS, 2 * ceil_div(rows, 256))
    product, parts = np.empty(rows, matrix.dtype), np.empty((tasks, pitch), matrix.dtype)
    vectors = np.zeros((known + 3, pitch), matrix.dtype)
    _copy_columns(np.ascontiguousarray(columns), known + 1, vectors.ravel(), pitch)
    for step in range(bands.shape[1]):
        _gram_matvec(tasks, matrix.size, matrix, vectors[known + step % 3], scale, product, parts)
        is_exhausted = _extend_bands(parts, scale, vectors, bands, step, exhausted)
        yield step + 1
        if is_exhausted:
            return


def ritz_values(matrix: Array, start: Array, steps: int, every: int) -> Iterator[float]:
    """The greatest eigenvalue of Lanczos's bands, after each ``every`` steps and at the end."""
    bands, eps = np.zeros((2, steps)), float(np.finfo(matrix.dtype).eps)
    for size in _lanczos(matrix, 1.0, start[:, None] / np.linalg.norm(start), 0, bands, eps):
        if size % every == 0:
            yield small.greatest_of_bands(bands, size, 1e-15)
    if size % every:
        yield small.greatest_of_bands(bands, size, 1e-15)


def residual_norm(
    matrix: Array, right: Array, values: Array, rank: int, steps: int, exhausted: float
) -> Array:
    """The norm of ``matrix`` outside the first ``rank`` columns of ``right``."""
    guess = float(values[rank])
    if not guess > 0:
        return matrix.dtype.type(1)
    bands, side = np.zeros((2, steps)), small.square_side(steps + 1)
    *_, size = _lanczos(matrix, 1 / guess, right, rank, bands, exhausted)
    # Each row holds a step's image, in the basis of Lanczos's vectors.
    images, estimates = np.zeros((side, side)), np.empty(size)
    for k, (overlap, length) in enumerate(bands.T[:size].tolist()):
        images[k, k], images[k, k + 1], images[k + 1, k] = overlap, length, length * (k + 1 < size)
    small.gram_factors(images.dot(images.T), size, 0.0, np.zeros((2, side, side)), estimates)
    return matrix.dtype.type(guess * math.sqrt(estimates[0]))
