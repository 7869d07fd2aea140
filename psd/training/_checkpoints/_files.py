"""A file with one writer, which writes all of it or nothing, whenever the machine stops."""

import contextlib
import errno
import os
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any


class CheckpointError(ValueError):
    """A file is not a checkpoint that can be read, or belongs to another run. It is left alone."""


def checked_path(name: str, value: Any) -> Path:
    """An absolute path without links, so that a link to the file survives its replacement."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be the path of a file, not {value!r}")
    path = Path(os.path.realpath(os.path.expanduser(value)))
    if os.fspath(value).endswith(("/", os.sep)) or (path.exists() and not path.is_file()):
        raise ValueError(f"{name} must be the path of an ordinary file, not {os.fspath(value)!r}")
    return path


def _companion(path: Path, suffix: str) -> Path:
    """A hidden file beside this one. Its name is short, however long that one's is."""
    return path.with_name(f".psd-{zlib.crc32(os.fsencode(path.name)):08x}{suffix}")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Be the only writer of a path. The system frees the lock of a process that is killed."""
    import filelock

    lock = _companion(path, ".lock")
    with contextlib.ExitStack() as stack:
        # Where nothing can be written, a finished run can still be read, and a save says why not.
        if os.access(path.parent, os.W_OK):
            try:
                stack.enter_context(filelock.FileLock(lock, timeout=0))
            except filelock.Timeout:
                raise CheckpointError(
                    f"{path} is in use by another run that is still going; wait for it to end, "
                    "or choose another path"
                ) from None
            stack.callback(_remove, lock)
        yield


def _remove(lock: Path) -> None:
    # It is still held, and filelock never takes a file that has lost its name. Windows refuses.
    with contextlib.suppress(OSError):
        lock.unlink()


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
    draft = _companion(path, ".part")
    # A writer that was killed leaves its draft.
    draft.unlink(missing_ok=True)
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
    """A file that takes the place of ``path`` once it is whole. The caller holds the lock."""
    try:
        with _replacing(path) as file:
            yield file
    except OSError as error:
        # The draft's name would mean nothing to the reader of the message.
        raise OSError(error.errno, f"cannot write {path}: {error.strerror or error}") from None
