"""A Gram matrix's inverse square root, without its eigenvectors.

Reflections make the matrix tridiagonal: ``G = Q T Q.T``. On the range of the eigenvalues,
``x ** -0.5`` is a short sum of terms ``weight / (x + pole)``, so ``T ** -0.5`` takes only a few
tridiagonal solves. Each panel of columns is reflected, solved and reflected back inside the cache.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ..._backend import Array
from ..allocation import aligned_empty
from . import simd, small
from .compiler import compiled, inline, subroutine
from .memory import full, item, lanes, load, load_like, never_inline, store
from .products import MULTIPLY_ADDS_PER_ENTRY, ceil_div, pack, share
from .small import COUPLINGS, DIAGONAL, PARTS
from .team import parallel, thread_count
from .tiles import TILE_ROWS, clear, dense_tile, row_starts, zero_tile

# With fewer rows left, a step of the reduction is too short to share among threads.
_SHARED_ROWS = 320
_MAX_PARTS = 16
# The first reflections are Lanczos's steps, and gather the largest singular values in the first
# rows. They are applied in float64, so that those values' rounding does not swamp the least.
_HEAD = 3 * TILE_ROWS


class TridiagonalForm(NamedTuple):
    """What `small.tridiagonalize` leaves, and outer bounds on the eigenvalues."""

    normals: Array
    bands: Array
    least: float
    greatest: float
    greatest_past_head: float


@inline
def _first_row(part: int, parts: int, first: int, size: int) -> int:
    """Parts have equal areas of the triangle, and whole pairs of rows."""
    row = size - int((size - first) * math.sqrt(1 - part / parts))
    return row + row % 2 if part else first


@parallel
def _reflect_rows(task: int, matrix: Array, first: int, size: int, work: Array) -> None:
    parts = len(work) - PARTS
    top, bottom = _first_row(task, parts, first, size), _first_row(task + 1, parts, first, size)
    small.reflect_rows(matrix, top, bottom, work, PARTS + task)


def tridiagonal_form(gram: Array, floor: float) -> TridiagonalForm | None:
    """None if an eigenvalue is below ``floor``."""
    size, side = len(gram), small.padded(len(gram))
    matrix = aligned_empty((side, side), gram.dtype)
    matrix[:size, :size], matrix[size:], matrix[:, size:] = gram, 0, 0
    # The parts depend on the shape alone, so sums do not depend on the number of threads.
    parts, shared = min(2 * ceil_div(size, 1024), _MAX_PARTS), max(size - _SHARED_ROWS, 0)
    work = aligned_empty((PARTS + parts, side), gram.dtype)
    work.fill(0)
    for k in range(shared):
        if not small.next_reflection(matrix, k, work, parts, floor):
            return None
        _reflect_rows(parts, gram.size, matrix, k + 1, size, work)
    if not small.tridiagonalize(matrix, shared, size, work, parts, floor):
        return None
    trace, head = work[DIAGONAL].sum(), min(_HEAD, size - 1)
    least = small.outer_eigenvalue(work, 0, size, trace / size, floor, 0.1)
    greatest = (small.outer_eigenvalue(work, first, size, least, trace, 0.1) for first in (0, head))
    return TridiagonalForm(matrix[:size, :size], work, least, *greatest)


@functools.cache
def _partial_fractions(octaves: int, bits: int) -> Array:
    """Poles and weights for ``x ** -0.5`` from 1 to ``2 ** octaves``, good to so many bits.

    This is Zolotarev's best approximation, as a midpoint rule (Hale, Higham and Trefethen 2008).
    Its elliptic functions come from the arithmetic-geometric mean.
    """
    count = 2 * math.ceil((octaves + 4) * (bits + 2) * (math.log(2) / math.pi) ** 2 / 4)
    mean, geometric, gaps = 2 ** (octaves / 2), 1.0, []
    for _ in range(10):
        gaps.append((mean - geometric) / (mean + geometric))
        mean, geometric = (mean + geometric) / 2, math.sqrt(mean * geometric)
    angles = (np.arange(count) + 0.5) * math.pi / (2 * count) * 2 ** len(gaps)
    for gap in reversed(gaps):
        angles = (angles + np.arcsin(gap * np.sin(angles))) / 2
    poles = np.tan(angles) ** 2
    return np.stack([poles, np.sqrt((poles + 1) * (poles + 2.0**octaves)) / (count * mean)])


@compiled
def _factorize(bands: Array, poles: Array, weights: Array, out: Array) -> None:
    """For each ``T + pole = L D L.T``: the band of ``L``, and ``weight / D``."""
    for p in range(len(poles)):
        taken = 0.0
        for i in range(out.shape[1]):
            inverse = 1 / (bands[DIAGONAL, i] + poles[p] - taken)
            out[p, i, 0], out[p, i, 1] = bands[COUPLINGS, i] * inverse, weights[p] * inverse
            taken = bands[COUPLINGS, i] * bands[COUPLINGS, i] * inverse


@compiled
def _combine(normals: Array, combined: Array) -> None:
    """Rows ``W`` such that a tile's reflections ``V``, taken in turn, are ``I - V.T W``."""
    for k in range(len(normals)):
        small.mix_rows(combined, k, 1.0, normals, k, 1.0)
        for earlier in range(k - k % TILE_ROWS, k):
            overlap = small.dot_rows(normals, k, normals, earlier)
            small.mix_rows(combined, k, 1.0, combined, earlier, -overlap)


