"""The polar factor and the nuclear norm, by the fastest method that is accurate for the input.

==============  ===================================================  =====================
method          serves                                               costs
==============  ===================================================  =====================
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
from .._backend import Array, cast, has_float64, holds_floats, is_numpy, namespace
from .._kernels import above_noise, matmul
from ._common import tall, times_on_short_side

# Below this side the overhead of a cleverer method outweighs its saving.
MIN_GRAM_SIDE = 12
_PIECE_ROWS, _PIECE_ENTRIES = 2**11, 2**17
# The Gram matrix squares the condition number, and the error grows with that square.
_FLOAT32_GRAM_CONDITION, _FLOAT64_GRAM_CONDITION = 12.0, 1e3
# A float32 product's rounding error grows with the condition number, and a solve's with the root
# mean square of the singular values over the least.
_FLOAT32_PRODUCT_CONDITION, _FLOAT32_SOLVE_SPREAD = 300.0, 100.0
# In float32 this is the square of `above_noise`'s limit, relative to the Gram matrix's trace.
_LEAST_EIGENVALUE = 2.0**-44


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
    result = matmul(left, right) if left.ndim == 2 else left @ right
    return cast(result, matrices.dtype), xp.sum(values, axis=-1)


def _by_eigenvectors(matrix: Array, gram: Array) -> tuple[Array, Array] | None:
    xp = namespace(matrix)
    squares, right = _kernels.gram_eigh(gram, _LEAST_EIGENVALUE * xp.linalg.trace(gram))
    values = xp.sqrt(xp.abs(xp.flip(squares)))
    if matrix.dtype == xp.float64 and values[0] > _FLOAT64_GRAM_CONDITION * values[-1]:
        return None
    rank = int(xp.count_nonzero(above_noise(values, matrix) & (xp.flip(squares) > 0)))
    values, right = values[:rank], right[:, right.shape[1] - rank :]
    left = matmul(cast(tall(matrix), xp.float64), right / xp.flip(values))
    left, right = cast(left, matrix.dtype), cast(right, matrix.dtype)
    factor = matmul(left, right.T) if tall(matrix) is matrix else matmul(right, left.T)
    return factor, xp.sum(values)


def _by_inverse_root(
    matrix: Array, gram: Array, condition: float = math.inf
) -> tuple[Array, Array] | None:
    """None if the matrix is of lower rank, or has more than the given condition number."""
    side, trace = len(gram), float(gram.trace())
    # A column of zeros, such as a dead unit's, stays zero whatever the root multiplies it by.
    if np.count_nonzero(is_dead := gram.diagonal() == 0):
        gram = gram + np.diag(is_dead * (trace / side))
    form = _kernels.tridiagonal_form(gram, trace * max(_LEAST_EIGENVALUE, condition**-2 / side))
    if form is None or form.greatest > condition**2 * form.least:
        return None
    # A shift hides the Gram matrix's rounding. The result then has the polar factor of `matrix` and
    # a far lower condition, and goes round again.
    is_hard = matrix.itemsize == 8 and form.greatest > _FLOAT64_GRAM_CONDITION**2 * form.least
    shift = form.greatest / _FLOAT64_GRAM_CONDITION**2 if is_hard else 0.0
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
    # Rounding must not revive those columns, since the next round would scale it up.
    tall(factor)[:, is_dead] = 0
    factor = polar_and_nuclear_norm(factor)[0] if is_hard else cast(factor, matrix.dtype)
    # Only the short sums may be in float32.
    return factor, np.einsum("ij,ij->i", tall(factor), tall(matrix)).sum(dtype=float)


def _float64_gram(x: Array) -> Array:
    """The CPU widens a tall matrix in pieces, which stay in its cache."""
    if not is_numpy(x) or x.itemsize == 8:
        return _kernels.gram(cast(x, namespace(x).float64))
    rows = max(_PIECE_ROWS, _PIECE_ENTRIES // x.shape[1])
    grams = (_kernels.gram(x[top : top + rows].astype(float)) for top in range(0, len(x), rows))
    return functools.reduce(operator.iadd, grams)


def _may_be_flat(x: Array) -> bool:
    """A few rows of the Gram matrix tell a steep spectrum by their size off the diagonal."""
    rows = matmul(x[:, :8].T, x)
    return np.vdot(rows, rows) < 4 * np.vdot(rows.diagonal(), rows.diagonal())


def _by_gram(matrix: Array) -> tuple[Array, Array] | None:
    x = tall(matrix)
    if not _kernels.cpu_kernels(x):
        return _by_eigenvectors(matrix, _float64_gram(x))
    # A long matrix's Gram matrix is much of the work, and takes half the time in float32.
    if x.itemsize == 4 and len(x) >= 4 * x.shape[1] and _may_be_flat(x):
        rough = _kernels.gram(x).astype(float)
        if result := _by_inverse_root(matrix, rough, _FLOAT32_GRAM_CONDITION):
            return result
    gram = _float64_gram(x)
    result = _by_inverse_root(matrix, gram)
    return result if result or x.itemsize == 8 else _by_eigenvectors(matrix, gram)


def polar_and_nuclear_norm(matrix: Array) -> tuple[Array, Array]:
    """For one finite matrix whose entries are in a safe range."""
    has_gram = min(matrix.shape) >= MIN_GRAM_SIDE and holds_floats(matrix) and has_float64(matrix)
    return (_by_gram(matrix) if has_gram else None) or by_svd(matrix)
