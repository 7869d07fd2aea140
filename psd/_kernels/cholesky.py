"""Cholesky's factorisation. Only the CPU has it: CuPy's does not say when it fails."""

import numpy as np

from .._backend import Array
from .products import cpu_kernels


def has_quick_cholesky(matrix: Array) -> bool:
    """Whether factors and products can beat LAPACK's eigenvectors: with AVX2 they only tie."""
    cpu = cpu_kernels(matrix)
    return cpu is not None and cpu.VECTOR_BYTES >= 128


def inverse_cholesky(gram: Array, least_pivot: float) -> Array | None:
    """``inv(L)`` for a float64 ``gram = L L.T``, or None if a pivot is below a positive bound.

    No pivot is below the least eigenvalue, and a matrix of low rank is given up early.
    """
    if gram.dtype != np.float64 or gram.shape != gram.shape[:1] * 2:
        raise ValueError(f"expected a square float64 matrix, not {gram.dtype} {gram.shape}")
    out = np.zeros(gram.shape)
    return out if cpu_kernels(gram).invert_cholesky(gram, least_pivot, out) else None
