"""Finding the features and the labels in a user's table or NumPy file."""

import argparse
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..datasets._files import as_path, reading
from ._csv import Column, read_columns

_NO_LABEL = "none"
_LABEL_NAMES = ("label", "labels", "class", "target", "targets", "y")
_ROW_NAMES = ("x", "data", "features", "images", "inputs", "arr_0")
_ID_NAME = re.compile(r"(?i:index|rownames|(.*[_ .])?id)|.*[a-z]I[dD]")
_MOST_LISTED = 6


class Contents(NamedTuple):
    """What a file holds. A missing number is NaN, and a missing name is an empty string."""

    x: np.ndarray
    y: np.ndarray | None
    notes: list[str]  # how the file was understood
    categorical: Sequence[int] = ()  # the columns of x whose numbers stand for words
    test_rows: int = 0  # the last rows, if the file has a test set


def listed(items: Iterable[object]) -> str:
    """The first few and the last. Strings are quoted, so that control characters are escaped."""
    words = [repr(item) for item in items]
    if len(words) > _MOST_LISTED:
        words[_MOST_LISTED - 2 : -1] = ["..."]
    return ", ".join(words)


def as_text(word: str) -> str:
    """A word from the command line, decoded as files are, whatever the locale."""
    return word.encode(errors="surrogateescape").decode(errors="backslashreplace")


def read_table(path: Path, flags: argparse.Namespace) -> Contents:
    """A table's features and labels."""
    columns, label = read_columns(path, flags.header, flags.decimal), flags.label
    ignored = [_named("--ignore", word, columns) for word in flags.ignore or ()]
    wanted = [column for column in columns if column not in ignored]
    if label is None:
        labels = _find_labels(path, wanted)
    else:
        labels = None if label == _NO_LABEL else _named("--label", label, columns)
    features = [column for column in wanted if column is not labels and _is_feature(column)]
    if not features:
        raise ValueError(f"{path} has no columns left to learn from")
    notes = [f"Columns: {listed(features)}{f'; labels in {labels}' if labels else ''}."]
    if texts := [column for column in features if column.is_text]:
        notes.append(f"Text columns, one-hot encoded: {listed(texts)}.")
    if left_out := [c for c in columns if c is not labels and c not in features]:
        notes.append(f"Columns left out: {listed(left_out)}.")
    if columns[0].name is None:
        notes.append("The first row is read as data; if it holds names, say --header yes.")
    x = [np.unique(c.values, return_inverse=True)[1] if c.is_text else c.values for c in features]
    categorical = [features.index(column) for column in texts]
    return Contents(np.stack(x, axis=1), labels.values if labels else None, notes, categorical)


def _named(flag: str, word: str, columns: list[Column]) -> Column:
    """The column of this name, or else of this number: from 1, or from -1 for the last."""
    word = as_text(word)
    found = (
        [c for c in columns if c.name == word]
        or [c for c in columns if c.name and c.name.casefold() == word.casefold()]
        or [c for c in columns if word in (str(c.number), str(c.number - columns[-1].number - 1))]
    )
    if not found:
        raise ValueError(f"{flag} {word!r} is not among the columns: {listed(columns)}")
    if len(found) > 1:
        raise ValueError(f"{flag} {word!r} is the name of {len(found)} columns; give a number")
    return found[0]


def _is_feature(column: Column) -> bool:
    """Not an empty column, nor an index, which gives away the labels of a file sorted by class."""
    name, values = column.name or "", column.values
    if (column.number == 1 and column.name == "") or name.startswith("Unnamed: "):
        return False
    if column.is_text:
        return 1 < len(np.unique(values)) < len(values)
    is_id = _ID_NAME.fullmatch(name) and column.cells.is_unique and (values % 1 == 0).all()
    counts_rows = values[0] in (0, 1) and (np.diff(1.0 * values) == 1).all()
    return not (is_id or counts_rows or np.isnan(values).all())


def _find_labels(path: Path, columns: list[Column]) -> Column | None:
    """The column with a name such as "label", or else the only column of repeated words."""
    names = [(column.name or "").lower() for column in columns]
    # Beside x, y may be a coordinate.
    usual = set(_LABEL_NAMES) - ({"y"} if "x" in names else set())
    found = [column for column, name in zip(columns, names, strict=True) if name in usual] or [
        c for c in columns if c.is_text and 1 < len(np.unique(c.values)) <= len(c.values) / 2
    ]
    if len(found) > 1:
        raise ValueError(
            f"in {path}, the labels could be in column {listed(found)}; "
            f"say --label COLUMN, or --label {_NO_LABEL}"
        )
    return found[0] if found else None


