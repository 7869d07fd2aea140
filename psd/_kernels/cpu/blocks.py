"""One block of a dense matrix product."""

from typing import NamedTuple

from ..._backend import Array
from .jit import inline, subroutine
from .memory import lanes, load, own_registers, scratch, store
from .tiles import TILE_ROWS, dense_tile, put_tile, row_starts, zero_tile

# Inner indices per pass. Short sums keep rounding errors small.
DEPTH = 256
MAX_ROWS = 120
# A block's slice of the right factor should stay in the second-level cache.
MAX_COLUMNS = 256
# Room for MAX_ROWS and one vector more, and not a power of two, which would crowd the cache.
_PITCH = 160
BLOCK_SIZE = _PITCH * max(DEPTH, MAX_COLUMNS)


class Panels(NamedTuple):
    """A right factor, which tiles read in panels that are one vector wide.

    Row ``k`` of the panel that starts at column ``j`` is at ``j * across + k * down``.
    """

    entries: Array
    across: int
    down: int
    inner: int
    columns: int


class Block(NamedTuple):
    """The part of the product to fill. Entry ``(i, j)`` goes to ``out[origin + i * pitch + j]``."""

    top: int
    bottom: int
    first: int
    last: int
    out: Array
    origin: int
    pitch: int


@subroutine
def _tiles(
    left: Array, start: int, stride: int, step: int, right: Panels, k: int, block: Block
) -> None:
    """One pass. The block's rows of ``left`` are ``stride`` apart, and their entries ``step``."""
    own_registers()
    inner = range(min(DEPTH, right.inner - k))
    for i in range(block.top, block.bottom, TILE_ROWS):
        starts = row_starts(start + (i - block.top) * stride, stride, block.bottom - i)
        for j in range(block.first, block.last, lanes(left)):
            at, to = j * right.across + k * right.down, block.origin + i * block.pitch + j
            sums = dense_tile(
                zero_tile(left), left, starts, step, right.entries, at, right.down, inner
            )
            put_tile(block.out, to, block.pitch, block.bottom - i, block.last - j, sums, k > 0)


@inline
def multiply_block(left: Array, transposed: bool, right: Panels, block: Block) -> None:
    """Fill a block of the product of the flat array ``left`` and ``right``."""
    rows, stride, width = block.bottom - block.top, left.size // right.inner, lanes(left)
    gathered = scratch(left, BLOCK_SIZE)
    for k in range(0, right.inner, DEPTH):
        source, start, apart, step = left, block.top * right.inner + k, right.inner, 1
        if transposed:
            # Walking down columns in place would use a fraction of each cache line.
            source, start, apart, step = gathered, 0, 1, _PITCH
            for index in range(min(DEPTH, right.inner - k)):
                for i in range(0, rows, width):
                    entries = load(left, (k + index) * stride + block.top + i, rows - i)
                    store(gathered, index * _PITCH + i, width, entries)
        _tiles(source, start, apart, step, right, k, block)
