import math

import numpy as np
import pytest

import psd
from tests.helpers import assert_identical
from tests.training.checkpoints import MLP, X, Y, assert_refused, assert_same_run, fit, interrupted

# The labels are noise, so the loss on other rows soon rises.
OVERFIT = {
    "optimizer": psd.optim.adamspectral(0.03, rank=2),
    "validation": (X[::-1] ** 2, Y),
    "steps": 200,
    "patience": 3,
}


def descend(validation, **options):
    """Step n leaves the parameter at n."""
    options = {"optimizer": psd.optim.sgd(1), "steps": 8, "patience": 2} | options

    def slope(w, batch, rng):
        return -w[0], -np.ones(1)

    return psd.fit(slope, params=np.zeros(1), validation=validation, **options)


@pytest.mark.parametrize(
    ("losses", "best", "last"),
    [
        ([5, 4, 6, 3, 3, 4, 0, 0], 4, 6),
        ([5, 4, 3, 2, 1, 0, -1, 0], 7, 8),
        ([5, 4, 3, 2, 1, 0, -1, -2], 8, 8),
        ([math.nan, 4, math.nan, 5, 0, 0, 0, 0], 2, 4),
    ],
)
def test_it_stops_so_many_reports_after_the_best_and_returns_that_one(losses, best, last):
    run = descend(lambda w: losses[int(w[0]) - 1])
    assert (run.params[0], run.state.step, run.history["step"][-1]) == (best, best, last)


def test_the_result_is_that_of_a_run_that_ends_at_the_best_report():
    run = fit("mlp", **OVERFIT)
    assert run.history["step"][-1] == run.state.step + 3 * 4 < 200
    assert MLP.evaluate(run.params, *OVERFIT["validation"])["loss"] == min(
        run.history["validation_loss"]
    )
    short = fit("mlp", **OVERFIT | {"steps": run.state.step, "patience": None})
    assert_identical((run.params, run.state), (short.params, short.state))


@pytest.mark.parametrize("options", [{}, {"batch_size": None}, {"sampling": "replacement"}])
def test_without_validation_a_tenth_is_held_out_and_never_trained_on(options):
    trained, scored = set(), set()

    class Spy(psd.models.Model):
        def batch_gradient(self, params, batch, carry, key):
            trained.update(batch[0])
            return 1.0, 0 * params, None

        def scores(self, params, data):
            scored.update(data[0])
            return {"loss": 1.0}

    options = {"batch_size": 9, "optimizer": psd.optim.sgd(1), "epochs": 50} | options
    psd.fit(Spy(), np.arange(50), params=np.ones(1), patience=20, **options)
    assert len(scored) == 5
    assert trained == set(range(50)) - scored


def test_statistics_are_measured_anew_for_validation_and_at_the_end():
    class Counting(psd.models.Model):
        def batch_gradient(self, params, batch, carry, key):
            return 0.0, {"w": -np.ones(1), "copy": None}, None

        def calibrated(self, params, data, batch_size):
            return params | {"copy": params["w"]}

    options = {"params": {"w": np.zeros(1), "copy": np.zeros(1)}, "optimizer": psd.optim.sgd(1)}
    assert psd.fit(Counting(), steps=5, **options).params["copy"] == 5
    options |= {"validation": lambda params: abs(params["copy"][0] - 3), "patience": 1}
    assert psd.fit(Counting(), steps=5, **options).params["copy"] == 3


def test_a_score_that_learning_raises_is_refused_but_an_overfitted_loss_is_not():
    with pytest.raises(ValueError, match="lower is better"):
        descend(lambda w: w[0])
    assert descend(lambda w: (w[0] - 1) ** 2).params[0] == 1
    assert descend(lambda w: {"loss": w[0]}).params[0] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation": lambda w: {"accuracy": 1}}, 'dict with a "loss"'),
        ({"validation": lambda w: math.nan}, "no validation loss was finite"),
        ({"validation": None}, "needs validation="),
        ({"validation": sum, "patience": 0}, "patience must be at least 1"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        descend(**options)


@pytest.mark.parametrize("reports_after_best", [0, 1, 3])
def test_a_run_resumes_exactly_and_its_file_holds_the_best(tmp_path, reports_after_best):
    path, whole = tmp_path / "run.npz", fit("mlp", **OVERFIT)
    interrupted("mlp", path, whole.state.step + 4 * reports_after_best, **OVERFIT)
    assert_same_run(fit("mlp", checkpoint=path, **OVERFIT), whole)
    assert_same_run(psd.load(path), whole)
    # A finished run takes no step.
    assert_same_run(fit("mlp", checkpoint=path, callbacks=[pytest.fail], **OVERFIT), whole)


def test_more_patience_goes_on_and_other_validation_rows_are_refused(tmp_path):
    fit("mlp", checkpoint=(path := tmp_path / "run.npz"), **OVERFIT)
    other, longer = OVERFIT | {"validation": (X, Y)}, OVERFIT | {"patience": 6}
    assert_refused(path, lambda: fit("mlp", checkpoint=path, **other), "other data")
    assert_same_run(fit("mlp", checkpoint=path, **longer), fit("mlp", **longer))


def test_a_callback_gets_the_best_returned_and_leaves_the_last_step_in_the_file(tmp_path):
    path, whole = tmp_path / "run.npz", fit("mlp", **OVERFIT)
    stop = [lambda run: run.state.step > whole.state.step]
    assert_identical(fit("mlp", checkpoint=path, callbacks=stop, **OVERFIT).params, whole.params)
    assert psd.load(path).state.step == whole.state.step + 4
    assert_same_run(fit("mlp", checkpoint=path, **OVERFIT), whole)
