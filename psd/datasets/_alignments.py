"""Alignments of protein, RNA and DNA sequences: reading them, and weighting their rows."""

import io
import re
import string
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from .. import _checks, _kernels
from .._backend import Array, asarray_like, to_numpy
from .._extras import import_extra
from ._files import PathLike, as_path, unzipped

ALPHABETS = {"protein": "-ACDEFGHIKLMNPQRSTVWY", "dna": "-ACGT", "rna": "-ACGU"}
# Read as gaps: other signs for one, a stop, and the letters for an uncertain or rare residue.
_GAP_SIGNS = ".~?*"
_UNCERTAIN = {"protein": "BJOUXZ", "dna": "BDHKMNRSVWXY", "rna": "BDHKMNRSVWXY"}
# HH-suite stores predicted structure as records with these names.
_ANNOTATION = re.compile(r"(ss|sa|aa)_(pred|conf|dssp)\b")
_NO_INSERTIONS = str.maketrans("", "", string.ascii_lowercase + ".")
_NOT_A_LETTER = 255


@dataclass(frozen=True, eq=False)
class Alignment:
    """The aligned sequences that `load_fasta` returns.

    Attributes
    ----------
    sequences : array of shape (rows, sites)
        Class numbers, int64. Each is the position of a letter in ``alphabet``.
    names : list of str
        Each record's header line, without its ``>``.
    alphabet : str
        One letter for each class. The gap, ``-``, is class 0.
    """

    sequences: np.ndarray
    names: list[str] = field(repr=False)
    alphabet: str

    def decode(self, sequences: Any) -> list[str]:
        """Spell rows of class numbers, such as a model's samples.

        Parameters
        ----------
        sequences : array of shape (rows, sites)
        """
        classes = _class_numbers(sequences)
        if (top := classes.max()) >= len(self.alphabet):
            raise ValueError(f"sequences holds the class {top}, which {self.alphabet!r} lacks")
        return ["".join(row) for row in np.array(list(self.alphabet))[classes].tolist()]


def load_fasta(
    path: PathLike, alphabet: str | None = None, *, insertions: str | None = None
) -> Alignment:
    r"""Read an alignment from a FASTA, A2M or A3M file, plain or gzipped, with Biopython.

    A letter for an uncertain or rare residue, such as X in a protein or N in DNA, is read as a
    gap. The manual's page *Data sets* gives all the rules.

    Parameters
    ----------
    path : str or path
    alphabet : {"protein", "dna", "rna"} or None
        By default it is chosen by the share of the letters A, C, G, T, U and N.
    insertions : {"drop", "keep"} or None
        With ``"drop"``, lower-case letters and dots are left out, as the insertions of A2M and A3M.
        With ``"keep"``, case means nothing and a dot is a gap. By default the reading is the one
        that gives records of equal length.

    Raises
    ------
    FileNotFoundError, ValueError
        If the file is missing; if it is no alignment. The message names the record at fault.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "family.a3m")
    ...     _ = path.write_text(">first\nMKW-E\n>second\nMRggWDE\n")
    ...     family = psd.datasets.load_fasta(path)
    >>> family.names, family.decode(family.sequences)
    (['first', 'second'], ['MKW-E', 'MRWDE'])
    """
    if alphabet is not None:
        _checks.choice("alphabet", alphabet, ALPHABETS)
    if insertions is not None:
        _checks.choice("insertions", insertions, ("drop", "keep"))
    names, rows = _read_records(path := as_path(path))
    rows = _aligned(path, names, rows if insertions else _spelt_out(rows), insertions)
    # Any character beyond ASCII becomes 127, which is in no alphabet.
    text = re.sub(r"[^\0-\x7f]", "\x7f", "".join(rows)).upper()
    kind = alphabet or _kind_of(path, text)
    codes = np.frombuffer(text.encode().translate(_classes_of(kind)), np.uint8)
    if codes.max() == _NOT_A_LETTER:
        row, site = divmod(int(codes.argmax()), len(rows[0]))
        raise ValueError(
            f"{path}: record {row + 1} ({names[row]!r}) has {rows[row][site]!r} at site "
            f"{site + 1}, which is not a letter of alphabet={kind!r}"
        )
    return Alignment(codes.reshape(len(rows), -1).astype(np.int64), names, ALPHABETS[kind])


def _read_records(path: Path) -> tuple[list[str], list[str]]:
    parse = import_extra("Bio.SeqIO.FastaIO", "reading a FASTA file").SimpleFastaParser
    text = io.TextIOWrapper(io.BytesIO(unzipped(path)), "utf-8-sig", errors="replace")
    # MMseqs2 ends its files with a zero byte.
    stripped = (line.strip(string.whitespace + "\0") for line in text)
    lines = [line for line in stripped if line and line[0] not in "#;"]
    # The parser would skip whatever precedes the first header.
    if lines and lines[0][0] != ">":
        raise ValueError(
            f"{path} is not FASTA in UTF-8: it starts with {lines[0][:30]!r}, not '>'. "
            "Bio.AlignIO.convert turns Stockholm, Clustal and other formats into FASTA"
        )
    records = [record for record in parse(iter(lines)) if not _ANNOTATION.match(record[0])]
    if not any(row for _, row in records):
        raise ValueError(f"{path} holds no sequences")
    return [name.strip() for name, _ in records], [row for _, row in records]


def _spelt_out(rows: list[str]) -> list[str]:
    """MEGA and BioEdit write a dot for the first record's letter, which then never recurs."""
    first, *others = rows
    if "." in first or any(len(row) != len(first) for row in others):
        return rows
    if any(a == b and a.isalpha() for row in others for a, b in zip(first, row, strict=True)):
        return rows
    pairs = (zip(first, row, strict=True) for row in rows)
    return ["".join(a if b == "." else b for a, b in row) for row in pairs]


