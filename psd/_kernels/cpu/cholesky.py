"""The inverse of a large Cholesky factor, by halves, so that nearly all the work is in products."""

import numpy as np

from ..._backend import Array
from . import small
from .products import multiply, pack

_LEAF_SIDE = 64


def _product(left: Array, right: Array, symmetric: bool = False) -> Array:
    return multiply(left, pack(right), symmetric)


def _fill_leaf(gram: Array, out: Array) -> None:
    size = len(gram)
    padded, inverse = np.zeros((2, small.padded(size), small.padded(size)))
    padded[:size, :size] = gram
    small.inverse_cholesky(padded, size, 0.0, inverse)
    out[...] = inverse[:size, :size]


def invert_cholesky(gram: Array, least_pivot: float, out: Array) -> bool:
    """Turn zeros into ``inv(L)``, for ``L L.T = gram``. False at a pivot that is too small."""
    if len(gram) <= _LEAF_SIDE:
        _fill_leaf(gram, out)
        return bool(0 < out.diagonal().min() <= out.diagonal().max() < least_pivot**-0.5)
    half = small.padded(len(gram) // 2)
    first, second = out[:half, :half], out[half:, half:]
    if not invert_cholesky(gram[:half, :half], least_pivot, first):
        return False
    coupling = _product(first, gram[:half, half:])
    rest = gram[half:, half:] - _product(coupling.T, coupling, symmetric=True)
    if not invert_cholesky(rest, least_pivot, second):
        return False
    np.negative(_product(second, _product(coupling.T, first)), out=out[half:, :half])
    return True
