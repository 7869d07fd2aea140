"""``fit(checkpoint=)``: the same call goes on bit for bit, and any other is refused."""

import errno
import itertools
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import psd
from psd import models, optim
from psd.training._checkpoints import _storage
from tests.cuda.conftest import cupy  # noqa: F401
from tests.helpers import arrays_in, assert_close, assert_identical, to_xp
from tests.training.checkpoints import (
    CALLS,
    MLP,
    RBM,
    X,
    Y,
    assert_refused,
    assert_same_run,
    fit,
    interrupted,
    least_squares,
    rewrite,
)


@pytest.fixture
def saved_steps(monkeypatch):
    steps, write = [], _storage.write
    monkeypatch.setattr(_storage, "write", lambda p, r: (steps.append(r.state.step), write(p, r)))
    return steps


@pytest.mark.parametrize("name", CALLS)
def test_ten_steps_equal_five_and_the_rest(path, name):
    interrupted(name, path, step=5, report_every=5)
    assert psd.load(path).state.step == 5
    seen = []
    resumed = fit(name, checkpoint=path, report_every=5, callbacks=[seen.append])
    assert [run.state.step for run in seen] == [5, 10]
    for run in resumed, psd.load(path):
        assert_same_run(run, fit(name, report_every=5))


def test_an_interrupt_at_any_line_of_the_loop_saves_a_consistent_run(path, monkeypatch):
    files, hit, calls, written = ("_loop.py", "_progress.py", "_divergence.py"), set(), [], []

    def interrupt_at_a_new_place(frame, event, argument):
        if not frame.f_code.co_filename.endswith(files):
            return None
        if event == "line" and (place := (frame.f_code, frame.f_lineno, len(calls))) not in hit:
            hit.add(place)
            raise KeyboardInterrupt
        return interrupt_at_a_new_place

    def counted(*arguments):
        calls.append(None)
        return least_squares(*arguments)

    options = {"steps": 3, "report_every": 2, "validation": np.sum}
    saved, tracer = {}, sys.gettrace()
    with monkeypatch.context() as patch:
        patch.setattr(_storage, "write", lambda path, run: written.append(run))
        while True:
            calls.clear()
            try:
                sys.settrace(interrupt_at_a_new_place)
                fit("function", counted, X, checkpoint=path, **options)
                break
            except KeyboardInterrupt:
                for run in written[-1:]:
                    saved[repr((run.params, run.history | {"seconds": 0}, run.loop_state))] = run
            finally:
                sys.settrace(tracer)
    assert {run.state.step for run in saved.values()} == {0, 1, 2, 3}
    for run in saved.values():
        _storage.write(path, run)
        assert_same_run(fit("function", checkpoint=path, **options), fit("function", **options))


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, MemoryError])
def test_an_error_inside_a_step_saves_first_in_any_thread(path, error):
    calls = itertools.count(1)

    def failing(*arguments):
        if next(calls) == 7:
            raise error
        return least_squares(*arguments)

    with ThreadPoolExecutor() as pool, pytest.raises(error):
        pool.submit(fit, "function", failing, X, checkpoint=path).result()
    assert psd.load(path).state.step == 6
    assert_same_run(fit("function", checkpoint=path), fit("function"))


