"""Compiled kernels on disk, one file for each, which any number of processes may share.

Numba's own cache runs damaged machine code, misses an edit to a helper in another file, and mixes
up signatures that two processes save at once.
"""

import contextlib
import functools
import hashlib
import time
import uuid
from pathlib import Path

SOURCE_FILES = sorted(Path(__file__).parents[1].rglob("*.py"))
_SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, SOURCE_FILES))).hexdigest()[:12]
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_UNUSED_SECONDS = 30 * 24 * 3600


def path_of(folder: Path, name: str, key: object) -> Path:
    """The file of a kernel. ``key`` is all that its machine code depends on, besides the source."""
    return folder / f"{name}.{_SOURCES}.{hashlib.sha256(repr(key).encode()).hexdigest()[:20]}.nbc"


def _checksum(path: Path, contents: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + contents).digest()


def read(path: Path) -> bytes | None:
    """What `write` stored, or None if the file is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, contents = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return contents if checksum == _checksum(path, contents) else None


def write(path: Path, contents: bytes) -> None:
    """Replace a file all at once. A failure only means that the next process compiles again."""
    _remove_stale_files(path.parent)
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}")
    with contextlib.suppress(OSError):
        try:
            draft.write_bytes(_checksum(path, contents) + contents)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@functools.cache
def _remove_stale_files(folder: Path) -> None:
    """Once in each process that compiles.

    Files for another processor, Numba or Python are not stale as long as something reads them.
    """
    for path in folder.glob("*.nbc*"):
        # Another process may have removed it first.
        with contextlib.suppress(OSError):
            status = path.stat()
            is_unused = max(status.st_atime, status.st_mtime) < time.time() - _UNUSED_SECONDS
            if _SOURCES not in path.name or is_unused:
                path.unlink()
