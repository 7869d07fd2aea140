"""Results do not depend on the number of threads, on other callers, or on a fork."""

import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController, threadpool_limits

import psd
from psd import _kernels
from psd._kernels import Direction, History, threads
from psd._kernels.cpu import team
from tests.helpers import Moments, assert_close, assert_identical, diagonal_step
from tests.kernels.teams import fresh_size, team_of

HISTORY = History(0.9, 0.6, 0.3, 0.8, 0.2, 1.5, 0.01, 0.1)
KERNELS = {
    "matmul": lambda x: _kernels.matmul(x, x.T),
    "sparse_left": lambda x: _kernels.matmul(x * (x > 0.3), x.T, "left"),
    "sparse_right": lambda x: _kernels.matmul(x.T, x * (x > 1), "right"),
    "gram": _kernels.gram,
    "lanczos": lambda x: np.array([*_kernels.ritz_values(x, x[0], 4, 2)]),
    "thin_svd": lambda x: _kernels.thin_svd(x[:, :31]),
    "diagonal_step": lambda x: diagonal_step(x, x, Moments(x, x * x), HISTORY, 0.9, 0.1),
    "precondition": lambda x: _kernels.precondition(x, Moments(x, x * x), HISTORY),
    "descend": lambda x: _kernels.descend(
        x, Direction(x, 0.5, x[:, :9], x.T[:, :9], 9), x.copy(), 0.9, 0.1, rms=0.2
    ),
    "stack": lambda x: _kernels.small_truncated_sharp(
        x.ravel()[:30000].reshape(25, 30, 40), 7, True
    ),
    "activate": lambda x: _kernels.activate(x, x[0], 1.0, 0.0, 5),
    "softplus_sums": lambda x: _kernels.softplus_sums(x, x[0], 1.0),
    "approx_sharp": psd.approx_sharp,
    "sharp": psd.sharp,
    "sharp_of_low_rank": lambda x: psd.sharp(x * (np.arange(301) < 200)),
}


def train(seed):
    x = np.random.default_rng(0).random((200, 300), np.float32)
    return psd.fit(psd.models.RBM(300, 130, gibbs_steps=2), x, steps=4, rng=seed).params


@pytest.mark.parametrize("name", KERNELS)
def test_the_same_bits_for_any_number_of_threads(dtype, rng, name):
    x, results = rng.standard_normal((523, 301)).astype(dtype), []
    for size in 1, 2, 3:
        with team_of(size):
            results.append(KERNELS[name](x))
    assert_identical(results[1:], [results[0]] * 2)


def test_seeds_swept_by_threads():
    with team_of(2), ThreadPoolExecutor(4) as pool:
        serial = [train(seed) for seed in range(8)]
        assert_identical(list(pool.map(train, range(8), timeout=60)), serial)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
# Python warns of any other thread at a fork, such as BLAS's or tqdm's.
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
# So does JAX, if another test has used it.
@pytest.mark.filterwarnings("ignore:.*_at_fork:pytest.PytestUnraisableExceptionWarning")
def test_seeds_swept_by_forking_after_a_first_call():
    with team_of(2):
        serial = [train(seed) for seed in range(3)]
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert_identical(pool.map_async(train, range(3)).get(timeout=60), serial)
        assert_identical(train(0), serial[0])


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_the_team_follows_the_limit_of_blas(monkeypatch, limit):
    monkeypatch.setattr(threads, "usable_cores", lambda: 8)
    with threadpool_limits(limit):
        assert fresh_size() == limit


@pytest.mark.parametrize(
    ("setting", "size"), [("1", 1), (" 2", 2), ("3,1", 3), ("99", 4), ("", 4), ("0", 4), ("x", 4)]
)
def test_the_environment_limits_the_team_where_no_blas_is_found(monkeypatch, setting, size):
    monkeypatch.setattr(threads, "_blas", lambda: ThreadpoolController().select(user_api="none"))
    monkeypatch.setattr(threads, "usable_cores", lambda: 4)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert fresh_size() == size
    assert_close(psd.sharp(np.eye(200)[:, ::-1] * 1j), 200j * np.eye(200)[:, ::-1], 1e-12)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_a_process_that_is_pinned_to_one_core_uses_one_thread():
    cores = os.sched_getaffinity(0)
    with threadpool_limits(4):
        os.sched_setaffinity(0, {min(cores)})
        try:
            assert fresh_size() == 1
        finally:
            os.sched_setaffinity(0, cores)
        assert fresh_size() == min(len(cores), 4)


def test_the_work_is_done_where_no_thread_can_start(monkeypatch, rng):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    team._team.stop()
    monkeypatch.setattr(team, "allowed_threads", lambda: 2)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    x = rng.standard_normal(10**5)
    assert _kernels.largest_magnitude(x) == np.abs(x).max()
    assert (team.thread_count(), team._team.helpers) == (2, [])
    team._team.stop()
