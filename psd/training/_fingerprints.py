"""Recognising a run's data and starting parameters without keeping them."""

import math
import re
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._backend import Array, is_numpy, is_sparse, to_numpy
from .._tree import Leaves
from ..models._rows import chunks

_SAMPLED_ROWS = 4


class Fingerprint(NamedTuple):
    """The shapes of some arrays, and checksums of their bytes where those were read."""

    shapes: list[list[int]]
    sample: int | None
    whole: int | None

    def matches(self, other: "Fingerprint") -> bool:
        """Whether all that both know is the same."""
        return all(a == b for a, b in zip(self, other, strict=True) if None not in (a, b))


def _checksum(parts: Iterable[Array]) -> int:
    total = 0
    for part in map(to_numpy, parts):
        if part.dtype.hasobject:
            # Its bytes are addresses, as is some of its text, and they change with the process.
            text = re.sub(" at 0x[0-9a-fA-F]+", "", repr(part.tolist()))
            total = zlib.crc32(text.encode(errors="replace"), total)
        else:
            ordered = part.astype(part.dtype.newbyteorder("<"), copy=False)
            total = zlib.crc32(ordered.tobytes(), total)
    return total


def _stored(x: Array) -> list[Array]:
    return [x.data, x.indices, x.indptr] if is_sparse(x) else [x]


def in_order(params: Leaves) -> list[Array]:
    """The arrays by name, since the order of a dict is no part of a run."""
    return [params[name] for name in sorted(params)]


def fingerprint(arrays: Sequence[Array], is_thorough: bool) -> Fingerprint:
    """Unless it is thorough, this reads a few rows of each array and never waits for a device."""
    shapes, sample, whole = [list(x.shape) for x in arrays], None, None
    arrays = [part for x in arrays for part in _stored(x)]
    if is_thorough or all(map(is_numpy, arrays)):
        sample = _checksum(
            x[:: math.ceil(x.shape[0] / _SAMPLED_ROWS), ...] if x.ndim and x.shape[0] else x
            for x in arrays
        )
    if is_thorough:
        whole = _checksum(part for x in arrays for part in (chunks(x) if x.ndim else [x]))
    return Fingerprint(shapes, sample, whole)
