import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest

from psd._cli import _comparison


def rows(output):
    return [line.split() for line in output.split("\n\n")[1].splitlines()[1:]]


def test_the_demo(run, tmp_path, monkeypatch):
    # Each point of a curve is an exact likelihood, and only the last is printed.
    monkeypatch.setattr(_comparison, "_CURVE_POINTS", 2)
    status, output, errors = run("--steps 100")
    assert (status, errors) == (0, "")
    scores = {row[0]: float(row[-1]) for row in rows(output)}
    assert " ".join(scores) == "sgd adagrad rmsprop ssd ssd-f adaspectral rmsspectral"
    assert "test log-likelihood" in output
    assert "ssd-f is the same as ssd" in output
    assert scores["ssd-f"] == scores["ssd"]
    assert "independent units would score -27.21" in output
    assert min(scores.values()) > -26.5
    assert scores["rmsspectral"] > max(scores["sgd"], scores["adagrad"], scores["rmsprop"])
    assert (tmp_path / "psd-rbm-digits.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("model", ["mlp", "cnn --channels 8"])
def test_networks_learn(run, tmp_path, model):
    status, output, _ = run(
        f"--model {model} --epochs 5 --batch-size 100 --trials 1 --output net.svg"
    )
    assert status == 0
    assert [row[0] for row in rows(output)] == ["adam", "muon", "adamspectral"]
    assert all(row[2] == "75" and 60 < float(row[-1]) <= 100 for row in rows(output))
    assert "test accuracy" in (tmp_path / "net.svg").read_text()


def test_a_large_rbm_is_scored_with_bounds(run, monkeypatch):
    monkeypatch.setattr(_comparison, "_TEMPERATURES", 100)
    status, output, _ = run("--hidden 30 --steps 2 --optimizers default")
    assert status == 0
    assert re.search(r"default .* -[\d.]+ \(-[\d.]+ to -[\d.]+\)", output)


def test_the_others_go_on_after_a_divergence(run):
    status, output, _ = run("--steps 40 --hidden 8 --optimizers sgd=1e38 rmsprop=0.03")
    assert status == 0
    assert [row[4] == "diverged" for row in rows(output)] == [True, False]
    assert "Best: rmsprop." in output


def test_no_result_is_a_failure(run, tmp_path):
    status, _, errors = run("--steps 5 --optimizers sgd=1e38")
    assert status == 1
    assert "every optimizer diverged" in errors
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--colour", "unrecognized"),
        ("--data svhn", "'svhn' is neither one of digits"),
        ("--data mnist", "could not download train-images"),
        ("--data nowhere.csv", "nowhere.csv does not exist"),
        ("--data a.csv --folder .", "--folder is for a download"),
        ("--trials -1", "--trials: expected"),
        ("--label y", "--label is for your own"),
        ("--data a.npy --ignore id", "--ignore is for a table"),
        ("--data a.npy --image 4", "a height, a width"),
        ("--folder .", "--data must name"),
        ("--data mnist --folder nowhere", "nowhere does not exist"),
        ("--data cifar10 --folder .", "data_batch_1.bin is not in"),
        ("--steps 0", "--steps: expected a whole number above 0"),
        ("--seconds nan", "--seconds: expected"),
        ("--seed -1", "--seed: expected"),
        ("--steps 1 --epochs 1", "not allowed with"),
        ("--hidden 4 4", "one hidden layer"),
        ("--channels 4", "--channels is for"),
        ("--model mlp --gibbs-steps 2", "--gibbs-steps is for"),
        ("--model cnn --channels 2 2 2 2", "--channels"),
        ("--optimizers sgd lbfgs", "'lbfgs' is not one of sgd"),
        ("--optimizers sgd=fast", "not 'fast'"),
        ("--optimizers default=1", "its own step size"),
        ("--output plot.txt", "must end in"),
        ("--output nowhere/plot.png", "no folder nowhere"),
    ],
)
def test_bad_input_gets_one_line_before_any_training(run, flags, cause):
    status, output, errors = run(flags)
    assert (status, output) == (2, "")
    assert re.fullmatch(f"psd: error: .*{cause}.*\n", errors)


@pytest.fixture
def no_extras(monkeypatch):
    monkeypatch.delenv("PSD_CACHE")
    for name in "matplotlib", "pandas", "pooch", "sklearn":
        monkeypatch.setitem(sys.modules, name, None)


def test_with_no_extras_the_demo_runs_and_says_what_would_add_to_it(run, no_extras, tmp_path):
    status, output, errors = run("--steps 100 --hidden 12 --optimizers sgd rmsspectral")
    assert (status, errors) == (0, "")
    assert "on generated 8x8 bars" in output
    assert float(rows(output)[1][-1]) > -33  # seeds give -29 to -31, independent pixels -39.7
    assert output.endswith("install 'scikit-learn>=1.7' 'matplotlib>=3.9'\n")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "packages"),
    [
        ("--output plot.png", "matplotlib"),
        ("--data digits", "scikit-learn and matplotlib"),
        ("--data mnist", "pooch and matplotlib"),
        ("--data mine.csv", "pandas and matplotlib"),
    ],
)
def test_one_command_installs_all_that_is_missing(run, no_extras, monkeypatch, flags, packages):
    Path("mine.csv").write_text("1,2\n3,5\n4,4\n")
    status, output, errors = run(flags)
    assert (status, output) == (2, "")
    assert f"needs {packages}. Run: " in errors


def test_an_interrupt_leaves_no_traceback(run, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(_comparison, "fit", interrupt)
    assert run("")[::2] == (130, "psd: error: interrupted\n")


@pytest.mark.parametrize(("flag", "status"), [("--help", 0), ("--colour", 2)])
def test_the_module_passes_the_status_on(monkeypatch, flag, status):
    monkeypatch.setattr(sys, "argv", ["psd", flag])
    monkeypatch.setitem(sys.modules, "gc", mock.Mock())
    with pytest.raises(SystemExit, match=str(status)):
        runpy.run_module("psd", run_name="__main__")
