"""Caltech-101 Silhouettes, a MATLAB file of three splits."""

from pathlib import Path
from typing import Any

import numpy as np

from .. import _checks
from ._dataset import Dataset, as_images, as_labels
from ._files import PathLike, as_path, find_files, locate
from ._streams import parsing

_FILE = "caltech101_silhouettes_28_split1.mat"
_PREFIXES = {"test": "test", "validation": "val"}
_SIDE = 28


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

    Returns
    -------
    Dataset

    Raises
    ------
    FileNotFoundError, ValueError, OSError
        If the file is missing; if it is truncated or of another kind; if a download fails.
    """
    prefix = _PREFIXES[_checks.choice("held_out", held_out, _PREFIXES)]
    [file] = locate(path, "silhouettes", _find)
    variables = _read_matlab(file)
    return Dataset(*_part(file, variables, "train"), *_part(file, variables, prefix))


def _find(path: PathLike) -> list[Path]:
    if (root := as_path(path)).is_dir():
        return find_files(root, ("silhouettes", "caltech101_silhouettes"), [[_FILE]])
    return [root]


def _read_matlab(file: Path) -> dict[str, Any]:
    from scipy.io import loadmat  # slow to import

    with file.open("rb") as stream, parsing(file, "a MATLAB 5 file"):
        return loadmat(stream)


def _matrix(file: Path, variables: dict[str, Any], name: str, columns: int) -> np.ndarray:
    matrix = variables.get(name)
    if not isinstance(matrix, np.ndarray) or matrix.dtype.kind not in "buif":
        raise ValueError(f"{file} is not {_FILE}: it has no matrix {name!r}")
    if matrix.shape[1:] != (columns,) or not matrix.size:
        raise ValueError(f"{file} has {name!r} of shape {matrix.shape}, not (rows, {columns})")
    return matrix


def _part(file: Path, variables: dict[str, Any], prefix: str) -> tuple[np.ndarray, np.ndarray]:
    pixels = _matrix(file, variables, f"{prefix}_data", _SIDE**2)
    labels = _matrix(file, variables, f"{prefix}_labels", 1)[:, 0]
    if len(pixels) != len(labels):
        raise ValueError(f"{file} has {len(pixels):,} {prefix} images but {len(labels):,} labels")
    if not ((is_object := pixels == 0) | (pixels == 1)).all():
        raise ValueError(f"{file} has pixels other than 0 and 1 in '{prefix}_data'")
    # MATLAB lists an image column by column.
    upright = is_object.reshape(-1, _SIDE, _SIDE, 1).swapaxes(1, 2)
    return as_images(upright, 1), as_labels(file, labels, range(1, 102))
