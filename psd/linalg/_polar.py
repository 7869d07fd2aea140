"""The polar factor and the nuclear norm, by the fastest method that is accurate for the input.

==============  ===================================================  =====================
method          serves                                               costs
==============  ===================================================  =====================
iteration       condition up to about 12                             products alone
Halley's step   condition up to 2e4; large matrices on the CPU       two inverses more
eigenvectors    any float32 matrix; float64 up to condition 1e3      a float64 ``eigh``
SVD             small and complex matrices, and the rest of float64  the most
==============  ===================================================  =====================
"""

import math
from collections.abc import Callable

import numpy as np

from .. import _kernels
from .._backend import Array, cast, has_float64, identity_like, is_numpy, namespace
from .._kernels import above_noise
from . import _polynomials
from ._common import tall
from ._lanczos import eigenvalue_range

# Below these sides the overhead of a cleverer method outweighs its saving.
MIN_GRAM_SIDE = 12
_MIN_ITERATION_SIDE = 64
_MIN_HALLEY_SIDE = 300

_ITERATION_LANCZOS_STEPS, _HALLEY_LANCZOS_STEPS = 16, 8
# The Gram matrix squares the condition number, and the error grows with that square.
_ITERATION_CONDITION = 12.0
FLOAT64_GRAM_CONDITION = 1e3
_FLOAT32_PRODUCT_CONDITION = 300.0
# Halley's step brings this down to 11.
_HALLEY_CONDITION = 2e4


def times_on_short_side(matrix: Array, square: Array) -> Array:
    """Multiply by a symmetric matrix on the shorter side."""
    is_wide = matrix.shape[0] < matrix.shape[1]
    return _kernels.matmul(square, matrix) if is_wide else _kernels.matmul(matrix, square)


def by_svd(
    matrices: Array, new_values: Callable[[Array], Array] | None = None
) -> tuple[Array, Array]:
    """For a finite matrix or stack. The singular values become 1, or ``new_values`` of them."""
    xp = namespace(matrices)
    widest = xp.float64 if has_float64(matrices) else xp.float32
    precise = cast(matrices, xp.result_type(matrices.dtype, widest))
    left, values, right = _kernels.svd(precise)
    # A value that has overflowed stays, to spoil the result: it is not noise.
    values = xp.where(above_noise(values, matrices) | xp.isinf(values), values, 0.0)
    left = left * (new_values or xp.sign)(values)[..., None, :]
    result = _kernels.matmul(left, right) if left.ndim == 2 else left @ right
    return cast(result, matrices.dtype), xp.sum(values, axis=-1)


def _eigh(gram: Array) -> tuple[Array, Array]:
    side = gram.shape[0]
    if not is_numpy(gram) or side % 256:
        return _kernels.eigh(gram)
    # Columns a power of two apart crowd the cache, which costs LAPACK a quarter of its time.
    # The padding adds eigenvalues of 0, which sort first.
    squares, vectors = _kernels.eigh(np.pad(gram, (0, 8)))
    return squares[8:], vectors[:side, 8:]


def _by_eigenvectors(matrix: Array, precise: Array, gram: Array) -> tuple[Array, Array] | None:
    xp, (squares, vectors) = namespace(matrix), _eigh(gram)
    values = xp.sqrt(xp.abs(xp.flip(squares)))
    if matrix.dtype == xp.float64 and values[0] > FLOAT64_GRAM_CONDITION * values[-1]:
        return None
    rank = int(xp.count_nonzero(above_noise(values, matrix) & (xp.flip(squares) > 0)))
    values = values[:rank]
    half = vectors[:, vectors.shape[0] - rank :] / xp.sqrt(xp.flip(values))
    inverse_root = _kernels.gram(half.T)
    if rank and values[0] <= _FLOAT32_PRODUCT_CONDITION * values[-1]:
        precise, inverse_root = matrix, cast(inverse_root, matrix.dtype)
    return cast(times_on_short_side(precise, inverse_root), matrix.dtype), xp.sum(values)


