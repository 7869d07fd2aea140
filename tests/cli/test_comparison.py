import itertools
import math

import numpy as np
import pytest

import psd
from psd._cli import _table
from psd._cli._arguments import parse
from psd._cli._contenders import NAMES
from psd._cli._experiment import prepare
from psd._cli._training import Result, train


def experiment_of(flags):
    return prepare(parse(flags.split()))


def test_a_run_is_the_plain_call_of_fit_with_those_flags():
    experiment = experiment_of(
        "--hidden 6 --gibbs-steps 2 --batch-size 500 --epochs 3 --seed 7 --optimizers rmsprop=0.03"
    )
    result = train(experiment, *experiment.contenders)
    data, rbm = psd.datasets.load_digits(), psd.models.RBM(64, 6, gibbs_steps=2)
    optimizer = psd.optim.rmsprop(psd.optim.LinearDecay(0.03, 9, hold=0.5))
    run = psd.fit(rbm, data.x_train, optimizer=optimizer, epochs=3, batch_size=500, rng=7)
    np.testing.assert_array_equal(result.run.params["weight"], run.params["weight"])
    expected = rbm.log_likelihood(run.params, psd.datasets.binarize(data.x_test))
    assert result.scores[-1] == expected.value


def test_on_large_rows_rmsspectral_leaves_the_visible_biases_to_rmsprop(tmp_path, rng):
    np.save(path := tmp_path / "x.npy", rng.random((20, 65)))
    experiment = prepare(parse(["--data", str(path), "--optimizers", "rmsprop", "rmsspectral"]))
    params = experiment.model.init()
    grads = {name: rng.standard_normal(param.shape) for name, param in params.items()}
    optimizers = (contender.optimizer(8) for contender in experiment.contenders)
    plain, spectral = (opt.step(params, grads, opt.init(params))[0] for opt in optimizers)
    alike = [name for name in params if np.array_equal(plain[name], spectral[name])]
    assert alike == ["visible_bias"]
    assert "visible biases take rmsprop's" in _table.heading(experiment)


@pytest.mark.parametrize("model", ["rbm", "mlp", "cnn"])
def test_every_optimizer_shares_one_schedule(model):
    *named, default = experiment_of(f"--model {model} --optimizers {' '.join(NAMES)}").contenders
    assert default.optimizer(8) is None
    for contender in named:
        rules = contender.optimizer(8).rules({"weight": np.zeros((2, 2))})
        rates = rules["weight"].learning_rate
        schedule = rates["weight"] if isinstance(rates, dict) else rates
        assert schedule == psd.optim.LinearDecay(contender.step_size, 8, hold=0.5)


def test_ssd_has_the_published_step_sizes(data_dir):
    [ssd] = experiment_of(f"--data silhouettes --folder {data_dir} --optimizers ssd").contenders
    rates = {name: rate(0) for name, rate in ssd.optimizer(8).learning_rate.items()}
    expected = {"weight": 1 / math.sqrt(784 * 500), "visible_bias": 1 / 784, "hidden_bias": 1 / 500}
    assert rates == pytest.approx(expected)


@pytest.mark.parametrize("name", ["sgd", "default"])
def test_a_budget_of_seconds_ends_with_the_schedule(monkeypatch, name):
    ticks = itertools.count()
    monkeypatch.setattr("psd.training._progress._now", lambda: next(ticks) / 100)
    experiment = experiment_of(f"--seconds 2 --hidden 4 --gibbs-steps 1 --optimizers {name}")
    result = train(experiment, *experiment.contenders)
    assert (result.run.state.step, result.seconds[-1]) == (200, pytest.approx(2))
    rules = result.run.optimizer.rules(result.run.params)
    assert {rule.learning_rate.steps for rule in rules.values()} == {200}
    assert len(result.scores) == 21


def test_validation_never_sees_the_test_rows(monkeypatch):
    data = psd.datasets.load_digits()
    blank = data._replace(x_test=np.full_like(data.x_test, np.nan))
    monkeypatch.setattr(psd.datasets, "load_digits", lambda: blank)
    experiment = experiment_of("--validation")
    assert len(experiment.data[0]) == 1442 - 288
    assert experiment.score.measure(experiment.model.init()) == pytest.approx(-44.4, abs=0.2)


@pytest.mark.parametrize(("hidden", "sign"), [(16, 1), (100, -1)])
def test_the_verdict_follows_the_direction_of_the_score(hidden, sign):
    experiment = experiment_of(f"--hidden {hidden} --optimizers sgd rmsprop ssd")
    curves = sign * np.array([[0, 1, 2, 2], [1, 2, 2, 3], [4, 2, 4, 5]])
    results = [
        Result(contender, [1, 2, 3, 4], list(curve))
        for contender, curve in zip(experiment.contenders, curves, strict=True)
    ]
    assert _table.verdict(experiment, results).strip() == (
        f"Best: ssd. It holds {3 * sign}.00 or better from 3.00 s on;\n"
        "the best Euclidean optimizer, rmsprop, from 4.00 s on."
    )


def test_a_tie_is_not_called_a_win():
    experiment = experiment_of("--model mlp")
    results = [Result(c, [1], [s]) for c, s in zip(experiment.contenders, [9, 8, 9], strict=True)]
    assert _table.verdict(experiment, results).strip() == "Best: adam = adamspectral."


def test_an_exact_final_likelihood_is_not_called_annealed():
    experiment = experiment_of("--hidden 22")
    assert "annealing" not in experiment.score.note
    remark = experiment.score.remark(experiment.model.init())
    assert float(remark.removeprefix("  log p ")) == pytest.approx(-44.4, abs=0.2)
