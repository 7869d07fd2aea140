import io
import os
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from psd._cli._arguments import comparison_flags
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
        return load_data(comparison_flags(["--data", name, *flags.split()]))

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
    "savetxt, spaces and names": (saved_text(np.c_[X, Y], header="a b c y", footer="end"), ""),
    "savetxt, names with commas": (saved_text(np.c_[X, Y], header="Run 3\na, b, c, y"), ""),
    "savetxt with a remark": (saved_text(np.c_[X, Y], header="measured twice"), "--label 4"),
    "comments": ('# a 5" disk; one, two\n#\n' * 80 + CLEAN.replace("\n", "\n#checked\n", 3), ""),
    "a row commented out": ("# 1,2,3,None\n" + FRAME.to_csv(index=False, header=False), ""),
    "a column named #": (FRAME.to_csv(index_label="#"), ""),
    "classes with #": (FRAME[["kind", *"uvw"]].assign(kind="#" + NAMES).to_csv(index=False), ""),
    "# in a quoted cell": (CLEAN.replace("None", '"None\n# of these"'), ""),
    "a class named NA": (CLEAN.replace("None", "NA"), ""),
    "missing labels": (CLEAN + "1,2,3,\n", ""),
    "missing class numbers": (NUMBERED.to_csv(index=False) + "1,2,3,NA\n", "--label kind"),
    "thousands": (FRAME.assign(u=[f"{u * 1e3:,.0f}" for u in X[:, 0]]).to_csv(index=False), ""),
    "Excel's UTF-8": (CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), ""),
    "Windows-1252": (CLEAN.encode("cp1252"), ""),
    "two forms of an accent": (CLEAN.replace("é", "e\N{COMBINING ACUTE ACCENT}", 1), ""),
    "title and gaps": ("Results,,,\n\n" + CLEAN.replace("\n", "\n\n,,,\n", 4), ""),
    "padded": (CLEAN.replace(",", " , "), ""),
    "trailing commas": (CLEAN.replace("\n", ",\n"), ""),
    "remarks": (FRAME.assign(remark=["fine", "ok"] * 15).to_csv(index=False), "--ignore remark"),
    "one remark": (FRAME.assign(remark="fine").to_csv(index=False), ""),
    "large offset": (FRAME.assign(u=X[:, 0] + 1e9).to_csv(index=False), ""),
    "npz": ({"X": X, "y": NAMES, "notes": np.array([{}])}, ""),
    "npz, unnamed": ({"arr_0": X, "arr_1": Y[:, None]}, ""),
    "npz, one-hot": ({"spectra": X, "kinds": np.eye(3)[Y]}, "--label kinds"),
}


@pytest.mark.parametrize("form", SAME)
def test_every_form_gives_the_same_rows(load, form):
    data = load(*SAME[form])
    check_rows(data.rows)
    assert (data.outputs, data.is_regression) == (3, False)


def changed(line, column, cell):
    rows = [row.split(",") for row in CLEAN.splitlines()]
    rows[line - 1][column - 1] = cell
    return "\n".join(map(",".join, rows))


