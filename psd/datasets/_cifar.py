"""CIFAR-10's binary version: records of one label and three planes of pixels."""

import tarfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

import numpy as np

from ._dataset import Dataset, as_images, as_labels
from ._files import PathLike, as_path, find_files, locate
from ._streams import CHUNK_BYTES, parsing, read_promised, unpacked

_BATCHES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
_ARCHIVES = ["cifar-10-binary.tar.gz", "cifar-10-binary.tar", "cifar-10-binary.tgz"]
_FOLDERS = ("cifar-10-batches-bin", "cifar10/cifar-10-batches-bin", "cifar10", "cifar-10")
_PYTHON_FOLDER = "cifar-10-batches-py"
_RECORD = np.dtype([("label", np.uint8), ("planes", np.uint8, (3, 32, 32))])
_BATCH_BYTES = 10_000 * _RECORD.itemsize


def load_cifar10(path: PathLike | None = None) -> Dataset:
    """Read CIFAR-10 (Krizhevsky, Nair and Hinton): 50,000 and 10,000 photos of 32 x 32 x 3.

    Parameters
    ----------
    path : str, path or None
        The binary version: the folder ``cifar-10-batches-bin``, the archive
        ``cifar-10-binary.tar.gz``, or the folder that holds either. With None the archive is
        downloaded, once.

    Returns
    -------
    Dataset

    Raises
    ------
    FileNotFoundError, ValueError, OSError
        If a file is missing; if it is truncated or of another kind; if a download fails.
    """
    files = locate(path, "cifar10", _find)
    if len(files) == 1:
        batches = _read_archive(*files)
    else:
        _require_whole({str(file): file.stat().st_size for file in files})
        batches = {str(file): np.fromfile(file, _RECORD) for file in files}
    sources = list(batches)
    return Dataset(*_join(batches, sources[:-1]), *_join(batches, sources[-1:]))


def _find(path: PathLike) -> list[Path]:
    """The six batches, or else one archive."""
    if (root := as_path(path)).is_file() and root.name not in _BATCHES:
        return [root]
    try:
        return find_files(root, _FOLDERS, [[name] for name in _BATCHES])
    except FileNotFoundError:
        for archive in (root / folder / name for folder in ("", *_FOLDERS) for name in _ARCHIVES):
            if archive.is_file():
                return [archive]
        if (root / "data_batch_1").exists() or (root / _PYTHON_FOLDER).exists():
            raise FileNotFoundError(_pickled(root)) from None
        raise


def _pickled(path: Path) -> str:
    return (
        f"{path} holds CIFAR-10's Python version, whose pickles are never opened; "
        f"use the binary version, {_ARCHIVES[0]}"
    )


def _read_archive(path: Path) -> dict[str, np.ndarray]:
    """Each batch's records, by the name for messages. Nothing is written to disk."""
    found: dict[str, bytearray] = {}
    for name, entries in _members(path):
        if found.setdefault(name, entries) is not entries:
            raise ValueError(f"{path} holds two files named {name}")
    if absent := [name for name in _BATCHES if name not in found]:
        raise ValueError(f"{path} is truncated or not CIFAR-10's archive: it lacks {absent[0]}")
    batches = {f"{name} in {path}": found[name] for name in _BATCHES}
    _require_whole({source: len(entries) for source, entries in batches.items()})
    return {source: np.frombuffer(entries, _RECORD) for source, entries in batches.items()}


def _members(path: Path) -> Iterator[tuple[str, bytearray]]:
    with (
        parsing(path, "a tar archive"),
        unpacked(path) as file,
        # As a stream, tarfile reads even its own extended headers a chunk at a time.
        tarfile.open(None, "r|", file, CHUNK_BYTES) as archive,
    ):
        for member in archive:
            name = _checked_name(path, member, archive.offset - member.offset_data)
            if name in _BATCHES and member.isfile() and (part := archive.extractfile(member)):
                yield name, read_promised(f"{name} in {path}", part, member.size)


def _checked_name(path: Path, member: tarfile.TarInfo, span: int) -> str:
    """``span`` is the bytes up to the next header, which a sparse member's size does not give."""
    name = PurePosixPath(member.name)
    if _PYTHON_FOLDER in name.parts:
        raise ValueError(_pickled(path))
    # tarfile skips a member by reading it, and does not stop at the end of the file.
    if not 0 <= (size := member.size) <= _BATCH_BYTES or (size := span) > 2 * _BATCH_BYTES:
        raise ValueError(
            f"{path} is not CIFAR-10's archive: its header promises {size:,} bytes for "
            f"{name.name!r}, and a batch has {_BATCH_BYTES:,}"
        )
    return name.name


def _require_whole(sizes: Mapping[str, int]) -> None:
    for source, size in sizes.items():
        if not size or size % _RECORD.itemsize:
            raise ValueError(
                f"{source} is truncated or not a CIFAR-10 batch: "
                f"it has {size:,} bytes, and a batch is records of {_RECORD.itemsize:,}"
            )
    # There is no header, so a cut between two records shows only beside the other batches.
    shortest, longest = min(sizes, key=sizes.__getitem__), max(sizes, key=sizes.__getitem__)
    if sizes[shortest] < sizes[longest]:
        raise ValueError(f"{shortest} is truncated: it has fewer records than {longest}")


def _join(batches: dict[str, np.ndarray], sources: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Images and labels. Each batch is taken out of ``batches``, so that its memory is freed."""
    labels = [as_labels(source, batches[source]["label"], range(10)) for source in sources]
    images = np.empty((len(sources), len(labels[0]), 32, 32, 3), np.float32)
    for part, source in zip(images, sources, strict=True):
        # Plane by plane: a transposed copy would have an inner loop of three entries.
        as_images(np.stack(np.unstack(batches.pop(source)["planes"], axis=1), axis=-1), 255, part)
    return images.reshape(-1, 32, 32, 3), np.concatenate(labels)
