"""The loaders of the five data sets."""

import importlib.util
import io
import math
import tarfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from .. import _checks
from .._extras import advice
from ._dataset import Dataset, hold_out_fifth
from ._files import PathLike, as_path, find_files, locate, reading, unzipped

# Each file's usual spellings.
_MNIST_FILES = [
    [f"{part}-{kind}{joint}idx{ndim}-ubyte{suffix}" for suffix in ("", ".gz") for joint in "-."]
    for part in ("train", "t10k")
    for kind, ndim in (("images", 3), ("labels", 1))
]
_CIFAR_BATCHES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
_CIFAR_ARCHIVES = ["cifar-10-binary.tar.gz", "cifar-10-binary.tar", "cifar-10-binary.tgz"]
_CIFAR_FOLDERS = ("cifar-10-batches-bin", "cifar10/cifar-10-batches-bin", "cifar10", "cifar-10")
_CIFAR_RECORD = np.dtype([("label", np.uint8), ("planes", np.uint8, (3, 32, 32))])
_CIFAR_ADVICE = f"use the binary version, {_CIFAR_ARCHIVES[0]}, not the pickled Python version"
_SILHOUETTES_FILE = "caltech101_silhouettes_28_split1.mat"


def load_digits() -> Dataset:
    """Read scikit-learn's digits (Alpaydin and Kaynak): 1,442 and 355 images of 8 x 8 x 1.

    Every fifth image of each class is held out. The split uses no random numbers, so it is the
    same with every version of NumPy.

    Raises
    ------
    ModuleNotFoundError
        Without scikit-learn. The message has the command that installs it.

    Examples
    --------
    >>> x_train, y_train, x_test, y_test = psd.datasets.load_digits()
    >>> x_train.shape, y_test.shape
    ((1442, 8, 8, 1), (355,))
    """
    # Importing scikit-learn would take a hundred times as long as reading its file.
    if not (package := importlib.util.find_spec("sklearn")):
        raise ModuleNotFoundError(advice("loading the digits", "sklearn"), name="sklearn")
    file = Path(str(package.origin)).parent / "datasets/data/digits.csv.gz"
    table = np.loadtxt(file, np.int64, delimiter=",")
    return hold_out_fifth(_images(table[:, :64].reshape(-1, 8, 8, 1), 16), table[:, 64])


def load_mnist(path: PathLike | None = None) -> Dataset:
    """Read MNIST (LeCun, Cortes and Burges): 60,000 and 10,000 digits of 28 x 28 x 1.

    Parameters
    ----------
    path : str, path or None
        The folder of the four IDX files, plain or gzipped, or the folder above ``mnist``.
        With None they are downloaded, once.

    Raises
    ------
    FileNotFoundError, ValueError, OSError
        If a file is missing; if it is truncated or of another kind; if a download fails.
    """
    return _load_idx_files(path, ("mnist", "MNIST/raw", "MNIST"))


def load_fashion_mnist(path: PathLike | None = None) -> Dataset:
    """Read Fashion-MNIST (Xiao, Rasul and Vollgraf): 60,000 and 10,000 images of 28 x 28 x 1.

    Parameters
    ----------
    path : str, path or None
        As for `load_mnist`, but the folder is named ``fashion-mnist``.
    """
    return _load_idx_files(path, ("fashion-mnist", "fashion_mnist", "fashion", "FashionMNIST/raw"))


def _load_idx_files(path: PathLike | None, folders: Sequence[str]) -> Dataset:
    files = locate(path, folders[0], lambda root: find_files(root, folders, _MNIST_FILES))
    return Dataset(*_idx_part(*files[:2]), *_idx_part(*files[2:]))


def _idx_part(image_file: Path, label_file: Path) -> tuple[np.ndarray, np.ndarray]:
    pixels, labels = _read_idx(image_file, 3), _read_idx(label_file, 1)
    rows, height, width = pixels.shape
    if (height, width) != (28, 28):
        raise ValueError(f"{image_file} holds images of {height} x {width}, not 28 x 28")
    if rows != len(labels):
        raise ValueError(
            f"{image_file} holds {rows:,} images, but {label_file} holds {len(labels):,} labels"
        )
    return _images(pixels[..., None], 255), _labels(label_file, labels, range(10))


def _read_idx(path: Path, ndim: int) -> np.ndarray:
    """The IDX format: four bytes for the type, a big-endian size for each axis, the entries."""
    content, start = unzipped(path), 4 + 4 * ndim
    if len(content) <= start:
        raise ValueError(f"{path} is empty or truncated: it has only {len(content)} bytes")
    if not content.startswith(bytes([0, 0, 8, ndim])):
        raise ValueError(f"{path} is not an IDX file of {ndim}-dimensional bytes")
    shape = np.frombuffer(content[4:start], ">u4").tolist()
    if (promised := math.prod(shape)) != (held := len(content) - start):
        raise ValueError(
            f"{path} is truncated or damaged: its header promises {promised:,} bytes, "
            f"and it holds {held:,}"
        )
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def load_cifar10(path: PathLike | None = None) -> Dataset:
    """Read CIFAR-10 (Krizhevsky, Nair and Hinton): 50,000 and 10,000 photos of 32 x 32 x 3.

    Parameters
    ----------
    path : str, path or None
        The binary version: the folder ``cifar-10-batches-bin``, the archive
        ``cifar-10-binary.tar.gz``, or the folder that holds either. With None the archive is
        downloaded, once.
    """
    files = locate(path, "cifar10", _find_cifar)
    if len(files) == 1:
        batches = _read_cifar_archive(*files)
    else:
        batches = {str(file): file.read_bytes() for file in files}
    # A batch has no header, so a cut between two records shows only beside the other batches.
    longest = max(map(len, batches.values()))
    for source, size in zip(batches, map(len, batches.values()), strict=True):
        if not size or size % _CIFAR_RECORD.itemsize or size <= longest - _CIFAR_RECORD.itemsize:
            raise ValueError(
                f"{source} is truncated or not a CIFAR-10 batch: it has {size:,} bytes, and every "
                f"batch must have the same number of records of {_CIFAR_RECORD.itemsize:,} bytes"
            )
    *train, test = batches
    return Dataset(*_cifar_part(batches, train), *_cifar_part(batches, [test]))


