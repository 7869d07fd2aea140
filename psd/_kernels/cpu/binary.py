"""Products whose left factor has only two values, as an RBM's states have.

A group of a few entries in a row can take few patterns. A table holds, for each pattern, the sum of
the matching rows of the right factor, and one addition then stands for the whole group. This is the
"four Russians" method (Arlazarov et al. 1970).
"""

import functools
from typing import NamedTuple

import numpy as np

from ..._backend import Array
from ..allocation import aligned_empty
from . import simd
from .compiler import subroutine
from .memory import full, in_workspace, item, lanes, load, never_inline, store
from .products import ceil_div, contiguous, copy_transposed, in_place, share
from .team import parallel, thread_count
from .tiles import Panels

# A pass takes one word of each row. Its lowest bits are spare, so that a masked word is an offset.
_WORD_BITS, _SPARE_BITS = 60, (simd.VECTOR_BYTES // 8).bit_length() - 1
# The tables of a pass stay in the first-level cache.
_TABLE_VECTORS = 2**15 // simd.VECTOR_BYTES
_STRIP_ROWS, _MAX_ROWS = 16, 1024
# Room in the workspace, in entries of the narrower dtype.
_TABLES_SIZE = (_TABLE_VECTORS + _WORD_BITS) * simd.VECTOR_BYTES // 4
_SUMS_SIZE = _MAX_ROWS * simd.VECTOR_BYTES // 4
# Costs in multiply-adds of a dense product: of a look-up, of an entry of a table, of a row's share
# in a pass, and of reading an entry of the left factor.
_LOOKING_UP, _TABULATING, _PASSING, _READING = 1.4, 3.5, 3, 6


class _Words(NamedTuple):
    """The left factor: a bit for each entry, set for 1 and clear for ``low``."""

    words: Array  # (passes, rows padded to strips)
    rows: int
    low: float
    depth: int  # entries in a word
    bits: int  # entries in a group


@parallel
def _encode(strip: int, matrix: Array, left: _Words, errors: Array) -> None:
    inner, error = matrix.shape[1], full(matrix, 0)
    for i in range(strip * _STRIP_ROWS, min((strip + 1) * _STRIP_ROWS, left.rows)):
        for number in range(len(left.words)):
            first, word = number * left.depth, 0
            depth = min(left.depth, inner - first)
            for k in range(0, depth, lanes(matrix)):
                x = load(matrix, i * inner + first + k, depth - k)
                rise = simd.where(simd.first_lanes(x, depth - k), x - left.low, 0.0)
                word |= simd.nonzero_lanes(rise) << k
                error += simd.where(x == 1.0, 0.0, simd.abs(rise))
            left.words[number, i] = word << _SPARE_BITS
    errors[strip] = simd.sum(error)


@subroutine
def _tabulate(
    left: _Words, right: Array, at: int, down: int, depth: int, count: int, tables: Array
) -> None:
    """For ``depth`` rows of a panel that is ``count`` wide."""
    never_inline()
    width, start, rise = lanes(tables), 0, 1 - left.low
    for first in range(0, depth, left.bits):
        last, none = min(first + left.bits, depth), full(tables, 0)
        for k in range(first, last if left.low else first):
            none += left.low * load(right, at + k * down, count)
        one = none + rise * load(right, at + first * down, count)
        second = rise * load(right, at + (first + 1) * down, count * (first + 1 < last))
        for entry, vector in enumerate((none, one, none + second, one + second)):
            store(tables, start + entry * width, width, vector)
        # Each further row doubles the table.
        for k in range(first + 2, last):
            row, known = rise * load(right, at + k * down, count), width << k - first
            for four in range(start, start + known, 4 * width):
                for entry in four, four + width, four + 2 * width, four + 3 * width:
                    store(tables, entry + known, width, load(tables, entry, width) + row)
        start += width << left.bits


@subroutine
def _look_up(
    left: _Words, at: int, rows: int, depth: int, tables: Array, sums: Array, adds: bool
) -> None:
    """Add a pass to ``sums``, or else start them. Four rows at a time keep the adders busy."""
    never_inline()
    width, bits, words = lanes(tables), left.bits, left.words
    unit, mask, to = width >> _SPARE_BITS, (1 << bits) - 1 << _SPARE_BITS, 0
    for i in range(at, at + rows, 4):
        w0, w1, w2, w3 = item(words, i), item(words, i + 1), item(words, i + 2), item(words, i + 3)
        s0 = s1 = s2 = s3 = full(tables, 0)
        table, rest = 0, depth
        while rest > 0:
            s0 += load(tables, table + (w0 & mask) * unit, width)
            s1 += load(tables, table + (w1 & mask) * unit, width)
            s2 += load(tables, table + (w2 & mask) * unit, width)
            s3 += load(tables, table + (w3 & mask) * unit, width)
            w0, w1, w2, w3 = w0 >> bits, w1 >> bits, w2 >> bits, w3 >> bits
            table, rest = table + (width << bits), rest - bits
        for vector in s0, s1, s2, s3:
            store(sums, to, width, vector + load(sums, to, width) if adds else vector)
            to += width


@parallel
def _multiply(
    task: int,
    workspace: int,
    left: _Words,
    layout: tuple[int, bool, bool],
    right: Panels,
    out: Array,
) -> None:
    (blocks, transposed, flips), width, rows = layout, lanes(out), left.rows
    left_edge = task // blocks * width
    top, bottom = share(task % blocks, blocks, rows, _STRIP_ROWS)
    count, flipped = min(width, right.columns - left_edge), _TABLE_VECTORS * width
    tables = in_workspace(workspace, 0, out, _TABLES_SIZE)
    sums = in_workspace(workspace, 1, out, _SUMS_SIZE)
    for number in range(len(left.words)):
        k = number * left.depth
        depth, at = min(left.depth, right.inner - k), left_edge * right.across + k * right.down
        source, down = right.entries, right.down
        if transposed:
            copy_transposed(source, at, right.across, count, depth, tables, flipped, width)
            source, at, down = tables, flipped, width
        _tabulate(left, source, at, down, depth, count, tables)
        _look_up(left, number * left.words.shape[1] + top, bottom - top, depth, tables, sums, k > 0)
    if flips:
        copy_transposed(sums, 0, width, bottom - top, count, out, left_edge * rows + top, rows)
    for i in range(top, top if flips else bottom):
        store(out, i * right.columns + left_edge, count, load(sums, (i - top) * width, width))


def _depth(bits: int) -> int:
    return min(_TABLE_VECTORS >> bits, _WORD_BITS // bits) * bits


@functools.lru_cache(maxsize=256)
def _plan(rows: int) -> tuple[float, int]:
    """The cost, and the entries in a group. Larger tables repay only many rows."""
    per_table = _TABULATING / min(rows, _MAX_ROWS)
    return min(
        ((_LOOKING_UP + per_table * 2**bits) / bits + _PASSING / _depth(bits), bits)
        for bits in (3, 4, 5)
    )


def binary_cost(left: Array, columns: int) -> float:
    """The time of `binary_product`, as a share of a dense product's."""
    return _plan(len(left))[0] + _READING / columns


def binary_product(
    left: Array, low: float, right: Array, packed: Panels | None, flips: bool
) -> Array | None:
    """As `sparse_product`, or None if ``left`` holds anything but ``low`` and 1."""
    (rows, inner), columns, bits = left.shape, right.shape[1], _plan(len(left))[1]
    strips, depth = ceil_div(rows, _STRIP_ROWS), _depth(bits)
    words = np.zeros((ceil_div(inner, depth), strips * _STRIP_ROWS), np.int64)
    encoded, errors = _Words(words, rows, low, depth, bits), np.empty(strips)
    _encode(strips, left.size, contiguous(left), encoded, errors)
    if np.count_nonzero(errors):
        return None
    packed, transposed = (packed, False) if packed else in_place(right)
    panels = ceil_div(columns * left.itemsize, simd.VECTOR_BYTES)
    blocks = max(ceil_div(rows, _MAX_ROWS), min(thread_count() // panels, strips))
    out, layout = aligned_empty((rows * columns,), left.dtype), (blocks, transposed, flips)
    _multiply(blocks * panels, out.size * inner // 64, encoded, layout, packed, out)
    return out.reshape((columns, rows) if flips else (rows, columns))
