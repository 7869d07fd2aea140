"""A network's sample weights and sparse rows, against repeated rows and dense ones."""

import itertools
import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import psd
from psd.models import MLP, Dense, Network, Sequential
from tests.helpers import arrays_in, assert_close, to_xp
from tests.models.networks import NETWORKS, problem

COUNTS = np.array([2, 0, 1, 3, 1, 0, 4])


def results(net, params, x, y, **weights):
    scores = net.evaluate(params, x, y, **weights)
    return [*arrays_in(net.loss_and_grad(params, x, y, 0, **weights)), *scores.values()]


def assert_all_close(actual, expected, tolerance=1e-12):
    for one, other in zip(actual, expected, strict=True):
        assert_close(one, other, tolerance)


@pytest.mark.parametrize("name", ["l2", "logistic_units", "regression", "counts", "cnn"])
@pytest.mark.parametrize("total", [1, 1e-300, 4e307])
def test_a_weight_counts_as_repeated_rows_whatever_the_total(xp, name, total):
    net = NETWORKS[name]
    params, x, y = problem(net)
    expected = results(net, params, x.repeat(COUNTS, 0), y.repeat(COUNTS, 0))
    *arguments, weights = to_xp(xp, [params, x, y, COUNTS * total])
    assert_all_close(results(net, *arguments, sample_weight=weights), expected)


def test_batches_are_unbiased_even_if_some_have_no_weight():
    net = NETWORKS["l2"]
    params, x, y = problem(net)
    data = net.check_data((x, y, COUNTS))
    batches = (tuple(a[[*rows]] for a in data) for rows in itertools.combinations(range(7), 2))
    found = [arrays_in(net.batch_gradient(params, batch, None, 0)) for batch in batches]
    means = [np.mean(values, axis=0) for values in zip(*found, strict=True)]
    assert_all_close(means, arrays_in(net.loss_and_grad(params, x, y, sample_weight=COUNTS)))


def test_weights_do_not_widen_float32():
    net = NETWORKS["relu"]
    result = net.loss_and_grad(net.init(), *problem(net)[1:], sample_weight=COUNTS / 3)
    assert {array.dtype for array in arrays_in(result)} == {np.dtype("float32")}


@pytest.mark.parametrize(
    "weights", [COUNTS[:6], COUNTS[:, None], 0 * COUNTS, COUNTS - 1, COUNTS * np.nan, 1.0, "even"]
)
def test_bad_weights(weights):
    net = NETWORKS["relu"]
    for method in net.loss_and_grad, net.evaluate:
        with pytest.raises((TypeError, ValueError), match="sample_weight"):
            method(*problem(net), sample_weight=weights)


def test_fit_follows_the_weights():
    # Each input comes with both labels, so the best probability is the weights' ratio.
    x, y = np.tile([[1.0], [1.0], [-1.0], [-1.0]], (50, 1)), np.tile([1, 0, 1, 0], 50)
    net, weights = MLP([1, 1], loss="logistic"), np.tile([3, 1, 1, 9], 50) * 1e-6
    run = psd.fit(net, x, y, sample_weight=weights, steps=600)
    assert_close(net.apply(run.params, [[1], [-1]])[:, 0], np.log([3, 1 / 9]), 0.05)


FORMATS = [
    getattr(sparse, f"{layout}_{kind}")
    for layout in ("csr", "csc", "coo", "lil", "dok", "bsr", "dia")
    for kind in ("array", "matrix")
]


@pytest.mark.parametrize("make", FORMATS)
@pytest.mark.parametrize("name", ["relu", "dropout", "cnn_even_filter", "own_layer_first"])
def test_sparse_rows_give_the_results_of_dense_ones(name, make):
    net = NETWORKS[name]
    params, x, y = problem(net)
    x = np.where(x > 0.3, x, 0).reshape(len(x), -1)
    assert_all_close(results(net, params, make(x), y), results(net, params, x, y))
    for method in net.apply, net.predict:
        found = method(params, make(x))
        assert type(found) is np.ndarray
        assert_close(found, method(params, x), 1e-12)


@pytest.mark.parametrize("given", [bool, np.uint8, np.int64, np.float64])
@pytest.mark.parametrize("density", [0, 0.5])
def test_sparse_rows_of_any_real_dtype_and_with_no_entries(rng, given, density):
    net, x = NETWORKS["relu"], rng.random((7, 3)) < density
    found = results(net, net.init(), sparse.csr_array(x.astype(given)), COUNTS % 3)
    assert found[1].dtype == np.float32
    assert_all_close(found, results(net, net.init(), x, COUNTS % 3), 1e-6)


@pytest.mark.parametrize(
    "x", [[[np.nan, 0, 0]], [[np.inf, 0, 0]], [[1j, 0, 0]], [[1, 0]], [1, 0, 0], np.ones((0, 3))]
)
def test_bad_sparse_rows(x):
    with pytest.raises((TypeError, ValueError), match=r"\bx\b"):
        NETWORKS["relu"].predict(NETWORKS["relu"].init(), sparse.coo_array(np.array(x)))


@pytest.mark.parametrize("layer", [Dense(2), Sequential([Dense(2)])])
def test_sparse_rows_are_learned_and_never_made_dense(rng, layer):
    rows, columns = 4000, 20_000
    y = rng.integers(2, size=rows)
    words = 2 * rng.integers(columns // 2, size=rows) + y
    x = sparse.coo_array((np.ones(rows), (np.arange(rows), words)), (rows, columns))
    net = Network(columns, [layer])
    psd.fit(net, x, y, steps=1, batch_size=None)
    tracemalloc.start()
    try:
        run = psd.fit(net, x, y, steps=20, batch_size=None)
        accuracy, peak = (
            net.evaluate(run.params, x, y)["accuracy"],
            tracemalloc.get_traced_memory()[1],
        )
    finally:
        tracemalloc.stop()
    assert accuracy > 0.99
    assert peak < rows * columns / 4
