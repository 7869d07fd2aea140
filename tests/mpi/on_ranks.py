"""What every rank runs under mpiexec: each `check_` function in turn, in a shared folder."""

import contextlib
import io
import itertools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI
from threadpoolctl import threadpool_info, threadpool_limits

import psd
from psd import optim
from psd.training._checkpoints import _storage
from tests.helpers import assert_close, assert_identical
from tests.mpi.cases import (
    LINEAR,
    MODELS,
    X,
    Y,
    assert_close_runs,
    float64_start,
    least_squares,
    noisy,
)
from tests.training.checkpoints import assert_same_run, interrupt_at
from tests.training.test_contracts import HeavyBall, RunningMean

WORLD = MPI.COMM_WORLD
RANK, LAST = WORLD.rank, WORLD.size - 1
RBM = MODELS["pcd"]


def fit(model, *data, **options):
    usual = {"steps": 6, "batch_size": 7, "optimizer": optim.sgd(0.1, 0.5), "comm": WORLD}
    if "params" not in options:
        usual["params"] = np.zeros(12) if callable(model) else float64_start(model)
    return psd.fit(model, *data, **usual | options)


def assert_same_everywhere(run):
    for other in WORLD.allgather((run.params, run.state, run.history)):
        assert_identical(other[:2], (run.params, run.state))
        assert (other[1].key, other[1].seconds) == (run.state.key, run.state.seconds)
        assert other[2] == run.history


def failing(error, rank, call, function=noisy):
    """The function, until it raises or calls ``error`` at that call on that rank."""
    calls = itertools.count(1)

    def wrapped(*arguments):
        if next(calls) == call and rank == RANK:
            if isinstance(error, BaseException):
                raise error
            error()
        return function(*arguments)

    return wrapped


def check_augment_and_patience_as_in_one_process(path):
    def jitter(batch, rng):
        return batch[0] + rng.normal(0, 0.1, batch[0].shape), *batch[1:]

    options = {"augment": jitter, "patience": 2, "steps": 300}
    run = fit(*MODELS["weighted"], checkpoint=path, **options)
    assert run.state.step < run.history["step"][-1] < 300
    assert_close_runs(run, fit(*MODELS["weighted"], comm=None, **options))
    assert_same_everywhere(run)
    assert_same_run(fit(*MODELS["weighted"], checkpoint=path, **options), run)


def check_models_train_as_in_one_process(path):
    for call in MODELS.values():
        for options in {}, {"batch_size": None}, {"batch_size": 2, "sampling": "replacement"}:
            assert_same_everywhere(run := fit(*call, **options))
            assert_close_runs(run, fit(*call, comm=None, **options))


def check_an_rbms_weighted_rows(path):
    for name in "cd_many_chains", "potts", "gaussian":
        options = {"sample_weight": np.arange(22.0) % 4, "optimizer": None}
        assert_same_everywhere(run := fit(*MODELS[name], **options))
        assert_close_runs(run, fit(*MODELS[name], comm=None, **options), 1e-9)


def check_defaults_in_float32_from_a_memory_map(path):
    if RANK == 0:
        np.save(path.with_suffix(".npy"), X)
    WORLD.Barrier()
    x = np.load(path.with_suffix(".npy"), mmap_mode="r")
    assert_same_everywhere(run := psd.fit(RBM[0], x, steps=3, comm=WORLD))
    assert_close_runs(run, psd.fit(*RBM, steps=3), 1e-3)


def check_a_function_with_mixed_dtypes_and_none_gradients(path):
    # The order of a dict is no part of a call.
    params = dict(reversed(LINEAR.items())) if RANK else LINEAR
    run = fit(least_squares, X, Y, params=params, batch_size=3, steps=16)
    alone = fit(least_squares, X, Y, params=params, batch_size=3, steps=16, comm=None)
    assert_close_runs(run, alone, 1e-5)
    assert 0 < run.state.optimizer.slots["bias"]["skipped"] < 16


