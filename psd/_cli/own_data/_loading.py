"""From a file's contents to training and held-out rows in [0, 1]."""

import argparse
import math
import textwrap
from pathlib import Path

import numpy as np

from ...datasets import Dataset
from ...datasets._dataset import every_fifth, hold_out
from ...datasets._files import as_path
from ._arrays import from_npy, from_npz
from ._columns import from_columns
from ._contents import Contents, listed
from ._csv import read_columns

TABLES = (".csv", ".tsv")
SUFFIXES = (".npy", ".npz", *TABLES)
_CHANNELS = (1, 2, 3, 4)


def suffix_of(file: str) -> str:
    """In lower case."""
    return Path(file).suffix.lower()


def load(arguments: argparse.Namespace) -> tuple[Dataset, str]:
    """The file ``--data``, and in words how it was read. Without labels, every row is class 0."""
    path = as_path(arguments.data)
    contents = _read(path, arguments)
    x, (y, classes) = _shaped(path, contents.x, arguments.image), _classes(path, contents)
    if contents.test_rows:
        data = hold_out(x, y, np.arange(len(x)) >= len(x) - contents.test_rows)
    else:
        data = _split(path, x, y)
    if arguments.validation:
        data = _split(path, data.x_train, data.y_train)
    data, scaling = _scaled(path, data)
    rows = f"{x.shape[1]:,} features" if x.ndim == 2 else " x ".join(map(str, x.shape[1:]))
    notes = [f"Read {len(x):,} rows of {rows}, {classes}.", *contents.notes, scaling]
    notes.append(f"{len(data.x_train):,} rows train and {len(data.x_test):,} are held out.")
    return data, textwrap.fill(" ".join(filter(None, notes)), 100)


def _read(path: Path, arguments: argparse.Namespace) -> Contents:
    if (suffix := suffix_of(arguments.data)) in TABLES:
        columns = read_columns(path, arguments.header, arguments.decimal)
        return from_columns(path, columns, arguments.label, arguments.ignore or ())
    return (from_npy if suffix == ".npy" else from_npz)(path, arguments.label)


def _shaped(path: Path, x: np.ndarray, image: list[int] | None) -> np.ndarray:
    """Flat rows, or images of shape (N, H, W, C)."""
    if image:
        if x.ndim != 2 or math.prod(image) != x.shape[1]:
            raise ValueError(
                f"--image is for flat rows of {math.prod(image):,} features, "
                f"but those of {path} have shape {x.shape[1:]}"
            )
        return x.reshape(len(x), *image[:2], -1)
    if x.ndim == 4 and x.shape[1] in _CHANNELS and x.shape[3] not in _CHANNELS:
        return np.moveaxis(x, 1, -1)  # from PyTorch's order
    return x[..., None] if x.ndim == 3 else x


def _classes(path: Path, contents: Contents) -> tuple[np.ndarray, str]:
    if contents.y is None:
        return np.zeros(len(contents.x), np.int64), "with no labels"
    names, y = np.unique(contents.y, return_inverse=True)
    shown = listed(int(name) if isinstance(name, float) else name for name in names.tolist())
    if not 1 < len(names) <= len(y) / 2:
        raise ValueError(
            f"the labels of {path} are not classes: there are {len(names):,} different ones "
            f"({shown}) in {len(y):,} rows; choose others with --label, or --label none"
        )
    note = f"in {len(names):,} classes ({shown})"
    if (lone := names[np.bincount(y) == 1]).size:
        note += f", with only one row of {listed(lone.tolist())}"
    return y.astype(np.int64), note


def _split(path: Path, x: np.ndarray, y: np.ndarray) -> Dataset:
    if not (mask := every_fifth(y)).any():
        raise ValueError(f"{path} has too few rows: every fifth of each class is held out")
    return hold_out(x, y, mask)


def _scaled(path: Path, data: Dataset) -> tuple[Dataset, str]:
    """In [0, 1] by the range of the training rows: a table's columns each alone, images as one."""
    is_table = data.x_train.ndim == 2
    low, high = (
        f(data.x_train, axis=0 if is_table else None).astype(float) for f in (np.min, np.max)
    )
    note = f"{'Each feature is' if is_table else 'Pixels are'} scaled to run from 0 to 1."
    if np.min(low) >= 0 and np.max(high) <= 1:
        low, high, note = np.zeros(()), np.ones(()), ""
    if np.max(np.abs([low, high])) > np.finfo(np.float32).max:
        raise ValueError(f"{path} holds numbers beyond 3e38; do they stand for missing values?")
    train, test = (_to_unit(x, low, high) for x in (data.x_train, data.x_test))
    return data._replace(x_train=train, x_test=test), note


def _to_unit(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    # Subtracted in double precision, a buffer at a time: a large offset must not eat the digits.
    with np.errstate(over="ignore"):
        unit = np.subtract(x, low, out=np.empty(x.shape, np.float32), dtype=np.float64)
        unit /= np.where(high > low, high - low, 1)
    return np.clip(unit, 0, 1, out=unit)
