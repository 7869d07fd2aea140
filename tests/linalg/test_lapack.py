"""LAPACK's threads do not fight other processes for cores, and its failures cost no result."""

from concurrent.futures import ThreadPoolExecutor

import array_api_strict
import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import psd
from psd._kernels import threads
from tests.helpers import assert_close, assert_identical, svd_sharp, to_xp, with_spectrum

SOLVERS = "svd", "eigh"


@pytest.fixture
def unconverged(monkeypatch):
    """Calls a function while NumPy's solvers fail, and checks that it asked one of them."""

    def call(function, *args):
        failures = []

        def fail(*args, **options):
            failures.append(args)
            raise np.linalg.LinAlgError("did not converge")

        with monkeypatch.context() as patch:
            for name in SOLVERS:
                patch.setattr(np.linalg, name, fail)
            result = function(*args)
        assert failures
        return result

    return call


@pytest.mark.parametrize("xp", ["numpy", "array_api_strict"], indirect=True)
@pytest.mark.parametrize(("shape", "rank"), [((200, 170), 50), ((170, 256), 169)], ids=str)
def test_sharp_when_a_solver_does_not_converge(xp, dtype, unconverged, shape, rank):
    x = with_spectrum(shape, np.geomspace(1, 0.01, rank)).astype(dtype)
    assert_close(unconverged(psd.sharp, to_xp(xp, x)), svd_sharp(x, rank), 1e-4)


def leading_part(x):
    left, values, right = psd.linalg.randomized_svd(x, 2)
    return (left * values[..., None, :]) @ right


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: psd.sharp(x * 1j), (2, 3, 5, 4)),
        (lambda x: psd.sharp(x, p=3), (9, 7)),
        (lambda x: psd.approx_sharp(x, 5), (200, 170)),
        (leading_part, (3, 5, 4)),
        (leading_part, (200, 170)),
        (lambda x: psd.linalg.spectral_norm(array_api_strict.asarray(x)), (200, 170)),
        (psd.theory.norm, (9, 7)),
    ],
)
def test_the_other_driver_gives_the_same_result(rng, unconverged, function, shape):
    x = rng.standard_normal(shape)
    assert_close(unconverged(function, x), function(x), 1e-9)


def test_factorisations_get_one_thread_and_the_limit_comes_back(dtype, monkeypatch):
    limits = []

    def noting(solver):
        def solve(matrix, **options):
            if len(matrix) > 100:
                limits.append(threads._requested_threads())
            return solver(matrix, **options)

        return solve

    for name in SOLVERS:
        monkeypatch.setattr(np.linalg, name, noting(getattr(np.linalg, name)))
    with threadpool_limits(2):
        psd.sharp(with_spectrum((300, 200), np.ones(120)).astype(dtype))
        assert threads._requested_threads() == 2
    assert set(limits) == {1}


def test_threads_that_factorise_at_once_get_the_serial_results(dtype):
    matrices = [with_spectrum((300, 250), np.ones(50), seed).astype(dtype) for seed in range(6)]
    before = threads._requested_threads()
    with ThreadPoolExecutor(3) as pool:
        assert_identical(list(pool.map(psd.sharp, matrices)), [*map(psd.sharp, matrices)])
    assert threads._requested_threads() == before