def _find_cifar(path: PathLike) -> list[Path]:
    """The six batches, or else one archive."""
    if (root := as_path(path)).is_file() and root.name not in _CIFAR_BATCHES:
        return [root]
    try:
        return find_files(root, _CIFAR_FOLDERS, [[name] for name in _CIFAR_BATCHES])
    except FileNotFoundError as error:
        for folder in "", *_CIFAR_FOLDERS:
            for name in _CIFAR_ARCHIVES:
                if (archive := root / folder / name).is_file():
                    return [archive]
        raise FileNotFoundError(f"{error}; {_CIFAR_ADVICE}") from None


def _read_cifar_archive(path: Path) -> dict[str, bytes]:
    """Each batch's bytes, under the name that messages give it. Nothing is written to disk."""
    # tarfile alone would stop short of gzip's checksum.
    content, found = io.BytesIO(unzipped(path)), {}
    with reading(path, "a tar archive"), tarfile.open(fileobj=content, mode="r:") as archive:
        for member in archive:
            if member.isfile() and (file := archive.extractfile(member)):
                found[PurePosixPath(member.name).name] = file.read()
    if absent := [name for name in _CIFAR_BATCHES if name not in found]:
        raise ValueError(f"{path} lacks {absent[0]}; {_CIFAR_ADVICE}")
    return {f"{name} in {path}": found[name] for name in _CIFAR_BATCHES}


def _cifar_part(batches: dict[str, bytes], sources: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Images and labels. Each batch is taken out of ``batches``, so that its memory is freed."""
    rows = len(batches[sources[0]]) // _CIFAR_RECORD.itemsize
    images, labels = np.empty((len(sources), rows, 32, 32, 3), np.float32), []
    for part, source in zip(images, sources, strict=True):
        records = np.frombuffer(batches.pop(source), _CIFAR_RECORD)
        labels.append(_labels(source, records["label"], range(10)))
        # Plane by plane: a transposed copy would have an inner loop of three entries.
        _images(np.stack(np.unstack(records["planes"], axis=1), axis=-1), 255, part)
    return images.reshape(-1, 32, 32, 3), np.concatenate(labels)


def load_silhouettes(path: PathLike | None = None, *, held_out: str = "test") -> Dataset:
    """Read Caltech-101 Silhouettes (Marlin, Swersky, Chen and de Freitas).

    There are 4,100 training images of 28 x 28 x 1 in 101 classes. The object is 1 and the
    background 0, the opposite of the file.

    Parameters
    ----------
    path : str, path or None
        The file ``caltech101_silhouettes_28_split1.mat``, its folder, or the folder above
        ``silhouettes``. With None it is downloaded, once.
    held_out : {"test", "validation"}
        The split that becomes ``x_test`` and ``y_test``: 2,307 or 2,264 images.
    """
    from scipy.io import loadmat  # slow to import

    prefixes = {"test": "test", "validation": "val"}
    prefix = prefixes[_checks.choice("held_out", held_out, prefixes)]
    [file] = locate(path, "silhouettes", _find_silhouettes)
    with file.open("rb") as stream, reading(file, "a MATLAB 5 file"):
        variables = loadmat(stream)
    return Dataset(*_matlab_part(file, variables, "train"), *_matlab_part(file, variables, prefix))


def _find_silhouettes(path: PathLike) -> list[Path]:
    if (root := as_path(path)).is_dir():
        return find_files(root, ("silhouettes", "caltech101_silhouettes"), [[_SILHOUETTES_FILE]])
    return [root]


def _matlab_part(file: Path, variables: dict[str, Any], part: str) -> tuple[np.ndarray, np.ndarray]:
    pixels, labels = (np.asarray(variables.get(f"{part}_{kind}")) for kind in ("data", "labels"))
    if not labels.size or (pixels.shape, labels.shape) != ((labels.size, 784), (labels.size, 1)):
        raise ValueError(
            f"{file} is not {_SILHOUETTES_FILE}: '{part}_data' and '{part}_labels' must have "
            f"shapes (rows, 784) and (rows, 1), not {pixels.shape} and {labels.shape}"
        )
    if not ((is_object := pixels == 0) | (pixels == 1)).all():
        raise ValueError(f"{file} has pixels other than 0 and 1 in '{part}_data'")
    # MATLAB lists an image column by column.
    upright = is_object.reshape(-1, 28, 28, 1).swapaxes(1, 2)
    return _images(upright, 1), _labels(file, labels[:, 0], range(1, 102))


def _images(pixels: np.ndarray, white: int, out: np.ndarray | None = None) -> np.ndarray:
    """Pixels from 0 to ``white``, with any strides, scaled in one pass and one allocation."""
    return np.divide(pixels, white, out=out, dtype=np.float32, order="C")


def _labels(source: object, labels: np.ndarray, classes: range) -> np.ndarray:
    """Class numbers from 0. ``source`` is named if a label is not among ``classes``."""
    if (strays := labels[~np.isin(labels, classes)]).size:
        raise ValueError(
            f"{source} holds the label {strays[0]}, "
            f"but this data set's labels run from {classes[0]} to {classes[-1]}"
        )
    return labels.astype(np.int64) - classes[0]
