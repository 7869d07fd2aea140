"""The power method with Lanczos's acceleration: the best estimate that its iterates span."""

from typing import Any

from .. import _kernels, _keys
from .._backend import Array, asarray_like, namespace, zeros_like
from .._foreign import any_library
from ._common import checked_matrices, each_matrix, normalized, representable, rescaled, tall

_MAX_STEPS = 300
_STEPS_PER_CHECK = 4
# Up to this side, the Gram matrix of a long matrix costs less than the steps on all of it.
_MAX_GRAM_SIDE = 400


def random_columns(matrix: Array, count: int, key: int) -> Array:
    """Random vectors of about unit length, for ``matrix`` to multiply."""
    size = matrix.shape[1]
    return _kernels.add_noise(zeros_like(matrix, (size, count)), (3 / size) ** 0.5, key)


def random_vector(matrix: Array, key: int) -> Array:
    """One such vector. Noise is drawn along rows, so it is quickest as one row."""
    size = matrix.shape[1]
    return _kernels.add_noise(zeros_like(matrix, (1, size)), (3 / size) ** 0.5, key)[0, :]


@any_library
def spectral_norm(x: Any, rng: _keys.Rng = 0) -> Array:
    """The largest singular value, by the power method with Lanczos's acceleration.

    Parameters
    ----------
    x : array of shape (..., m, n)
        Real and finite. Leading axes are a stack of matrices.
    rng : int, numpy.random.Generator or None
        Chooses the starting vector.

    Returns
    -------
    array of shape (...)
        The estimate rises to the norm. It is returned once four more steps no longer move it, or
        after 300 steps. Small matrices are solved directly.

    Examples
    --------
    >>> print(psd.linalg.spectral_norm([[3, 0], [0, -4]]).round(9))
    4.0
    """
    norms = _norms(checked_matrices(x), _keys.key_of(rng))
    return norms if norms.ndim else norms[()]


def _norms(x: Array, key: int) -> Array:
    if _kernels.has_small_kernel(x):
        return representable(_kernels.small_spectral_norm(x), x)
    return each_matrix(lambda matrix: (_norm(matrix, key),), x)[0]


def _norm(matrix: Array, key: int) -> Array:
    (matrix, unit), side = normalized(matrix), min(matrix.shape)
    if side == 0:
        square = 0.0
    elif side <= _MAX_GRAM_SIDE and max(matrix.shape) >= 2 * side:
        square = float(_norms(_kernels.gram(tall(matrix)), key))
    else:
        square = _greatest_square(matrix, key)
    return rescaled(asarray_like(square**0.5, matrix, matrix.dtype), unit)


def _greatest_square(matrix: Array, key: int) -> float:
    tolerance, square = 4 * float(namespace(matrix).finfo(matrix.dtype).eps), 0.0
    start = random_vector(matrix, key)
    for greatest in _kernels.ritz_values(matrix, start, _MAX_STEPS, _STEPS_PER_CHECK):
        gain, square = greatest - square, greatest
        if gain <= tolerance * square:
            break
    return square
