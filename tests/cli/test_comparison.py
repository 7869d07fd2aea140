import itertools
import math

import numpy as np
import pandas as pd
import pytest
from sklearn import dummy, metrics

import psd
from psd._cli import _comparison
from psd._cli._arguments import NAMES
from psd._cli._comparison import Result, search
from psd._cli._report import Report
from psd.models import Estimate


def comparison_of(flags):
    return Report(flags.split()).comparison


def test_a_run_is_the_plain_call_of_fit_with_those_flags():
    comparison = comparison_of(
        "--hidden 6 --gibbs-steps 2 --batch-size 500 --epochs 3 --seed 7 --optimizers rmsprop=0.03"
    )
    result = comparison.train(*comparison.contenders[0])
    data, rbm = psd.datasets.load_digits(), psd.models.RBM(64, 6, gibbs_steps=2)
    optimizer = psd.optim.rmsprop(psd.optim.LinearDecay(0.03, 9, hold=0.5))
    run = psd.fit(rbm, data.x_train, optimizer=optimizer, epochs=3, batch_size=500, rng=7)
    np.testing.assert_array_equal(result.run.params["weight"], run.params["weight"])
    expected = rbm.log_likelihood(run.params, psd.datasets.binarize(data.x_test))
    assert result.final == expected
    assert result.scores[-1] == pytest.approx(expected.value)


def test_default_is_fit_with_no_settings():
    comparison = comparison_of("--model mlp --hidden 8 --optimizers default")
    result = comparison.train(*comparison.contenders[0])
    run = psd.fit(psd.models.MLP([64, 8, 10]), *psd.datasets.load_digits()[:2])
    np.testing.assert_array_equal(result.run.params["0.weight"], run.params["0.weight"])


@pytest.mark.parametrize("best", [0.02, 0.3, 1, 2, 7, 60])
def test_the_search_comes_within_a_factor_of_two_in_seven_trials(best):
    tried = []

    def loss_of(size):
        tried.append(size)
        return math.inf if size > 5 * best else abs(math.log(size / best))

    assert 0.5 <= search(loss_of, 1.0, 7) / best <= 2
    assert len(tried) == len(set(tried)) == 7


def test_the_search_crosses_a_plateau():
    def loss_of(size):
        return 1 + 1e-4 * size if size < 20 else abs(math.log(size / 50)) / 2

    assert 25 < search(loss_of, 1.0, 7) < 100


def test_the_search_finds_the_lower_of_two_minima():
    # As on a small table, where middling steps overfit and very long ones learn little.
    def loss_of(size):
        return min(abs(math.log(size / 0.25)), 0.5 + abs(math.log(size / 36)))

    assert 0.125 < search(loss_of, 1.0, 7) < 0.5


def test_with_no_trials_the_step_sizes_are_the_published_ones():
    comparison = comparison_of("--trials 0 --steps 1 --hidden 4 --optimizers ssd")
    assert comparison.train(*comparison.contenders[0]).step_size == 1 / 16


@pytest.mark.parametrize("model", ["rbm --hidden 4", "mlp", "cnn --channels 2"])
def test_every_optimizer_gets_the_same_effort_and_no_trial_sees_a_test_row(monkeypatch, model):
    comparison = comparison_of(f"--model {model} --steps 4 --optimizers {' '.join(NAMES[:-1])}")
    calls = []

    def fit(model, x, *y, optimizer, steps, rng, batch_size, **options):
        calls.append((len(x), steps, rng, batch_size))
        return psd.fit(model, x, *y, optimizer=optimizer, steps=1, batch_size=2, **options)

    monkeypatch.setattr(_comparison, "fit", fit)
    for contender in comparison.contenders:
        comparison.train(*contender)
    rows, batch_size = comparison.search_rows, comparison.batch_size
    each = [(len(rows.x_train), 4, 0, batch_size)] * 7 + [(1442, 4, 0, batch_size)]
    assert calls == each * len(NAMES[:-1])
    held_out, training = (
        {x.tobytes() for x in xs} for xs in (rows.x_test, comparison.data.rows[0])
    )
    assert held_out <= training - {x.tobytes() for x in rows.x_train}


def test_ssd_has_the_published_ratios_and_the_shared_schedule():
    optimizer = _comparison._optimizer("ssd", 1 / 8, psd.models.RBM(16, 4), steps=8)
    peaks = {"weight": 1 / 8, "visible_bias": 1 / 16, "hidden_bias": 1 / 4}
    rates = {name: psd.optim.LinearDecay(peak, 8, hold=0.5) for name, peak in peaks.items()}
    assert optimizer == psd.optim.ssd(rates)