_ENDLESS = """
import sys, signal, array_api_strict as xp, psd
signal.signal(signal.SIGINT, signal.default_int_handler)
def noisy(w, batch, rng):
    return xp.sum(w * w), w - xp.mean(batch[0]) + rng.random()
def fit(**options):
    start = {"params": xp.ones(50), "optimizer": psd.optim.adam(), "batch_size": 3}
    return psd.fit(noisy, xp.arange(10.0), **start, **options)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(("name", "every"), [("SIGKILL", 1), ("SIGINT", 10**9)])
def test_a_process_that_gets_a_real_signal(path, name, every):
    tell = "lambda run: print(flush=True) if run.state.step == 8 else None"
    call = f"fit(steps=10**9, checkpoint=sys.argv[1], checkpoint_every={every}, callbacks=[{tell}])"
    command, root = [sys.executable, "-c", _ENDLESS + call, path], Path(psd.__file__).parents[1]
    with subprocess.Popen(
        command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        try:
            assert child.stdout.readline(), child.stderr.read()
            with pytest.raises(psd.CheckpointError, match="in use"):
                fit("rbm", checkpoint=path)
            child.send_signal(getattr(signal, name))
            assert child.wait(60) == -getattr(signal, name)
        finally:
            child.kill()
    step = psd.load(path).state.step
    assert step >= 7
    exec(_ENDLESS.replace("signal.signal", "#"), script := {})
    assert_same_run(script["fit"](steps=step + 6, checkpoint=path), script["fit"](steps=step + 6))
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", CALLS)
def test_a_finished_run_returns_without_training_or_writing(path, name, saved_steps):
    first, seen = fit(name, checkpoint=path), []
    again = fit(name, checkpoint=path, callbacks=[seen.append])
    assert_same_run(again, first)
    assert (again.history, seen, saved_steps) == (first.history, [], [0, 10])


@pytest.mark.parametrize("name", ["rbm", "mlp", "function"])
@pytest.mark.parametrize("by_save", [False, True])
def test_a_run_grows_into_the_longer_one(path, name, by_save):
    psd.save(path, fit(name, steps=5)) if by_save else fit(name, steps=5, checkpoint=path)
    assert_same_run(fit(name, checkpoint=path), fit(name))


def test_a_callback_that_ended_the_run_is_asked_again(path):
    for _ in range(2):
        run = fit("mlp", checkpoint=path, callbacks=[lambda run: run.state.step >= 4])
        assert run.history["step"] == [4]
    assert_same_run(fit("mlp", checkpoint=path, callbacks=[lambda run: False]), fit("mlp"))


def test_fresh_randomness_is_drawn_once(path, tmp_path):
    interrupted("default", path, rng=None)
    half, resumed = psd.load(path), fit("default", checkpoint=path, rng=None)
    by_hand = fit("default", steps=6, params=half.params, state=half.state)
    assert_identical((resumed.params, resumed.state), (by_hand.params, by_hand.state))
    assert fit("default", checkpoint=tmp_path / "new", rng=None).state.key != half.state.key


def test_the_default_optimizer_is_the_files(path, monkeypatch):
    whole = fit("default")
    interrupted("default", path)
    monkeypatch.setattr("psd.models.RBM.default_optimizer", lambda *_: optim.sgd(0.1))
    assert_same_run(fit("default", checkpoint=path), whole)


def test_a_loaded_run_goes_on_in_its_own_file(path):
    fit("default", steps=8, checkpoint=path)
    half = psd.load(path)
    rest = {"params": half.params, "state": half.state, "steps": 8}
    interrupted("default", path, step=12, **rest)
    run = fit("default", checkpoint=path, **rest)
    assert_identical(run.params, fit("default", **rest).params)
    assert run.history["step"] == psd.load(path).history["step"] == [4, 8, 12, 16]


def test_scores_that_start_late_keep_their_places(path):
    fit("rbm", steps=4, checkpoint=path, validation=None)
    scores = fit("rbm", checkpoint=path).history["validation_loss"]
    np.testing.assert_equal(scores, [np.nan, *fit("rbm").history["validation_loss"][1:]])


@pytest.mark.parametrize("every", [None, 1])
def test_after_divergence_the_last_checkpoint_loads(path, every):
    def diverge():
        with pytest.raises(psd.DivergenceError) as caught:
            fit("function", optimizer=optim.sgd(1e6), checkpoint=path, checkpoint_every=every)
        return caught.value

    error, run = diverge(), psd.load(path)
    assert run.state.step == (error.step - 1 if every else 0)
    assert np.isfinite(run.params).all()
    assert str(diverge()) == str(error)


def test_divergence_is_judged_from_the_true_start(path):
    options = {"optimizer": optim.sgd(1.5), "steps": 99, "checkpoint": path, "checkpoint_every": 1}
    steps = []
    for _ in range(2):
        with pytest.raises(psd.DivergenceError) as caught:
            fit("function", **options)
        steps.append(caught.value.step)
    assert steps[0] == steps[1] > 3


def _changed(row, column):
    x = X.copy()
    x[row, column] /= 2
    return x


def _penalised(w, batch, rng):
    loss, gradient = least_squares(w, batch, rng)
    return loss + 1e-4 * (w * w).sum(), gradient + 2e-4 * w


def _steepest(schedule=lambda step: 0.01 / (1 + step), geometry=np.sign):
    return {"optimizer": optim.steepest(schedule, geometry, momentum=0.5)}


@pytest.mark.parametrize(
    ("name", "arguments", "options", "message"),
    [
        ("rbm", (models.RBM(12, 9, 3), X), {}, "model.gibbs_steps is 2 in the file, but 3"),
        ("rbm", (MLP, X, Y), {"validation": None}, "model is rbm in the file, but network"),
        ("mlp", (models.MLP([12, 9, 3], "tanh", dropout=0.2), X, Y), {}, r"layers\[1\] is relu"),
        ("rbm", (), {"optimizer": optim.rmsspectral(rank=3)}, "optimizer.geometry.rank is 2"),
        ("rbm", (), {"optimizer": None}, "different optimizer"),
        ("default", (), {"optimizer": optim.sgd()}, "different optimizer"),
        ("default", (), {"steps": 20}, "10 steps and not 20"),
        ("rbm", (), {"steps": 7}, "8 steps, more than the 7"),
        ("rbm", (RBM, X[1:]), {}, "other data, of shapes"),
        ("rbm", (RBM, _changed(13, 5)), {}, "other data"),
        ("mlp", (MLP, X, Y[::-1]), {}, "other data"),
        ("rbm", (), {"batch_size": 8}, "batch_size=7, not 8"),
        ("rbm", (), {"sampling": "replacement"}, "sampling='shuffle'"),
        ("rbm", (), {"rng": 1}, "another seed"),
        ("rbm", (), {"params": RBM.init(5)}, "other starting parameters"),
        ("rbm", (), {"extras": lambda *_: {"learning_rate": 0.1}}, "no extras"),
        ("function", (), {"params": np.ones((3, 12))}, "other starting parameters"),
        ("function", (), {"params": np.zeros((3, 12), "f")}, "float64.*float32"),
        ("function", (_penalised, X), {}, "your own code gives other numbers"),
        ("function", (), _steepest(geometry=np.tanh), "your own code gives other numbers"),
        ("function", (), _steepest(lambda t: 0.01 / (1 + min(t, 6))), r"learning_rate.rates\[7\]"),
    ],
)
def test_another_call_is_refused(path, name, arguments, options, message):
    interrupted(name, path, step=8)
    assert_refused(path, lambda: fit(name, *arguments, checkpoint=path, **options), message)


def test_a_saved_run_knows_its_data_too(path):
    psd.save(path, fit("rbm", steps=5))
    assert_refused(path, lambda: fit("rbm", RBM, 1 - X, checkpoint=path), "other data")


def test_the_layout_of_the_data_is_no_part_of_it(path):
    interrupted("rbm", path)
    same = np.asfortranarray(X).astype(">f4")
    assert_same_run(fit("rbm", RBM, same, checkpoint=path), fit("rbm"))


def test_data_of_objects_is_known_by_value(path):
    def train(last):
        names = np.array([Path("a"), object(), f"c{last}"], object)
        return psd.fit(lambda w, *_: (0.0, w), names, params=np.ones(2), epochs=2, checkpoint=path)

    assert_same_run(train(1), train(1))
    assert_refused(path, lambda: train(2), "other data")


def test_a_users_layer_is_known_by_what_it_does(path):
    class Scale(models.Layer):
        def __init__(self, factor):
            self.factor = factor

        def forward(self, params, x, key):
            return self.factor * x, None

    def train(factor, **options):
        return fit("mlp", models.Network(12, [Scale(factor), models.Dense(3)]), X, Y, **options)

    assert train(2.0, steps=5, checkpoint=path).model is psd.load(path).model is None
    assert_refused(path, lambda: train(2.1, checkpoint=path), "your own code")
    assert_same_run(train(2.0, checkpoint=path), train(2.0))


def test_a_field_that_the_file_lacks_has_its_default(path):
    def forget(manifest, arrays):
        del manifest["optimizer"]["geometry"]["seed"], manifest["origin"]["model"]["n_chains"]

    interrupted("rbm", path)
    rewrite(path, forget)
    assert_same_run(fit("rbm", checkpoint=path), fit("rbm"))


def test_a_second_writer_is_refused_while_the_first_runs(path):
    def intrude(run):
        for second in lambda: fit("rbm", checkpoint=path, steps=16), lambda: psd.save(path, run):
            assert_refused(path, second, "in use by another run")
            with ThreadPoolExecutor() as pool:
                assert_refused(path, lambda f=second: pool.submit(f).result(), "in use")

    assert_same_run(fit("rbm", checkpoint=path, callbacks=[intrude]), psd.load(path))
    assert list(path.parent.iterdir()) == [path]
    assert fit("rbm", checkpoint=path, steps=16).state.step == 16


@pytest.mark.parametrize(("cost", "expected"), [(0, [0, 3, 6, 9, 10]), (0.1, [0, 5, 10])])
def test_saves_are_seconds_apart_and_cost_a_hundredth(
    path, monkeypatch, saved_steps, cost, expected
):
    now = [0.0]

    def spend(seconds):
        now[0] += seconds

    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    monkeypatch.setattr("psd.training._checkpoints._files._sync_folder", lambda folder: spend(cost))
    monkeypatch.setattr("psd.training._checkpoints._resuming.needs_trial", lambda run: False)
    run = fit("function", lambda *a: spend(2.1) or least_squares(*a), X, checkpoint=path)
    assert saved_steps == expected
    assert run.state.seconds == pytest.approx(21)


def test_bad_paths_and_options_are_refused_before_any_work(path, tmp_path):
    for error, message, options in [
        (FileNotFoundError, "cannot write .*missing", {"checkpoint": tmp_path / "missing" / "run"}),
        (ValueError, "ordinary file", {"checkpoint": tmp_path}),
        (TypeError, "checkpoint must be the path", {"checkpoint": True}),
        (TypeError, "needs checkpoint=", {"checkpoint_every": 5}),
        (ValueError, "checkpoint_every", {"checkpoint": path, "checkpoint_every": 0}),
        (ValueError, "divergence_factor", {"checkpoint": path, "divergence_factor": 0}),
    ]:
        with pytest.raises(error, match=message):
            fit("function", lambda *_: pytest.fail("it trained"), X, **options)
    with pytest.raises(TypeError, match="sweep takes no checkpoint"):
        psd.sweep(RBM, X, optimizer=optim.sgd, step_sizes=[1], validation=X, checkpoint=path)
    assert not list(tmp_path.iterdir())


def test_a_run_resumes_in_the_library_of_its_data(xp, path):
    call, options = (RBM, to_xp(xp, X)), {"validation": None}
    fit("rbm", *call, steps=5, checkpoint=path, **options)
    run = fit("rbm", *call, checkpoint=path, **options)
    assert {type(x) for x in arrays_in((run.params, run.state))} == {type(call[1])}
    assert_same_run(run, fit("rbm", *call, **options))


def test_a_gpu_saves_its_unread_steps_and_either_device_goes_on(cupy, path):  # noqa: F811
    def train(stop=None, **options):
        calls = itertools.count()

        def bowl(w, batch, rng):
            if next(calls) == stop:
                raise KeyboardInterrupt
            return (w * w).sum(), w - batch[0].mean()

        return fit("function", bowl, X, optimizer=optim.adam(), report_every=9, **options)

    with pytest.raises(KeyboardInterrupt):
        train(stop=6, device="cuda", checkpoint=path)
    half, content = psd.load(path, device="cuda"), path.read_bytes()
    assert half.state.step == 6
    assert {type(x) for x in arrays_in((half.params, half.state))} == {cupy.ndarray}
    assert_same_run(train(device="cuda", checkpoint=path), whole := train(device="cuda"))
    path.write_bytes(content)
    assert_close(train(checkpoint=path).params, whole.params, 1e-6)


@pytest.mark.parametrize("geometry", [optim.Spectral(rank=2), np.tanh])
def test_a_geometry_along_another_axis_is_saved_and_resumed(path, geometry):
    along = {axis: {"optimizer": optim.steepest(0.01, geometry, out_axis=axis)} for axis in (0, -1)}
    interrupted("mlp", path, **along[-1])
    assert_refused(path, lambda: fit("mlp", checkpoint=path, **along[0]), "along_axis in the file")
    assert_same_run(fit("mlp", checkpoint=path, **along[-1]), fit("mlp", **along[-1]))
    if isinstance(geometry, optim.Spectral):
        assert psd.load(path).optimizer == along[-1]["optimizer"]
    else:
        with pytest.raises(TypeError, match="build the optimizer again"):
            fit("mlp", optimizer=psd.load(path).optimizer)


def test_a_save_that_fails_loses_no_work(path, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_the_disk(run):
        monkeypatch.setattr("os.fsync", no_space)

    with pytest.raises(OSError, match="No space left") as caught:
        fit("rbm", checkpoint=path, callbacks=[fill_the_disk])
    assert psd.load(path).state.step == 0
    assert_same_run(caught.value.run, fit("rbm"))
