import gzip
import sys
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest

from psd._kernels import neighbours
from psd.datasets import load_fasta, sequence_weights
from tests.helpers import to_numpy

PLAIN = ">one\nMKW-EL\n>two words\nMRWDE-\n"


@pytest.fixture
def load(tmp_path):
    def load(content, *args, **options):
        if isinstance(content, list):
            content = "".join(f">r{number}\n{row}\n" for number, row in enumerate(content, 1))
        path = tmp_path / "family.fasta"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_fasta(path, *args, **options)

    return load


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.rstrip(),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("\n", " \t\n\n  "),
        PLAIN.replace("W", "W\n"),
        PLAIN.replace("W", "W "),
        PLAIN.replace("-", "."),
        PLAIN.lower(),
        PLAIN.lower().replace("-", "."),
        PLAIN.replace("MKW", "mkW"),
        PLAIN.encode("utf-8-sig"),
        gzip.compress(PLAIN.encode("utf-8-sig"), mtime=0),
        "#6\t1\n; a comment\n>ss_pred\nCCHHEE\n>ss_conf\n998877\n" + PLAIN,
        ">one\nMKW-EL*\n>two words\nMRWDE-*\n",
        ">one\nMKW-EL*\n>two words\nMRWDE-\n",
        ">one\nMKW-EL\n>two words\nMRWDE*\n",
        ">one\nMKWXEL\n>two words\nMRWDEB\n",
        ">one\nMKW-EL\n>two words\naMRggWDE-\n",
        ">one\n.MK..W-EL\n>two words\naMRggWDE-\n",
    ],
)
def test_every_way_to_write_an_alignment_gives_the_same(load, content):
    family = load(content)
    assert family.sequences.tolist() == [[11, 9, 19, 0, 4, 10], [11, 15, 19, 3, 4, 0]]
    assert family.sequences.dtype == np.int64
    assert (family.names, family.alphabet) == (["one", "two words"], "-ACDEFGHIKLMNPQRSTVWY")


@pytest.mark.parametrize(
    ("rows", "alphabet", "read"),
    [
        (["ACGT", "AC-T"], None, ["ACGT", "AC-T"]),
        (["acgu", "ac.u"], None, ["ACGU", "AC-U"]),
        (["ACGUU", "NRGTU"], None, ["ACGUU", "--GUU"]),
        (["ACGT", "NNNN"], "rna", ["ACGU", "----"]),
        (["ACGT", "NNNN"], "protein", ["ACGT", "NNNN"]),
        (["ACDK", "NRST"], None, ["ACDK", "NRST"]),
    ],
)
def test_alphabets(load, rows, alphabet, read):
    family = load(rows, alphabet)
    assert family.decode(family.sequences) == read


