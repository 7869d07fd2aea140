"""Hamming distances between rows of bit planes: each lane compares 32 sites of its own row."""

import numpy as np

from ..._backend import Array
from ..allocation import aligned_empty
from . import simd
from .memory import full, item, lanes, load, store
from .team import parallel


@parallel
def _count(task: int, tiles: Array, every: Array, bits: tuple, distance: int, out: Array) -> None:
    width, size = lanes(tiles), tiles.shape[1]
    counts = zero = full(tiles, 0)
    for row in range(len(every)):
        distances = zero
        for word in range(every.shape[1]):
            differs = zero
            for bit in range(len(bits)):
                at = word * len(bits) + bit
                own = load(tiles, (task * size + at) * width, width)
                differs = differs | (own ^ item(every, row * size + at))
            distances += simd.bitwise_count(differs)
        counts = simd.where(distances <= distance, counts + 1, counts)
    store(out, task * width, out.size - task * width, counts)


def count_neighbours(some: Array, every: Array, distance: int) -> Array:
    """For each row of ``some``, how many rows of ``every`` are within ``distance``."""
    width, out = simd.VECTOR_BYTES // some.itemsize, np.empty(len(some), np.uint32)
    padded = np.pad(some.reshape(len(some), -1), [(0, -len(some) % width), (0, 0)])
    tiles = aligned_empty((len(padded) // width, padded.shape[1], width), some.dtype)
    tiles[...] = padded.reshape(len(tiles), width, -1).mT
    # A tuple's length is a constant to the compiler, which then unrolls the innermost loop.
    _count(len(tiles), len(some) * every.size, tiles, every, (0,) * every.shape[2], distance, out)
    return out
