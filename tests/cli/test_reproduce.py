import json
import math

import pytest

import psd
from psd._cli import _reproduce, _studies, main
from psd._cli._studies import Protocol, Study
from psd.models import CNN, RBM
from psd.training._checkpoints._files import locked

TINY_RBM, TINY_CNN = RBM(64, 8, gibbs_steps=1), CNN((8, 8, 1), [8], [10], kernel_size=3)
TINY = {
    "rbm": Study(
        "digits",
        "nothing",
        paper=Protocol(
            TINY_RBM, {"sgd": (30,), "ssd": (10**4,)}, equal_time=True, scored="training"
        ),
        short=Protocol(TINY_RBM, {"default": (40,), "sgd": (20, 40)}, 50, {"sgd": (1, 4)}),
    ),
    "cnn": Study(
        "digits",
        "nothing",
        paper=Protocol(TINY_CNN, {"rmsspectral": (2,)}),
        short=Protocol(TINY_CNN, {"default": (3, 50)}, target=70),
        whitens=True,
    ),
}


@pytest.fixture
def reproduce(tmp_path, monkeypatch):
    for name, study in TINY.items():
        monkeypatch.setitem(_studies.STUDIES, name, study)
    monkeypatch.chdir(tmp_path)

    def run(flags, output="out"):
        status = main(["reproduce", *flags.split(), "--folder", ".", "--output", output])
        files = list((tmp_path / output).glob("*.json"))
        return json.loads(files[0].read_text()) if status == 0 else status

    return run


def without_times(record):
    return [run | {"seconds": None, "curve": run["curve"]["value"]} for run in record["runs"]]


def test_the_numbers_are_those_of_fit(reproduce, tmp_path):
    record, data = reproduce("rbm"), psd.datasets.load_digits()
    scale, tried = record["sweeps"]["sgd"].values()
    assert scale == max(tried, key=lambda pair: pair[1] or -math.inf)[0]
    sgd = psd.optim.sgd(psd.optim.LinearDecay(0.1 * scale, 40))
    for run, optimizer in (record["runs"][0], None), (record["runs"][2], sgd):
        params = psd.fit(
            TINY_RBM, data.x_train, optimizer=optimizer, steps=40, batch_size=50
        ).params
        assert (
            run["score"]
            == TINY_RBM.log_likelihood(params, psd.datasets.binarize(data.x_test)).value
        )
    assert sorted(path.suffix for path in (tmp_path / "out").iterdir()) == [".json", ".png"]


@pytest.mark.parametrize(("name", "reports"), [("rbm", 4), ("rbm", 10), ("rbm", 25), ("cnn", 3)])
def test_an_interrupted_run_goes_on_to_the_same_numbers(reproduce, monkeypatch, name, reports):
    point, calls = _reproduce.Reproduction._curve_point, []

    def interrupted_once(*args):
        calls.append(None)
        if len(calls) == reports:
            raise KeyboardInterrupt
        return point(*args)

    monkeypatch.setattr(_reproduce.Reproduction, "_curve_point", interrupted_once)
    assert reproduce(name) == 130
    resumed, points = reproduce(name), len(calls) - 1
    assert without_times(resumed) == without_times(reproduce(name, "whole"))
    assert len(calls) - 1 == 2 * points


def test_a_damaged_checkpoint_is_reported_in_a_line_and_kept(reproduce, tmp_path, capsys):
    (tmp_path / "out").mkdir()
    (path := tmp_path / "out" / "rbm-short-seed0.default-40.npz").write_bytes(b"PK\3\4")
    assert reproduce("rbm") == 1
    assert "is truncated" in capsys.readouterr().err
    assert path.read_bytes() == b"PK\3\4"


def test_a_second_command_on_the_same_results_is_refused(reproduce, tmp_path, capsys):
    (tmp_path / "out").mkdir()
    with locked(tmp_path / "out" / "rbm-short-seed0.json"):
        assert reproduce("rbm") == 1
    assert "in use by another run" in capsys.readouterr().err


def test_a_series_of_budgets_stops_at_its_target(reproduce):
    (run,) = reproduce("cnn")["runs"]
    assert run["score"] >= 70


def test_equal_time_stops_the_later_runs(reproduce):
    first, second = reproduce("rbm --protocol paper")["runs"]
    assert second["steps"] < second["budget"]
    assert second["seconds"] >= first["seconds"]


@pytest.mark.parametrize("content", ['{"settings": {}, "sweeps": {}, "runs": []}', "[1]", "notes"])
def test_other_results_are_not_overwritten(reproduce, tmp_path, capsys, content):
    (tmp_path / "out").mkdir()
    (path := tmp_path / "out" / "rbm-short-seed0.json").write_text(content)
    assert reproduce("rbm") == 2
    assert "choose another --output" in capsys.readouterr().err
    assert path.read_text() == content


@pytest.mark.parametrize("name", [name for name in _studies.STUDIES if name not in TINY])
def test_every_protocol_names_real_optimizers(name):
    for protocol in _studies.STUDIES[name].paper, _studies.STUDIES[name].short:
        assert set(protocol.sweeps) <= set(protocol.budgets) <= {"default", *psd.presets.NAMES}


def test_the_papers_optimizers_train_by_plain_pcd():
    protocols = [p for study in _studies.STUDIES.values() for p in (study.paper, study.short)]
    rbms = [
        p.model for p in protocols if isinstance(p.model, RBM) and set(p.budgets) != {"default"}
    ]
    assert [rbm.persistent and not rbm.balance_modes for rbm in rbms] == [True] * 6
