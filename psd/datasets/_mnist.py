"""MNIST and Fashion-MNIST, which share their format and their file names."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ._dataset import Dataset, as_images, as_labels
from ._files import PathLike, find_files, locate
from ._idx import read_idx

_FILES = [
    [f"{part}-{kind}{joint}idx{ndim}-ubyte{suffix}" for suffix in ("", ".gz") for joint in "-."]
    for part in ("train", "t10k")
    for kind, ndim in (("images", 3), ("labels", 1))
]


def load_mnist(path: PathLike | None = None) -> Dataset:
    """Read MNIST (LeCun, Cortes and Burges): 60,000 and 10,000 digits of 28 x 28 x 1.

    Parameters
    ----------
    path : str, path or None
        The folder of the four IDX files, plain or gzipped, or the folder above ``mnist``.
        With None they are downloaded, once.

    Returns
    -------
    Dataset

    Raises
    ------
    FileNotFoundError, ValueError, OSError
        If a file is missing; if it is truncated or of another kind; if a download fails.
    """
    return _load(path, ("mnist", "MNIST/raw", "MNIST"))


def load_fashion_mnist(path: PathLike | None = None) -> Dataset:
    """Read Fashion-MNIST (Xiao, Rasul and Vollgraf), which has the sizes of MNIST.

    It works as `load_mnist` does, with the folder ``fashion-mnist``.
    """
    return _load(path, ("fashion-mnist", "fashion_mnist", "fashion", "FashionMNIST/raw"))


def _load(path: PathLike | None, folders: Sequence[str]) -> Dataset:
    files = locate(path, folders[0], lambda root: find_files(root, folders, _FILES))
    return Dataset(*_read_part(*files[:2]), *_read_part(*files[2:]))


def _read_part(image_file: Path, label_file: Path) -> tuple[np.ndarray, np.ndarray]:
    pixels, labels = read_idx(image_file, 3), read_idx(label_file, 1)
    rows, height, width = pixels.shape
    if (height, width) != (28, 28):
        raise ValueError(f"{image_file} holds images of {height} x {width}, not 28 x 28")
    if rows != len(labels):
        raise ValueError(
            f"{image_file} holds {rows:,} images, but {label_file} holds {len(labels):,} labels"
        )
    return as_images(pixels[..., None], 255), as_labels(label_file, labels, range(10))
