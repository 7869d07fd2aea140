"""Writing a whole file or none of it, whenever the process or the machine stops."""

import contextlib
import errno
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any


def checked_path(name: str, value: Any) -> Path:
    """An absolute path without links, so that a link to the file survives its replacement."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be the path of a file, not {value!r}")
    path = Path(os.path.realpath(os.path.expanduser(value)))
    if os.fspath(value).endswith(("/", os.sep)) or (path.exists() and not path.is_file()):
        raise ValueError(f"{name} must be the path of an ordinary file, not {os.fspath(value)!r}")
    return path


def _new_draft(path: Path) -> Path:
    """A name that no other writer has. The drafts that killed writers left are removed."""
    prefix = f".psd-{zlib.crc32(os.fsencode(path.name)):08x}"
    for stale in path.parent.glob(f"{prefix}-*.part"):
        stale.unlink(missing_ok=True)
    return path.with_name(f"{prefix}-{secrets.token_hex(8)}.part")


def _sync_folder(folder: Path) -> None:
    # Windows and some network file systems cannot, and the file is in place all the same.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    # A rename asks only the folder's permission.
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    draft = _new_draft(path)
    try:
        with draft.open("xb") as file:
            with contextlib.suppress(OSError):
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    _sync_folder(path.parent)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of ``path`` once it is complete and on the disk."""
    try:
        with _replacing(path) as file:
            yield file
    except OSError as error:
        # The draft's name would mean nothing to the reader of the message.
        raise OSError(error.errno, f"cannot write {path}: {error.strerror or error}") from None
