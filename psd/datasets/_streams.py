"""Reading bytes without trusting the header that announces them."""

import contextlib
import gzip
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

_GZIP_MAGIC = b"\x1f\x8b"
CHUNK_BYTES = 2**20


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[Any]:
    """The contents of a plain or gzipped file. Damage to the gzip stream raises ValueError."""
    with path.open("rb") as file:
        # Browsers unpack a download and keep its name, so the name says nothing.
        if not file.peek().startswith(_GZIP_MAGIC):
            yield file
            return
        try:
            with gzip.GzipFile(fileobj=file) as contents:
                yield contents
                # The checksum is tested only at the end.
                contents.seek(0, os.SEEK_END)
        except EOFError:
            raise ValueError(f"{path} is truncated: its gzip stream ends early") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is a damaged gzip file: {error}") from None


@contextlib.contextmanager
def parsing(path: Path, kind: str) -> Iterator[None]:
    """Blame the file for a library's failure to parse it, unless the error names it already.

    tarfile, zipfile and SciPy raise many unrelated types, depending on where the damage is.
    """
    try:
        yield
    except (MemoryError, PermissionError):
        raise
    except Exception as error:
        if isinstance(error, ValueError) and str(path) in str(error):
            raise
        raise ValueError(f"{path} is truncated or not {kind}: {error}") from None


def bytes_left(path: Path, contents: IO[bytes], expected: int) -> int:
    """How much follows in what `unpacked` gave, found without keeping any of it."""
    start = contents.tell()
    # To count would unpack everything twice, and gzip's last four bytes give the length.
    if isinstance(contents, gzip.GzipFile) and _trailer(path) == start + expected:
        return expected
    end = contents.seek(0, os.SEEK_END)
    return end - contents.seek(start)


def _trailer(path: Path) -> int:
    with path.open("rb") as file:
        file.seek(-4, os.SEEK_END)
        return int.from_bytes(file.read(), "little")


def require_held(source: object, promised: int, held: int) -> None:
    """Refuse a header that promises more than there is."""
    if held < promised:
        raise ValueError(
            f"{source} is truncated: its header promises {promised:,} bytes, and it holds {held:,}"
        )


def read_promised(source: object, contents: IO[bytes], size: int) -> bytearray:
    """The next ``size`` bytes. Memory grows with those that arrive, never with the claim."""
    entries = bytearray()
    while chunk := contents.read(min(size - len(entries), CHUNK_BYTES)):
        entries += chunk
    require_held(source, size, len(entries))
    return entries
