"""Products whose left factor is mostly zeros, as images, binary samples and ReLU outputs are.

One pass lists the nonzero entries. Then each task copies a slice of the right factor that fits
the first-level cache, transposing it if need be, and runs many rows over it.
"""

from typing import NamedTuple

import numpy as np

from ..._backend import Array
from ..allocation import aligned_empty
from . import simd
from .compiler import subroutine
from .memory import (
    OCTET,
    append_nonzeros,
    full,
    in_workspace,
    item,
    lanes,
    load,
    load_octet,
    never_inline,
    store,
)
from .products import ceil_div, copy_transposed, in_place, row_major, share
from .team import parallel, thread_count
from .tiles import Panels

# A row needs four vectors of sums to keep the adders busy. A slice of that width is 32 KiB.
_VECTORS = 4
_SPAN_BYTES = _VECTORS * simd.VECTOR_BYTES
_DEPTH = min(2**15 // _SPAN_BYTES, 256)
_STRIP_ROWS, _MAX_STRIPS = 16, 16
# Room in the workspace, in entries of the narrower dtype.
_SLICE_SIZE, _STRIP_SIZE = _DEPTH * _SPAN_BYTES // 4, _STRIP_ROWS * _DEPTH
_SUMS_SIZE = _MAX_STRIPS * _STRIP_ROWS * _SPAN_BYTES // 4
# Costs in multiply-adds of a dense product: of one here, of listing an entry of the left factor,
# and of copying one of the right.
_MULTIPLYING, _LISTING, _COPYING = 1.6, 24, 4


class _Lists(NamedTuple):
    """For each strip of rows: the nonzero entries, by pass and then by row, and where each ends."""

    indices: Array
    values: Array
    ends: Array


@parallel
def _list(
    strip: int, workspace: int, left: Array, rows: int, transposed: bool, lists: _Lists
) -> None:
    inner, top = left.size // rows, strip * _STRIP_ROWS
    flipped = in_workspace(workspace, 0, left, _STRIP_SIZE)
    height = min(_STRIP_ROWS, rows - top)
    count = lists.ends[strip, 0] = strip * (_STRIP_ROWS * inner + OCTET)
    for k in range(0, inner, _DEPTH):
        depth, source, start, pitch = min(_DEPTH, inner - k), left, top * inner + k, inner
        if transposed:
            copy_transposed(left, k * rows + top, rows, depth, height, flipped, 0, _DEPTH)
            source, start, pitch = flipped, 0, _DEPTH
        for i in range(_STRIP_ROWS):
            for j in range(0, depth if i < height else 0, OCTET):
                entries = load_octet(source, start + i * pitch + j, depth - j)
                count = append_nonzeros(lists.indices, lists.values, count, entries, j)
            lists.ends[strip, k // _DEPTH * _STRIP_ROWS + i + 1] = count


@subroutine
def _add_strip(lists: _Lists, first: int, piece: Array, sums: Array, to: int, adds: bool) -> None:
    """Add a strip's product with a slice of the right factor to ``sums``, or else start them."""
    never_inline()
    width = lanes(piece)
    for i in range(_STRIP_ROWS):
        s0 = s1 = s2 = s3 = full(piece, 0)
        for entry in range(item(lists.ends, first + i), item(lists.ends, first + i + 1)):
            value, at = item(lists.values, entry), item(lists.indices, entry) * _VECTORS * width
            s0 += value * load(piece, at, width)
            s1 += value * load(piece, at + width, width)
            s2 += value * load(piece, at + 2 * width, width)
            s3 += value * load(piece, at + 3 * width, width)
        at = to + i * _VECTORS * width
        for vector in s0, s1, s2, s3:
            store(sums, at, width, vector + load(sums, at, width) if adds else vector)
            at += width


@parallel
def _multiply(
    task: int,
    workspace: int,
    lists: _Lists,
    shape: tuple[int, int],
    options: tuple[bool, bool],
    right: Panels,
    out: Array,
) -> None:
    (rows, groups), (transposed, flips), width = shape, options, lanes(out)
    span, (strips, pitch) = _VECTORS * width, lists.ends.shape
    left_edge = task // groups * span
    count = min(span, right.columns - left_edge)
    first, last = share(task % groups, groups, strips, 1)
    piece = in_workspace(workspace, 0, out, _SLICE_SIZE)
    sums = in_workspace(workspace, 1, out, _SUMS_SIZE)
    # Lanes past the edge are never stored, but subnormal numbers in them would be slow.
    for at in range(0, _DEPTH * span * (count < span), width):
        store(piece, at, width, full(out, 0))
    for k in range(0, right.inner, _DEPTH):
        depth, at = min(_DEPTH, right.inner - k), left_edge * right.across + k * right.down
        if transposed:
            copy_transposed(right.entries, at, right.across, count, depth, piece, 0, span)
        for index in range(0 if transposed else depth):
            for j in range(0, count, width):
                entries = load(right.entries, at + j * right.across + index * right.down, count - j)
                store(piece, index * span + j, width, entries)
        for strip in range(first, last):
            to = (strip - first) * _STRIP_ROWS * span
            _add_strip(lists, strip * pitch + k // _DEPTH * _STRIP_ROWS, piece, sums, to, k > 0)
    top = first * _STRIP_ROWS
    height = min(last * _STRIP_ROWS, rows) - top
    if flips:
        copy_transposed(sums, 0, span, height, count, out, left_edge * rows + top, rows)
    for i in range(0 if flips else height):
        for j in range(0, count, width):
            to = (top + i) * right.columns + left_edge + j
            store(out, to, count - j, load(sums, i * span + j, width))


def sparse_cost(left: Array, columns: int, density: float) -> float:
    """The time of `sparse_product`, as a share of a dense product's."""
    span = _SPAN_BYTES // left.itemsize
    padded = ceil_div(columns, span) * span
    return (_MULTIPLYING * density * padded + _LISTING) / columns + _COPYING / len(left)


def sparse_product(left: Array, right: Array, packed: Panels | None, flips: bool = False) -> Array:
    """``left @ right`` or, if it ``flips``, the transpose of that; row-major either way."""
    (rows, inner), columns = left.shape, right.shape[1]
    strips = ceil_div(rows, _STRIP_ROWS)
    room = strips * (_STRIP_ROWS * inner + OCTET)
    ends = np.empty((strips, ceil_div(inner, _DEPTH) * _STRIP_ROWS + 1), np.int64)
    lists = _Lists(np.empty(room, np.uint8), np.empty(room, left.dtype), ends)
    stored, transposed = row_major(left)
    _list(strips, left.size, stored.ravel(), rows, transposed, lists)
    packed, transposed = (packed, False) if packed else in_place(right)
    spans, threads = ceil_div(columns * left.itemsize, _SPAN_BYTES), thread_count()
    groups = ceil_div(strips, _MAX_STRIPS)
    while groups * 2 < strips and groups * spans < 4 * threads and groups * spans % threads:
        groups += 1
    out = aligned_empty((rows * columns,), left.dtype)
    work = out.size * inner // 64
    _multiply(groups * spans, work, lists, (rows, groups), (transposed, flips), packed, out)
    return out.reshape((columns, rows) if flips else (rows, columns))
