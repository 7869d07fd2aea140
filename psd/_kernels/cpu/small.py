"""Dense algebra on small symmetric float64 matrices, whose side is a whole number of vectors.

LAPACK takes three times as long at these sizes, and wakes BLAS's threads.
"""

import math

from ..._backend import Array
from . import simd
from .compiler import compiled, inline, subroutine
from .memory import full, item, lanes, load, store

_MAX_SWEEPS = 40


def padded(size: int, itemsize: int = 8) -> int:
    """The least length of whole vectors that holds ``size`` entries."""
    return size + -size % (simd.VECTOR_BYTES // itemsize)


@inline
def mix_rows(target: Array, i: int, keep: float, source: Array, k: int, weight: float) -> None:
    """``target[i] = keep * target[i] + weight * source[k]``."""
    side, width = target.shape[1], lanes(target)
    for j in range(0, side, width):
        mixed = keep * load(target, i * side + j, width) + weight * load(
            source, k * side + j, width
        )
        store(target, i * side + j, width, mixed)


@inline
def dot_rows(first: Array, i: int, second: Array, k: int) -> float:
    """``first[i] @ second[k]``."""
    side, width, total = first.shape[1], lanes(first), full(first, 0)
    for j in range(0, side, width):
        total += load(first, i * side + j, width) * load(second, k * side + j, width)
    return simd.sum(total)


@compiled
def sum_symmetric(parts: Array, total: Array) -> None:
    """Add upper triangles to the zeros of ``total``, and mirror the sum."""
    side = len(total)
    for row in range(len(parts) * side):
        mix_rows(total, row % side, 1.0, parts, row, 1.0)
    for i in range(side):
        for j in range(i):
            total[i, j] = item(total, j * side + i)


@compiled
def inverse_cholesky(gram: Array, size: int, shift: float, inverse: Array) -> None:
    """Turn zeros into ``inv(L)``, for ``L L.T = gram + shift * diag(gram)``. Overwrites ``gram``.

    A lost pivot gives a row of zeros.
    """
    side = gram.shape[1]
    for i in range(size):
        least = shift * item(gram, i * side + i)
        gram[i, i] += least
        inverse[i, i] = 1.0
        for k in range(i):
            weight = -item(gram, k * side + i)
            mix_rows(gram, i, 1.0, gram, k, weight)
            mix_rows(inverse, i, 1.0, inverse, k, weight)
        pivot = item(gram, i * side + i)
        scale = 0.0 if pivot <= 0.5 * least else 1 / math.sqrt(pivot)
        mix_rows(gram, i, scale, gram, i, 0.0)
        mix_rows(inverse, i, scale, inverse, i, 0.0)


@subroutine
def _tridiagonalize(matrix: Array, size: int, basis: Array, work: Array) -> None:
    """Householder's reduction, in place. ``basis``, unless empty, turns from zeros into its own."""
    side = matrix.shape[1]
    normal, image, blend = 0, 1, 2  # rows of `work`
    for i in range(min(size, len(basis))):
        basis[i, i] = 1.0
    for k in range(size - 2):
        for j in range(side):
            work[normal, j] = item(matrix, k * side + j) if j > k else 0.0
        head, length = item(work, k + 1), math.sqrt(dot_rows(work, normal, work, normal))
        if length < 1e-100:
            continue
        work[normal, k + 1] += math.copysign(length, head)
        mix_rows(work, normal, 1 / math.sqrt(length * (length + abs(head))), work, normal, 0.0)
        mix_rows(work, image, 0.0, work, normal, 0.0)
        mix_rows(work, blend, 0.0, work, normal, 0.0)
        for i in range(k + 1, size):
            mix_rows(work, image, 1.0, matrix, i, item(work, i))
            if len(basis):
                mix_rows(work, blend, 1.0, basis, i, item(work, i))
        mix_rows(work, image, 1.0, work, normal, -0.5 * dot_rows(work, image, work, normal))
        for i in range(k, size):
            mix_rows(matrix, i, 1.0, work, image, -item(work, i))
            mix_rows(matrix, i, 1.0, work, normal, -item(work, side + i))
            if len(basis):
                mix_rows(basis, i, 1.0, work, blend, -item(work, i))


@inline
def _rotate_rows(basis: Array, i: int, cosine: float, sine: float) -> None:
    side, width = basis.shape[1], lanes(basis)
    for at in range(i * side, i * side + side, width):
        upper, lower = load(basis, at, width), load(basis, at + side, width)
        store(basis, at, width, cosine * upper + sine * lower)
        store(basis, at + side, width, cosine * lower - sine * upper)


@subroutine
def _diagonalize(diagonal: Array, couplings: Array, size: int, basis: Array) -> None:
    """QR steps with Wilkinson's shift on a tridiagonal matrix of norm about 1, in place.

    The rows of ``basis`` are rotated along, and become the eigenvectors.
    """
    for last in range(size - 1, 0, -1):
        for _ in range(_MAX_SWEEPS):
            first = last
            while first > 0 and abs(item(couplings, first - 1)) > 2e-17:
                first -= 1
            if first == last:
                break
            tail, gap = item(couplings, last - 1), (diagonal[last - 1] - diagonal[last]) / 2
            root = math.copysign(math.sqrt(gap * gap + tail * tail), gap)
            x = diagonal[first] - diagonal[last] + tail * tail / (gap + root)
            bulge = item(couplings, first)
            for i in range(first, last):
                length = math.sqrt(x * x + bulge * bulge)
                if length == 0:
                    break
                cosine, sine = x / length, bulge / length
                if i > first:
                    couplings[i - 1] = length
                coupling = item(couplings, i)
                turn = (item(diagonal, i + 1) - item(diagonal, i)) * sine + 2 * cosine * coupling
                diagonal[i] += sine * turn
                diagonal[i + 1] -= sine * turn
                couplings[i] = x = cosine * turn - coupling
                if i + 1 < last:
                    bulge = sine * item(couplings, i + 1)
                    couplings[i + 1] *= cosine
                _rotate_rows(basis, i, cosine, sine)


@subroutine
def greatest_eigenvalue(gram: Array, size: int, work: Array) -> float:
    """Of a Gram matrix, which is lost, by bisection. ``work`` is a matrix of zeros."""
    side, low, high = len(gram), 0.0, 0.0
    _tridiagonalize(gram, size, gram[:0], work)
    for i in range(size):
        low, high = max(low, item(gram, i * side + i)), high + item(gram, i * side + i)
    while high - low > 1e-15 * high:
        middle, pivot, coupling = (low + high) / 2, 1.0, 0.0
        # It is above every eigenvalue just if `middle * I - gram` has only positive pivots.
        for i in range(size):
            pivot = middle - item(gram, i * side + i) - coupling * coupling / pivot
            coupling = item(gram, i * side + min(i + 1, size - 1))
            if pivot <= 0:
                break
        low, high = (low, middle) if pivot > 0 else (middle, high)
    return low


@compiled
def gram_factors(gram: Array, size: int, resolution: float, work: Array, values: Array) -> None:
    """The singular values, falling, and ``V`` of a matrix with this Gram matrix, which is lost.

    ``work`` is two matrices of zeros. ``V`` replaces ``gram``, and ``V / s`` fills ``work[1]``.
    """
    side, unit, basis, rows = len(gram), 1e-300, work[0], work[1]
    for i in range(size):
        unit += item(gram, i * side + i)
    for i in range(size):
        mix_rows(gram, i, 1 / unit, gram, i, 0.0)
    _tridiagonalize(gram, size, basis, rows)
    squares, couplings = rows[0], rows[1]
    for i in range(size):
        squares[i] = item(gram, i * side + i)
        couplings[i] = item(gram, i * side + min(i + 1, size - 1))
    _diagonalize(squares, couplings, size, basis)
    for place in range(size):
        best = 0
        for i in range(size):
            if item(squares, i) > item(squares, best):
                best = i
        values[place] = math.sqrt(abs(item(squares, best)) * (item(squares, best) > 0) * unit)
        squares[best] = -math.inf
        for i in range(size):
            gram[i, place] = item(basis, best * side + i)
    for place in range(size):
        scale = 1 / max(values[place], resolution * values[0], 1e-300)
        for i in range(size):
            rows[i, place] = item(gram, i * side + place) * scale
