"""The training loop on a user's function: batches, history, callbacks and checks."""

import numpy as np
import pytest

import psd
from psd.optim import rmsprop, sgd
from tests.helpers import assert_close, assert_identical, to_numpy, to_xp

ROWS = np.arange(13.0)


def quadratic(w, batch, rng):
    return w @ w / 2, w


def fit_quadratic(*data, **options):
    return psd.fit(quadratic, *data, **{"params": np.ones(2), "optimizer": sgd(0.5)} | options)


def batches_seen(xp, *data, optimizer=None, **options):
    seen = []

    def record(w, batch, rng):
        seen.append(to_numpy(batch))
        return quadratic(w, batch, rng)

    psd.fit(record, *to_xp(xp, data), params=xp.ones(2), optimizer=optimizer or sgd(), **options)
    return seen


def test_an_epoch_visits_every_row_once_in_a_new_order(xp):
    seen = batches_seen(xp, ROWS, -ROWS[:, None], epochs=2, batch_size=10)
    assert [len(x) for x, _ in seen] == [10, 3, 10, 3]
    assert all(np.array_equal(x, -y[:, 0]) for x, y in seen)
    first, second = np.concatenate([x for x, _ in seen]).reshape(2, 13).tolist()
    assert sorted(first) == sorted(second) == ROWS.tolist()
    assert first != second


def test_rows_drawn_with_replacement(xp):
    seen = np.array(batches_seen(xp, ROWS, steps=5, batch_size=26_000, sampling="replacement"))
    assert len({batch.tobytes() for batch in seen}) == 5
    assert_close(np.bincount(seen.astype(int).ravel()), np.full(13, 10_000), 0.04)


@pytest.mark.parametrize("batch_size", [None, 13, 100])
def test_full_batches(xp, batch_size):
    assert_identical(batches_seen(xp, ROWS, epochs=2, batch_size=batch_size), [ROWS, ROWS])


def test_the_seed_alone_chooses_the_batches(xp):
    options = {"steps": 7, "batch_size": 4}
    seen = batches_seen(np, ROWS, rng=5, **options)
    assert_identical(batches_seen(xp, ROWS, optimizer=rmsprop(), rng=5, **options), seen)
    assert not np.array_equal(batches_seen(xp, ROWS, rng=6, **options)[0], seen[0])


def test_fit_is_the_optimizers_steps_and_nothing_more(xp, rng):
    x, y = to_xp(xp, (rng.standard_normal((30, 14)), rng.standard_normal((30, 12))))

    def least_squares(params, batch, rng):
        errors = batch[0] @ params["layer"][0].T - batch[1]
        return xp.sum(errors**2) / 2, {"layer": [errors.T @ batch[0]]}

    optimizer, params = psd.optim.rmsspectral(rank=3), {"layer": [xp.zeros((12, 14))]}
    run = psd.fit(least_squares, x, y, params=params, optimizer=optimizer, steps=6, batch_size=None)
    state = optimizer.init(params)
    for _ in range(6):
        params, state = optimizer.step(params, least_squares(params, (x, y), None)[1], state)
    assert_identical((run.params, run.state.optimizer), (params, state))


def test_history(xp):
    run = fit_quadratic(
        xp.zeros(8), params=xp.ones(2), steps=5, batch_size=4, validation=lambda w: w[0]
    )
    seconds = run.history.pop("seconds")
    assert seconds == sorted(seconds)
    assert run.history == {
        "step": [2, 4, 5],
        "epoch": [1, 2, 2.5],
        "loss": [(1 + 1 / 4) / 2, (1 / 16 + 1 / 64) / 2, 1 / 256],
        "validation_score": [1 / 4, 1 / 16, 1 / 32],
    }


def test_seconds_leave_out_validation_callbacks_and_compilation(monkeypatch):
    now = [0.0]

    def spend(seconds):
        now[0] += seconds
        return 0.0

    def slow(w, batch, rng):
        with psd._kernels.dispatch.compiling():
            spend(100)
        return spend(1), w

    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    options = {"validation": lambda w: spend(100), "callbacks": [lambda run: spend(100)]}
    run = psd.fit(slow, params=np.ones(2), optimizer=sgd(), steps=4, report_every=2, **options)
    assert run.history["seconds"] == pytest.approx([2, 4])


def test_a_callback_sees_each_report_and_can_stop_the_run():
    seen = []
    run = fit_quadratic(
        steps=99, report_every=2, callbacks=[lambda r: r.state.step > 3, seen.append]
    )
    assert [(r.history["step"], r.params[0]) for r in seen] == [([2], 1 / 4), ([2, 4], 1 / 16)]
    assert run.state.step == 4


def test_the_function_gets_new_noise_at_each_step():
    draws = []

    def noisy(w, batch, rng):
        draws.append(rng.random())
        return 0.0, w

    for seed in 0, 0, 1:
        psd.fit(noisy, params=np.ones(1), optimizer=sgd(), steps=3, rng=seed)
    assert draws[:3] == draws[3:6]
    assert len(set(draws)) == 6