@pytest.mark.parametrize(
    ("rows", "dropped"),
    [(["MKwE", "MrWE"], ["MKE", "MWE"]), (["MKwE", "MRwE"], ["MKE", "MRE"]), (["MKwE"], ["MKE"])],
)
def test_lower_case_that_could_be_either_must_be_explained(load, rows, dropped):
    with pytest.raises(ValueError, match=r"insertions='drop' .* insertions='keep'"):
        load(rows)
    for insertions, read in ("drop", dropped), ("keep", [row.upper() for row in rows]):
        family = load(rows, insertions=insertions)
        assert family.decode(family.sequences) == read


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no sequences"),
        (">one\n>two\n", "holds no sequences"),
        ("name,sequence\none,MKW\n", "is not FASTA.*'name,sequence'"),
        (PLAIN[1:], "is not FASTA"),
        (PLAIN.encode("utf-16"), "is not FASTA in UTF-8"),
        (gzip.compress(PLAIN.encode(), mtime=0)[:-6], "cannot be read as a gzip file"),
        (["MK", "MKW", "MRW"], r"record 1 \('r1'\) has 2 sites, but 2 of the 3 records have 3"),
        (["MKW", "", "MRW"], r"record 2 \('r2'\) has 0 sites"),
        (["MKW", "MaKW", "MaaKW", "MaK"], r"record 4 \('r4'\) has 2 sites"),
        (["mkw", "mkwe", "mrw"], r"record 2 \('r2'\) has 4 sites"),
        (["MKW", "M1W"], r"record 2 \('r2'\) has '1' at site 2"),
        (["MKW", "MK–"], r"record 2 \('r2'\) has '–' at site 3"),
        (["GAGAGA", "GAGAGE"], r"'E' at site 6, which is not a letter of alphabet='dna'"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(load, content, message):
    with pytest.raises(ValueError, match=rf"family\.fasta.*{message}"):
        load(content)


def test_bad_arguments(load, tmp_path, monkeypatch):
    for options in {"alphabet": "amino"}, {"insertions": True}:
        with pytest.raises(ValueError, match=f"{next(iter(options))} must be one of"):
            load(PLAIN, **options)
    with pytest.raises(ValueError, match="no sites with insertions='drop'"):
        load(["mkw"], insertions="drop")
    with pytest.raises(ValueError, match="the class 5"):
        load(["ACGT"]).decode([[5]])
    with pytest.raises(FileNotFoundError, match=r"absent\.fa"):
        load_fasta(tmp_path / "absent.fa")
    monkeypatch.setitem(sys.modules, "Bio.SeqIO.FastaIO", None)
    with pytest.raises(ModuleNotFoundError, match="needs biopython"):
        load(PLAIN)


def test_a_header_in_another_encoding_does_not_stop_the_reading(load):
    assert load(">Müller\nMKW\n".encode("latin-1")).sequences.tolist() == [[11, 9, 19]]


def relatives(rng, rows, sites, classes):
    """Copies of four ancestors, with up to 30% of their sites drawn anew."""
    x = rng.integers(classes, size=(4, sites))[rng.integers(4, size=rows)]
    is_changed = rng.random(x.shape) < rng.uniform(0, 0.3, (rows, 1))
    return np.where(is_changed, rng.integers(classes, size=x.shape), x)


@pytest.mark.parametrize("is_compiled", [True, False])
@pytest.mark.parametrize(
    ("rows", "sites", "classes"), [(1, 1, 1), (1100, 31, 21), (70, 32, 300), (97, 300, 21)]
)
def test_weights_match_a_comparison_of_all_pairs(
    rng, monkeypatch, is_compiled, rows, sites, classes
):
    monkeypatch.setattr(neighbours, "_KERNEL_PAIRS", 1)
    if not is_compiled:
        monkeypatch.setattr(neighbours, "cpu_kernels", lambda array: None)
    x = relatives(rng, rows, sites, classes)
    matches = (x[:, None] == x).sum(axis=2)
    for percent in 0, 62, 80, 100:
        expected = 1 / (100 * matches >= percent * sites).sum(axis=1)
        np.testing.assert_array_equal(sequence_weights(x, percent / 100), expected)


@pytest.mark.parametrize("sites", [10, 100, 300])
def test_a_pair_exactly_at_the_threshold_is_alike(sites):
    for percent in range(1, 101):
        least = int(np.ceil(Fraction(percent, 100) * sites))
        for matches, weight in (least, 0.5), (least - 1, 1):
            pair = [np.full(sites, 20), np.where(np.arange(sites) < matches, 20, 4)]
            assert sequence_weights(pair, percent / 100).tolist() == [weight] * 2


def test_any_layout_and_type_of_class_numbers(rng, xp):
    x = relatives(rng, 40, 20, 21)
    for given in x.astype(np.int8), x.astype(np.float32), np.asfortranarray(x), x[:, ::-1]:
        weights = sequence_weights(given := xp.asarray(given))
        assert type(weights) is type(given)
        np.testing.assert_array_equal(to_numpy(weights), sequence_weights(x))


@pytest.mark.parametrize(
    ("sequences", "identity", "message"),
    [
        ([[1, 2]], 80, "share from 0 to 1"),
        ([1, 2], 0.8, r"shape \(rows, sites\)"),
        (np.empty((0, 3)), 0.8, r"shape \(rows, sites\)"),
        *(([[1, bad]], 0.8, "class numbers") for bad in (-1, 0.5, np.nan, np.inf)),
    ],
)
def test_weights_refuse(sequences, identity, message):
    with pytest.raises(ValueError, match=message):
        sequence_weights(sequences, identity)


def test_weights_need_no_table_of_pairs(rng):
    x = rng.integers(21, size=(20_000, 31))
    sequence_weights(x[:2])
    tracemalloc.start()
    try:
        sequence_weights(x)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes
    finally:
        tracemalloc.stop()


def test_the_ww_domain(data_dir):
    family = load_fasta(data_dir / "proteins" / "WW_domain_MSA.fasta")
    x = family.sequences
    assert x.shape == (17_233, 31)
    assert family.decode(x[:1]) == ["LPGEWKPCQDIT-GDIYYFNFANGQSMWDHP"]
    alike = ((x[::400, None] == x).sum(axis=2) >= 25).sum(axis=1)
    np.testing.assert_array_equal(sequence_weights(x)[::400], 1 / alike)


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (">a\nACG-A\n>b\n..T-.\n>c\n-..C.\n", ["ACG-A", "ACT-A", "-CGCA"]),
        (">a\nACGTA\n>b\n..GT.\n", ["ACGTA", "--GT-"]),
        ("#4\t1\n>a\nMKWE\n>b\nMRaWD\n\0", ["MKWE", "MRWD"]),
    ],
)
def test_dots_for_the_first_record_and_a_final_zero_byte(tmp_path, text, rows):
    (path := tmp_path / "family.fasta").write_text(text)
    family = load_fasta(path)
    assert family.decode(family.sequences) == rows


def test_silk_is_not_taken_for_dna(tmp_path):
    (path := tmp_path / "silk.fasta").write_text(">a\nGAGAGSGAGAGY\n")
    with pytest.raises(ValueError, match="proteins or nucleic acids"):
        load_fasta(path)
