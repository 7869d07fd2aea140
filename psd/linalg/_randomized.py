"""The approximate sharp operator, which is the paper's Algorithm 5, and the randomized SVD."""

import math
from typing import Any

import numpy as np

from .. import _checks, _kernels, _keys
from .._backend import Array, cast, namespace
from .._foreign import any_library
from .._kernels import Direction, matmul
from ._common import (
    checked_matrices,
    each_matrix,
    finite,
    normalized,
    representable,
    rescaled,
    tall,
)
from ._exact import is_stack_of_small, levelled, sharp, truncated_sharp
from ._lanczos import random_columns, random_vector

# Passes for the residual's norm, from a random sketch and from a warm one.
_COLD_NORM_STEPS, _WARM_NORM_STEPS = 5, 2
_MAX_REFINEMENTS = 6
# An exact SVD beats the sketch up to this many entries, if a side is this close to the rank.
_EXACT_ENTRIES, _EXACT_MARGIN = 2**14, 72
# The same for `randomized_svd`: by the library, and by a thin SVD of a side near the sketch's.
_TINY_ENTRIES, _THIN_SIDE = 400, 128
# The estimated share of the decrease that an inexact SVD may cost.
_TOLERATED_LOSS = 0.09


def algorithm_5(
    x: Array,
    sketch: Array,
    rank: int,
    *,
    is_cold: bool = False,
    refinements: int = 0,
    cutoff: float = 0.0,
) -> tuple[Direction, Array]:
    """Algorithm 5 of Carlson et al. (2015), and the right singular vectors that it found.

    For a matrix ``X``::

        U, s, V = the first ``rank`` singular triplets of X, by a randomized SVD
        Y = (I - U U.T) X (I - V V.T)
        D = sum(s) * (U V.T + Y / (‖Y‖₂ + ε))

    The rows of ``U.T X`` lie in the span of ``V``, so ``Y = X - (X V) V.T``. ``D`` is therefore a
    multiple of ``X`` plus a term of low rank, and is returned in that form.

    The sketch has more than ``rank`` columns. A cold one comes from power steps on this matrix,
    and a warm one from an earlier matrix. The SVD is repeated up to ``refinements`` times, while
    that helps; without any, nothing here waits for a device. Singular values below ``cutoff``
    times the largest count as 0.
    """
    for remaining in range(refinements, -1, -1):
        u, s, v = _sketched_svd(x, sketch)
        s, v = _kernels.drop_noise(s, v, x, cutoff)
        # ‖Y‖₂, by the power method.
        start = _with_probe(v, sketch, rank) if is_cold else v
        steps = _COLD_NORM_STEPS if is_cold else _WARM_NORM_STEPS
        norm = _kernels.residual_norm(x, start, s, rank, steps)
        if not remaining or not (_worth_refining(x, s, rank, norm) if is_cold else s[rank] > 0):
            break
        sketch = v
    # weight = sum(s) / (‖Y‖₂ + ε), and left = sum(s) * U - weight * X V.
    weight, left = _kernels.low_rank_term(u, matmul(x, v), s, norm, rank)
    return Direction(x, weight, left, v, rank), v


