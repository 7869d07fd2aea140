"""The arithmetic of splitting, with one process that takes every share in turn."""

import array_api_strict
import numpy as np
import pytest

from psd import models
from psd.optim import State
from psd.training import RunState
from psd.training._batches import Batches
from psd.training._mpi import Ranks, Split
from psd.training._mpi._threads import Seat, fair_threads
from psd.training._objectives import as_model
from tests.cuda.conftest import cupy  # noqa: F401
from tests.frameworks.conftest import library  # noqa: F401
from tests.helpers import arrays_in, assert_close, assert_identical, to_xp
from tests.mpi.cases import MODELS, X, Y, float64_start

KEY = 12345


def in_parts(model, data, params, parts, step=0, chains=None):
    """The results of the split and of the whole batch."""
    batches, state = Batches(data, 7, "shuffle", 0), RunState(State(step, {}), 0, chains)
    split = Split(model, batches, Ranks(), parts, params, state)
    return split.gradient(params, state, KEY), model._gradient(
        params, batches.at(step), KEY, chains
    )


def assert_splits(name, parts, put):
    (model, *data), chains = put(MODELS[name]), None
    for step in 0, 3:
        actual, expected = in_parts(model, data, put(float64_start(model)), parts, step, chains)
        for key, gradient in expected[1].items():
            assert type(actual[1][key]) is type(gradient)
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
    actual, expected = in_parts(as_model(pull, w), (x,), {"params": w}, 3)
    assert all(isinstance(array, library.kind) for array in arrays_in(actual[1]))
    assert_close(*library.get((actual[1]["params"], expected[1]["params"])), 1e-6)


def test_a_users_layer_gets_another_key_in_each_share():
    class Spy(models.Layer):
        def forward(self, params, x, key):
            keys.append(key)
            return x, None

    net, keys = models.Network(12, [Spy(), Spy(), models.Dense(3)]), []
    in_parts(net, (X, Y), net.init(), parts=3)
    assert len(set(keys[:6])) == 6
    assert keys[:2] == keys[6:]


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
    seats = [Seat(machine, frozenset(cores)) for machine, cores in seats]
    assert [fair_threads(seat, seats) for seat in seats] == threads
