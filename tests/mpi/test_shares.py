"""The arithmetic of splitting, with threads in place of ranks."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import array_api_strict
import numpy as np
import pytest

from psd import models
from psd.training._batches import Batches
from psd.training._function import as_model
from psd.training._mpi._split_loop import _sum, fair_threads
from tests.cuda.conftest import cupy  # noqa: F401
from tests.frameworks.conftest import library  # noqa: F401
from tests.helpers import arrays_in, assert_close, assert_identical, to_xp
from tests.mpi.cases import MODELS, X, Y, float64_start

KEY = 12345


class Threads:
    """They compute in turn, and wait for each other in a sum."""

    def __init__(self, count):
        self.barrier, self.turn, self.vectors = threading.Barrier(count), threading.Lock(), []

    def add(self, vector):
        self.vectors.append(vector.copy())
        self.turn.release()
        self.barrier.wait()
        vector[:] = np.sum(self.vectors, axis=0)
        self.barrier.wait()
        self.vectors = []
        self.barrier.wait()
        self.turn.acquire()


def in_parts(model, data, params, parts, step=0, carry=None):
    """The results of the split and of the whole batch."""
    batches, ranks = Batches(data, 7, "shuffle", 0), Threads(parts)
    take, add = functools.partial(batches.part, step), functools.partial(_sum, ranks)

    def on_rank(number):
        share = models.Share(number, parts, batches.size_at(step), take, add)
        with ranks.turn:
            try:
                return model.split_gradient(params, share, carry, KEY)
            except Exception:
                ranks.barrier.abort()
                raise

    with ThreadPoolExecutor(parts) as pool:
        results = list(pool.map(on_rank, range(parts)))
    return results[-1], model.batch_gradient(params, batches.at(step), carry, KEY)


def assert_splits(name, parts, put):
    (model, *data), chains = put(MODELS[name]), None
    for step in 0, 3:
        actual, expected = in_parts(model, data, put(float64_start(model)), parts, step, chains)
        for key, gradient in expected[1].items():
            assert type(actual[1][key]) is type(gradient)
            if gradient is not None:
                assert_close(actual[1][key], gradient, 1e-13)
        assert [x is None for x in actual] == [x is None for x in expected]
        if expected[0] is not None:
            assert float(actual[0]) == pytest.approx(float(expected[0]), 1e-13)
        if (chains := actual[2]) is not None:
            assert type(chains) is type(expected[2])
            assert_identical(chains, expected[2])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("parts", [4, 20])
def test_shares_add_up_to_the_batch(name, parts):
    assert_splits(name, parts, lambda tree: tree)


@pytest.mark.parametrize("name", MODELS)
def test_in_any_array_library(name):
    assert_splits(name, 3, lambda tree: to_xp(array_api_strict, tree))


@pytest.mark.parametrize("name", ["spins", "one_chain", "network"])
def test_on_a_gpu(cupy, name):  # noqa: F811
    assert_splits(name, 3, lambda tree: to_xp(cupy, tree))


def test_a_function_keeps_its_library(library):  # noqa: F811
    def pull(w, batch, rng):
        return (batch[0] ** 2).mean(), w - batch[0].mean(0)

    w, x = library.put((np.ones(12, "f"), X.astype("f")))
    actual, expected = in_parts(as_model(pull), (x,), w, 3)
    assert all(isinstance(array, library.kind) for array in arrays_in(actual[1]))
    assert_close(*library.get((actual[1], expected[1])), 1e-6)


def test_a_users_layer_gets_another_key_in_each_share():
    class Spy(models.Layer):
        def forward(self, params, x, key):
            keys.append(key)
            return x, None

    net, keys = models.Network(12, [Spy(), Spy(), models.Dense(3)]), []
    in_parts(net, (X, Y), net.init(), parts=3)
    assert len(set(keys[:6])) == 6
    assert set(keys[6:]) < set(keys[:6])


@pytest.mark.parametrize(
    ("seats", "threads"),
    [
        ([("a", range(8))] * 2, [4, 4]),
        ([("a", range(9))] * 3, [3, 3, 3]),
        ([("a", range(2))] * 3, [1, 1, 1]),
        ([("a", range(8)), ("b", range(8))], [8, 8]),
        ([("a", range(4)), ("a", range(4)), ("a", range(4, 8))], [2, 2, 4]),
    ],
)
def test_ranks_split_the_cores_that_they_have_in_common(seats, threads):
    places = [(machine, frozenset(cores)) for machine, cores in seats]
    assert [fair_threads(rank, places) for rank in range(len(places))] == threads
