"""Matrix products, and what may be known about their factors."""

import functools
from typing import Any, Literal, NamedTuple

import numpy as np

from .._backend import Array, identity_like, namespace
from .dispatch import cpu_kernels, cuda_kernels, kernels_for
from .steps import Direction, descend

# Up to this many multiply-adds BLAS stays on one thread, and has the smaller overhead.
_SMALL_PRODUCT, _SMALL_WITH_VECTOR = 2 * 64**3 - 1, 460_000
# Dot products of long rows beat tiles up to these numbers of columns; the second if symmetric.
_FEW_FOR_DOTS = 12, 40
# A smaller product would not repay a look at its entries.
_SAMPLED_PRODUCT, _SAMPLES = 2**20, 400


class Factor(NamedTuple):
    """A right factor, ready for many products."""

    matrix: Array
    packed: Any


def contiguous(matrix: Array) -> Array:
    """The matrix in row-major order, where that matters, for several passes over it."""
    return cpu.contiguous(matrix) if (cpu := cpu_kernels(matrix)) else matrix


def factor(matrix: Array) -> Factor:
    """Prepare a matrix to stand on the right of `matmul` more than once."""
    cpu = cpu_kernels(matrix)
    return Factor(matrix, cpu.pack(matrix) if cpu else None)


def _shortened_product(cpu: Any, left: Array, right: Array, packed: Any, flips: bool) -> Array:
    """By the fastest kernel for a sample of ``left``, or None if that is the dense one."""
    if not (left.flags.c_contiguous or left.flags.f_contiguous):
        return None
    # Far from any simple fraction of a row, so that the sample meets all the columns.
    sample = left.ravel("K")[:: int(left.size / _SAMPLES / 0.618) | 1]
    values, columns = set(sample[::7].tolist()), right.shape[1]
    cost = min(cpu.sparse_cost(left, columns, np.count_nonzero(sample) / len(sample)), 1)
    low = -1.0 if -1 in values else 0.0
    if values <= {low, 1} and cpu.binary_cost(left, columns) < cost:
        product = cpu.binary_product(left, low, right, packed, flips)
        if product is not None:
            return product
    return cpu.sparse_product(left, right, packed, flips) if cost < 1 else None


def matmul(
    left: Array,
    right: Array | Factor,
    sparse: Literal["left", "right"] | None = None,
    symmetric: bool = False,
) -> Array:
    """``left @ right`` for two matrices.

    ``sparse`` names a factor that may be mostly zeros, or all 0 and 1, or all -1 and 1.
    ``symmetric`` promises that the result is.
    """
    right, packed = right if isinstance(right, Factor) else (right, None)
    if type(left) is not np.ndarray:
        return cuda.matmul(left, right) if (cuda := cuda_kernels(left)) else left @ right
    (rows, inner), columns = left.shape, right.shape[1]
    if (
        rows * inner * columns <= (_SMALL_PRODUCT if rows > 1 < columns else _SMALL_WITH_VECTOR)
        or (cpu := cpu_kernels(left)) is None
        or (inner, left.dtype) != (len(right), right.dtype)
    ):
        # NumPy's `@` has twice the overhead, and for an outer product only a slow loop.
        return left.dot(right)
    is_long = inner > 8 * rows and columns <= _FEW_FOR_DOTS[symmetric] and packed is None
    if is_long and left.flags.c_contiguous and right.flags.f_contiguous:
        return cpu.row_products(left, right.T, symmetric)
    if sparse and rows * inner * columns > _SAMPLED_PRODUCT:
        if sparse == "left":
            product = _shortened_product(cpu, left, right, packed, flips=False)
        else:
            product = _shortened_product(cpu, right.T, left.T, None, flips=True)
        if product is not None:
            return product
    return cpu.dense_product(left, right, packed, symmetric)


def gram(tall: Array) -> Array:
    """``tall.T @ tall``."""
    return matmul(tall.mT, tall, symmetric=True)


_ones = functools.lru_cache(maxsize=8)(np.ones)


def column_sums(matrix: Array) -> Array:
    """The sum of the rows. NumPy's and CuPy's own sums are slow on a few columns."""
    if type(matrix) is np.ndarray and matrix.size <= _SMALL_WITH_VECTOR:
        return _ones(len(matrix), matrix.dtype).dot(matrix)
    cuda = cuda_kernels(matrix)
    return cuda.column_sums(matrix) if cuda else namespace(matrix).sum(matrix, axis=0)


def mix(a: float, first: Array, b: float, second: Array) -> Array:
    """``a * first + b * second``, in one pass."""
    if kernels_for(first):
        return descend(first, Direction(second, b), None, a, -1.0)[0]
    return a * first + b * second


def combine(a: float, b: float, first: Array, c: float, second: Array) -> Array:
    """``a * I + b * first + c * second`` for square matrices."""
    out = mix(b, first, c, second)
    if kernels_for(out) is None:
        return a * identity_like(out) + out
    out.reshape(*out.shape[:-2], -1)[..., :: out.shape[-1] + 1] += a
    return out
