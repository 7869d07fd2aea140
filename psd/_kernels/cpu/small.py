"""Dense algebra on small symmetric float64 matrices, whose side is a whole number of vectors.

LAPACK takes three times as long at these sizes, and wakes BLAS's threads. Each row need be filled
in only from the vector that holds its diagonal entry, except for `pivoted_cholesky`.
"""

import math
from typing import Any

from ..._backend import Array
from . import simd
from .compiler import compiled, inline, subroutine
from .memory import full, item, lanes, load, never_inline, store
from .tiles import copy_run

_MAX_SWEEPS = 40
# The rows of `work` in a reduction. Partial products with the normal fill those from PARTS on.
DIAGONAL, COUPLINGS, _PIVOTS, _LAST_NORMAL, _IMAGE, _NORMAL, PARTS = range(7)


@inline
def padded(size: int, itemsize: int = 8) -> int:
    """The least length of whole vectors that holds ``size`` entries."""
    return size + -size % (simd.VECTOR_BYTES // itemsize)


@inline
def square_side(size: int, itemsize: int = 8) -> int:
    """As `padded`, for squares that must also have the rows of a reduction's `work`."""
    return padded(max(size, PARTS + 1), itemsize)


@inline
def mix_rows(target: Array, i: int, keep: float, source: Array, k: int, weight: float) -> None:
    """``target[i] = keep * target[i] + weight * source[k]``."""
    side, width = target.shape[1], lanes(target)
    for j in range(0, side, width):
        kept = keep * load(target, i * side + j, width)
        store(target, i * side + j, width, kept + weight * load(source, k * side + j, width))


@subroutine
def subtract_rows(
    target: Array, i: int, source: Array, first: int, stop: int, weights: Array, at: int, step: int
) -> None:
    """Take from ``target[i]`` each ``source[k]`` in a range, times ``weights[at + k * step]``."""
    side, width = target.shape[1], lanes(target)
    for j in range(0, side, width):
        total = load(target, i * side + j, width)
        for k in range(first, stop):
            total -= item(weights, at + k * step) * load(source, k * side + j, width)
        store(target, i * side + j, width, total)


@inline
def dot_rows(first: Array, i: int, second: Array, k: int) -> float:
    """``first[i] @ second[k]``."""
    side, width, total = first.shape[1], lanes(first), full(first, 0)
    for j in range(0, side, width):
        total += load(first, i * side + j, width) * load(second, k * side + j, width)
    return simd.sum(total)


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
        subtract_rows(gram, i, gram, 0, i, gram, i, side)
        subtract_rows(inverse, i, inverse, 0, i, gram, i, side)
        pivot = item(gram, i * side + i)
        scale = 0.0 if pivot <= 0.5 * least else 1 / math.sqrt(pivot)
        mix_rows(gram, i, scale, gram, i, 0.0)
        mix_rows(inverse, i, scale, inverse, i, 0.0)


@compiled
def pivoted_cholesky(gram: Array, floor: float, rest: Array, rows: Array) -> int:
    """Fill ``rows`` with ``R`` until the diagonal of ``gram - R.T R`` is no more than ``floor``.

    ``rest`` starts as that of ``gram``. Returns the number of rows, or 0 if they did not suffice.
    """
    size, side = len(gram), rows.shape[1]
    for i in range(len(rows)):
        pivot = 0
        for j in range(size):
            if item(rest, j) > item(rest, pivot):
                pivot = j
        if rest[pivot] <= floor:
            return i
        copy_run(gram, pivot * size, rows, i * side, size, False)
        subtract_rows(rows, i, rows, 0, i, rows, pivot, side)
        mix_rows(rows, i, 1 / math.sqrt(rest[pivot]), rows, i, 0.0)
        for j in range(size):
            rest[j] -= item(rows, i * side + j) * item(rows, i * side + j)
    return 0


@inline
def _from_lane(x: Any, first: int) -> Any:
    return simd.where(simd.first_lanes(x, first), 0.0, x)


@compiled
def next_reflection(matrix: Array, k: int, work: Array, parts: int, floor: float) -> bool:
    """Find the normal ``u`` for which ``I - u u.T`` clears row ``k`` past its neighbour.

    False if the rows so far show an eigenvalue below ``floor``.
    """
    side, width = matrix.shape[1], lanes(matrix)
    last, image, normal = _LAST_NORMAL * side, _IMAGE * side, _NORMAL * side
    columns, overlap, square = range(k - k % width, side, width), full(work, 0), full(work, 0)
    for j in columns:
        total, entries = full(work, 0), load(work, normal + j, width)
        for part in range(PARTS, PARTS + parts):
            total += load(work, part * side + j, width)
            store(work, part * side + j, width, full(work, 0))
        store(work, last + j, width, entries)
        store(work, image + j, width, _from_lane(total, k - j))
        overlap += total * entries
    half = simd.sum(overlap) / 2
    last_k = item(work, last + k)
    image_k = item(work, image + k) - half * last_k
    work[DIAGONAL, k] = item(matrix, k * side + k) - 2 * last_k * image_k
    for j in columns:
        entries = load(work, last + j, width)
        moved = load(work, image + j, width) - half * entries
        row = load(matrix, k * side + j, width) - last_k * moved - image_k * entries
        row = _from_lane(row, k + 1 - j)
        store(work, image + j, width, moved)
        store(work, normal + j, width, row)
        square += row * row
    length, scale = math.sqrt(simd.sum(square)), 0.0
    if not length < 1e-100:
        head = item(work, normal + k + 1)
        work[COUPLINGS, k] = -math.copysign(length, head)
        work[_NORMAL, k + 1] += math.copysign(length, head)
        scale = 1 / math.sqrt(length * (length + abs(head)))
    for j in range(0, side, width):
        entries = scale * load(work, normal + j, width)
        store(work, normal + j, width, entries)
        store(matrix, k * side + j, width, entries)
    earlier = work[COUPLINGS, k - 1] * work[COUPLINGS, k - 1] / work[_PIVOTS, k - 1] if k else 0.0
    work[_PIVOTS, k] = work[DIAGONAL, k] - floor - earlier
    return not work[_PIVOTS, k] <= 0


@subroutine
def reflect_rows(matrix: Array, first: int, stop: int, work: Array, part: int) -> None:
    """Apply the last reflection to some rows, and in the same pass multiply by the next normal.

    Past the vector that holds its diagonal entry, a row also stands for a column.
    """
    never_inline()
    side, width, i = matrix.shape[1], lanes(matrix), first
    last, image, normal, sums = _LAST_NORMAL * side, _IMAGE * side, _NORMAL * side, part * side
    while i < stop:
        # Two rows at a time halve the traffic to the vectors. One without a twin is done twice.
        twin, diagonal = i | 1, i - i % width
        v0, w0, u0 = item(work, last + i), item(work, image + i), item(work, normal + i)
        v1, w1, u1 = item(work, last + twin), item(work, image + twin), item(work, normal + twin)
        u1 *= twin - i
        dot0 = dot1 = full(matrix, 0)
        for j in range(diagonal, side, width):
            v, w = load(work, last + j, width), load(work, image + j, width)
            row0 = load(matrix, i * side + j, width) - v0 * w - w0 * v
            row1 = load(matrix, twin * side + j, width) - v1 * w - w1 * v
            store(matrix, i * side + j, width, row0)
            store(matrix, twin * side + j, width, row1)
            store(work, sums + j, width, load(work, sums + j, width) + u0 * row0 + u1 * row1)
            if j > diagonal:
                u = load(work, normal + j, width)
                dot0 += u * row0
                dot1 += u * row1
        work[part, i] += simd.sum(dot0)
        work[part, twin] += simd.sum(dot1) * (twin - i)
        i = twin + 1


@compiled
def tridiagonalize(
    matrix: Array, first: int, size: int, work: Array, parts: int, floor: float
) -> bool:
    """Householder's reduction, from row ``first`` on, for as long as `next_reflection` holds.

    The normals replace the rows of ``matrix``, and the two bands go to ``work``, which was zero.
    """
    for k in range(first, size):
        if not next_reflection(matrix, k, work, parts if k == first else 1, floor):
            return False
        reflect_rows(matrix, k + 1, size, work, PARTS)
    return True


@compiled
def outer_eigenvalue(
    work: Array, first: int, size: int, inside: float, outside: float, error: float
) -> float:
    """The least or greatest eigenvalue of some rows of the bands, between two positive bounds.

    It is bisection, but for trying one point in each lane.
    """
    side, sign, one = work.shape[1], math.copysign(1.0, outside - inside), full(work, 1)
    while abs(outside - inside) > error * abs(inside):
        step, coupling = (inside - outside) * (1 / (lanes(work) + 1)), 0.0
        points = outside + step * (simd.as_floats(simd.lane_numbers(one), one) + one)
        pivots = are_outside = one
        # A point is outside the spectrum just if all these pivots are positive.
        for i in range(first, size):
            pivots = (
                sign * (points - item(work, DIAGONAL * side + i)) - coupling * coupling / pivots
            )
            are_outside = simd.where(pivots > 0.0, are_outside, 0.0)
            coupling = item(work, COUPLINGS * side + i)
        outside += step * simd.sum(are_outside)
        inside = outside + step
    return outside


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
                square, coupling = x * x + bulge * bulge, item(couplings, i)
                if square < 1e-290:
                    break
                # Each rotation waits for the last, so the root and the division run side by side.
                length, inverse = math.sqrt(square), 1 / square
                cosine, sine = x * inverse * length, bulge * inverse * length
                if i > first:
                    couplings[i - 1] = length
                rise = item(diagonal, i + 1) - item(diagonal, i)
                turn = (rise * bulge + 2 * x * coupling) * inverse
                diagonal[i] += bulge * turn
                diagonal[i + 1] -= bulge * turn
                couplings[i] = x = x * turn - coupling
                if i + 1 < last:
                    bulge = sine * item(couplings, i + 1)
                    couplings[i + 1] *= cosine
                _rotate_rows(basis, i, cosine, sine)


@compiled
def greatest_of_bands(work: Array, size: int, error: float) -> float:
    """The greatest eigenvalue, if none is negative."""
    largest, trace = 0.0, 0.0
    for i in range(size):
        largest, trace = max(largest, work[DIAGONAL, i]), trace + work[DIAGONAL, i]
    return outer_eigenvalue(work, 0, size, largest, max(trace, largest), error)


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
        basis[i, i] = 1.0
    tridiagonalize(gram, 0, size, rows, 1, -math.inf)
    for k in range(size - 1):
        mix_rows(rows, _IMAGE, 0.0, rows, _IMAGE, 0.0)
        subtract_rows(rows, _IMAGE, basis, k + 1, size, gram, k * side, 1)
        for i in range(k + 1, size):
            mix_rows(basis, i, 1.0, rows, _IMAGE, item(gram, k * side + i))
    squares, couplings = rows[DIAGONAL], rows[COUPLINGS]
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
