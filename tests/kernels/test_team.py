"""Results do not depend on the number of threads, on other callers, or on a fork."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import psd
from psd import _kernels
from psd._kernels import Direction, History, Moments
from tests.helpers import assert_identical

HISTORY = History(0.9, 0.6, 0.3, 0.8, 0.2, 1.5, 0.01, 0.1)
KERNELS = {
    "matmul": lambda x: _kernels.matmul(x, x.T),
    "sparse_left": lambda x: _kernels.matmul(x * (x > 0.3), x.T, "left"),
    "sparse_right": lambda x: _kernels.matmul(x.T, x * (x > 1), "right"),
    "gram": _kernels.gram,
    "there_and_back": lambda x: _kernels.there_and_back(x, x[0]),
    "thin_svd": lambda x: _kernels.thin_svd(x[:, :31]),
    "diagonal_step": lambda x: _kernels.diagonal_step(x, x, Moments(x, x * x), HISTORY, 0.9, 0.1),
    "precondition": lambda x: _kernels.precondition(x, Moments(x, x * x), HISTORY),
    "descend": lambda x: _kernels.descend(
        x, Direction(x, 0.5, x[:, :9], x.T[:, :9], 9), x.copy(), 0.9, 0.1, rms=0.2
    ),
    "stack": lambda x: _kernels.levelled(x.ravel()[:30000].reshape(25, 30, 40), 7, True),
    "activate": lambda x: _kernels.activate(x, x[0], 1.0, 0.0, 5),
    "softplus_sums": lambda x: _kernels.softplus_sums(x, x[0], 1.0),
    "approx_sharp": psd.approx_sharp,
}


def train(seed):
    x = np.random.default_rng(0).random((200, 300), np.float32)
    return psd.fit(psd.models.RBM(300, 130, gibbs_steps=2), x, steps=4, rng=seed).params


@pytest.mark.parametrize("name", KERNELS)
def test_the_same_bits_for_any_number_of_threads(dtype, rng, name):
    x, results = rng.standard_normal((523, 301)).astype(dtype), []
    for threads in 1, 2, 3:
        with threadpool_limits(threads):
            results.append(KERNELS[name](x))
    assert_identical(results[1:], [results[0]] * 2)


def test_seeds_swept_by_threads():
    with threadpool_limits(2), ThreadPoolExecutor(4) as pool:
        serial = [train(seed) for seed in range(8)]
        assert_identical(list(pool.map(train, range(8), timeout=60)), serial)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
# Python warns of any other thread at a fork, such as BLAS's or tqdm's.
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
# So does JAX, if another test has used it.
@pytest.mark.filterwarnings("ignore:.*_at_fork:pytest.PytestUnraisableExceptionWarning")
def test_seeds_swept_by_forking_after_a_first_call():
    with threadpool_limits(2):
        serial = [train(seed) for seed in range(3)]
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert_identical(pool.map_async(train, range(3)).get(timeout=60), serial)
        assert_identical(train(0), serial[0])


def test_a_second_thread_joins_when_allowed(rng):
    team = pytest.importorskip("psd._kernels.cpu.team")._team
    x = rng.standard_normal((300, 300))
    for threads in 1, 2:
        team.dismiss()
        before = threading.active_count()
        with threadpool_limits(threads):
            _kernels.gram(x)
        assert threading.active_count() - before == threads - 1


def test_the_work_is_done_where_no_thread_can_start(monkeypatch, rng):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    team = pytest.importorskip("psd._kernels.cpu.team")
    team._team.dismiss()
    monkeypatch.setattr(team, "thread_count", lambda: 2)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    x = rng.standard_normal(10**5)
    assert _kernels.largest_magnitude(x) == np.abs(x).max()
    team._team.dismiss()
