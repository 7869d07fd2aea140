"""Factorisations of tall matrices with few columns.

The tuned path works on the float64 Gram matrix, which resolves all that float32 holds.
No function here reads a value back from a device, and input that is not finite gives NaN.
"""

import math
from typing import Any

from .._backend import Array, is_numpy, namespace, on_host
from .dispatch import cuda_kernels, tuned_for
from .products import contiguous, gram, matmul
from .steps import largest_magnitude

# Added to the Gram matrix's diagonal, relative to it, so that rounding cannot make it indefinite.
_SHIFT = 1e-13
# Relative to the largest, singular values below this are noise of the Gram matrix's rounding.
_RESOLUTION = 3e-8
# A new direction shorter than this is rounding noise, and is dropped.
_EXHAUSTED = 1e-3
# In float64 the Gram matrix takes three passes, and LAPACK is faster up to this size.
_LAPACK_ENTRIES = 2048


def _gram_kernels(tall: Array) -> Any:
    is_tiny = is_numpy(tall) and tall.itemsize == 8 and tall.size <= _LAPACK_ENTRIES
    return None if is_tiny else tuned_for(tall)


def orthonormalize(tall: Array) -> Array:
    """An orthonormal basis of the columns. Dependent columns may come back shortened."""
    xp, tuned = namespace(tall), _gram_kernels(tall)
    if tuned is None:
        return xp.linalg.qr(tall)[0]
    if tall.dtype == xp.float32:
        return tuned.cholesky_qr(tall, _SHIFT)
    # Each pass takes a factor of a million off the condition number.
    tall = tall / (largest_magnitude(tall) + 1e-300)
    for _ in range(3):
        tall = tuned.cholesky_qr(tall, _SHIFT)
    return tall


def _library_svd(matrix: Array) -> tuple[Array, Array, Array]:
    if on_host(matrix) and not math.isfinite(largest_magnitude(matrix)):
        # LAPACK's SVD may never return on such a matrix.
        return matrix * math.nan, matrix[0, :] * math.nan, gram(matrix) * math.nan
    left, values, right = namespace(matrix).linalg.svd(matrix, full_matrices=False)
    return left, values, right.T


def thin_svd(tall: Array) -> tuple[Array, Array, Array]:
    """``U, s, V`` with ``tall = U diag(s) V.T`` and ``s`` falling.

    The columns of ``U`` whose singular values are rounding noise may be shorter than 1.
    """
    tuned = _gram_kernels(tall)
    if tuned is None:
        return _library_svd(tall)
    if tall.dtype == namespace(tall).float32:
        return tuned.gram_svd(tall, _RESOLUTION)
    basis = orthonormalize(tall)
    square_svd = cuda.square_svd if (cuda := cuda_kernels(tall)) else _library_svd
    rotation, values, right = square_svd(matmul(basis.T, tall))
    return matmul(basis, rotation), values, right


def residual_norm(matrix: Array, right: Array, values: Array, rank: int, steps: int) -> Array:
    """The norm of ``matrix`` outside its first ``rank`` right singular vectors; 1 if it is zero.

    ``right`` and ``values`` have at least one more. The power method starts from that one, and
    keeps its iterates orthonormal so that all of them count towards the estimate.
    """
    if tuned := tuned_for(matrix):
        return tuned.residual_norm(contiguous(matrix), right, values, rank, steps, _EXHAUSTED)
    xp = namespace(matrix)
    # Dividing by the guess at each half step keeps every vector near unit length.
    guess = xp.where(values[rank] > 0, values[rank], 1.0)
    known, vector, images = right[:, :rank], right[:, rank], []
    previous = xp.zeros_like(vector)
    for _ in range(steps):
        image = (matrix @ vector / guess) @ matrix / guess
        images.append(image - known @ (image @ known))
        fresh = images[-1] - (images[-1] @ vector) * vector - (images[-1] @ previous) * previous
        length = xp.sqrt(fresh @ fresh)
        previous, vector = vector, fresh / xp.where(length > _EXHAUSTED, length, math.inf)
    norm = guess * xp.sqrt(_library_svd(xp.stack(images, axis=1))[1][0])
    return xp.where(values[rank] > 0, norm, 1.0)
