"""How a table is written: its delimiter, its decimal sign, and where its names and rows start.

All of it is judged from the first lines, so that pandas can then read the rows in one fast call.
"""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ._contents import GAPS, listed

# On a tie the earlier wins: commas and spaces also occur inside numbers and names.
_DELIMITERS = "\t;|, "
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
# So many numbers are rarely in order by chance.
_FEWEST_IN_ORDER = 6
TRUTHS = {"false": 0.0, "true": 1.0}


class Layout(NamedTuple):
    """The way that one file is written."""

    delimiter: str
    decimal: str
    names: list[str] | None
    skipped: int  # lines above the first row of data


class _Row(NamedTuple):
    above: int  # lines
    cells: list[str]


def layout_of(path: Path, lines: list[str], header: str | None, decimal: str | None) -> Layout:
    """``header`` and ``decimal`` are the user's answers, asked for where the lines allow two."""
    if any("\0" in line for line in lines):
        raise ValueError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'")
    delimiter = max(_DELIMITERS, key=lambda each: _evenness(_rows(lines, each)))
    rows = _rows(lines, delimiter)
    if len(rows) > 1 and not _evenness(rows):
        raise ValueError(f"{path} has only one column; separate columns by commas or semicolons")
    while rows and _is_title(rows[0].cells):
        del rows[0]
    if len(rows) < 2:
        raise ValueError(f"{path} holds no table: it has fewer than two rows")
    first, *rest = (row.cells for row in rows)
    has_names = header == "yes" if header else _has_names(path, first, rest)
    decimal = decimal or _decimal_sign(path, delimiter, rest if has_names else [first, *rest])
    return Layout(delimiter, decimal, first if has_names else None, rows[has_names].above)


def _rows(lines: list[str], delimiter: str) -> list[_Row]:
    reader, rows, above = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), [], 0
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                rows.append(_Row(above, cells))
            above = reader.line_num
    except csv.Error:
        return []  # A whole line as one field is too long: this is not the delimiter.
    return rows


def _evenness(rows: Sequence[_Row]) -> float:
    """The share of rows that have the usual number of cells, or 0 if that number is one."""
    [(width, count)] = Counter(len(row.cells) for row in rows).most_common(1) or [(1, 0)]
    return round(count / len(rows), 1) if width > 1 else 0


def _is_title(cells: list[str]) -> bool:
    return not any(cells[1:]) and not _is_value(cells[0])


def _is_value(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) or cell.lower() in TRUTHS


def _number(cell: str) -> float:
    return float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else np.nan


def _has_names(path: Path, first: list[str], rest: list[list[str]]) -> bool:
    """Whether the first row is names. Only the columns of numbers below it can tell."""
    columns = [[row[i] for row in rest if i < len(row)] for i in range(len(first))]
    telling = [
        (top, column)
        for top, column in zip(first, columns, strict=True)
        if top.lower() not in GAPS and 2 * sum(map(_is_value, column)) > len(column)
    ]
    numbered = [(top, column) for top, column in telling if _is_value(top)]
    words = len(telling) - len(numbered)
    tops = np.array([_number(top) for top, _ in numbered])
    # pandas names the columns of an array 0, 1, 2 and so on.
    counts = len(tops) > 1 and np.array_equal(tops, np.arange(len(tops)))
    if words >= len(numbered) or (counts and (words or len(tops) > 3)):
        return True
    if not (words or counts or _is_scale(tops, [column for _, column in numbered])):
        return False
    raise ValueError(
        f"the first row of {path} ({listed(first)}) could be names or data; "
        "say --header yes or --header no"
    )


def _is_scale(tops: np.ndarray, columns: list[list[str]]) -> bool:
    """Whether numbers look like years or wavelengths: in order, and unlike those below them."""
    if len(tops) < 2 or not _is_ordered(tops):
        return False
    below = [[_number(cell) for cell in column if _NUMBER.fullmatch(cell)] for column in columns]
    inside = sum(min(c) <= top <= max(c) for top, c in zip(tops, below, strict=True) if c)
    # Wavelengths may well lie in the range of the counts, and then only their order tells.
    is_even = len(tops) > 2 and np.allclose(np.diff(tops, 2), 0, atol=1e-6 * np.ptp(tops))
    ordered = [_is_ordered(row) for row in zip(*below, strict=False)]
    stands_out = (is_even or len(tops) >= _FEWEST_IN_ORDER) and 2 * sum(ordered) < len(ordered)
    return stands_out or 2 * inside < len(tops)


def _is_ordered(numbers: Sequence[float] | np.ndarray) -> bool:
    steps = np.diff(numbers)
    return bool((steps > 0).all() or (steps < 0).all())


def _decimal_sign(path: Path, delimiter: str, rows: list[list[str]]) -> str:
    numbers = [cell for row in rows for cell in row if _NUMBER.fullmatch(cell)]
    # Where semicolons part the columns, a point may separate thousands too.
    for sign in ",." if delimiter == ";" else ",":
        marked = [cell for cell in numbers if sign in cell]
        if not all(map(_GROUPED.fullmatch, marked)):
            return sign
        if marked:
            raise ValueError(
                f"in {path}, {marked[0]!r} could be a fraction or thousands; say --decimal "
                f"'{sign}' for a fraction, or save the file without separators of thousands"
            )
    return "."
