"""Reading a table into named columns."""

import itertools
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..._extras import import_extra
from ._contents import GAPS
from ._layout import TRUTHS, Layout, layout_of

_SAMPLE_LINES = 100


@dataclass(eq=False)
class Column:
    """One column's cells, indexed by their lines in the file."""

    path: Path
    number: int  # from 1
    name: str | None  # None if the file has no header
    cells: Any  # a pandas Series
    decimal: str

    @property
    def title(self) -> str | int:
        """What the user calls it."""
        return self.name or self.number

    @cached_property
    def texts(self) -> np.ndarray:
        """The cells as strings, empty where one is missing."""
        return np.char.strip(self.cells.astype(object).fillna("").to_numpy(str))

    @cached_property
    def values(self) -> np.ndarray:
        """The cells as numbers, NaN where one is not."""
        if self.cells.dtype.kind in "buif":
            return self.cells.to_numpy()
        # One stray word leaves a whole column as text.
        words, places = np.unique(self.texts, return_inverse=True)
        return np.array([_parsed(word, self.decimal) for word in words.tolist()])[places]

    @property
    def is_text(self) -> bool:
        """Whether most of the cells are words."""
        return bool(np.isnan(self.values).mean() > 0.5 and (self.texts != "").mean() > 0.5)

    def place(self, row: int) -> str:
        """Where a cell is, for a message."""
        return f"{self.path}, line {self.cells.index[row]}, column {self.title!r}"

    def checked_values(self) -> np.ndarray:
        """The values, if all are finite numbers."""
        if (is_finite := np.isfinite(self.values)).all():
            return self.values
        text = str(self.texts[row := int(is_finite.argmin())])
        if text.lower() in GAPS:
            cause = "a value is missing; fill it in, delete the line"
        elif re.fullmatch(r"[-+]?\d*[.,]\d+", text):
            cause = f"{text!r} does not fit the decimal sign {self.decimal!r}; give --decimal, "
            cause += "save the file without separators of thousands"
        else:
            cause = f"{text!r} is not a plain, finite number; correct it"
        raise ValueError(f"{self.place(row)}: {cause}, or leave the column out with --ignore")


def _parsed(word: str, decimal: str) -> float:
    if word.lower() in TRUTHS:
        return TRUTHS[word.lower()]
    if "_" in word or (decimal == "," and "." in word):
        return np.nan
    try:
        return float(word.replace(decimal, ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return np.nan


def read_columns(path: Path, header: str | None, decimal: str | None) -> list[Column]:
    """The columns of a file, less the empty lines and the columns with no name and no cells."""
    # Numbers are ASCII in every code page, and names that are not UTF-8 stay distinct like this.
    with path.open(encoding="utf-8-sig", errors="backslashreplace") as file:
        layout = layout_of(path, list(itertools.islice(file, _SAMPLE_LINES)), header, decimal)
        file.seek(0)
        frame = _read_rows(path, file, layout)
    frame.index += layout.skipped + 1
    frame = frame.dropna(how="all")
    names = _names(path, layout, frame)
    return [
        Column(path, i + 1, name, frame[i], layout.decimal)
        for i, name in enumerate(names)
        if name or frame[i].notna().any()
    ]


def _read_rows(path: Path, file: IO[str], layout: Layout) -> Any:
    pandas = import_extra("pandas", "reading a table")
    for _ in range(layout.skipped):
        file.readline()
    try:
        # A column of numbers and words is reported later, with its line.
        with warnings.catch_warnings(action="ignore", category=pandas.errors.DtypeWarning):
            return pandas.read_csv(
                file,
                sep=layout.delimiter,
                decimal=layout.decimal,
                header=None,
                skipinitialspace=True,
                skip_blank_lines=False,  # so that rows can be named by their lines
                keep_default_na=False,  # "None" may be a class
                na_values=[""],
            )
    except pandas.errors.ParserError as error:
        cause = str(error).rpartition("error: ")[2].strip()
        cause = re.sub(r"(?<=line )\d+", lambda line: str(int(line[0]) + layout.skipped), cause)
        raise ValueError(f"{path} is not an even table: {cause}") from None


def _names(path: Path, layout: Layout, frame: Any) -> Sequence[str | None]:
    """One for each of the frame's columns. A delimiter may end the names, or the rows, or both."""
    width = frame.shape[1]
    if (names := layout.names) is None:
        return [None] * width
    if any(names[width:]) or frame.iloc[:, len(names) :].notna().any(axis=None):
        raise ValueError(
            f"{path} has {len(names)} names in its header, but {width} cells in line "
            f"{layout.skipped + 1}; name every column, and quote cells that hold the delimiter"
        )
    return [*names, *[""] * width][:width]
