"""A network as an object: its parameters, its inputs, dropout, and prediction in chunks."""

import dataclasses
import pickle
import tracemalloc

import numpy as np
import pytest

from psd import models
from psd.models import CNN, MLP, Conv, Dense, Dropout, MaxPool, Network, _rows
from tests.helpers import LAYOUTS, assert_close, assert_identical, map_arrays, to_numpy, to_xp
from tests.kernels.teams import team_of
from tests.models.networks import NETWORKS, problem


def test_names_shapes_and_scale_of_the_parameters():
    net = CNN((32, 32, 3), channels=[32, 32, 64], dense=[64, 10], kernel_size=5)
    params = net.init(rng=0)
    shapes = [(32, 5, 5, 3), (32, 5, 5, 32), (64, 5, 5, 32), (64, 1024), (10, 64)]
    assert list(params) == [f"{i}.{kind}" for i in range(5) for kind in ("weight", "bias")]
    for i, shape in enumerate(shapes):
        weight = params[f"{i}.weight"]
        assert (weight.shape, weight.dtype) == (shape, np.float32)
        assert weight.std() == pytest.approx(weight[0].size ** -0.5, rel=0.1)
        assert_identical(params[f"{i}.bias"], np.zeros(shape[0], np.float32))
    assert_identical(net.init(rng=0), params)
    assert not np.array_equal(net.init(rng=1)["0.weight"], params["0.weight"])


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_pickles(name):
    net = NETWORKS[name]
    copy, arguments = pickle.loads(pickle.dumps(net)), problem(net)
    assert b"Stage" not in pickle.dumps(net)
    assert (copy, hash(copy), repr(copy)) == (net, hash(net), repr(net))
    assert_identical(copy.loss_and_grad(*arguments, rng=0), net.loss_and_grad(*arguments, rng=0))


def test_a_network_is_frozen_and_prints_the_layers_that_it_was_given():
    layers = [Conv(2, 3), MaxPool(), Dense(2)]
    net = Network((4, 4, 1), layers, penalty=0.5)
    layers.clear()
    assert eval(repr(net), vars(models)) == net
    assert len(net.layers) == 3
    with pytest.raises(dataclasses.FrozenInstanceError):
        net.loss = "logistic"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["relu", "cnn", "average"])
def test_layout_does_not_matter(name, layout, tmp_path):
    net = NETWORKS[name]
    plain = problem(net)
    other = map_arrays(lambda array: LAYOUTS[layout](array, tmp_path), plain)
    (loss, grads), expected = net.loss_and_grad(*other), net.loss_and_grad(*plain)
    assert_close(loss, expected[0], 1e-14)
    for key, gradient in grads.items():
        assert_close(gradient, expected[1][key], 1e-14)
    assert_close(net.apply(*other[:2]), net.apply(*plain[:2]), 1e-14)
    assert_identical(map_arrays(lambda a: a.astype(a.dtype.type), other), problem(net))


@pytest.mark.parametrize("given", [bool, np.uint8, np.int64, np.float16, np.float64])
@pytest.mark.parametrize("shape", [(16,), (4, 4), (4, 4, 1)], ids=str)
def test_rows_may_be_flat_or_images_of_any_real_dtype(rng, given, shape):
    x = rng.integers(2, size=(3, 4, 4, 1)).astype(np.float32)
    for net in MLP([16, 3]), CNN((4, 4, 1), [2], [3]):
        params = net.init()
        assert_identical(
            net.apply(params, x.reshape(3, *shape).astype(given)), net.apply(params, x)
        )


def test_the_same_bits_for_any_number_of_threads(dtype):
    net, results = CNN((16, 16, 3), [20, 33], [300, 10], dropout=0.2), []
    params, x, y = problem(net, rows=50)
    for threads in 1, 2:
        with team_of(threads):
            results.append(net.loss_and_grad(to_xp(np, params, dtype), x, y, rng=0))
    assert_identical(*results)


@pytest.mark.parametrize("name", ["relu", "one_logit", "regression", "cnn", "valid"])
def test_chunks_change_no_result(xp, monkeypatch, name):
    net = NETWORKS[name]
    params, x, y = to_xp(xp, problem(net, rows=23))

    def results():
        return net.apply(params, x), net.predict(params, x), [*net.evaluate(params, x, y).values()]

    whole = results()
    monkeypatch.setattr(_rows, "CHUNK_ENTRIES", 4 * int(np.prod(net.input_shape)))
    for one, other in zip(results(), whole, strict=True):
        assert_close(one, other, 1e-13)


def test_memory_for_prediction_does_not_grow_with_the_rows():
    net = MLP([2, 4096, 2])
    params, x = net.init(), np.ones((4096, 2), np.uint8)
    net.predict(params, x[:300])
    tracemalloc.start()
    try:
        net.predict(params, x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    hidden_layer = 4096 * 4096 * 4
    assert peak < hidden_layer / 4


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_zeroes_its_share_and_keeps_the_mean(xp, dtype, rate):
    ones = to_xp(xp, np.ones((200, 10, 20), dtype))
    out = to_numpy(Dropout(rate).forward({}, ones, 5)[0])
    assert_close(np.unique(out), [0, 1 / (1 - rate)], 1e-6)
    assert (out == 0).mean() == pytest.approx(rate, abs=0.01)
    # Neither rows nor columns share their draws.
    for axis in 0, (1, 2):
        assert (out == 0).mean(axis=axis).std() < 0.05


def test_dropout_follows_the_seed_and_acts_in_training_alone():
    net, plain = NETWORKS["dropout"], MLP([3, 6, 5, 2], "tanh")
    params, x, y = problem(net)
    losses = [net.loss_and_grad(params, x, y, rng=seed)[0] for seed in (0, 0, 1, None, None)]
    assert losses[0] == losses[1]
    assert len(set(losses)) == 4
    assert_identical(net.apply(params, x), plain.apply(params, x))
    assert net.evaluate(params, x, y) == plain.evaluate(params, x, y)


def test_two_dropout_layers_draw_apart():
    net = Network(1, [Dense(4000), Dropout(), Dropout()], "squared_error")
    _, grads = net.loss_and_grad(net.init(), np.zeros((1, 1)), np.ones((1, 4000)), rng=0)
    assert (grads["0.bias"] != 0).mean() == pytest.approx(0.25, abs=0.03)
