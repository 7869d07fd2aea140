"""CIFAR-10's binary version: records of one label and three planes of pixels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ._dataset import Dataset, as_images, as_labels
from ._files import PathLike, find_files

_FILES = [*([f"data_batch_{number}.bin"] for number in range(1, 6)), ["test_batch.bin"]]
_RECORD = np.dtype([("label", np.uint8), ("planes", np.uint8, (3, 32, 32))])


def load_cifar10(path: PathLike) -> Dataset:
    """Read CIFAR-10 (Krizhevsky, Nair and Hinton): 50,000 and 10,000 photos of 32 x 32 x 3.

    Parameters
    ----------
    path : str or path
        The folder ``cifar-10-batches-bin`` of the binary version, or the folder above it.

    Returns
    -------
    Dataset

    Raises
    ------
    FileNotFoundError, ValueError
        If a file is missing; if it is truncated or of another kind.
    """
    files = find_files(path, ("cifar-10-batches-bin", "cifar10", "cifar-10"), _FILES)
    _require_whole(files)
    return Dataset(*_read_part(files[:-1]), *_read_part(files[-1:]))


def _require_whole(files: Sequence[Path]) -> None:
    sizes = {file: file.stat().st_size for file in files}
    for file, size in sizes.items():
        if not size or size % _RECORD.itemsize:
            raise ValueError(
                f"{file} is truncated or not a CIFAR-10 batch: "
                f"it has {size:,} bytes, and a batch is records of {_RECORD.itemsize:,}"
            )
    # There is no header, so a cut between two records shows only beside the other batches.
    shortest, longest = min(files, key=sizes.__getitem__), max(files, key=sizes.__getitem__)
    if sizes[shortest] < sizes[longest]:
        raise ValueError(f"{shortest} is truncated: it has fewer records than {longest.name}")


def _read_part(files: Sequence[Path]) -> tuple[np.ndarray, np.ndarray]:
    pixels, labels = [], []
    for file in files:
        records = np.fromfile(file, _RECORD)
        labels.append(as_labels(file, records["label"], range(10)))
        # Plane by plane: a transposed copy would have an inner loop of three entries.
        pixels.append(np.stack(np.unstack(records["planes"], axis=1), axis=-1))
    joined = np.concatenate(pixels)
    del pixels
    return as_images(joined, 255), np.concatenate(labels)