@pytest.mark.parametrize("name", ["sgd=0.1", "default"])
def test_a_budget_of_seconds_ends_with_the_schedule(monkeypatch, name):
    ticks = itertools.count()
    monkeypatch.setattr("psd.training._progress._now", lambda: next(ticks) / 100)
    comparison = comparison_of(f"--seconds 2 --hidden 4 --gibbs-steps 1 --optimizers {name}")
    result = comparison.train(*comparison.contenders[0])
    assert (result.run.state.step, result.seconds[-1]) == (200, pytest.approx(2))
    assert "steps=200" in repr(result.run.optimizer)


def test_validation_never_sees_the_test_rows(monkeypatch):
    data = psd.datasets.load_digits()
    blank = data._replace(x_test=np.full_like(data.x_test, np.nan))
    monkeypatch.setattr(psd.datasets, "load_digits", lambda: blank)
    comparison = comparison_of("--validation")
    assert len(comparison.data.rows.x_train) + len(comparison.data.rows.x_test) == 1442
    assert comparison.score(comparison.model.init()) == pytest.approx(-44.4, abs=0.2)


def test_the_baselines_are_those_of_simple_models(tmp_path, rng):
    np.savez(tmp_path / "classes.npz", x=rng.random((100, 2)), y=np.arange(100) < 30)
    assert comparison_of(f"--data {tmp_path}/classes.npz").baseline() == ("the majority class", 70)

    np.savez(tmp_path / "values.npz", x=rng.random((30, 2)), y=rng.exponential(size=30))
    x, y, x_test, y_test = (comparison := comparison_of(f"--data {tmp_path}/values.npz")).data.rows
    expected = 100 * dummy.DummyRegressor().fit(x, y).score(x_test, y_test)
    assert comparison.baseline()[1] == pytest.approx(expected, abs=1e-3)

    x, _, x_test, _ = (comparison := comparison_of("--hidden 2")).data.rows
    on = (x.sum(axis=0).ravel() + 1) / (len(x) + 2)
    params = {"weight": np.zeros((2, 64)), "hidden_bias": np.zeros(2)}
    params["visible_bias"] = np.log(on / (1 - on), dtype=float)
    expected = comparison.model.log_likelihood(params, psd.datasets.binarize(x_test)).value
    assert comparison.baseline()[1] == pytest.approx(expected, abs=1e-3)


def test_a_regression_on_text_and_gaps_is_learnt(tmp_path, rng):
    size, site = rng.random(200), rng.choice(["NA", "EU", "AS"], 200)
    size[:5] = 0.5
    price = 1e6 + 3e4 * size + 2e4 * (site == "NA")
    size[:5] = np.nan
    pd.DataFrame({"size": size, "site": site, "price": price}).to_csv(tmp_path / "a.csv")
    comparison = comparison_of(f"--data {tmp_path}/a.csv --label price --steps 100")
    result, rows = comparison.train(*comparison.contenders[-1]), comparison.data.rows
    predicted = comparison.model.predict(result.run.params, rows.x_test)
    assert result.final.value == pytest.approx(100 * metrics.r2_score(rows.y_test, predicted))
    assert result.final.value > 95


def verdict_of(flags, curves, margin=0, spread=0):
    results = (report := Report(f"--model mlp {flags}".split())).results
    for contender, curve in zip(report.comparison.contenders, curves, strict=True):
        results.append(Result(*contender, list(range(1, len(curve) + 1)), curve))
        results[-1].final = Estimate(curve[-1], curve[-1] - margin, curve[-1] + margin)
        results[-1].by_row = spread * len(results) * np.array([-1, 1] * 50)
    return report.verdict().strip()


def test_the_verdict_gives_the_time_from_which_a_score_is_held():
    curves = [[0, 10, 20, 20], [10, 20, 20, 30], [40, 20, 40, 50]]
    assert verdict_of("--optimizers sgd rmsprop ssd", curves) == (
        "For comparison, the majority class would score 10.14.\n"
        "Best: ssd.\nIt holds 30.00 or better from 3.00 s on;\n"
        "the best Euclidean optimizer, rmsprop, from 4.00 s on."
    )


def test_a_tie_is_not_called_a_win():
    tie = "Best: adamspectral. Within two standard errors of it: adam."
    assert "Within" not in verdict_of("", [[89], [80], [90]], spread=2)
    assert verdict_of("", [[89], [80], [90]], spread=3).endswith(tie)
    assert verdict_of("", [[89], [80], [90]], margin=1).endswith(tie)


def test_nothing_is_called_best_unless_it_beats_the_baseline():
    assert verdict_of("", [[9], [8], [10]]).endswith("No optimizer does better than that.")
