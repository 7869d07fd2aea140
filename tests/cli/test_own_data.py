import io
import re

import numpy as np
import pandas as pd
import pytest

from psd._cli._arguments import parse
from psd._cli._data import load_data

X = np.random.default_rng(0).uniform(-5, 20, (30, 3)).round(2)
Y = np.arange(30) % 3
NAMES = np.array(["Bé", "None", "a b"])[Y]
FRAME = pd.DataFrame(X, columns=["u", "v", "w"]).assign(kind=NAMES)
NUMBERED = FRAME.assign(kind=Y)
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")
HELD_OUT = np.isin(np.arange(30), [12, 13, 14, 27, 28, 29])


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content, flags=""):
        if isinstance(content, dict):
            np.savez(name := "mine.npz", **content)
        elif isinstance(content, np.ndarray):
            np.save(name := "mine.npy", content)
        else:
            content = content.encode() if isinstance(content, str) else content
            (tmp_path / (name := "mine.csv")).write_bytes(content)
        return load_data(parse(["--data", name, *flags.split()]))

    return load


def saved_text(array, **options):
    np.savetxt(text := io.StringIO(), array, **options)
    return text.getvalue()


def check_rows(rows):
    low, span = X[~HELD_OUT].min(axis=0), np.ptp(X[~HELD_OUT], axis=0)
    expected = np.clip((X - low) / span, 0, 1)
    np.testing.assert_allclose(rows.x_train, expected[~HELD_OUT], atol=1e-6)
    np.testing.assert_allclose(rows.x_test, expected[HELD_OUT], atol=1e-6)
    assert (rows.y_train.tolist(), rows.y_test.tolist()) == ([0, 1, 2] * 8, [0, 1, 2] * 2)


SAME = {
    "clean": (CLEAN, ""),
    "index": (FRAME.set_axis(range(60, 0, -2)).to_csv(), ""),
    "index twice": (pd.read_csv(io.StringIO(FRAME.to_csv()), na_filter=False).to_csv(), ""),
    "ids": (FRAME.assign(SampleID=[f"s{i}" for i in range(30)]).to_csv(index=False), ""),
    "no header": (FRAME.to_csv(index=False, header=False), ""),
    "index and no header": (FRAME.to_csv(header=False), ""),
    "numbered columns": (NUMBERED.set_axis(range(4), axis=1).to_csv(index=False), "--label 3"),
    "years": (FRAME.set_axis([2001, 2002, 2003, "k"], axis=1).to_csv(index=False), "--header yes"),
    "labels first": (NUMBERED.iloc[:, [3, 0, 1, 2]].to_csv(header=False, index=False), "--label 1"),
    "labels by name": (NUMBERED.rename(columns={"kind": "Target"}).to_csv(index=False), ""),
    "labels from 1": (FRAME.assign(kind=Y + 1.0).to_csv(index=False), "--label KIND"),
    "semicolons": (FRAME.to_csv(index=False, sep=";", decimal=","), ""),
    "semicolons, no header": (FRAME.to_csv(index=False, header=False, sep=";", decimal=","), ""),
    "quoted decimal commas": (FRAME.to_csv(index=False, decimal=","), ""),
    "tabs": (FRAME.to_csv(index=False, sep="\t"), ""),
    "savetxt": (saved_text(np.c_[X, Y]), "--label -1"),
    "savetxt with names": (saved_text(np.c_[X, Y], delimiter=",", header="a,b,c,y"), ""),
    "Excel's UTF-8": (CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), ""),
    "Windows-1252": (CLEAN.encode("cp1252"), ""),
    "two forms of an accent": (CLEAN.replace("é", "e\N{COMBINING ACUTE ACCENT}", 1), ""),
    "title and gaps": ("Results,,,\n\n" + CLEAN.replace("\n", "\n\n,,,\n", 4), ""),
    "padded": (CLEAN.replace(",", " , "), ""),
    "trailing commas": (CLEAN.replace("\n", ",\n"), ""),
    "remarks": (FRAME.assign(remark="fine").to_csv(index=False), "--ignore remark"),
    "large offset": (FRAME.assign(u=X[:, 0] + 1e9).to_csv(index=False), ""),
    "npz": ({"X": X, "y": NAMES, "notes": np.array([{}])}, ""),
    "npz, unnamed": ({"arr_0": X, "arr_1": Y[:, None]}, ""),
    "npz, one-hot": ({"spectra": X, "kinds": np.eye(3)[Y]}, "--label kinds"),
}


