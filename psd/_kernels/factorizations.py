"""Factorisations: the library's, made safe, and our own for tall matrices with few columns.

Our own work on the float64 Gram matrix, which resolves all that float32 holds. They read no value
back from a device, and input that is not finite gives NaN.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._backend import Array, asarray_like, is_numpy, namespace, on_host, to_numpy
from .dispatch import cpu_kernels, cuda_kernels, kernels_for
from .products import contiguous, gram, matmul
from .steps import largest_magnitude
from .threads import one_blas_thread

# Added to the Gram matrix's diagonal, relative to it, so that rounding cannot make it indefinite.
_SHIFT = 1e-13
# Relative to the largest, singular values below this are noise of the Gram matrix's rounding.
_RESOLUTION = 3e-8
# A new direction shorter than this is rounding noise, and is dropped.
_EXHAUSTED = 1e-3
# In float64 the Gram matrix takes three passes, and LAPACK is faster up to this size.
_LAPACK_ENTRIES = 2048
# A factorisation makes BLAS's threads wait for each other thousands of times. When another process
# wants the same cores, each wait takes a time slice, so it gets one thread. Exempt are matrices too
# small to start the threads, and those so large that the work between waits outlasts a time slice.
_UNTHREADED_ENTRIES, _MIN_THREADED_SIDE = 2**10, 4096


def _threads_for(matrices: Array) -> contextlib.AbstractContextManager[None]:
    rows, columns = matrices.shape[-2:]
    is_exempt = rows * columns < _UNTHREADED_ENTRIES or min(rows, columns) >= _MIN_THREADED_SIDE
    return contextlib.nullcontext() if is_exempt or not on_host(matrices) else one_blas_thread()


def _on_host(factorize: Callable[[Array], tuple[Array, ...]], matrices: Array) -> tuple[Array, ...]:
    """Factorise a matrix or a stack of any library by a function of one NumPy matrix."""
    factors = map(factorize, to_numpy(matrices).reshape(-1, *matrices.shape[-2:]))
    return tuple(
        asarray_like(np.reshape(parts, matrices.shape[:-2] + parts[0].shape), matrices)
        for parts in zip(*factors, strict=True)
    )


def svd(matrices: Array) -> tuple[Array, ...]:
    """``U, s, Vh`` of a finite matrix or stack, without full matrices."""
    with _threads_for(matrices):
        try:
            return namespace(matrices).linalg.svd(matrices, full_matrices=False)
        except np.linalg.LinAlgError:
            # QR iteration is slower than divide and conquer, but converges where that does not.
            from scipy import linalg

            options = {"full_matrices": False, "lapack_driver": "gesvd"}
            return _on_host(lambda matrix: linalg.svd(matrix, **options), matrices)


def eigh(matrices: Array) -> tuple[Array, ...]:
    """Rising eigenvalues and their vectors, from the lower triangle of a finite matrix or stack."""
    with _threads_for(matrices):
        try:
            return namespace(matrices).linalg.eigh(matrices)
        except np.linalg.LinAlgError:
            from scipy import linalg

            return _on_host(lambda matrix: linalg.eigh(matrix, driver="ev"), matrices)


def qr(matrix: Array) -> tuple[Array, Array]:
    """The reduced ``Q, R``."""
    with _threads_for(matrix):
        return namespace(matrix).linalg.qr(matrix)


def _gram_kernels(tall: Array) -> Any:
    is_tiny = is_numpy(tall) and tall.itemsize == 8 and tall.size <= _LAPACK_ENTRIES
    return None if is_tiny else kernels_for(tall)


def orthonormalize(tall: Array) -> Array:
    """An orthonormal basis of the columns. Dependent columns may come back shortened."""
    xp, kernels = namespace(tall), _gram_kernels(tall)
    if kernels is None:
        return qr(tall)[0]
    if tall.dtype == xp.float32:
        return kernels.cholesky_qr(tall, _SHIFT)
    # Each pass takes a factor of a million off the condition number.
    tall = tall / (largest_magnitude(tall, tall.shape[:-2]) + 1e-300)[..., None, None]
    for _ in range(3):
        tall = kernels.cholesky_qr(tall, _SHIFT)
    return tall


def _library_svd(matrix: Array) -> tuple[Array, Array, Array]:
    if on_host(matrix) and not math.isfinite(largest_magnitude(matrix)):
        # LAPACK's SVD may never return on such a matrix.
        return matrix * math.nan, matrix[0, :] * math.nan, gram(matrix) * math.nan
    left, values, right = svd(matrix)
    return left, values, right.T


def thin_svd(tall: Array) -> tuple[Array, Array, Array]:
    """``U, s, V`` with ``tall = U diag(s) V.T`` and ``s`` falling.

    The columns of ``U`` whose singular values are rounding noise may be shorter than 1.
    """
    kernels = _gram_kernels(tall)
    if kernels is None:
        return _library_svd(tall)
    if tall.dtype == namespace(tall).float32:
        return kernels.gram_svd(tall, _RESOLUTION)
    basis = orthonormalize(tall)
    square_svd = cuda.square_svd if (cuda := cuda_kernels(tall)) else _library_svd
    rotation, values, right = square_svd(matmul(basis.mT, tall))
    return matmul(basis, rotation), values, right


def residual_norm(matrix: Array, right: Array, values: Array, rank: int, steps: int) -> Array:
    """The norm of ``matrix`` outside its first ``rank`` right singular vectors; 1 if it is zero.

    ``right`` and ``values`` have at least one more. The power method starts from that one, and
    keeps its iterates orthonormal so that all of them count towards the estimate.
    """
    if kernels := kernels_for(matrix):
        return kernels.residual_norm(contiguous(matrix), right, values, rank, steps, _EXHAUSTED)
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


def gram_eigh(gram: Array, floor: float) -> tuple[Array, ...]:
    """`eigh` of a float64 Gram matrix, which may leave out eigenvalues up to about ``floor``."""
    # What Cholesky's method leaves of a matrix has eigenvalues of many times its diagonal.
    basis = cpu.gram_range(contiguous(gram), floor / 16) if (cpu := cpu_kernels(gram)) else None
    if basis is None:
        return eigh(gram)
    values, vectors = eigh(matmul(basis.T, matmul(gram, basis), symmetric=True))
    return values, matmul(basis, vectors)


def tridiagonal_form(gram: Array, floor: float) -> Any:
    """A float64 Gram matrix, reduced for `inverse_root_times`. Only the CPU's kernels have it.

    The result has bounds on the eigenvalues, ``least`` and ``greatest``. It is None if one is below
    ``floor``, which a matrix of low rank shows early.
    """
    if gram.dtype != np.float64 or gram.shape != gram.shape[:1] * 2:
        raise ValueError(f"expected a square float64 matrix, not {gram.dtype} {gram.shape}")
    return cpu_kernels(gram).tridiagonal_form(gram, floor) if floor > 0 else None


def inverse_root_times(form: Any, matrix: Array, shift: float = 0.0) -> Array:
    """``(gram + shift * I) ** -0.5 @ matrix``, in the precision of ``matrix``.

    The rounding error grows with ``form.greatest_past_head``, which leaves out the top few values.
    """
    if len(matrix) != len(form.normals):
        raise ValueError(f"expected {len(form.normals)} rows, not shape {matrix.shape}")
    return cpu_kernels(matrix).inverse_root_times(form, matrix, shift)
