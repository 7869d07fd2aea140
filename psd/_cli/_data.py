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
from ._csv import are_codes
from ._files import Contents, as_text, listed, read_npy, read_npz, read_table

_TABLES, _ARRAYS = (".csv", ".tsv"), {".npy": read_npy, ".npz": read_npz}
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


def refuse_flags(flags: argparse.Namespace, are_idle: bool, names: list[str], use: str) -> None:
    """A flag that would have no effect is an error."""
    for name in names:
        if are_idle and getattr(flags, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} is for {use}")


def split(name: object, x: np.ndarray, y: np.ndarray) -> Dataset:
    """Hold out every fifth row of each class, which also suits a file that is sorted by class."""
    if not len((rows := hold_out_fifth(x, y)).y_test):
        raise ValueError(f"{name} has too few rows: every fifth of each class is held out")
    return rows


def load_data(flags: argparse.Namespace) -> Data:
    """The data that the flags name. With ``--validation``, training rows replace the test rows."""
    suffix, is_known = Path(flags.data).suffix.lower(), flags.data in DATA_SETS
    if not is_known and suffix not in (*_ARRAYS, *_TABLES):
        files = "a .npy, .npz, .csv or .tsv file"
        raise ValueError(f"{flags.data!r} is neither one of {', '.join(DATA_SETS)} nor {files}")
    has_no_folder = not is_known or flags.data in ("digits", "bars")
    refuse_flags(flags, has_no_folder, ["folder"], "a download, which --data must name")
    refuse_flags(flags, is_known, ["label", "task", "image"], "your own file, given as --data")
    refuse_flags(flags, suffix not in _TABLES, ["ignore", "header", "decimal"], "a table")
    if flags.image and len(flags.image) not in (2, 3):
        raise ValueError("--image takes a height, a width and perhaps a number of channels")
    if is_known:
        name, load = DATA_SETS[flags.data]
        rows = load(flags.folder)
        return Data(name, split(name, *rows[:2]) if flags.validation else rows)
    path = as_path(flags.data)
    contents = read_table(path, flags) if suffix in _TABLES else _ARRAYS[suffix](path, flags.label)
    return _prepared(path, _usable_rows(path, contents), flags)


def _usable_rows(path: Path, contents: Contents) -> Contents:
    """The contents without the rows whose label is missing."""
    x, y, notes, categorical, test_rows = contents
    for array in (a for a in (x, y) if a is not None and a.dtype.kind == "f"):
        if (places := np.argwhere(np.abs(array) > np.finfo(np.float32).max)).size:
            raise ValueError(
                f"{path} holds an infinity in row {places[0, 0]}, or a number beyond 3e38; "
                "write NaN for a missing value"
            )
    if y is None or (keep := y != "" if y.dtype.kind == "U" else ~np.isnan(y)).all():
        return contents
    is_train, is_test = np.split(keep, [len(x) - test_rows])
    if not is_train.any() or (test_rows and not is_test.any()):
        raise ValueError(f"the labels of {path} are missing; choose others with --label")
    note = f"Rows left out for a missing label: {len(y) - keep.sum():,}."
    return Contents(x[keep], y[keep], [*notes, note], categorical, is_test.sum())


def _prepared(path: Path, contents: Contents, flags: argparse.Namespace) -> Data:
    x, (y, kind) = _shaped(path, contents.x, flags.image), _targets(path, contents, flags.task)
    shape = f"{x.shape[1]:,} features" if x.ndim == 2 else " x ".join(map(str, x.shape[1:]))
    notes, n = [f"Read {len(x):,} rows of {shape}, {kind}.", *contents.notes], contents.test_rows
    rows = Dataset(x[:-n], y[:-n], x[-n:], y[-n:]) if n else split(path, x, y)
    if flags.validation:
        rows = split(path, *rows[:2])
    # From here on, everything is fitted to the training rows alone.
    if missing := np.isnan(x).sum():
        notes.append(f"Missing values, filled with their column's median: {missing:,}.")
    if missing or contents.categorical:
        if x.ndim > 2:
            raise ValueError(f"{path} holds images with missing pixels or text; correct them")
        rows = _encoded(rows, contents.categorical)
    x_train, y_train, x_test, y_test = rows
    axis = 0 if x.ndim == 2 else None
    low, high = x_train.min(axis).astype(float), x_train.max(axis).astype(float)
    if low.min() >= 0 and high.max() <= 1:
        low, high = 0.0, 1.0
    else:
        notes.append(f"{'Each feature is' if x.ndim == 2 else 'Pixels are'} scaled to [0, 1].")
    if y.dtype.kind == "f":
        if not (np.ptp(y_train) and np.ptp(y_test)):
            raise ValueError(f"the target of {path} must vary in its training and held-out rows")
        mean, deviation = y_train.mean(), y_train.std()
        y_train, y_test = (((y - mean) / deviation).astype(np.float32) for y in (y_train, y_test))
    rows = Dataset(_to_unit(x_train, low, high), y_train, _to_unit(x_test, low, high), y_test)
    notes.append(f"{len(x_train):,} rows train and {len(x_test):,} are held out.")
    name, note = as_text(path.name), textwrap.fill(" ".join(notes), 100, break_on_hyphens=False)
    return Data(name if name.isprintable() else repr(name), rows, note)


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


def _to_unit(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    # The subtraction is in float64, so that a large offset does not cost precision.
    with np.errstate(over="ignore"):
        unit = np.subtract(x, low, out=np.empty(x.shape, np.float32), dtype=np.float64)
        unit /= np.where(high > low, high - low, 1)
    return np.clip(unit, 0, 1, out=unit)