@pytest.mark.parametrize("progress", [True, False, None])
def test_the_progress_bar_stays_out_of_logs_unless_asked_for(capsys, progress):
    fit_quadratic(steps=3, progress=progress)
    assert ("3/3" in capsys.readouterr().err) == bool(progress)


def test_divergence_names_the_step_and_carries_a_sound_run(xp):
    def function(params, batch, rng):
        return xp.sum(params["w"] ** 2), {"b": 0 * params["b"], "w": params["w"]}

    params = {"b": xp.ones(2), "w": xp.ones(2)}
    with pytest.raises(psd.DivergenceError, match=r"step \d.*'w'") as caught:
        psd.fit(function, params=params, optimizer=sgd(1e6), steps=50, report_every=1)
    error = caught.value
    assert (error.parameter, error.run.state.step) == ("w", error.step - 1)
    assert "data" not in str(error)
    assert np.isfinite(to_numpy(error.run.params["w"])).all()


@pytest.mark.parametrize(("loss", "gradient"), [(np.nan, 1), (np.inf, 1), (1, np.nan), (1, np.inf)])
def test_a_value_that_is_not_finite_is_divergence(xp, loss, gradient):
    with pytest.raises(psd.DivergenceError, match="step 1"):
        psd.fit(lambda w, *_: (loss, gradient * w), params=xp.ones(2), optimizer=sgd(), steps=3)


def test_divergence_in_the_last_step_is_caught(xp):
    with pytest.raises(psd.DivergenceError, match="step 1") as caught:
        fit_quadratic(params=xp.ones(2), optimizer=sgd(1e6), steps=1)
    assert_identical(caught.value.run.params, np.ones(2))


def test_large_targets_are_not_divergence():
    def far(w, batch, rng):
        return (w - 1e9) @ (w - 1e9) / 2, w - 1e9

    run = psd.fit(far, params=np.zeros(2), optimizer=sgd(0.5), steps=60)
    assert_close(run.params, [1e9, 1e9], 1e-12)


def test_a_first_batch_with_no_loss_is_no_measure_of_divergence():
    def mean(w, batch, rng):
        return np.mean((w - batch[0]) ** 2) / 2, w - batch[0].mean()

    claims, options = 1e5 * (np.arange(100) == 99), {"batch_size": 10, "sampling": "sequential"}
    run = psd.fit(mean, claims, params=np.zeros(1), optimizer=sgd(0.01), steps=900, **options)
    assert run.params == pytest.approx(1000, 0.1)
    with pytest.raises(psd.DivergenceError):
        psd.fit(mean, claims, params=np.zeros(1), optimizer=sgd(3), steps=900, **options)


def test_noisy_batches_of_large_targets_are_not_divergence():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((161, 5))
    y = 1e6 * (x[:, 0] + rng.standard_normal(161))
    # Centred targets start the last bias at 0, and an epoch's last batch has one row.
    run = psd.fit(psd.models.MLP([5, 16, 1], loss="squared_error"), x, y - y.mean())
    assert run.history["loss"][-1] < run.history["loss"][0]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("steps", 0), ("epochs", 1), ("batch_size", 0), ("sampling", "random"), ("optimizer", sgd),
        ("params", None), ("params", np.array([np.nan])), ("state", sgd().init(np.ones(2))),
        ("callbacks", print), ("report_every", 0), ("progress", "no"), ("rng", -1),
        ("divergence_factor", 0.5),
    ],
)  # fmt: skip
def test_a_bad_option_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        fit_quadratic(ROWS, **{"steps": 2, name: value})


@pytest.mark.parametrize("data", [(ROWS, ROWS[1:]), (ROWS[:0],), (1.0,)])
def test_data_must_have_matching_rows(data):
    with pytest.raises(ValueError, match="rows"):
        fit_quadratic(*data)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (np.ones(2), r"\(loss, grads\)"),
        ((np.ones(2), np.ones(2)), "loss"),
        ((0, np.ones(1)), "shape"),
    ],
)
def test_a_function_that_returns_the_wrong_thing(result, message):
    with pytest.raises((TypeError, ValueError), match=message):
        psd.fit(lambda *_: result, params=np.ones(2), optimizer=sgd(), steps=1)


def test_a_long_history_is_lent_to_callbacks_and_copied_for_those_that_keep_it(monkeypatch):
    monkeypatch.setattr("psd.training._progress._SHORT_HISTORY", 0)
    columns, kept = [], []
    callbacks = [lambda run: columns.append(id(run.history["loss"])), kept.append]
    psd.fit(lambda w, *_: (w @ w, 2 * w), params=np.ones(2), steps=4, callbacks=callbacks)
    assert len(set(columns)) == 1
    assert [run.history["step"] for run in kept] == [[*range(1, n + 2)] for n in range(4)]