def sketch_width(shape: tuple[int, ...], rank: int, oversampling: int = 2) -> int:
    """Columns in a sketch: a multiple of 8, because the rest of a vector register is free."""
    return min(-(-(rank + oversampling) // 8) * 8, *shape)


def _sketched_svd(matrix: Array, sketch: Array) -> tuple[Array, Array, Array]:
    """``U, s, V`` within the range of ``matrix @ sketch``; ``U.T @ matrix = diag(s) V.T``."""
    basis = _kernels.orthonormalize(matmul(matrix, sketch))
    right, values, rotation = _kernels.thin_svd(matmul(matrix.mT, basis))
    return matmul(basis, rotation), values, right


def power_step(matrix: Array, sketch: Array) -> Array:
    """A sketch that leans further towards the leading right singular vectors; not normalised."""
    return matmul(matrix.mT, _kernels.orthonormalize(matmul(matrix, sketch)))


def _first_power_step(matrix: Array, sketch: Array) -> Array:
    """From a random sketch. It must be normalised once, and the shorter side is the cheaper."""
    if matrix.shape[0] <= 2 * matrix.shape[1]:
        return power_step(matrix, sketch)
    return _kernels.orthonormalize(matmul(matrix.T, matmul(matrix, sketch)))


def _with_probe(right: Array, sketch: Array, rank: int) -> Array:
    """``right``, with the power method's start turned towards what the sketch has missed.

    Where singular values repeat, column ``rank`` can be an exact singular vector, from which the
    power method would see no other. The missed directions lie where the last power step moved to.
    """
    xp = namespace(right)
    # These weights change sign with their columns, so the signs that an SVD chooses cancel.
    weights = random_vector(right.T, key=0) @ right
    earlier = sketch @ (right @ weights @ sketch)
    earlier = earlier / (xp.sqrt(earlier @ earlier) + xp.finfo(right.dtype).smallest_normal)
    moved = earlier - right @ (earlier @ right)
    start = (xp.sign(weights[rank]) * right[:, rank] + moved) / xp.sqrt(1 + moved @ moved)
    return xp.concat([right[:, :rank], start[:, None]], axis=1)


def _worth_refining(matrix: Array, values: Array, rank: int, residual_norm: Array) -> bool:
    """Whether the sketch has missed large directions, and the residual matters enough to care."""
    xp, leading = namespace(matrix), values[:rank]
    norm, following = float(residual_norm), float(values[rank])
    # In a flat spectrum no direction stands out, so none can be missed.
    if following == 0 or max(norm, float(leading[0])) < 1.5 * following:
        return False
    residual_gain = float(xp.sum(xp.vecdot(matrix, matrix)) - leading @ leading) / norm
    share = residual_gain / (abs(residual_gain) + float(xp.sum(leading)))
    return share * (norm / following - 1) > _TOLERATED_LOSS


def _is_faster_exactly(shape: tuple[int, ...], rank: int) -> bool:
    """By one matrix's shape alone, so that every back end and every stack gives the same result."""
    return min(shape) <= rank + _EXACT_MARGIN and math.prod(shape) <= _EXACT_ENTRIES


def _is_thin(matrix: Array, width: int) -> bool:
    """Whether a sketch of this width would save too little."""
    return min(matrix.shape) <= min(1.5 * width, _THIN_SIDE)


def _thin_svd(matrix: Array) -> tuple[Array, ...]:
    factors = _kernels.thin_svd(tall(matrix))
    return factors if matrix.shape[0] >= matrix.shape[1] else factors[::-1]


@any_library
def approx_sharp(x: Any, rank: int = 30, rng: _keys.Rng = 0) -> Array:
    """The approximate sharp operator: Algorithm 5 of Carlson et al. (2015).

    It is ``sum(s) * (U V.T + Y / ‖Y‖₂)``, where ``U, s, V`` is a randomized SVD and ``Y`` is what
    that leaves of ``x``. The sum has only ``rank`` terms, so the result is shorter than `sharp`'s.
    If ``x`` has no more than ``rank`` singular values, the two agree. Small and thin matrices get
    an exact SVD, which is faster there.

    Parameters
    ----------
    x : array of shape (..., m, n)
        Real and finite.
    rank : int
        How many singular values are made equal.
    rng : int, numpy.random.Generator or None
        Chooses the sketch.

    Examples
    --------
    >>> x = np.diag([8.0, 4.0, 2.0, 1.0])
    >>> np.diag(psd.approx_sharp(x, rank=2)).round(6)
    array([12., 12., 12.,  6.])
    """
    x, rank, key = checked_matrices(x), _checks.count("rank", rank), _keys.key_of(rng)
    if rank >= min(x.shape[-2:]):
        return sharp(x)
    if _is_faster_exactly(x.shape[-2:], rank):
        return truncated_sharp(x, rank)

    def approximate(matrix: Array) -> tuple[Array]:
        matrix, unit = normalized(_kernels.contiguous(matrix))
        width = sketch_width(matrix.shape, rank)
        if _is_thin(matrix, width):
            left, values, right = _thin_svd(matrix)
            values = levelled(values * cast(_kernels.above_noise(values, matrix), x.dtype), rank)
            return (rescaled(matmul(left * values, right.T), unit),)
        sketch = _first_power_step(matrix, random_columns(matrix, width, key))
        direction, _ = algorithm_5(matrix, sketch, rank, is_cold=True, refinements=_MAX_REFINEMENTS)
        return (rescaled(_kernels.form(direction), unit),)

    return each_matrix(approximate, x)[0]


def _completed(columns: Array) -> Array:
    """Vectors of singular values near zero may be short; make them orthonormal."""
    xp = namespace(columns)
    basis, triangle = _kernels.qr(columns)
    return xp.where(xp.linalg.diagonal(triangle) < 0, -basis, basis)


def _leading_svd(matrix: Array, width: int, power_steps: int, key: int) -> tuple[Array, ...]:
    """``U, s, V`` with at least ``width`` columns."""
    if _is_thin(matrix, width):
        return _thin_svd(matrix)
    sketch = random_columns(matrix, width, key)
    for _ in range(power_steps):
        sketch = _kernels.orthonormalize(power_step(matrix, sketch))
    return _sketched_svd(matrix, sketch)


def _truncated_svd(stack: Array, rank: int) -> tuple[Array, Array, Array]:
    rank = min(rank, *stack.shape[-2:])
    if not _kernels.has_small_kernel(stack) or stack.itemsize == 8:
        return _library_svd(stack, rank)
    left, values, right = _kernels.small_svd(stack, rank)
    if not math.isfinite(_kernels.largest_magnitude(values)):
        is_hard = ~np.isfinite(values).all(axis=-1)
        left[is_hard], values[is_hard], right[is_hard] = _library_svd(stack[is_hard], rank)
    return left, values, right


def _library_svd(stack: Array, rank: int) -> tuple[Array, Array, Array]:
    with np.errstate(over="ignore"):
        left, values, right = _kernels.svd(finite(stack))
    return left[..., :rank], representable(values[..., :rank]), right[..., :rank, :]


@any_library
def randomized_svd(
    x: Any, rank: int, rng: _keys.Rng = 0, *, oversampling: int = 10, power_steps: int = 2
) -> tuple[Array, Array, Array]:
    """The leading singular triplets, after Halko, Martinsson and Tropp (2011).

    Parameters
    ----------
    x : array of shape (..., m, n)
        Real and finite.
    rank : int
        How many triplets; at most ``min(m, n)`` are returned.
    rng : int, numpy.random.Generator or None
        Chooses the sketch.
    oversampling : int
        The sketch has at least this many spare columns.
    power_steps : int
        Each costs two more passes over ``x``, and helps where the spectrum falls slowly.

    Returns
    -------
    U, s, Vh : arrays of shapes (..., m, rank), (..., rank) and (..., rank, n)
        As from ``numpy.linalg.svd``.

    Examples
    --------
    >>> U, s, Vh = psd.linalg.randomized_svd(np.diag([1.0, 5.0, 3.0]), rank=2)
    >>> s.round(9)
    array([5., 3.])
    """
    x, rank, key = checked_matrices(x), _checks.count("rank", rank), _keys.key_of(rng)
    oversampling = _checks.count("oversampling", oversampling, minimum=0)
    power_steps = _checks.count("power_steps", power_steps, minimum=0)
    if 0 in x.shape:
        raise ValueError(f"x is empty, of shape {x.shape}")
    if is_stack_of_small(x) or math.prod(x.shape[-2:]) <= _TINY_ENTRIES:
        return _truncated_svd(x, rank)

    def factorize(matrix: Array) -> tuple[Array, Array, Array]:
        matrix, unit = normalized(matrix)
        width = sketch_width(matrix.shape, rank, oversampling)
        left, values, right = _leading_svd(matrix, width, power_steps, key)
        keep = min(rank, width)
        left, values, right = left[:, :keep], values[:keep], right[:, :keep]
        if values[-1] <= 1e-3 * values[0]:
            left, right = _completed(left), _completed(right)
        return left, rescaled(values, unit), right.T

    left, values, right = each_matrix(factorize, x)
    return left, values, right
