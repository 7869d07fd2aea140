"""Which of a table's columns are features, which holds the labels, and which only number rows."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ._contents import LABEL_NAMES, NO_LABEL, Contents, checked_labels, listed
from ._csv import Column

_INDEX_NAME = re.compile(r"(?i:unnamed: [\d.]+|index|(.*[_ .])?id)|.*[a-z]I[dD]")
_SUMMARY_NAMES = ("total", "totals", "sum", "mean", "average")
_MOST_GUESSED_CLASSES = 100


def from_columns(
    path: Path, columns: list[Column], label: str | None, ignore: Sequence[str]
) -> Contents:
    """The features and labels. Every choice that the user did not make is in the notes."""
    left_out = [_named("--ignore", word, columns) for word in ignore]
    labels = None if label in (None, NO_LABEL) else _named("--label", label, columns)
    left_out += [c for c in columns if c is not labels and c not in left_out and _is_index(c)]
    features = [column for column in columns if column is not labels and column not in left_out]
    if label is None and (labels := _find_labels(path, features)):
        features.remove(labels)
    if not features:
        raise ValueError(f"{path} has no columns left to learn from")
    x = np.stack([column.checked_values() for column in features], axis=1)
    _require_no_summary(columns[0], x)
    notes = [f"Columns: {_titles(features)}{f'; labels in {labels.title!r}' if labels else ''}."]
    if left_out:
        notes.append(f"Columns left out: {_titles(left_out)}.")
    if columns[0].name is None:
        notes.append("The first row is data, not names.")
    return Contents(x, _labels(labels) if labels else None, notes)


def _titles(columns: Sequence[Column]) -> str:
    return listed(column.title for column in columns)


def _named(flag: str, word: str | None, columns: list[Column]) -> Column:
    """The column of this name, or else of this number: from 1, or from -1 for the last."""
    found = (
        [c for c in columns if c.name == word]
        or [c for c in columns if c.name and c.name.casefold() == str(word).casefold()]
        or [c for c in columns if word in (str(c.number), str(c.number - columns[-1].number - 1))]
    )
    if not found:
        raise ValueError(f"{flag} {word!r} is not among the columns: {_titles(columns)}")
    if len(found) > 1:
        raise ValueError(f"{flag} {word!r} is the name of {len(found)} columns; give a number")
    return found[0]


def _is_index(column: Column) -> bool:
    """As a feature, an index would give away the labels of a file that is sorted by class."""
    if column.number == 1 and column.name == "":
        return True
    if column.name and _INDEX_NAME.fullmatch(column.name):
        return column.name.lower().startswith("unnamed") or _names_rows(column)
    values = column.values
    return len(values) > 2 and values[0] in (0, 1) and bool((np.diff(1.0 * values) == 1).all())


def _names_rows(column: Column) -> bool:
    return column.cells.is_unique and (column.cells.dtype.kind != "f" or _is_whole(column))


def _find_labels(path: Path, columns: list[Column]) -> Column | None:
    found = [c for c in columns if (c.name or "").lower() in LABEL_NAMES]
    # Beside x, y may be a coordinate.
    if any((c.name or "").lower() == "x" for c in columns):
        found = [c for c in found if (c.name or "").lower() != "y"]
    found = found or [c for c in columns if c.is_text and 2 * c.cells.nunique() <= len(c.cells)]
    if len(found) == 1:
        return found[0]
    if doubtful := found or _odd_ends(columns):
        raise ValueError(
            f"in {path}, the labels could be in column {_titles(doubtful)}; "
            f"say --label COLUMN, or --label {NO_LABEL}"
        )
    return None


def _odd_ends(columns: list[Column]) -> list[Column]:
    """The first and the last column, where they hold a few whole numbers and others do not."""
    if len(columns) < 2:
        return []
    ends = [(columns[0], columns[1:]), (columns[-1], columns[:-1])]
    return [end for end, others in ends if _could_be_classes(end) and not _is_alike(end, others)]


def _could_be_classes(column: Column) -> bool:
    most = min(_MOST_GUESSED_CLASSES, len(column.values) / 2)
    return 1 < len(np.unique(column.values)) <= most and _is_whole(column)


def _is_whole(column: Column) -> bool:
    return bool((column.values == np.round(column.values)).all())


def _is_alike(column: Column, others: list[Column]) -> bool:
    """Whether it is one more pixel: whole numbers like the others, up to the same white."""
    white = max(other.values.max() for other in others)
    return column.values.max() == white and all(map(_is_whole, others))


def _labels(column: Column) -> np.ndarray:
    if not np.isnan(column.values).any():
        return checked_labels(column.values, column.place)
    words, places = np.unique(column.texts, return_inverse=True)
    names = np.array([" ".join(unicodedata.normalize("NFKC", word).split()) for word in words])
    labels = checked_labels(names[places], column.place)
    _require_one_spelling(column, labels)
    return labels


def _require_one_spelling(column: Column, labels: np.ndarray) -> None:
    """A second spelling would pass for one more class."""
    names, rows = np.unique(labels, return_index=True)
    seen: dict[str, str] = {}
    for name, row in zip(names.tolist(), rows, strict=True):
        # Single letters may well be classes in both cases.
        if len(name) > 1 and (other := seen.setdefault(name.casefold().rstrip("."), name)) != name:
            raise ValueError(f"{column.place(row)}: {name!r} is also spelled {other!r}; use one")


def _require_no_summary(first: Column, x: np.ndarray) -> None:
    """Refuse a last line of totals, known by its first cell or by its sums."""
    is_named = first.texts[-1].lower().rstrip(":") in _SUMMARY_NAMES
    with np.errstate(over="ignore"):
        is_sum = len(x) > 5 and np.allclose(x[:-1].sum(axis=0), x[-1], rtol=1e-4, atol=0)
    if (is_named and first.texts[-1] not in first.texts[:-1]) or (is_sum and x[-1].any()):
        raise ValueError(f"{first.place(-1)}: this line looks like totals, not data; delete it")
