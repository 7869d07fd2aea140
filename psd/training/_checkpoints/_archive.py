"""A checkpoint's container: an ``.npz`` file with one JSON manifest, which refers to its arrays."""

import contextlib
import io
import json
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..._backend import Array, to_numpy
from .._encoding import UnknownError
from ._files import CheckpointError, replacing

VERSION = 2
_MANIFEST = "psd_checkpoint"
_ZIP_START = b"PK\x03\x04"


def write(path: Path, manifest: dict[str, Any]) -> None:
    """Replace the file. The manifest may hold arrays, on any device, in place of any value."""
    arrays: list[Array] = []

    def reference(array: Array) -> dict[str, str]:
        arrays.append(array)
        return {"kind": "array", "member": str(len(arrays) - 1)}

    text = json.dumps({"version": VERSION} | manifest, default=reference, allow_nan=False)
    members = {str(number): to_numpy(array) for number, array in enumerate(arrays)}
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, **{_MANIFEST: np.array(text.encode())}, **members)


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong in making sense of a file into an error that names it."""
    try:
        yield
    except CheckpointError:
        raise
    except UnknownError as error:
        raise CheckpointError(f"{path} needs a newer release of psd: {error}") from None
    except MemoryError as error:
        raise CheckpointError(f"{path} is damaged, or too large for the memory: {error}") from None
    # Bad bytes draw a dozen kinds of exception from zipfile, json and NumPy.
    except Exception as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error) or repr(error)
        raise CheckpointError(f"{path} is damaged: {cause}") from error


def read(path: Path) -> dict[str, Any]:
    """The manifest with its arrays in place."""
    with path.open("rb") as file, blaming(path), _opened(path, file) as archive:
        _require_plain(path, archive, os.fstat(file.fileno()).st_size)
        text = _read_member(archive, _MANIFEST).item()
        _require_version(json.loads(text)["version"])
        unread = {name.removesuffix(".npy"): name for name in archive.namelist()}

        def resolve(value: dict[str, Any]) -> Any:
            if value.get("kind") != "array":
                return value
            # Each member is read once, or a small file could fill the memory.
            del unread[value["member"]]
            return _read_member(archive, value["member"])

        return json.loads(text, object_hook=resolve)


def _opened(path: Path, file: io.BufferedReader) -> zipfile.ZipFile:
    if not _ZIP_START.startswith(start := file.read(len(_ZIP_START))):
        raise CheckpointError(f"{path} is not a psd checkpoint, nor any .npz file")
    if not zipfile.is_zipfile(file):
        cause = "the end of the archive is missing" if start else "it is empty"
        raise CheckpointError(f"{path} is truncated: {cause}")
    return zipfile.ZipFile(file)


def _require_plain(path: Path, archive: zipfile.ZipFile, size: int) -> None:
    if f"{_MANIFEST}.npy" not in archive.namelist():
        raise CheckpointError(f"{path} is not a psd checkpoint: it has no {_MANIFEST!r} entry")
    members = archive.infolist()
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise CheckpointError(
            f"{path} is compressed, which psd's checkpoints never are; if you trust it, store its "
            "entries again with numpy.savez"
        )
    if (promised := sum(max(m.file_size, m.compress_size) for m in members)) > size:
        raise ValueError(f"its entries promise {promised:,} bytes, but it has {size:,}")


def _require_version(version: Any) -> None:
    if type(version) is not int or version < 1:
        raise ValueError(f"its format version is {version!r}")
    if version > VERSION:
        raise UnknownError(f"it has format version {version}, and this one reads up to {VERSION}")


def _read_member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    # Reading it whole checks its checksum before its header is believed.
    array = np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)