@pytest.mark.parametrize("form", SAME)
def test_every_form_gives_the_same_rows(load, form):
    data = load(*SAME[form])
    check_rows(data.rows)
    assert (data.classes, data.model) == (3, "mlp")


def changed(line, column, cell):
    rows = [row.split(",") for row in CLEAN.splitlines()]
    rows[line - 1][column - 1] = cell
    return "\n".join(map(",".join, rows))


REFUSED = {
    "line 7, column 'v': a value is missing": ("\n\n" + changed(5, 2, ""), ""),
    "line 2, column 'u': a value is missing": (changed(2, 1, "NA"), ""),
    "line 1, column 1: a value is missing": (changed(2, 1, "NA").partition("\n")[2], ""),
    "'inf' is not a plain": (changed(9, 3, "inf"), ""),
    "'1_0' is not a plain": (changed(9, 3, "1_0"), ""),
    r"line 4, column 'kind': '\?' stands for a missing label": (changed(4, 4, "?"), ""),
    "'a b.' is also spelled 'a b'": (changed(4, 4, "a b."), ""),
    "Expected 4 fields in line 6, saw 5": (changed(6, 1, "1,5"), ""),
    "4 names in its header, but 5 cells in line 2": (changed(2, 1, "1,5"), ""),
    "line 32, column 'u': this line looks like totals": (
        CLEAN + ",".join(map(str, X.sum(axis=0))) + ",None",
        "",
    ),
    "line 32, column 1: this line looks like totals": (
        NUMBERED.to_csv() + "Mean,1,2,3,1",
        "--label kind",
    ),
    "could be names or data": (SAME["years"][0], ""),
    "'1', '2', '3'.* could be names": ("1,2,3\n" + saved_text(X, delimiter=","), ""),
    "'0.4', '0.5'.* could be names": (
        ".4 .5 .7 1 2 4\n".replace(".", "0.") + saved_text(np.c_[X, X]),
        "",
    ),
    "'5.1x'.* could be names or data": (changed(2, 1, "5.1x").partition("\n")[2], ""),
    "labels could be in column 4": (SAME["savetxt"][0], ""),
    "labels could be in column 'kind', 'remark'": (SAME["remarks"][0], ""),
    "'1,234' could be a fraction or thousands": ("a;b\n1,234;5\n987;6\n", ""),
    "'1.5' does not fit the decimal sign ','": ("a;b\n1,5;5\n1.5;6\n", "--label none"),
    "is not a class": (CLEAN, "--label u --ignore kind"),
    "30 different ones": ({"x": X, "y": np.arange(30)}, ""),
    "'sort' is not among the columns: 'u', 'v', 'w', 'kind'": (CLEAN, "--label sort"),
    "the name of 2 columns": (changed(1, 1, "kind"), "--label kind"),
    "not UTF-8": (CLEAN.encode("utf-16"), ""),
    "holds no table": ("", ""),
    "only one column": ("1\n2\n3\n", ""),
    "too few rows": (X[:4], ""),
    "holds nan in row 2": (np.where(np.arange(30)[:, None] == 2, np.nan, X), ""),
    "beyond 3e38": (X * 1e300, ""),
    r"shape \(30,\), not": (X[:, 0], ""),
    "holds strings": (X.astype(str), ""),
    "pickles are never opened": ({"x": X, "y": NAMES.astype(object)}, ""),
    "not clear which are the rows": ({"a": X, "b": Y}, ""),
    "there are 30 rows to label": ({"x": X, "y": Y[1:]}, ""),
    "nor one-hot": ({"x": X, "y": np.ones((30, 2))}, ""),
    "no labels for it": ({"x_train": X, "y_train": Y, "x_test": X}, ""),
    "but a test array": ({"x_train": X, "x_test": X[:, 1:]}, ""),
    "--image is for flat rows of 4": (X, "--image 2 2"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_wrong_or_ambiguous_is_named(load, cause):
    with pytest.raises(ValueError, match=cause):
        load(*REFUSED[cause])


def test_a_word_far_down_a_long_column_is_found(load):
    with pytest.raises(ValueError, match="line 300002, column 'b': 'x' is not"):
        load("a,b\n" + "0.5,0.25\n" * 300_000 + "1,x\n")


def test_the_note_says_what_was_chosen(load):
    assert " ".join(load(FRAME.to_csv()).note.split()) == (
        "Read 30 rows of 3 features, in 3 classes ('Bé', 'None', 'a b'). Columns: 'u', 'v', 'w'; "
        "labels in 'kind'. Columns left out: 1. Each feature is scaled to run from 0 to 1. 24 rows "
        "train and 6 are held out."
    )


@pytest.mark.parametrize("write", [saved_text, lambda x: pd.DataFrame(x).to_csv(index=False)])
def test_a_binary_matrix_loses_no_row_and_no_column(load, rng, write):
    data = load(write(x := rng.random((20, 6)) < 0.5))
    np.testing.assert_array_equal(data.rows.x_test, x[4::5])
    assert (len(data.rows.x_train), data.model) == (16, "rbm")


def test_labels_saved_as_bytes_stay_apart(load):
    data = load({"x": X, "y": np.char.encode(np.array(list("Åàb"))[Y], "utf-8")})
    assert "3 classes ('b', 'Å', 'à')" in data.note


def test_labels_in_a_second_npy_file(load):
    np.save("labels.npy", NAMES)
    check_rows(load(X, "--label labels.npy").rows)


def test_images_keep_their_own_test_set_and_share_one_scale(load, rng):
    x = rng.integers(256, size=(30, 5, 6, 3), dtype=np.uint8)
    for images in x, np.moveaxis(x, -1, 1):
        parts = {"x_train": images[:20], "y_train": Y[:20], "x_test": images[20:], "y_test": Y[20:]}
        rows = load(parts).rows
        np.testing.assert_allclose(rows.x_test, x[20:] / 255, atol=1e-7)
        assert rows.y_test.tolist() == Y[20:].tolist()


def test_validation_holds_every_class_and_no_test_row(load):
    rows = load({"x": np.arange(100)[:, None] / 100, "y": np.arange(100) % 5}, "--validation").rows
    assert sorted(rows.y_test) == sorted([0, 1, 2, 3, 4] * 3)
    assert not (np.rint(100 * np.r_[rows.x_train, rows.x_test]) // 5 % 5 == 4).any()


@pytest.mark.parametrize(
    "flags", ["", "--model rbm --hidden 4", "--model cnn --channels 8 --image 4 4"]
)
def test_a_file_is_trained_on_and_its_name_stays_text(run, tmp_path, rng, flags):
    y = np.arange(100) % 2
    x = rng.random((100, 16)) + y[:, None]
    pd.DataFrame(x).assign(label=y).to_csv(tmp_path / "$_a^$.csv")
    status, output, _ = run(f"--data $_a^$.csv --steps 40 --optimizers adam=0.01 {flags}")
    assert status == 0
    assert "rbm" in flags or re.search(r"adam .* 100\.00", output)
    assert len(list(tmp_path.glob("psd-*-$_a^$.png"))) == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--model mlp", "needs labels"), ("--channels 4", "not rbm"), ("--label y", "a .npy file of")],
)
def test_a_model_that_does_not_suit_the_file_is_refused(run, flags, cause):
    np.save("mine.npy", X)
    status, output, errors = run(f"--data mine.npy {flags}")
    assert (status, output) == (2, "")
    assert cause in errors
