"""What the readers of the different formats return, and what they ask of labels."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

LABEL_NAMES = ("label", "labels", "class", "target", "targets", "y")
NO_LABEL = "none"
# How programs and people write a value that is missing, in lower case.
GAPS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?"})
_MOST_LISTED = 6


class Contents(NamedTuple):
    """Finite rows, their labels if any, and in words how the file was understood."""

    x: np.ndarray
    y: np.ndarray | None
    notes: list[str]
    test_rows: int = 0  # so many at the end are the file's own test set


def listed(items: Iterable[object]) -> str:
    """The first few and the last. Strings are quoted, which also disarms control characters."""
    words = [repr(item) for item in items]
    if len(words) > _MOST_LISTED:
        words[_MOST_LISTED - 2 : -1] = ["..."]
    return ", ".join(words)


def checked_labels(labels: np.ndarray, place: Callable[[int], str]) -> np.ndarray:
    """Whole numbers or strings, none of them missing. ``place`` names a row for a message."""
    if labels.dtype.kind in "SU":
        if labels.dtype.kind == "S":
            labels = np.char.decode(labels, "utf-8", "backslashreplace")
        labels = np.char.strip(labels)
        faults, cause = np.isin(np.char.lower(labels), list(GAPS)), "stands for a missing label"
    elif labels.dtype.kind == "f":
        faults = ~np.isfinite(labels) | (labels != np.round(labels))
        cause = "is not a class: labels are whole numbers or names"
    else:
        return labels
    if faults.any():
        row = int(faults.argmax())
        raise ValueError(f"{place(row)}: {labels[row].item()!r} {cause}")
    return labels