def _aligned(path: Path, names: list[str], rows: list[str], insertions: str | None) -> list[str]:
    """The rows, all of one length, with or without their insertions."""
    kept = _without_stops(rows)
    dropped = _without_stops([row.translate(_NO_INSERTIONS) for row in rows])
    if insertions is None:
        insertions = "drop" if _has_insertions(path, kept, dropped) else "keep"
    rows = dropped if insertions == "drop" else kept
    if not any(rows):
        raise ValueError(f"{path} has no sites with insertions={insertions!r}")
    usual, count = _usual_length(rows)
    for number, (name, row) in enumerate(zip(names, rows, strict=True), 1):
        if len(row) != usual:
            raise ValueError(
                f"{path} is not an alignment: record {number} ({name!r}) has {len(row)} sites, but "
                f"{count:,} of the {len(rows):,} records have {usual}. Align the sequences first"
            )
    return rows


def _has_insertions(path: Path, kept: list[str], dropped: list[str]) -> bool:
    text = "".join(kept)
    if text in (text.upper(), text.lower()):
        return False
    # The reading that more records agree on also tells which record to blame.
    agree_kept, agree_dropped = _usual_length(kept)[1], _usual_length(dropped)[1]
    if not agree_kept == agree_dropped == len(kept):
        return agree_dropped > agree_kept
    # A2M keeps its dots and lower-case letters in columns of their own.
    patterns = {re.sub("[a-z]", ".", re.sub("[^a-z.]", "-", row)) for row in kept}
    if "." in text and len(patterns) == 1:
        return True
    raise ValueError(
        f"{path} is an alignment both with and without its lower-case letters. Give "
        "insertions='drop' if they are insertions, as in A2M and A3M, or else insertions='keep'"
    )


def _usual_length(rows: list[str]) -> tuple[int, int]:
    """The commonest length, and how many rows have it."""
    return Counter(map(len, rows)).most_common(1)[0]


def _without_stops(rows: list[str]) -> list[str]:
    """A final ``*`` is removed, unless it stands in a column in which other rows have residues."""
    is_column = _usual_length(rows)[1] == len(rows) and not all(row[-1:] == "*" for row in rows)
    return rows if is_column else [row.removesuffix("*") for row in rows]


def _kind_of(path: Path, text: str) -> str:
    counts = {letter: text.count(letter) for letter in string.ascii_uppercase}
    bases, letters = sum(counts[letter] for letter in "ACGTUN"), sum(counts.values())
    if bases < 0.75 * letters:
        return "protein"
    # Silk is mostly glycine and alanine.
    if bases < 0.85 * letters:
        raise ValueError(
            f"{path} might hold proteins or nucleic acids, since {bases / letters:.0%} of its "
            "letters are A, C, G, T, U or N. Give alphabet='protein', 'dna' or 'rna'"
        )
    return "rna" if counts["U"] > counts["T"] else "dna"


def _classes_of(kind: str) -> bytes:
    """The class of each byte, as a table for `bytes.translate`."""
    classes = dict.fromkeys(_GAP_SIGNS + _UNCERTAIN[kind], 0)
    classes |= {letter: number for number, letter in enumerate(ALPHABETS[kind])}
    if kind != "protein":
        classes |= dict.fromkeys("TU", 4)
    return bytes(classes.get(chr(byte), _NOT_A_LETTER) for byte in range(256))


def sequence_weights(sequences: Any, identity: float = 0.8) -> Array:
    """Weight each sequence by one over the number of sequences like it, itself included.

    A cluster of close relatives then counts about as much as one sequence that has none. Every
    pair is compared, in memory that grows only with the size of the alignment.

    Parameters
    ----------
    sequences : array of shape (rows, sites)
        Class numbers. A gap is a class like any other, so two gaps agree.
    identity : float
        Two sequences are alike if they agree at this share of the sites, or more.

    Returns
    -------
    array of shape (rows,)
        In float64, for `psd.fit`'s ``sample_weight``. Its sum is the effective number of sequences.

    Examples
    --------
    >>> psd.datasets.sequence_weights([[1, 2, 3, 4, 0], [1, 2, 3, 4, 4], [4, 3, 2, 1, 0]])
    array([0.5, 0.5, 1. ])
    """
    if _checks.number("identity", identity) > 1:
        raise ValueError(f"identity must be a share from 0 to 1, such as 0.8, not {identity!r}")
    sequences = _checks.numeric("sequences", sequences)
    classes = _class_numbers(sequences)
    # A quotient rounds as the user's decimal did. A product may not: 0.55 * 100 > 55.
    shares = np.arange(classes.shape[1]) / classes.shape[1]
    distance = np.count_nonzero(shares >= float(identity))
    return asarray_like(1 / _kernels.count_neighbours(classes, int(distance)), sequences)


def _class_numbers(sequences: Any) -> np.ndarray:
    rows = to_numpy(_checks.numeric("sequences", sequences))
    if rows.ndim != 2 or not rows.size:
        raise ValueError(f"sequences must have shape (rows, sites), not {rows.shape}")
    is_whole = rows.dtype.kind != "f" or np.array_equal(rows, np.floor(rows))
    if not (is_whole and rows.min() >= 0 and float(rows.max()) < 2**32):
        raise ValueError("sequences must hold class numbers: whole numbers from 0")
    return rows if rows.dtype.kind in "iu" else rows.astype(np.int64)
