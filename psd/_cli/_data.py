"""The data of a comparison: a known data set, or the user's file made ready for training."""

import argparse
import math
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .. import datasets
from .._extras import import_extra
from ..datasets import Dataset
from ..datasets._dataset import hold_out_fifth
from ..datasets._files import as_path
from . import _files
from ._csv import are_codes
from ._files import Contents, listed

_CHANNELS = (1, 2, 3, 4)
# For one text column. Its rarest words share one feature.
_MOST_CATEGORIES = 100


def _bars() -> Dataset:
    """8 x 8 images of random rows (class 0) or columns (class 1), with 3% of the pixels flipped."""
    generator, y = np.random.default_rng(0), np.arange(2000) % 2
    rows = np.broadcast_to(generator.random((len(y), 8, 1)) < 0.3, (len(y), 8, 8))
    x = np.where(y[:, None, None], rows.mT, rows) ^ (generator.random(rows.shape) < 0.03)
    return hold_out_fifth(x[..., None].astype(np.float32), y)


# The name in titles, and the loader.
DATA_SETS: dict[str, tuple[str, Callable[..., Dataset]]] = {
    "digits": ("the 8x8 digits", lambda folder: datasets.load_digits()),
    "bars": ("generated 8x8 bars", lambda folder: _bars()),
    "mnist": ("MNIST", datasets.load_mnist),
    "fashion-mnist": ("Fashion-MNIST", datasets.load_fashion_mnist),
    "cifar10": ("CIFAR-10", datasets.load_cifar10),
    "silhouettes": ("Caltech-101 Silhouettes", datasets.load_silhouettes),
}
WITHOUT_FILES = ("digits", "bars")


class Data(NamedTuple):
    """Rows in [0, 1], with class numbers (all 0 without labels) or standardised float targets."""

    name: str
    rows: Dataset
    note: str = ""  # how a file was read

    @property
    def is_regression(self) -> bool:
        """Whether the labels are quantities."""
        return self.rows.y_train.dtype.kind == "f"

    @property
    def outputs(self) -> int:
        """The width of a network's last layer."""
        _, y_train, _, y_test = self.rows
        return 1 if self.is_regression else int(max(y_train.max(), y_test.max())) + 1

    @property
    def has_labels(self) -> bool:
        """Whether a network can be trained."""
        return self.is_regression or self.outputs > 1


def suffix_of(file: str) -> str:
    """A file's suffix, in lower case."""
    return Path(file).suffix.lower()


def split(name: object, x: np.ndarray, y: np.ndarray) -> Dataset:
    """Hold out every fifth row of each class, which also suits a file that is sorted by class."""
    if not len((rows := hold_out_fifth(x, y)).y_test):
        raise ValueError(f"{name} has too few rows: every fifth of each class is held out")
    return rows


def load_data(arguments: argparse.Namespace) -> Data:
    """The data that the flags name. With ``--validation``, training rows replace the test rows."""
    if arguments.data not in DATA_SETS:
        return _load_file(as_path(arguments.data), arguments)
    name, load = DATA_SETS[arguments.data]
    rows = load(arguments.folder)
    return Data(name, split(name, *rows[:2]) if arguments.validation else rows)


def _load_file(path: Path, arguments: argparse.Namespace) -> Data:
    if (suffix := suffix_of(arguments.data)) in _files.TABLES:
        contents = _files.read_table(path, arguments)
    else:
        contents = (_files.read_npy if suffix == ".npy" else _files.read_npz)(path, arguments.label)
    contents = _labelled_rows(path, contents)
    x = _shaped(path, contents.x, arguments.image)
    y, kind = _targets(path, contents, arguments.task)
    shape = f"{x.shape[1]:,} features" if x.ndim == 2 else " x ".join(map(str, x.shape[1:]))
    notes = [f"Read {len(x):,} rows of {shape}, {kind}.", *contents.notes]
    if (is_test := contents.is_test) is None:
        rows = split(path, x, y)
    else:
        rows = Dataset(x[~is_test], y[~is_test], x[is_test], y[is_test])
    if arguments.validation:
        rows = split(path, *rows[:2])
    # From here on, everything is fitted to the training rows alone.
    if missing := np.isnan(x).sum():
        notes.append(f"Missing values, filled with their column's median: {missing:,}.")
    if missing or contents.categorical:
        if x.ndim > 2:
            raise ValueError(f"{path} holds images with missing pixels or text; correct them")
        rows = _encoded(rows, contents.categorical)
    if not 0 <= rows.x_train.min() <= rows.x_train.max() <= 1:
        notes.append(f"{'Each feature is' if x.ndim == 2 else 'Pixels are'} scaled to [0, 1].")
    notes.append(f"{len(rows.x_train):,} rows train and {len(rows.x_test):,} are held out.")
    name = _files.as_text(path.name)
    name = name if name.isprintable() else repr(name)
    note = textwrap.fill(" ".join(notes), 100, break_on_hyphens=False)
    return Data(name, _scaled(path, rows), note)


