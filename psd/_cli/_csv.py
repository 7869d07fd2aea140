"""Reading a text table into columns of numbers or text.

The delimiter and the header are judged from the first rows, and pandas then reads the whole file.
"""

import csv
import io
import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from .._extras import import_extra

# On a tie the earlier wins: commas and spaces also occur inside numbers and names.
_DELIMITERS = "\t;|, "
_FIRST_ROWS = 100
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?")
_TRUTHS = {"false": 0.0, "true": 1.0}
# How a missing number is written. Among words, only an empty cell is missing: "NA" may be a class.
_MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?"})
_MOST_CODES = 20


def are_codes(numbers: np.ndarray) -> bool:
    """Whether numbers are whole and few enough to stand for categories."""
    return bool((numbers % 1 == 0).all()) and len(np.unique(numbers)) <= _MOST_CODES


@dataclass(eq=False, repr=False)
class Column:
    """One column of a table."""

    path: Path
    number: int  # from 1
    name: str | None  # None if the file has no header
    cells: Any  # a pandas Series, indexed by line
    delimiter: str
    decimal: str | None  # None if nothing in the file shows the decimal sign

    def __repr__(self) -> str:
        return repr(self.name or self.number)

    @property
    def is_text(self) -> bool:
        """Whether `values` holds strings."""
        return self.values.dtype.kind == "U"

    @cached_property
    def values(self) -> np.ndarray:
        """Finite numbers, with NaN where one is missing; or strings, empty where one is missing."""
        if self.cells.dtype.kind in "buif":
            self._refuse(np.isinf(values := self.cells.to_numpy()), "is not a finite number")
            return values
        places, words = self.cells.fillna("").astype(str).str.strip().factorize()
        numbers = np.array([_number(word, self.decimal or ".") for word in words])[places]
        is_number = np.isfinite(numbers)
        is_word = ~is_number & ~words.str.lower().isin(_MISSING)[places]
        # A number with the other decimal sign does not make a column text.
        plain_words = np.sum(is_word & np.array([not _signs(word) for word in words])[places])
        # "3+" beside 1 and 2 is one more category, but a word among measurements is a mistake.
        if plain_words > is_number.sum() or (plain_words > 1 and are_codes(numbers[is_number])):
            names = [" ".join(unicodedata.normalize("NFKC", word).split()) for word in words]
            return np.array(names)[places]
        self._refuse(
            is_word,
            f"is not a number with the decimal sign {self.decimal or '.'!r}; correct it, "
            "or leave the column out with --ignore",
        )
        if self.decimal is None:
            # In 1.200 beside 827, the point may separate thousands.
            has_sign = is_number & words.str.contains(r"[.,]")[places]
            is_mixed = self.delimiter != "," and (has_sign != is_number).any()
            if is_mixed or words.str.contains(",").any():
                advice = "say --decimal . or --decimal ,"
                self._refuse(has_sign, f"could be a fraction or thousands; {advice}")
        return numbers

    def _refuse(self, is_wrong: np.ndarray, cause: str) -> None:
        if is_wrong.any():
            line = self.cells.index[is_wrong.argmax()]
            cell = str(self.cells[line])
            raise ValueError(f"{self.path}, line {line}, column {self}: {cell!r} {cause}")


def read_columns(path: Path, header: str | None, decimal: str | None) -> list[Column]:
    """The columns of a file. ``header`` and ``decimal`` are the flags of those names."""
    # Numbers are ASCII in every code page, and names that are not UTF-8 stay distinct like this.
    text = path.read_text("utf-8-sig", errors="backslashreplace")
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'")
    written = text.split("\n")
    delimiter, width = _delimiter(path, written)
    text = _without_comments(text, delimiter, width)
    rows = _first_rows(text.split("\n"), delimiter)
    while rows and not any((first := rows[min(rows)])[1:]) and not _signs(first[0]):
        del rows[min(rows)]  # a title
    if len(rows) < 2:
        raise ValueError(f"{path} holds no table: it has fewer than two rows of several columns")
    above = written[min(rows) - 1] if min(rows) else ""
    names = _header(path, list(rows.values()), above, delimiter, header)
    if names is rows[min(rows)]:
        del rows[min(rows)]
    decimal = decimal or _decimal_sign(itertools.chain(*rows.values()))
    frame = _read_frame(path, text, min(rows), delimiter, decimal)
    unread = (cells.dropna().unique() for _, cells in frame.items() if cells.dtype.kind == "O")
    decimal = decimal or _decimal_sign(map(str, itertools.chain(*unread)))
    # A delimiter may end the names, or the rows.
    width = frame.shape[1]
    if names and (any(names[width:]) or frame.iloc[:, len(names) :].notna().any(axis=None)):
        raise ValueError(
            f"{path} has {len(names)} names in its header, but {width} cells in line "
            f"{frame.index[0]}; name every column, and quote cells that hold the delimiter"
        )
    return [
        Column(path, i + 1, name, frame[i], delimiter, decimal)
        for i, name in zip(frame, names or itertools.repeat(None), strict=False)
        if name or frame[i].notna().any()
    ]


