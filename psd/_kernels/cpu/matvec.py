"""Products that read rows where they lie: the power method, and the Gram matrix of a few rows."""

import math
from collections.abc import Iterator

import numpy as np

from ..._backend import Array
from . import simd, small
from .compiler import compiled
from .memory import full, lanes, load, prefetch, store
from .products import ceil_div, copy_transposed, share
from .small import dot_rows, mix_rows
from .team import parallel
from .tiles import clear

# Fixed, so that the order of the sum does not depend on the number of threads.
_MAX_ROW_BLOCKS = 16
_PIECE = 1024


@parallel
def _row_gram(task: int, matrix: Array, parts: Array) -> None:
    (rows, columns), width = matrix.shape, lanes(matrix)
    first, last = share(task, len(parts), columns, width)
    for start in range(first, last, _PIECE):
        stop = min(start + _PIECE, last)
        for i in range(0, rows, 2):
            for k in range(i, rows, 2):
                # Two rows meet two rows. Past the edge the last one repeats.
                i1, k1 = min(i + 1, rows - 1), min(k + 1, rows - 1)
                a, b, c, d = i * columns, i1 * columns, k * columns, k1 * columns
                s0 = s1 = s2 = s3 = full(matrix, 0)
                for j in range(start, stop, width):
                    x0, x1 = load(matrix, a + j, stop - j), load(matrix, b + j, stop - j)
                    y0, y1 = load(matrix, c + j, stop - j), load(matrix, d + j, stop - j)
                    s0, s1, s2, s3 = s0 + x0 * y0, s1 + x0 * y1, s2 + x1 * y0, s3 + x1 * y1
                for corner, sums in enumerate((s0, s1, s2, s3)):
                    row, column = i + corner // 2, k + corner % 2
                    if row <= column < rows:
                        parts[task, row, column] += simd.sum(sums)
                        parts[task, column, row] = parts[task, row, column]


def row_gram(matrix: Array) -> Array:
    """``matrix @ matrix.T``. A tile would first have to transpose the long rows."""
    rows, columns = matrix.shape
    tasks = min(2 * ceil_div(columns, 8 * _PIECE), _MAX_ROW_BLOCKS)
    parts = np.zeros((tasks, rows, rows), matrix.dtype)
    _row_gram(tasks, matrix.size * rows // 32, matrix, parts)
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


def _room(matrix: Array) -> tuple[Array, Array]:
    """Room for the product, and for each task's part of the product with the transpose."""
    rows, columns = matrix.shape
    shape = min(_MAX_ROW_BLOCKS, 2 * ceil_div(rows, 256)), small.padded(columns, matrix.itemsize)
    return np.empty(rows, matrix.dtype), np.empty(shape, matrix.dtype)


@compiled
def _extend_bands(parts: Array, vectors: Array, bands: Array, step: int, eps: float) -> bool:
    """Lanczos's recurrence, on three vectors in turn. True if no new direction is left."""
    previous, current, fresh = (step + 2) % 3, step % 3, (step + 1) % 3
    mix_rows(vectors, fresh, 0.0, vectors, previous, -bands[small.COUPLINGS, max(step - 1, 0)])
    for part in range(len(parts)):
        mix_rows(vectors, fresh, 1.0, parts, part, 1.0)
    bands[small.DIAGONAL, step] = overlap = dot_rows(vectors, fresh, vectors, current)
    mix_rows(vectors, fresh, 1.0, vectors, current, -overlap)
    bands[small.COUPLINGS, step] = length = math.sqrt(dot_rows(vectors, fresh, vectors, fresh))
    mix_rows(vectors, fresh, 1 / length if length else 0.0, vectors, fresh, 0.0)
    return length <= eps * max(overlap, bands[small.DIAGONAL, 0])


def ritz_values(
    matrix: Array, start: Array, of_gram: bool, steps: int, every: int
) -> Iterator[tuple[float, float]]:
    """The least and the greatest eigenvalue of Lanczos's bands, after each ``every`` steps."""
    (product, parts), bands, eps = _room(matrix), np.zeros((2, steps)), np.finfo(matrix.dtype).eps
    vectors = np.zeros((4, parts.shape[1]), matrix.dtype)
    vectors[0, : len(start)] = start / np.linalg.norm(start)
    product, image = (product, parts) if of_gram else (vectors[3], vectors[3:])
    for size in range(1, steps + 1):
        _gram_matvec(len(parts), matrix.size, matrix, vectors[(size - 1) % 3], 1.0, product, parts)
        is_exhausted = _extend_bands(image, vectors, bands, size - 1, eps)
        if is_exhausted or size % every == 0:
            least = small.outer_eigenvalue(bands, 0, size, bands[0, 0], 1e-9 * bands[0, 0], 1e-3)
            yield least, small.greatest_of_bands(bands, size, 1e-15)
        if is_exhausted:
            return


@compiled
def _lanczos_step(
    parts: Array,
    scale: float,
    basis: Array,
    rank: int,
    step: int,
    images: Array,
    gram: Array,
    exhausted: float,
) -> None:
    """Finish an image, enter it into their Gram matrix, and put the next vector in ``basis``."""
    for part in range(len(parts)):
        mix_rows(images, step, 1.0, parts, part, scale)
    for known in range(rank):
        mix_rows(images, step, 1.0, basis, known, -dot_rows(images, step, basis, known))
    fresh = rank + step + 1
    mix_rows(basis, fresh, 0.0, images, step, 1.0)
    for earlier in range(step + 1):
        gram[step, earlier] = gram[earlier, step] = dot_rows(images, step, images, earlier)
        if earlier + 1 >= step:
            overlap = dot_rows(images, step, basis, rank + earlier)
            mix_rows(basis, fresh, 1.0, basis, rank + earlier, -overlap)
    length = math.sqrt(dot_rows(basis, fresh, basis, fresh))
    mix_rows(basis, fresh, 1 / length if length > exhausted else 0.0, basis, fresh, 0.0)


@compiled
def _copy_columns(matrix: Array, count: int, rows: Array, pitch: int) -> None:
    copy_transposed(matrix, 0, matrix.shape[1], len(matrix), count, rows, 0, pitch)


def residual_norm(
    matrix: Array, right: Array, values: Array, rank: int, steps: int, exhausted: float
) -> Array:
    """The norm of ``matrix`` outside the first ``rank`` columns of ``right``."""
    guess = float(values[rank])
    if not guess > 0:
        return matrix.dtype.type(1)
    product, parts = _room(matrix)
    basis = np.zeros((rank + 1 + 2 * steps, parts.shape[1]), matrix.dtype)
    _copy_columns(np.ascontiguousarray(right), rank + 1, basis.ravel(), basis.shape[1])
    side = small.square_side(steps)
    images, gram, estimates = basis[-steps:], np.zeros((side, side)), np.empty(steps)
    for step in range(steps):
        _gram_matvec(len(parts), matrix.size, matrix, basis[rank + step], 1 / guess, product, parts)
        _lanczos_step(parts, 1 / guess, basis, rank, step, images, gram, exhausted)
    small.gram_factors(gram, steps, 0.0, np.zeros((2, side, side)), estimates)
    return matrix.dtype.type(guess * math.sqrt(estimates[0]))