def check_without_data_the_ranks_own_draws_are_averaged(path):
    def draw(w, batch, rng):
        draws.append(rng.random(12))
        return RANK, draws[-1]

    draws = []
    run = fit(draw, steps=1, optimizer=optim.sgd(1.0))
    everyones = WORLD.allgather(draws[0])
    assert len(np.unique(everyones, axis=0)) == WORLD.size
    assert_close(run.params, -np.mean(everyones, axis=0), 1e-14)
    assert run.history["loss"] == [pytest.approx(LAST / 2)]


def check_own_optimizers_and_carries(path):
    options = {"params": None, "optimizer": None, "batch_size": 2}
    assert_same_everywhere(run := fit(RunningMean(), X, **options))
    assert_same_run(run, fit(RunningMean(), X, comm=None, **options))
    run = fit(*MODELS["network"], optimizer=HeavyBall(), checkpoint=path)
    assert_close_runs(run, fit(*MODELS["network"], optimizer=HeavyBall(), comm=None))


def check_a_step_is_one_collective(path):
    class Counting(MPI.Intracomm):
        def __getattribute__(self, name):
            calls.append(name)
            return super().__getattribute__(name)

    counts = []
    for steps in 9, 15:
        calls = []
        fit(*RBM, steps=steps, report_every=99, comm=Counting(WORLD))
        counts.append((len(calls), calls.count("Iallreduce")))
    assert np.diff(counts, axis=0).tolist() == [[6, 6]]


def check_fresh_seeds_and_generators_are_rank_0s(path):
    assert_same_everywhere(fit(*RBM, rng=None))
    alone = fit(*RBM, rng=np.random.default_rng(0), comm=None)
    assert_close_runs(fit(*RBM, rng=np.random.default_rng(RANK)), alone)


def check_ranks_that_round_differently_follow_rank_0(path):
    def spy(w, batch, rng):
        seen.append(w)
        return 0.0, w - batch[0].mean(axis=0)

    seen, off = [], optim.steepest(0.1, lambda x: x * (1 + 1e-13 * RANK), momentum=0.5)
    run = fit(spy, X, optimizer=off, batch_size=None, report_every=99)
    assert_same_everywhere(run)
    assert_identical(WORLD.bcast(seen), seen)
    # A slot that differs without moving any parameter.
    tiny = optim.Momentum(0.5)
    object.__setattr__(tiny, "coefficients", lambda step: (0.5 + 1e-9 * RANK, 0.0, 1.0))
    assert_same_everywhere(fit(noisy, X, optimizer=optim.steepest(0.1, np.sign, momentum=tiny)))


def check_different_calls_are_refused(path):
    half = fit(*RBM)
    others = {
        "params": {"params": half.params},
        "state": {"state": half.state},
        "rng": {"rng": 1},
        "optimizer": {"optimizer": optim.sgd(0.2, 0.5)},
        "batch_size": {"batch_size": 8},
        "sampling": {"sampling": "replacement"},
        "epochs or steps": {"steps": 7},
        "report_every": {"report_every": 1},
        "divergence_factor": {"divergence_factor": 10},
        "extras": {"extras": lambda *_: {}},
    }
    changed = X.copy()
    changed[13, 5] /= 2
    calls = {name: (RBM, options) for name, options in others.items()}
    calls |= {"model": (MODELS["cd"], {}), "data": ((RBM[0], changed), {})}
    for name, (call, options) in calls.items():
        with pytest.raises(ValueError, match=f"rank {LAST} and rank 0 differ in their {name}"):
            fit(*call, **options) if RANK == LAST else fit(*RBM)


