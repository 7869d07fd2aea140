"""Rows and labels from NumPy's files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...datasets._files import as_path
from ...datasets._npy import npz_names, read_npy, read_npz
from ._contents import LABEL_NAMES, NO_LABEL, Contents, checked_labels, listed

_ROW_NAMES = ("x", "data", "features", "images", "inputs", "arr_0")
_LABEL_NAMES = (*LABEL_NAMES, "arr_1")


def from_npy(path: Path, label: str | None) -> Contents:
    """One array of rows. ``label`` is a second ``.npy`` file."""
    x = _checked_rows(str(path), read_npy(path))
    if label is None or label == NO_LABEL:
        return Contents(x, None, [])
    if not label.lower().endswith(".npy"):
        raise ValueError(f"beside a .npy file, --label is a .npy file of labels, not {label!r}")
    return Contents(x, _labels(label, read_npy(as_path(label)), len(x)), [])


def from_npz(path: Path, label: str | None) -> Contents:
    """Arrays that are known by their names, with a test set if the file has one."""
    names = npz_names(path)
    x_name, y_name = _choose(path, names, label)
    x, y = _read_part(path, x_name, y_name)
    used, test_rows = [x_name, y_name], 0
    if x_test_name := _test_twin(x_name, names):
        used += [x_test_name, y_test_name := y_name and _test_twin(y_name, names)]
        if y_name and not y_test_name:
            raise ValueError(f"{path} has {x_test_name!r}, but no labels for it")
        x_test, y_test = _read_part(path, x_test_name, y_test_name)
        x, test_rows = _joined(path, x, x_test), len(x_test)
        y = None if y is None or y_test is None else _joined(path, y, y_test)
    notes = [f"Arrays: {listed(filter(None, used))}."]
    if unused := [name for name in names if name not in used]:
        notes.append(f"Left out: {listed(unused)}.")
    return Contents(x, y, notes, test_rows)


def _choose(path: Path, names: list[str], label: str | None) -> tuple[str, str | None]:
    """The names of the rows and of their labels."""
    if label not in (None, NO_LABEL, *names):
        raise ValueError(f"--label {label!r} is not among the arrays of {path}: {listed(names)}")
    y_names = [label] if label else _matches(names, _LABEL_NAMES)
    others = [name for name in names if name not in y_names]
    x_names = others if len(others) == 1 else _matches(others, _ROW_NAMES)
    if len(x_names) != 1 or len(y_names) > 1:
        raise ValueError(
            f"{path} holds {listed(names) or 'no arrays'}, and it is not clear which are the rows "
            "and the labels; name them x and y, or x_train, y_train, x_test and y_test"
        )
    return x_names[0], None if y_names in ([], [NO_LABEL]) else y_names[0]


def _matches(names: Sequence[str], stems: Sequence[str]) -> list[str]:
    return [n for n in names if n.lower().removesuffix("_train").removeprefix("train_") in stems]


def _test_twin(name: str, names: Sequence[str]) -> str | None:
    twin = name.lower().replace("train", "test") if "train" in name.lower() else f"{name}_test"
    return next((other for other in names if other.lower() == twin.lower()), None)


def _read_part(path: Path, x_name: str, y_name: str | None) -> tuple[np.ndarray, np.ndarray | None]:
    x = _checked_rows(f"{x_name!r} in {path}", read_npz(path, x_name))
    if y_name is None:
        return x, None
    return x, _labels(f"{y_name!r} in {path}", read_npz(path, y_name), len(x))


def _joined(path: Path, train: np.ndarray, test: np.ndarray) -> np.ndarray:
    if train.shape[1:] != test.shape[1:] or (train.dtype.kind == "U") != (test.dtype.kind == "U"):
        raise ValueError(
            f"{path} has a training array of {train.dtype} and shape {train.shape}, "
            f"but a test array of {test.dtype} and shape {test.shape}"
        )
    return np.concatenate([train, test])


def _checked_rows(source: str, x: np.ndarray) -> np.ndarray:
    if x.dtype.kind in "SU":
        raise ValueError(f"{source} holds strings, not numbers")
    if not 2 <= x.ndim <= 4:
        raise ValueError(f"{source} has shape {x.shape}, not (rows, features) or (rows, H, W[, C])")
    if not np.isfinite([x.min(), x.max()]).all():
        place = np.unravel_index(np.isfinite(x).argmin(), x.shape)
        raise ValueError(f"{source} holds {x[place]} in row {place[0]}; fill or drop such rows")
    return x


def _labels(source: str, y: np.ndarray, rows: int) -> np.ndarray:
    if y.shape[:1] != (rows,):
        raise ValueError(f"{source} has shape {y.shape}, but there are {rows:,} rows to label")
    if y.ndim == 2 and y.shape[1] > 1 and _is_one_hot(y):
        return y.argmax(axis=1)
    if y.size != rows:
        raise ValueError(f"{source} has shape {y.shape}: not one label a row, nor one-hot rows")
    return checked_labels(y.reshape(rows), lambda row: f"{source}, row {row}")


def _is_one_hot(y: np.ndarray) -> bool:
    is_binary = y.dtype.kind not in "SU" and np.isin(y, (0, 1)).all()
    return bool(is_binary and (y.sum(axis=1) == 1).all())
