"""What every dense product is made of: tiles of six rows by one vector."""

from typing import Any, NamedTuple

from ..._backend import Array
from .compiler import inline
from .memory import full, item, lanes, load, store

# Six rows of two registers, and their operands, fill the 16 registers of AVX2.
TILE_ROWS = 6


@inline
def zero_tile(like: Array) -> Any:
    """The sums of a dense tile before its first product."""
    zero = full(like, 0)
    return zero, zero, zero, zero, zero, zero


@inline
def dense_tile(
    sums: Any, left: Array, starts: Any, step: int, right: Array, at: int, stride: int, inner: Any
) -> Any:
    """Add to ``sums`` six rows of ``left`` times a panel, over the indices ``inner``."""
    s0, s1, s2, s3, s4, s5 = sums
    for k in inner:
        row = load(right, at + k * stride, lanes(right))
        s0 += item(left, starts[0] + k * step) * row
        s1 += item(left, starts[1] + k * step) * row
        s2 += item(left, starts[2] + k * step) * row
        s3 += item(left, starts[3] + k * step) * row
        s4 += item(left, starts[4] + k * step) * row
        s5 += item(left, starts[5] + k * step) * row
    return s0, s1, s2, s3, s4, s5


@inline
def row_starts(first: int, stride: int, rows: int) -> Any:
    """Where a tile's six rows start. Past the edge the last row repeats."""
    last = first + (rows - 1) * stride
    return (
        first,
        min(first + stride, last),
        min(first + 2 * stride, last),
        min(first + 3 * stride, last),
        min(first + 4 * stride, last),
        min(first + 5 * stride, last),
    )


@inline
def put(out: Array, at: int, count: int, value: Any, adds: bool) -> None:
    """Store a vector, or add it to what is there."""
    if count > 0:
        store(out, at, count, value + load(out, at, count) if adds else value)


@inline
def put_tile(
    out: Array, at: int, stride: int, rows: int, count: int, sums: Any, adds: bool
) -> None:
    """`put` the first ``rows`` rows of a dense tile."""
    for i in range(TILE_ROWS):
        if i < rows:
            put(out, at + i * stride, count, sums[i], adds)


@inline
def copy_run(source: Array, start: int, target: Array, to: int, size: int, adds: bool) -> None:
    """Copy or add consecutive entries."""
    for at in range(0, size, lanes(source)):
        put(target, to + at, size - at, load(source, start + at, size - at), adds)


@inline
def clear(array: Array, start: int, size: int) -> None:
    """Zero consecutive entries."""
    for at in range(0, size, lanes(array)):
        store(array, start + at, size - at, full(array, 0))


class Panels(NamedTuple):
    """A right factor, which tiles read in panels that are one vector wide.

    Row ``k`` of the panel that starts at column ``j`` is at ``j * across + k * down``.
    """

    entries: Array
    across: int
    down: int
    inner: int
    columns: int