REFUSED = {
    "line 7, column 'v': 'x' is not a number": ("\n# note\n" + changed(5, 2, "x"), ""),
    "line 9, column 'w': 'inf' is not a finite": (changed(9, 3, "inf"), ""),
    "'1_0' is not a number": (changed(9, 3, "1_0"), ""),
    "'#DIV/0!' is not a number": (changed(9, 1, "#DIV/0!"), ""),
    "line 32, column 'id': 'Total' is not": (FRAME.to_csv(index_label="id") + "Total,1,2,3,a", ""),
    "Expected 4 fields in line 6, saw 5": (changed(6, 1, "1,5"), ""),
    "4 names in its header, but 5 cells in line 2": (changed(2, 1, "1,5"), ""),
    "could be names or data": (SAME["years"][0], ""),
    "mixes words and values": (changed(2, 1, "5.1x").partition("\n")[2], ""),
    "labels could be in column 'kind', 'remark'": (SAME["remarks"][0], ""),
    "'1,234' could be a fraction or thousands": ("a;b\n1,234;5\n987;6\n", ""),
    "'1.5' is not a number with the decimal sign ','": ("a;b\n1,5;5\n1.5;6\n", "--label none"),
    "'2,5' is not a number with the decimal sign '.'": ("a;b\n" + "1.5;2,5\n0.5;3,5\n" * 9, ""),
    "30 different ones": ({"x": X, "y": np.arange(30)}, "--task classification"),
    "regression needs numbers": (CLEAN, "--task regression"),
    "--task needs labels": (X, "--task regression"),
    "labels of mine.npz are missing": ({"x": X, "y": np.full(30, np.nan)}, ""),
    "'sort' is not among the columns: 'u', 'v', 'w', 'kind'": (CLEAN, "--label sort"),
    "the name of 2 columns": (changed(1, 1, "kind"), "--label kind"),
    "not UTF-8": (CLEAN.encode("utf-16"), ""),
    "holds no table": ("", ""),
    "separate its columns by": ("1\n2\n3\n", ""),
    "too few rows": (X[:4], ""),
    "an infinity in row 2": (np.where(np.arange(30)[:, None] == 2, np.inf, X), ""),
    "missing pixels": (np.where(X > 19, np.nan, X), "--image 3 1"),
    "beyond 3e38": (X * 1e300, ""),
    r"shape \(30,\), not": (X[:, 0], ""),
    "not real numbers": (X.astype(str), ""),
    "'y' in mine.npz cannot be read.*Object arrays": ({"x": X, "y": NAMES.astype(object)}, ""),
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


@pytest.mark.parametrize("delimiter", ";\t|")
@pytest.mark.parametrize("late", ["1.200", "1,200"])
def test_a_column_has_one_reading_however_late_its_first_sign(load, delimiter, late):
    def table(*last):
        rows = [("a", "b"), ("0", "0"), *[("827", "3")] * 150, (late, "3"), *last]
        return "".join(delimiter.join(row) + "\n" for row in rows)

    with pytest.raises(ValueError, match=f"line 153, column 'a': '{late}' could be a fraction"):
        load(table())
    fraction, thousands = (",", ".") if "," in late else (".", ",")
    for sign, expected in (fraction, [1, 1.2 / 827]), (thousands, [827 / 1200, 1]):
        for data in load(table(), f"--decimal {sign}"), load(table(("0", f"2{sign}5"))):
            np.testing.assert_allclose(data.rows.x_train[[1, 121], 0], expected, rtol=1e-6)


def test_text_and_missing_values_are_encoded_by_the_training_rows_alone(load):
    # Every fifth row is held out.
    sizes = ["1", "", "3", "9", "100", "NA", "5", "3", "2", ""]
    sites = ["NA", "EU", "NA", "EU", "Mars", "EU", "NA", "EU", "NA", "EU"]
    table = pd.DataFrame({"size": sizes, "site": sites}).to_csv(index=False)
    data = load(table, "--label none")
    # The features: EU, NA, the size from 1 to 9 with a median of 3, and whether it is missing.
    assert data.rows.x_train[:3].tolist() == [[0, 1, 0, 0], [1, 0, 0.25, 1], [0, 1, 0.25, 0]]
    assert data.rows.x_test.tolist() == [[0, 0, 1, 0], [1, 0, 0.25, 1]]
    assert "median: 3." in " ".join(data.note.split())


def test_a_table_of_words_keeps_its_first_row_unless_it_is_names(load):
    rows = "e,x,1\np,b,2\ne,b,3+\np,x,3+\n" * 10
    for header in "", "class,cap,rings\n":
        data = load(header + rows, "--label 1")
        assert (data.rows.x_train.shape, data.rows.x_test.shape) == ((32, 5), (8, 5))


@pytest.mark.parametrize(
    ("y", "flags", "is_regression"),
    [
        (np.arange(100) / 7, "", True),
        (np.arange(100) * 3, "", True),
        (np.arange(100) % 40 + 18, "", True),
        (np.arange(100) % 5, "--task regression", True),
        (np.arange(100) % 3 * 5, "", False),
        (np.arange(200) % 40, "", False),
        (np.arange(200) % 40 + 18, "--task classification", False),
    ],
)
def test_numbers_are_classes_or_a_target(load, rng, y, flags, is_regression):
    data = load({"x": rng.random((len(y), 2)), "y": y}, flags)
    assert data.is_regression == is_regression
    if is_regression:
        train = np.delete(np.sort(y), np.s_[2::5])
        expected = (np.sort(y)[2::5] - train.mean()) / train.std()
        np.testing.assert_allclose(np.sort(data.rows.y_test), expected, atol=1e-6)


@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
@pytest.mark.parametrize("content", [b"", b"a,b\n1,2\n"])
def test_a_file_of_another_kind_is_named(run, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    status, _, errors = run(f"--data {name}")
    assert status == 2
    assert f"{name} cannot be read as a {name[1:]} file" in errors


def test_accented_names_work_under_an_ascii_locale(tmp_path, pytestconfig):
    (tmp_path / "a.csv").write_bytes(CLEAN.replace("kind", "espèce").encode())
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}
    flags = "--data a.csv --label espèce --steps 2 --optimizers sgd=0.1"
    output = subprocess.check_output(
        [sys.executable, "-m", "psd", *flags.split()],
        cwd=tmp_path,
        env=os.environ | locale | {"PYTHONPATH": str(pytestconfig.rootpath)},
    )
    assert rb"3 classes ('B\xe9', 'None', 'a b')" in output


def test_the_note_says_what_was_chosen(load):
    assert " ".join(load(FRAME.to_csv()).note.split()) == (
        "Read 30 rows of 3 features, in 3 classes ('Bé', 'None', 'a b'). Columns: 'u', 'v', 'w'; "
        "labels in 'kind'. Columns left out: 1. Each feature is scaled to [0, 1]. 24 rows "
        "train and 6 are held out."
    )


@pytest.mark.parametrize("write", [saved_text, lambda x: pd.DataFrame(x).to_csv(index=False)])
def test_a_binary_matrix_loses_no_row_and_no_column(load, rng, write):
    data = load(write(x := rng.random((20, 6)) < 0.5))
    np.testing.assert_array_equal(data.rows.x_test, x[4::5])
    assert (len(data.rows.x_train), data.has_labels) == (16, False)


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
