"""Eigenvalues of symmetric matrices, such as Hessians and covariances."""

import math

from .. import _checks, _kernels
from .._backend import Array, cast, namespace


def symmetric_spectrum(name: str, matrix: Array) -> tuple[Array, Array]:
    """Rising eigenvalues and their vectors, in float64. Values at rounding level become 0."""
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or 0 in matrix.shape:
        raise ValueError(f"{name} must be a square matrix, not of shape {matrix.shape}")
    size, xp = _checks.require_finite(name, _kernels.largest_magnitude(matrix)), namespace(matrix)
    half = cast(matrix, xp.float64) / 2
    # Loose enough for a Hessian from finite differences.
    if (skew := 2 * float(xp.max(xp.abs(half - half.T)))) > 1e-3 * size:
        raise ValueError(f"{name} must be symmetric, but differs from its transpose by {skew:.3g}")
    values, vectors = _kernels.eigh(half + half.T)
    falling = xp.flip(xp.sort(xp.abs(values)))
    least = xp.min(xp.where(_kernels.above_noise(falling, matrix), falling, math.inf))
    return xp.where(xp.abs(values) >= least, values, 0.0), vectors