def _number(word: str, decimal: str) -> float:
    """NaN if it is not one. Thousands may be separated by spaces or by the other sign."""
    word = word.strip().lower().replace("\N{MINUS SIGN}", "-")
    other = "," if decimal == "." else "."
    if re.fullmatch(rf"[-+]?[1-9]\d?\d?([{other}\s]\d\d\d)+([{decimal}]\d*)?", word):
        word = re.sub(rf"[{other}\s]", "", word)
    if _NUMBER.fullmatch(word) and other not in word:
        return float(word.replace(",", "."))
    return _TRUTHS.get(word, math.nan)


def _signs(cell: str) -> list[str]:
    """The decimal signs with which the cell is a number."""
    return [sign for sign in ".," if not math.isnan(_number(cell, sign))]


def _decimal_sign(cells: Iterable[str]) -> str | None:
    """That of the first number with only one reading, such as 5.1 or 0,25."""
    return next((signs[0] for signs in map(_signs, cells) if len(signs) == 1), None)


def _first_rows(lines: Iterable[str], delimiter: str) -> dict[int, list[str]]:
    """The first rows that are not empty, by their number from 0."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = ((i, [cell.strip() for cell in row]) for i, row in enumerate(reader))
    try:
        return dict(itertools.islice(((i, row) for i, row in rows if any(row)), _FIRST_ROWS))
    except csv.Error:
        return {}  # With the wrong delimiter, a long line is too long for one cell.


def _delimiter(path: Path, lines: list[str]) -> tuple[str, int]:
    """The delimiter that gives the most rows one width, and that width."""
    lines = [line for line in lines if line.strip() and not line.startswith("#")] or lines
    shares = {}
    for delimiter in _DELIMITERS:
        widths = Counter(map(len, _first_rows(lines, delimiter).values()))
        for width, count in widths.most_common(1):
            if width > 1:
                shares[delimiter, width] = round(count / widths.total(), 1)
    if not shares:
        raise ValueError(f"{path} holds no table; separate its columns by commas or semicolons")
    return max(shares, key=shares.__getitem__)


def _without_comments(text: str, delimiter: str, width: int) -> str:
    """The text with its comment lines emptied. A row may start with a cell such as #N/A."""

    def kept(match: re.Match[str]) -> str:
        is_quoted, line = match[0].startswith('"'), match[0]
        is_row = line[1:2] not in "# \t" and line.count(delimiter) >= width - 1
        return line if is_quoted or is_row else ""

    return re.sub(r'"[^"]*"|^#.*', kept, text, flags=re.MULTILINE) if "#" in text else text


def _header(
    path: Path, rows: list[list[str]], above: str, delimiter: str, flag: str | None
) -> list[str] | None:
    """The columns' names: the first row, the comment line ``above`` it, or None."""
    if flag == "no":
        return None
    first, *rest = rows
    has_names = _are_names(first, rest)
    if not has_names and above.startswith("#"):
        # numpy.savetxt writes its header as a comment, whatever separates the names in it.
        for separator in delimiter, *_DELIMITERS:
            names = _first_rows([above.lstrip("# ")], separator).get(0, [])
            if sum(map(bool, first)) <= len(names) <= len(first) and _are_names(names, rows):
                return names
    if has_names is None and flag is None:
        raise ValueError(
            f"the first row of {path} mixes words and values, so it could be names or data; "
            "say --header yes or --header no"
        )
    return first if has_names or flag == "yes" else None


def _are_names(first: list[str], rest: list[list[str]]) -> bool | None:
    """Whether a row's cells are unlike those below them. None if most are alike, but not all."""
    unlike: list[str] = []
    alike: list[str] = []
    for i, top in enumerate(first):
        below = [row[i] for row in rest if i < len(row) and row[i].lower() not in _MISSING]
        if top.lower() in _MISSING or not below:
            continue
        if 2 * sum(bool(_signs(cell)) for cell in below) > len(below):
            (alike if _signs(top) else unlike).append(top)
        elif 2 * len(set(below)) <= len(below):
            (alike if top in below else unlike).append(top)
    # pandas names the columns of an array 0, 1, 2 and so on.
    counts = len(alike) > 1 and alike == [str(i) for i in range(len(alike))]
    if len(unlike) >= len(alike) or (counts and (unlike or len(alike) > 3)):
        return True
    return None if unlike or counts else False


def _read_frame(path: Path, text: str, skipped: int, delimiter: str, decimal: str | None) -> Any:
    pandas = import_extra("pandas", "reading a table")
    try:
        frame = pandas.read_csv(
            io.BytesIO(text.encode()),
            sep=delimiter,
            decimal=decimal or "\a",  # which leaves numbers such as 1.200 as text, for now
            header=None,
            skiprows=skipped,
            skipinitialspace=True,
            skip_blank_lines=False,  # so that rows can be named by their lines
            keep_default_na=False,
            na_values=[""],
            low_memory=False,  # one type for a whole column
        )
    except pandas.errors.ParserError as error:
        cause = str(error).rpartition("error: ")[2].strip()
        raise ValueError(f"{path} is not an even table: {cause}") from None
    frame.index += skipped + 1
    return frame.dropna(how="all")
