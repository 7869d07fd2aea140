"""The polar factor and the nuclear norm, by the fastest method that is accurate for the input.

==============  ===================================================  =====================
method          serves                                               costs
==============  ===================================================  =====================
iteration       condition up to about 12                             products alone
inverse root    full rank and condition up to 1e6, on the CPU        half of an ``eigh``
eigenvectors    any float32 matrix; float64 up to condition 1e3      a float64 ``eigh``
SVD             small and complex matrices, and the rest of float64  the most
==============  ===================================================  =====================
"""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from .. import _kernels
from .._backend import Array, cast, has_float64, holds_floats, identity_like, is_numpy, namespace
from .._kernels import above_noise
from . import _polynomials
from ._common import tall
from ._lanczos import eigenvalue_range

# Below these sides the overhead of a cleverer method outweighs its saving.
MIN_GRAM_SIDE = 12
_MIN_ITERATION_SIDE, _MIN_ITERATION_ENTRIES = 64, 2**18

_LANCZOS_STEPS = 16
_PIECE_ROWS, _PIECE_ENTRIES = 2**11, 2**17
# The Gram matrix squares the condition number, and the error grows with that square.
_ITERATION_CONDITION = 12.0
FLOAT64_GRAM_CONDITION = 1e3
# A float32 product's rounding error grows with the condition number, and a solve's with the root
# mean square of the singular values over the least.
_FLOAT32_PRODUCT_CONDITION, _FLOAT32_SOLVE_SPREAD = 300.0, 100.0
# In float32 this is the square of `above_noise`'s limit, relative to the Gram matrix's trace.
_LEAST_EIGENVALUE = 2.0**-44


def times_on_short_side(matrix: Array, square: Array) -> Array:
    """Multiply by a symmetric matrix on the shorter side."""
    is_wide = matrix.shape[-2] < matrix.shape[-1]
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


def _by_eigenvectors(matrix: Array, gram: Array) -> tuple[Array, Array] | None:
    xp, (squares, vectors) = namespace(matrix), _eigh(gram)
    values = xp.sqrt(xp.abs(xp.flip(squares)))
    if matrix.dtype == xp.float64 and values[0] > FLOAT64_GRAM_CONDITION * values[-1]:
        return None
    rank = int(xp.count_nonzero(above_noise(values, matrix) & (xp.flip(squares) > 0)))
    values = values[:rank]
    half = vectors[:, vectors.shape[0] - rank :] / xp.sqrt(xp.flip(values))
    inverse_root = _kernels.gram(half.T)
    is_mild = rank and values[0] <= _FLOAT32_PRODUCT_CONDITION * values[-1]
    x = matrix if is_mild else cast(matrix, xp.float64)
    return cast(times_on_short_side(x, cast(inverse_root, x.dtype)), matrix.dtype), xp.sum(values)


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


def _by_inverse_root(matrix: Array, gram: Array) -> tuple[Array, Array] | None:
    side, trace = len(gram), float(gram.trace())
    if (form := _kernels.tridiagonal_form(gram, _LEAST_EIGENVALUE * trace)) is None:
        return None
    # A shift hides the Gram matrix's rounding. The result then has the polar factor of `matrix` and
    # a far lower condition, and goes round again.
    is_hard = matrix.itemsize == 8 and form.greatest > FLOAT64_GRAM_CONDITION**2 * form.least
    shift = form.greatest / FLOAT64_GRAM_CONDITION**2 if is_hard else 0.0
    limit = _FLOAT32_PRODUCT_CONDITION**2 * form.least
    spread = math.sqrt(trace / side / form.least)
    is_mild = form.greatest_past_head <= limit and spread <= _FLOAT32_SOLVE_SPREAD
    x = matrix if is_mild else cast(matrix, np.float64)
    # The root costs as much to apply as two products, so a long matrix has it formed first.
    if max(x.shape) > 2 * side and (x.itemsize == 8 or form.greatest <= limit):
        root = _kernels.inverse_root_times(form, np.eye(side, dtype=x.dtype), shift)
        factor = times_on_short_side(x, root)
    elif tall(x) is x:
        factor = _kernels.contiguous(_kernels.inverse_root_times(form, x.T, shift).T)
    else:
        factor = _kernels.inverse_root_times(form, x, shift)
    factor = polar_and_nuclear_norm(factor)[0] if is_hard else cast(factor, matrix.dtype)
    # Only the short sums may be in float32.
    return factor, np.einsum("ij,ij->i", tall(factor), tall(matrix)).sum(dtype=float)


def _float64_gram(matrix: Array) -> Array:
    """On the short side. The CPU widens a long matrix in pieces, which stay in its cache."""
    x = tall(matrix)
    if not is_numpy(x) or x.itemsize == 8:
        return _kernels.gram(cast(x, namespace(x).float64))
    rows = max(_PIECE_ROWS, _PIECE_ENTRIES // x.shape[1])
    grams = (_kernels.gram(x[top : top + rows].astype(float)) for top in range(0, len(x), rows))
    return functools.reduce(operator.iadd, grams)


def _by_float64_gram(matrix: Array) -> tuple[Array, Array] | None:
    gram = _float64_gram(matrix)
    if _kernels.cpu_kernels(matrix):
        if (result := _by_inverse_root(matrix, gram)) or matrix.itemsize == 8:
            return result
        if _kernels.has_small_kernel(matrix):
            factor, values = _kernels.small_truncated_sharp(matrix, len(gram), scales=False)
            return factor, values.sum()
    return _by_eigenvectors(matrix, gram)


def _may_iterate(matrix: Array) -> bool:
    """On the CPU, polynomials beat the inverse root only for a long matrix with a flat spectrum."""
    if not _kernels.cpu_kernels(matrix):
        return True
    if max(matrix.shape) < 4 * min(matrix.shape):
        return False
    # A few rows of the Gram matrix tell a steep spectrum by their size off the diagonal.
    rows = _kernels.matmul(tall(matrix)[:, :8].T, tall(matrix))
    return np.vdot(rows, rows) < 4 * np.vdot(rows.diagonal(), rows.diagonal())


def polar_and_nuclear_norm(matrix: Array) -> tuple[Array, Array]:
    """For one finite matrix whose entries are in a safe range."""
    side, result = min(matrix.shape), None
    if holds_floats(matrix) and side >= MIN_GRAM_SIDE:
        is_large = side >= _MIN_ITERATION_SIDE or math.prod(matrix.shape) >= _MIN_ITERATION_ENTRIES
        if is_large and _may_iterate(matrix):
            result = _by_iteration(matrix)
        if result is None and has_float64(matrix):
            result = _by_float64_gram(matrix)
    return result or by_svd(matrix)
