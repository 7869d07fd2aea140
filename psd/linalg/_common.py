"""What the operators share: their checks and their scaling."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _checks, _kernels
from .._backend import Array, namespace

# Inside this range of magnitudes, sums of fourth powers neither overflow nor vanish in float32.
_SAFE_EXPONENT = 14


def checked_matrices(x: Any, allow_complex: bool = False) -> Array:
    """``x`` as a float matrix, or a stack of them."""
    x = _checks.floats("x", x, allow_complex)
    if x.ndim < 2:
        raise ValueError(f"x must be a matrix or a stack of them, not of shape {x.shape}")
    return x


def tall(matrix: Array) -> Array:
    """The matrix or its transpose, whichever has no more columns than rows."""
    return matrix.mT if matrix.shape[-2] < matrix.shape[-1] else matrix


def times_on_short_side(matrix: Array, square: Array) -> Array:
    """Multiply by a symmetric matrix on the shorter side."""
    is_wide = matrix.shape[-2] < matrix.shape[-1]
    return _kernels.matmul(square, matrix) if is_wide else _kernels.matmul(matrix, square)


def normalized(x: Array) -> tuple[Array, float]:
    """A finite matrix in a safe range, and the power of two that brings it back."""
    exponent = math.frexp(_checks.require_finite("x", _kernels.largest_magnitude(x)))[1]
    if abs(exponent) <= _SAFE_EXPONENT:
        return x, 1.0
    # Both the power and its inverse must be ordinary numbers of the dtype.
    limit = math.frexp(float(namespace(x).finfo(x.dtype).max))[1] - 2
    unit = 2.0 ** max(-limit, min(exponent, limit))
    return x * (1 / unit), unit


def finite(x: Array) -> Array:
    """Refuse an argument that holds NaN or infinity."""
    _checks.require_finite("x", _kernels.largest_magnitude(x))
    return x


def representable(result: Array, x: Array | None = None) -> Array:
    """Refuse a result that has overflowed, or that an unchecked argument ``x`` has spoiled."""
    if not math.isfinite(_kernels.largest_magnitude(result)):
        if x is not None:
            finite(x)
        raise ValueError(f"the result for this x is too large for {result.dtype}")
    return result


def rescaled(result: Array, unit: float) -> Array:
    """Undo `normalized` on a result that is proportional to its input."""
    if unit == 1.0:
        return result
    with np.errstate(over="ignore"):
        return representable(result * unit)


def each_matrix(function: Callable[[Array], tuple[Array, ...]], x: Array) -> tuple[Array, ...]:
    """Apply ``function`` to every matrix of a stack, and stack each of its results."""
    if x.ndim == 2:
        return function(x)
    xp = namespace(x)
    if x.shape[0] == 0:
        raise ValueError(f"x is an empty stack, of shape {x.shape}")
    results = [each_matrix(function, x[i, ...]) for i in range(x.shape[0])]
    return tuple(xp.stack(parts) for parts in zip(*results, strict=True))