def _by_iteration(matrix: Array) -> tuple[Array, Array] | None:
    xp = namespace(matrix)
    gram = _kernels.gram(tall(matrix))
    least, greatest = eigenvalue_range(gram, _ITERATION_LANCZOS_STEPS)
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


def _eigenvalue_bounds(gram: Array) -> tuple[float, float] | None:
    """Outer bounds for a float64 Gram matrix, or None if its condition is past Halley's step."""
    # Both estimates lie inside the spectrum, so leave a margin.
    top = 1.05 * eigenvalue_range(gram, _HALLEY_LANCZOS_STEPS)[1]
    floor = top / _HALLEY_CONDITION**2
    if floor == 0 or (root := _kernels.inverse_cholesky(gram, floor)) is None:
        return None
    least = 0.9 / eigenvalue_range(root, _HALLEY_LANCZOS_STEPS, of_gram=True)[1]
    return None if least < floor else (least, top)


def _halley_weights(least: float) -> tuple[float, float, float]:
    """The best ``a, b, c`` for squared singular values from ``least`` to 1."""
    gamma = (4 * (1 - least) / least**2) ** (1 / 3)
    root = (1 + gamma) ** 0.5
    a = root + (2 - gamma + 2 * (2 - least) / (least * root)) ** 0.5
    b = (a - 1) ** 2 / 4
    return a, b, a + b - 1


def _affine(constant: float, slope: float, square: Array) -> Array:
    return _kernels.combine(constant, slope, square, 0.0, square)


def _halley_multiplier(gram: Array, least: float, top: float) -> Array:
    """``M`` such that ``X @ M`` is a step of the dynamically weighted Halley iteration.

    The step maps each singular value ``s`` to ``s (a + b s²) / (1 + c s²)``. That keeps the polar
    factor, and takes the condition number to less than its cube root (Nakatsukasa et al. 2010).
    """
    a, b, c = _halley_weights(least / top)
    # This matrix has no eigenvalue below 1.
    root = _kernels.inverse_cholesky(_affine(1.0, c / top, gram), 0.5)
    return _affine(b / c / top**0.5, (a - b / c) / top**0.5, _kernels.gram(root))


def _by_halley(
    matrix: Array, precise: Array, gram: Array, least: float, top: float
) -> tuple[Array, Array] | None:
    multiplier = _halley_multiplier(gram, least, top)
    result = _by_iteration(cast(times_on_short_side(precise, multiplier), matrix.dtype))
    return result and (result[0], np.einsum("ij,ij->i", result[0], matrix).sum(dtype=float))


def _by_float64_gram(matrix: Array) -> tuple[Array, Array] | None:
    precise = cast(matrix, namespace(matrix).float64)
    arguments, is_float64 = (matrix, precise, _kernels.gram(tall(precise))), precise is matrix
    if min(matrix.shape) < _MIN_HALLEY_SIDE or not _kernels.cpu_kernels(matrix):
        return _by_eigenvectors(*arguments)
    if (bounds := _eigenvalue_bounds(arguments[-1])) is None:
        return None if is_float64 else _by_eigenvectors(*arguments)
    # In float64 the polynomials cost twice as much, so eigenvectors come first where they suffice.
    if is_float64 and bounds[1] <= FLOAT64_GRAM_CONDITION**2 * bounds[0]:
        return _by_eigenvectors(*arguments)
    return _by_halley(*arguments, *bounds) or _by_eigenvectors(*arguments)


def polar_and_nuclear_norm(matrix: Array) -> tuple[Array, Array]:
    """For one finite matrix whose entries are in a safe range."""
    side, result = min(matrix.shape), None
    if namespace(matrix).isdtype(matrix.dtype, "real floating"):
        if side >= _MIN_ITERATION_SIDE:
            result = _by_iteration(matrix)
        if result is None and side >= MIN_GRAM_SIDE and has_float64(matrix):
            result = _by_float64_gram(matrix)
    return result or by_svd(matrix)