def check_rank_0_alone_reports_and_its_stop_reaches_all(path):
    calls, rows = [], []
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        run = fit(
            *RBM,
            steps=20,
            progress=True,
            extras=lambda params, batch: rows.append(len(batch[0])) or {},
            validation=lambda params: calls.append("validation") or 5.0 + RANK,
            callbacks=[lambda run: calls.append("callback") or run.state.step == 8],
            checkpoint=path.with_name(f"own{RANK}"),
        )
    assert_same_everywhere(run)
    assert (run.history["step"], run.history["validation_score"]) == ([4, 8], [5, 5])
    # The last is the checkpoint's trial step.
    assert rows == [7, 7, 7, 1] * 2 + ([] if RANK else [7])
    assert calls == ([] if RANK else ["validation", "callback"] * 2)
    assert bool(shown.getvalue()) == path.with_name(f"own{RANK}").exists() == (RANK == 0)


def _on_first(size, function):
    """Call a function of a communicator on so many ranks, while the others wait."""
    if comm := WORLD.Split(0 if size > RANK else MPI.UNDEFINED):
        function(comm)
        comm.Free()
    WORLD.Barrier()


def check_a_checkpoint_resumes_on_any_number_of_ranks(path):
    with pytest.raises(KeyboardInterrupt):
        fit(*RBM, steps=12, checkpoint=None if RANK else path, callbacks=[interrupt_at(4)])
    assert_same_run(fit(*RBM, steps=7, checkpoint=path), fit(*RBM, steps=7))
    _on_first(LAST, lambda comm: fit(*RBM, steps=9, checkpoint=path, comm=comm))
    assert_close_runs(fit(*RBM, steps=12, checkpoint=path), fit(*RBM, steps=12, comm=None))
    with pytest.raises(psd.CheckpointError, match="another seed"):
        fit(*RBM, steps=12, checkpoint=path, rng=1)


def check_a_noisy_function_is_recognised_on_any_number_of_ranks(path):
    for first, name in itertools.product([1, WORLD.size], ["opening", "later"]):
        options = {"checkpoint": path.with_name(f"{name}{first}")}
        steps = 1 if name == "opening" else 4
        _on_first(first, lambda comm, o=options, n=steps: fit(noisy, X, steps=n, comm=comm, **o))
        for size, steps in (LAST, 5), (WORLD.size, 6), (1, 7):
            _on_first(size, lambda comm, o=options, n=steps: fit(noisy, X, steps=n, comm=comm, **o))
        with pytest.raises(psd.CheckpointError, match="your own code"):
            fit(lambda w, batch, rng: noisy(w + 1, batch, rng), X, steps=9, **options)


def check_an_error_stops_all_and_the_last_step_is_saved(path):
    interrupt = KeyboardInterrupt, lambda: os.kill(os.getpid(), signal.SIGINT)
    for (kind, error), rank in itertools.product(
        [(OSError, OSError("full")), interrupt], [0, LAST]
    ):
        options = {"checkpoint": path.with_name(f"{kind.__name__}{rank}"), "batch_size": None}
        with pytest.raises(kind) as caught:
            fit(failing(error, rank, call=3), X, report_every=99, **options)
        notes = [] if rank == RANK else [f"This was raised on rank {rank}."]
        assert getattr(caught.value, "__notes__", []) == notes
        assert psd.load(options["checkpoint"]).state.step == 2
        assert_identical(fit(noisy, X, **options).params, fit(noisy, X, batch_size=None).params)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def check_errors_in_checks_reports_and_saves(path):
    with pytest.raises(ValueError, match="x must be finite"):
        fit(RBM[0], X * np.nan if RANK == LAST else X)
    with pytest.raises(TypeError, match="callbacks must be"):
        fit(*RBM, callbacks=None if RANK == LAST else [])
    with pytest.raises(FileNotFoundError, match="cannot write"):
        fit(*RBM, checkpoint=path / "missing")
    with pytest.raises(ZeroDivisionError):
        fit(*RBM, validation=lambda params: 1 / 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_storage, "write", failing(OSError("last save"), 0, 2, _storage.write))
        with pytest.raises(OSError, match="last save"):
            fit(*RBM, checkpoint=path)
    with pytest.raises(ValueError if RANK == LAST else RuntimeError, match="lock"):
        fit(failing(ValueError(threading.Lock()), LAST, 2), X)
    with pytest.raises(KeyError):
        fit(failing(IndexError() if RANK else KeyError(), RANK, 1), X)


