"""The IDX format: a magic number, big-endian sizes, then the entries."""

import math
import struct
from pathlib import Path
from typing import IO

import numpy as np

from ._streams import bytes_left, read_promised, require_held, unpacked

_UNSIGNED_BYTES = 0x08


def read_idx(path: Path, ndim: int) -> np.ndarray:
    """The bytes of a plain or gzipped IDX file that has ``ndim`` axes."""
    with unpacked(path) as file:
        size = math.prod(shape := _read_shape(path, file, ndim))
        require_held(path, size, bytes_left(path, file, size))
        entries = read_promised(path, file, size)
        if file.read(1):
            raise ValueError(f"{path} holds more than the {size:,} bytes that its header promises")
    return np.frombuffer(entries, np.uint8).reshape(shape)


def _read_shape(path: Path, file: IO[bytes], ndim: int) -> tuple[int, ...]:
    magic, expected = file.read(4), bytes([0, 0, _UNSIGNED_BYTES, ndim])
    if not expected.startswith(magic):
        raise ValueError(
            f"{path} is not an IDX file of {ndim}-dimensional bytes: "
            f"it starts with {magic!r}, not {expected!r}"
        )
    if len(sizes := file.read(4 * ndim)) < 4 * ndim:
        raise ValueError(f"{path} is truncated: it ends inside its header")
    if 0 in (shape := struct.unpack(f">{ndim}I", sizes)):
        raise ValueError(f"{path} is empty: its header gives the shape {shape}")
    return shape
