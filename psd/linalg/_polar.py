"""The polar factor and the nuclear norm, by the fastest method that is accurate for the input.

==============  ===================================================  =====================
method          serves                                               costs
==============  ===================================================  =====================
iteration       condition up to about 12                             products alone
Halley's step   condition up to 2e4; large matrices, with AVX-512    two inverses more
eigenvectors    any float32 matrix; float64 up to condition 1e3      a float64 ``eigh``
SVD             small and complex matrices, and the rest of float64  the most
==============  ===================================================  =====================
"""

import math
from collections.abc import Callable

import numpy as np

from .. import _kernels
from .._backend import Array, cast, identity_like, is_numpy, namespace
from .._kernels import above_noise
from . import _polynomials
from ._common import tall
from ._halley import halley_multiplier
from ._lanczos import eigenvalue_range

# Below these sides the overhead of a cleverer method outweighs its saving.
MIN_GRAM_SIDE = 12
_MIN_ITERATION_SIDE = 64
_MIN_HALLEY_SIDE = 300

_LANCZOS_STEPS = 16
# The Gram matrix squares the condition number, and the error grows with that square.
_ITERATION_CONDITION = 12.0
FLOAT64_GRAM_CONDITION = 1e3
_FLOAT32_PRODUCT_CONDITION = 300.0


def times_on_short_side(
    matrix: Array, square: Array, product: Callable[..., Array] = _kernels.matmul
) -> Array:
    """Multiply by a symmetric matrix on the shorter side."""
    wide = matrix.shape[0] < matrix.shape[1]
    return product(square, matrix) if wide else product(matrix, square)


def by_svd(matrices: Array, reshape: Callable[[Array], Array] | None = None) -> tuple[Array, Array]:
    """For a finite matrix or stack. With ``reshape``, the singular values become that, not 1."""
    xp = namespace(matrices)
    precise = cast(matrices, xp.result_type(matrices.dtype, xp.float64))
    left, values, right = xp.linalg.svd(precise, full_matrices=False)
    # A value that has overflowed stays, to spoil the result: it is not noise.
    values = xp.where(above_noise(values, matrices) | xp.isinf(values), values, 0.0)
    result = (left * (reshape or xp.sign)(values)[..., None, :]) @ right
    return cast(result, matrices.dtype), xp.sum(values, axis=-1)


def _eigh(gram: Array) -> tuple[Array, Array]:
    side = gram.shape[0]
    if not is_numpy(gram) or side % 256:
        return namespace(gram).linalg.eigh(gram)
    # Columns a power of two apart crowd the cache, which costs LAPACK a quarter of its time.
    # The padding adds eigenvalues of 0, which sort first.
    squares, vectors = np.linalg.eigh(np.pad(gram, (0, 8)))
    return squares[8:], vectors[:side, 8:]


def _by_eigenvectors(matrix: Array, precise: Array, gram: Array) -> tuple[Array, Array] | None:
    # `eigh` wakes BLAS's threads, so the products after it use them too.
    xp, (squares, vectors) = namespace(matrix), _eigh(gram)
    values = xp.sqrt(xp.abs(xp.flip(squares)))
    if matrix.dtype == xp.float64 and values[0] > FLOAT64_GRAM_CONDITION * values[-1]:
        return None
    rank = int(xp.count_nonzero(above_noise(values, matrix) & (xp.flip(squares) > 0)))
    values = values[:rank]
    half = vectors[:, vectors.shape[0] - rank :] / xp.sqrt(xp.flip(values))
    inverse_root = half @ half.T
    if rank and values[0] <= _FLOAT32_PRODUCT_CONDITION * values[-1]:
        precise, inverse_root = matrix, cast(inverse_root, matrix.dtype)
    return cast(times_on_short_side(precise, inverse_root, xp.matmul), matrix.dtype), xp.sum(values)


def _by_iteration(matrix: Array) -> tuple[Array, Array] | None:
    xp = namespace(matrix)
    gram = _kernels.gram(tall(matrix))
    least, greatest = eigenvalue_range(gram, _LANCZOS_STEPS)
    if not least * _ITERATION_CONDITION**2 > greatest:
        return None
    # Both estimates lie inside the spectrum, so leave a margin. The test below has the last word.
    top = 1.05 * greatest
    low = math.floor(128 * 0.9 * math.sqrt(least / top)) / 128
    tolerance = 0.06 if matrix.dtype == xp.float32 else 1e-4
    current, total = gram * (1 / top), None
    for quintic, error in _polynomials.minimax_quintics(low, 8):
        step = _polynomials.multiplier(current, quintic)
        current, total = _polynomials.advance(current, total, step)
        if error < tolerance / 8:
            break
    excess = current - identity_like(current)
    square = _polynomials.commuting_product(excess, excess)
    # This sum bounds the fourth power of every eigenvalue's distance from 1.
    if not xp.sum(square * square) <= tolerance**4:
        return None
    last = _kernels.combine(1.0, -1 / 2, excess, 3 / 8, square)
    inverse_root = _polynomials.commuting_product(total, last) * top**-0.5
    return times_on_short_side(matrix, inverse_root), xp.sum(inverse_root * gram, dtype=xp.float64)


def _by_halley(matrix: Array, precise: Array, gram: Array) -> tuple[Array, Array] | None:
    if (multiplier := halley_multiplier(gram)) is None:
        return None
    result = _by_iteration(cast(times_on_short_side(precise, multiplier), matrix.dtype))
    return result and (result[0], np.einsum("ij,ij->i", result[0], matrix).sum(dtype=float))


def _by_float64_gram(matrix: Array) -> tuple[Array, Array] | None:
    precise = cast(matrix, namespace(matrix).float64)
    arguments = matrix, precise, _kernels.gram(tall(precise))
    if min(matrix.shape) >= _MIN_HALLEY_SIDE and _kernels.has_quick_cholesky(matrix):
        result = _by_halley(*arguments)
        # What is too hard for that step in float64 is too hard for the eigenvectors.
        if result or precise is matrix:
            return result
    return _by_eigenvectors(*arguments)


def polar_and_nuclear_norm(matrix: Array) -> tuple[Array, Array]:
    """For one finite matrix whose entries are in a safe range."""
    side, result = min(matrix.shape), None
    if namespace(matrix).isdtype(matrix.dtype, "real floating"):
        if side >= _MIN_ITERATION_SIDE:
            result = _by_iteration(matrix)
        if result is None and side >= MIN_GRAM_SIDE:
            result = _by_float64_gram(matrix)
    return result or by_svd(matrix)