def check_an_error_at_any_line_stops_all(path):
    files = "_setup.py", "_loop.py", "_split_loop.py", "_agreement.py"

    def fail_at_a_new_line(frame, event, argument):
        if not frame.f_code.co_filename.endswith(files):
            return None
        if event == "line" and (place := (frame.f_code, frame.f_lineno)) not in hit:
            hit.add(place)
            raise MemoryError
        return fail_at_a_new_line

    def has_failed():
        try:
            sys.settrace(fail_at_a_new_line if RANK == LAST else tracer)
            fit(noisy, X, steps=2)
        except MemoryError:
            return True
        finally:
            sys.settrace(tracer)

    # With more ranks than cores, hundreds of runs would take long.
    if WORLD.size == 2:
        hit, tracer = set(), sys.gettrace()
        failures = len(list(iter(has_failed, None)))
        assert failures == WORLD.bcast(len(hit), root=LAST) > 100


def check_all_diverge_alike(path):
    def outcome(*call, **options):
        with pytest.raises(psd.DivergenceError) as caught:
            fit(*call, batch_size=None, **options)
        error = caught.value
        return str(error), error.step, error.parameter, error.run.state.step

    call, options = MODELS["network"], {"optimizer": optim.sgd(1e6)}
    assert outcome(*call, **options) == outcome(*call, comm=None, **options)
    # Only the last rank's own step overflows.
    wild = optim.steepest(0.1, lambda x: x * (np.inf if RANK == LAST else 1))
    assert outcome(noisy, X, optimizer=wild)[1:3] == (1, "params")


def check_sweep(path):
    def sweep(optimizer=optim.sgd, step_sizes=(0.1, 1e6), **options):
        options = {"params": float64_start(net), "validation": (x, y), "steps": 4} | options
        return psd.sweep(net, x, y, optimizer=optimizer, step_sizes=step_sizes, extend=0, **options)

    net, x, y = MODELS["network"]
    assert sweep(comm=WORLD).losses == pytest.approx(sweep().losses)
    assert_same_everywhere(sweep(comm=WORLD, rng=None).run)
    with pytest.raises(KeyError):
        sweep(failing(KeyError(), LAST, 2, optim.sgd), comm=WORLD)
    with pytest.raises(ValueError, match="differ in their step_sizes"):
        sweep(step_sizes=range(1, RANK + 2), comm=WORLD)


def check_ranks_share_the_cores(path):
    from psd._kernels.threads import allowed_threads

    def threads(*_):
        return max(allowed_threads(), *(library["num_threads"] for library in threadpool_info()))

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with threadpool_limits(cores):
        before = threads()
        during = fit(*RBM, validation=threads).history["validation_score"][0]
        assert during <= max(cores // WORLD.size, 1)
        assert threads() == before


def check_one_rank_no_rank_and_another_thread(path):
    assert_same_run(fit(*RBM, comm=MPI.COMM_SELF), fit(*RBM, comm=None))
    with pytest.raises(ValueError, match="null communicator"):
        fit(*RBM, comm=WORLD.Split(MPI.UNDEFINED))
    with pytest.raises(TypeError, match="comm must be"):
        fit(*RBM, comm=MPI)
    with ThreadPoolExecutor() as pool:
        assert_same_run(pool.submit(fit, *RBM).result(), fit(*RBM))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            if RANK == 0:
                print(name, flush=True)
            check(Path(sys.argv[1], name))
            WORLD.Barrier()
    print(f"rank {RANK} is done", flush=True)
