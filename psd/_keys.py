"""Keys for counter-based random numbers. A key and a position fix a draw, on any back end."""

import os
from typing import TypeAlias

import numpy as np

from . import _checks

Rng: TypeAlias = "int | np.random.Generator | None"

_MASK = 2**64 - 1


def key_of(rng: Rng) -> int:
    """The 64-bit key for a seed, the next one from a generator, or a fresh one for None."""
    if type(rng) is int and 0 <= rng < 2**63:
        return derive(0, rng)
    if rng is None:
        return int.from_bytes(os.urandom(8)) >> 1
    if isinstance(rng, np.random.Generator):
        return int(rng.integers(2**63))
    if not isinstance(rng, int | np.integer):
        raise TypeError(f"rng must be an integer, a numpy.random.Generator or None, not {rng!r}")
    seed = _checks.count("rng", rng, minimum=0)
    return derive(0, *(seed >> shift for shift in range(0, seed.bit_length() + 1, 64)))


def derive(key: int, *counters: int) -> int:
    """An independent key for each sequence of counters, by Steele, Lea and Flood's SplitMix64."""
    for counter in counters:
        key = (key + (counter + 1) * 0x9E3779B97F4A7C15) & _MASK
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        key = (key ^ key >> 27) * 0x94D049BB133111EB & _MASK
        key ^= key >> 31
    return key
