"""NumPy's ``.npy`` and ``.npz``.

`numpy.load` allocates what a header promises before it reads, so only its header parser is used.
"""

import contextlib
import io
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ._streams import parsing, read_promised, require_held

_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
_MOST_HEADER_BYTES = 4096


def read_npy(path: Path) -> np.ndarray:
    """The array of numbers or strings in a ``.npy`` file."""
    with path.open("rb") as file:
        return _read_array(path, file, path.stat().st_size)


def npz_names(path: Path) -> list[str]:
    """The names of the arrays in a ``.npz`` file. None is read."""
    with _archive(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read_npz(path: Path, name: str) -> np.ndarray:
    """One of the arrays that `npz_names` lists."""
    with _archive(path) as archive, archive.open(member := archive.getinfo(f"{name}.npy")) as file:
        return _read_array(f"{name!r} in {path}", file, member.file_size)


@contextlib.contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    with parsing(path, "a .npz file"), zipfile.ZipFile(path) as archive:
        yield archive


def _read_array(source: object, file: IO[bytes], length: int) -> np.ndarray:
    head = io.BytesIO(file.read(_MOST_HEADER_BYTES))
    shape, is_fortran, dtype = _read_header(source, head)
    size = math.prod(shape) * dtype.itemsize
    require_held(source, size, held := length - file.seek(head.tell()))
    if held > size:
        raise ValueError(f"{source} holds more than the {size:,} bytes that its header promises")
    entries = np.frombuffer(read_promised(source, file, size), dtype)
    return entries.reshape(shape, order="F" if is_fortran else "C")


def _read_header(source: object, head: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    try:
        shape, is_fortran, dtype = _HEADER_READERS[npy.read_magic(head)](head)
    # The header is a Python literal, so its faults come as those of Python's parser too.
    except Exception:
        raise ValueError(f"{source} is truncated or not a plain array in .npy format") from None
    if dtype.hasobject:
        raise ValueError(
            f"{source} holds Python objects, whose pickles are never opened; "
            "save it again after .astype(float), or .astype(str) for labels"
        )
    if dtype.kind not in "buifSU":
        raise ValueError(f"{source} holds {dtype}, not real numbers or strings")
    if min((*shape, dtype.itemsize)) <= 0:
        raise ValueError(f"{source} is empty: its header gives the shape {shape}")
    return shape, is_fortran, dtype
