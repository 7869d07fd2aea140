"""The IDX format: a magic number, big-endian sizes, then the entries."""

import gzip
import math
import struct
import zlib
from io import BufferedIOBase
from pathlib import Path

import numpy as np

_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTES = 0x08
_CHUNK_BYTES = 2**20


def read_idx(path: Path, ndim: int) -> np.ndarray:
    """The bytes of a plain or gzipped IDX file that has ``ndim`` axes."""
    with path.open("rb") as file:
        # Browsers unpack a download and keep its name, so the name says nothing.
        if not file.peek().startswith(_GZIP_MAGIC):
            return _parse(path, file, ndim)
        try:
            with gzip.GzipFile(fileobj=file) as unpacked:
                return _parse(path, unpacked, ndim)
        except EOFError:
            raise ValueError(f"{path} is truncated: its gzip stream ends early") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is a damaged gzip file: {error}") from None


def _parse(path: Path, file: BufferedIOBase, ndim: int) -> np.ndarray:
    magic, expected = file.read(4), bytes([0, 0, _UNSIGNED_BYTES, ndim])
    if not expected.startswith(magic):
        raise ValueError(
            f"{path} is not an IDX file of {ndim}-dimensional bytes: "
            f"it starts with {magic!r}, not {expected!r}"
        )
    if len(sizes := file.read(4 * ndim)) < 4 * ndim:
        raise ValueError(f"{path} is truncated: it ends inside its header")
    shape = struct.unpack(f">{ndim}I", sizes)
    if not (size := math.prod(shape)):
        raise ValueError(f"{path} is empty: its header gives the shape {shape}")
    # Memory grows with the bytes that arrive, never with what the header claims.
    entries = bytearray()
    while chunk := file.read(min(size - len(entries), _CHUNK_BYTES)):
        entries += chunk
    if len(entries) < size:
        raise ValueError(
            f"{path} is truncated: its header promises {size:,} bytes, "
            f"and it holds {len(entries):,}"
        )
    # Reading to the end is also what makes gzip test its checksum.
    if file.read(1):
        raise ValueError(f"{path} holds more than the {size:,} bytes that its header promises")
    return np.frombuffer(entries, np.uint8).reshape(shape)