def _labelled_rows(path: Path, contents: Contents) -> Contents:
    """The contents without the rows whose label is missing."""
    x, y, notes, categorical, is_test = contents
    if y is None or (keep := y != "" if y.dtype.kind == "U" else ~np.isnan(y)).all():
        return contents
    is_test = None if is_test is None else is_test[keep]
    if not keep.any() or (is_test is not None and len(set(is_test)) < 2):
        raise ValueError(f"the labels of {path} are missing; choose others with --label")
    note = f"Rows left out for a missing label: {len(y) - keep.sum():,}."
    return Contents(x[keep], y[keep], [*notes, note], categorical, is_test)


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


def _targets(path: Path, contents: Contents, task: str | None) -> tuple[np.ndarray, str]:
    """Class numbers or float targets, and a phrase that says which."""
    if contents.y is None:
        if task:
            raise ValueError(f"--task needs labels, and {path} has none; give --label")
        return np.zeros(len(contents.x), np.int64), "with no labels (--label names them)"
    names, y = np.unique(contents.y, return_inverse=True)
    is_text, repeats = names.dtype.kind == "U", len(names) <= len(y) / 2
    shown = [n if is_text or n % 1 else int(n) for n in names.tolist()]
    if task == "regression" and is_text:
        raise ValueError(f"--task regression needs numbers, but the labels are {listed(shown)}")
    if task is None and not is_text:
        is_numbered = names[0] in (0, 1) and (np.diff(1.0 * names) == 1).all()
        task = "classification" if repeats and (is_numbered or are_codes(names)) else "regression"
    if len(names) < 2 or (task != "regression" and not repeats):
        raise ValueError(
            f"the labels of {path} are not classes: there are {len(names):,} different ones "
            f"({listed(shown)}) in {len(y):,} rows; choose others with --label, or --label none"
        )
    if task == "regression":
        return contents.y.astype(float), f"with a numeric target from {shown[0]:g} to {shown[-1]:g}"
    phrase = f"in {len(names):,} classes ({listed(shown)})"
    if lone := [name for name, count in zip(shown, np.bincount(y), strict=True) if count == 1]:
        phrase += f", with only one row of {listed(lone)}"
    return y.astype(np.int64), phrase


def _encoded(rows: Dataset, categorical: Sequence[int]) -> Dataset:
    """Categories become one-hot features. A missing number becomes a median and sets a flag."""
    compose, impute, preprocessing = (
        import_extra(f"sklearn.{module}", "a table with text or missing values")
        for module in ("compose", "impute", "preprocessing")
    )
    one_hot = preprocessing.OneHotEncoder(
        handle_unknown="infrequent_if_exist",
        min_frequency=2,
        max_categories=_MOST_CATEGORIES,
        sparse_output=False,
    )
    fill = impute.SimpleImputer(strategy="median", add_indicator=True, keep_empty_features=True)
    encoder = compose.make_column_transformer((one_hot, list(categorical)), remainder=fill)
    x_train = encoder.fit_transform(rows.x_train)
    return rows._replace(x_train=x_train, x_test=encoder.transform(rows.x_test))


def _scaled(path: Path, rows: Dataset) -> Dataset:
    """Features in [0, 1], each column alone or all pixels together; targets with variance 1."""
    x_train, y_train, x_test, y_test = rows
    axis = 0 if x_train.ndim == 2 else None
    low, high = x_train.min(axis).astype(float), x_train.max(axis).astype(float)
    if low.min() >= 0 and high.max() <= 1:
        low, high = 0.0, 1.0
    if max(np.max(np.abs([low, high])), np.abs(y_train).max()) > np.finfo(np.float32).max:
        raise ValueError(f"{path} holds numbers beyond 3e38; do they stand for missing values?")
    if y_train.dtype.kind == "f":
        if not (np.ptp(y_train) and np.ptp(y_test)):
            raise ValueError(f"the target of {path} must vary in its training and held-out rows")
        mean, deviation = y_train.mean(), y_train.std()
        y_train, y_test = (((y - mean) / deviation).astype(np.float32) for y in (y_train, y_test))
    return Dataset(_to_unit(x_train, low, high), y_train, _to_unit(x_test, low, high), y_test)


def _to_unit(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    # The subtraction is in float64, so that a large offset does not cost precision.
    with np.errstate(over="ignore"):
        unit = np.subtract(x, low, out=np.empty(x.shape, np.float32), dtype=np.float64)
        unit /= np.where(high > low, high - low, 1)
    return np.clip(unit, 0, 1, out=unit)