def read_npy(path: Path, label: str | None) -> Contents:
    """One array of rows. ``label`` is a second ``.npy`` file."""
    x = _checked_rows(path, _array_in(path))
    if label is None or label == _NO_LABEL:
        return Contents(x, None, [])
    if not label.lower().endswith(".npy"):
        raise ValueError(f"beside a .npy file, --label is a .npy file of labels, not {label!r}")
    return Contents(x, _checked_labels(label, _array_in(as_path(label)), len(x)), [])


def _array_in(path: Path) -> np.ndarray:
    # Here and for .npz files, numpy.load would call any file of another kind a pickle.
    with path.open("rb") as file, reading(path, "a .npy file"):
        return np.lib.format.read_array(file)


def read_npz(path: Path, label: str | None) -> Contents:
    """Arrays that are known by their names, with a test set if the file has one."""

    def member(name: str) -> tuple[str, np.ndarray]:
        with reading(source := f"{name!r} in {path}", "an array"):
            return source, np.asarray(archive[name])

    with path.open("rb") as file:
        with reading(path, "a .npz file"):
            archive = np.lib.npyio.NpzFile(file)
        x_names, y_names = _npz_names(path, archive.files, label and as_text(label))
        xs = [_checked_rows(*member(name)) for name in x_names]
        ys = [_checked_labels(*member(name), len(x)) for name, x in zip(y_names, xs, strict=False)]
    notes = [f"Arrays: {listed(x_names + y_names)}."]
    if unused := [name for name in archive.files if name not in x_names + y_names]:
        notes.append(f"Left out: {listed(unused)}.")
    x, y = _joined(path, xs), _joined(path, ys) if ys else None
    return Contents(x, y, notes, test_rows=len(x) - len(xs[0]))


def _npz_names(path: Path, names: list[str], label: str | None) -> tuple[list[str], list[str]]:
    """Those of the rows and of the labels: for training, and then for the test set, if any."""
    if label not in (None, _NO_LABEL, *names):
        raise ValueError(f"--label {label!r} is not among the arrays of {path}: {listed(names)}")
    stems = {name: name.lower().removesuffix("_train").removeprefix("train_") for name in names}
    ys = [n for n in names if (n == label if label else stems[n] in (*_LABEL_NAMES, "arr_1"))]
    others = [name for name in names if name not in ys]
    xs = others if len(others) == 1 else [n for n in others if stems[n] in _ROW_NAMES]
    if len(xs) != 1 or len(ys) > 1:
        raise ValueError(
            f"{path} holds {listed(names) or 'no arrays'}, and it is not clear which are the rows "
            "and the labels; name them x and y, or x_train, y_train, x_test and y_test"
        )
    for found in filter(None, (xs, ys)):
        own = found[0].lower()
        wanted = own.replace("train", "test") if "train" in own else f"{own}_test"
        found += [name for name in names if name.lower() == wanted][:1]
    if 0 < len(ys) < len(xs):
        raise ValueError(f"{path} has {xs[1]!r}, but no labels for it")
    return xs, ys[: len(xs)]


def _joined(path: Path, parts: list[np.ndarray]) -> np.ndarray:
    train, test = parts[0], parts[-1]
    if train.shape[1:] != test.shape[1:] or (train.dtype.kind == "U") != (test.dtype.kind == "U"):
        raise ValueError(
            f"{path} has a training array of {train.dtype} and shape {train.shape}, "
            f"but a test array of {test.dtype} and shape {test.shape}"
        )
    return np.concatenate(parts) if len(parts) > 1 else train


def _checked_rows(source: object, x: np.ndarray) -> np.ndarray:
    if x.dtype.kind not in "buif":
        raise ValueError(f"{source} holds {x.dtype}, not real numbers")
    if not 2 <= x.ndim <= 4 or not x.size:
        raise ValueError(f"{source} has shape {x.shape}, not (rows, features) or (rows, H, W[, C])")
    return x


def _checked_labels(source: object, y: np.ndarray, rows: int) -> np.ndarray:
    """One number or one string for each row."""
    if y.dtype.kind not in "buifSU":
        raise ValueError(f"{source} holds {y.dtype}, not real numbers or strings")
    if y.shape[:1] != (rows,):
        raise ValueError(f"{source} has shape {y.shape}, but there are {rows:,} rows to label")
    if y.size != rows:
        is_binary = y.ndim == 2 and y.dtype.kind in "buif" and np.isin(y, (0, 1)).all()
        if not is_binary or (y.sum(axis=1) != 1).any():
            raise ValueError(f"{source} has shape {y.shape}: not one label a row, nor one-hot rows")
        return y.argmax(axis=1)
    y = np.char.decode(y, "utf-8", "backslashreplace") if y.dtype.kind == "S" else y
    return (np.char.strip(y) if y.dtype.kind == "U" else y).reshape(rows)