def _tiles(normals: Array, dtype: np.dtype) -> Array:
    """``V`` and ``W``, in whole tiles and whole vectors."""
    count, size = normals.shape
    tiles = np.zeros((2, count + -count % TILE_ROWS, small.padded(size, dtype.itemsize)), dtype)
    tiles[0, :count, :size] = normals
    _combine(tiles[0], tiles[1])
    return tiles


@subroutine
def _reflect(panel: Array, j: int, left: Array, right: Array, k: int) -> None:
    """Multiply the columns from ``j`` by ``I - left.T @ right``, for the tile from row ``k``."""
    never_inline()
    (size, pitch), side, width = panel.shape, left.shape[1], lanes(panel)
    rows, at = range(k + 1, size), row_starts(k * side, side, TILE_ROWS)
    s0, s1, s2, s3, s4, s5 = dense_tile(zero_tile(panel), right, at, 1, panel, j, pitch, rows)
    for i in rows:
        row = load(panel, i * pitch + j, width) - item(left, at[0] + i) * s0
        row = row - item(left, at[1] + i) * s1 - item(left, at[2] + i) * s2
        row = row - item(left, at[3] + i) * s3 - item(left, at[4] + i) * s4
        store(panel, i * pitch + j, width, row - item(left, at[5] + i) * s5)


@inline
def _convert(source: Array, target: Array, like: Any) -> None:
    for at in range(0, source.size, source.shape[1]):
        entries = load_like(source, at, source.shape[1], like)
        store(target, at, source.shape[1], simd.convert(entries, target))


@subroutine
def _add_solutions(panel: Array, factors: Array, p: int, room: Array, total: Array) -> None:
    """Add the terms of poles ``p`` and ``p + 1``. Either alone would wait for its own results."""
    never_inline()
    size, width = len(panel), lanes(panel)
    one, two = 2 * p * size, 2 * (p + 1) * size
    x = y = full(panel, 0)
    for i in range(size):
        row = load(panel, i * width, width)
        before = 2 * max(i - 1, 0)
        x, y = row - item(factors, one + before) * x, row - item(factors, two + before) * y
        store(room, 2 * i * width, width, item(factors, one + 2 * i + 1) * x)
        store(room, (2 * i + 1) * width, width, item(factors, two + 2 * i + 1) * y)
    for i in range(size - 1, -1, -1):
        x = load(room, 2 * i * width, width) - item(factors, one + 2 * i) * x
        y = load(room, (2 * i + 1) * width, width) - item(factors, two + 2 * i) * y
        store(total, i * width, width, load(total, i * width, width) + x + y)


@parallel
def _apply(task: int, panels: Array, steps: Any, rooms: Array, wides: Array, out: Array) -> None:
    (head, tiles, factors), (size, columns), width = steps, out.shape, lanes(out)
    total, wide = rooms[task, 0], wides[task]
    first, last = share(task, len(rooms), len(panels), 1)
    for number in range(first, last):
        panel, left_edge = panels[number], number * width
        _convert(panel, wide, full(out, 0))
        for j in range(0, width, lanes(wide)):
            for k in range(0, head.shape[1], TILE_ROWS):
                _reflect(wide, j, head[0], head[1], k)
        _convert(wide, panel, full(out, 0))
        for k in range(head.shape[1], size, TILE_ROWS):
            _reflect(panel, 0, tiles[0], tiles[1], k)
        clear(total, 0, total.size)
        for p in range(0, len(factors), 2):
            _add_solutions(panel, factors, p, rooms[task, 1:], total)
        for k in range(tiles.shape[1] - TILE_ROWS, -1, -TILE_ROWS):
            _reflect(total, 0, tiles[1], tiles[0], k)
        for i in range(size):
            store(out, i * columns + left_edge, columns - left_edge, load(total, i * width, width))


def inverse_root_times(form: TridiagonalForm, matrix: Array, shift: float) -> Array:
    """``(G + shift * I) ** -0.5 @ matrix``, row-major."""
    size, dtype, least = len(matrix), matrix.dtype, form.least + shift
    octaves = math.ceil(math.log2((form.greatest + shift) / least))
    poles, weights = _partial_fractions(octaves, np.finfo(dtype).nmant)
    factors = np.empty((len(poles), size, 2), dtype)
    _factorize(form.bands, least * poles + shift, least**0.5 * weights, factors)
    steps = _tiles(form.normals[:_HEAD], form.normals.dtype), _tiles(form.normals, dtype), factors
    panels = pack(matrix).entries.reshape(-1, size, simd.VECTOR_BYTES // dtype.itemsize)
    tasks, out = min(len(panels), 8 * thread_count()), aligned_empty(matrix.shape, dtype)
    rooms = aligned_empty((tasks, 3, *panels.shape[1:]), dtype)
    wides = aligned_empty((tasks, *panels.shape[1:]), form.normals.dtype)
    _apply(tasks, 2 * out.size * size // MULTIPLY_ADDS_PER_ENTRY, panels, steps, rooms, wides, out)
    return out
