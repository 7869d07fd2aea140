"""Batch normalisation with weights, on several ranks, and on the inputs that break it."""

import numpy as np
import pytest

import psd
from psd.models import GELU, BatchNorm, Conv, Dense, Dropout, Network, ResNet, Tanh
from tests.helpers import assert_close, assert_identical, to_xp
from tests.models.networks import NORMALIZED, problem
from tests.models.test_layer_state import BatchNorm as UsersBatchNorm
from tests.mpi.test_shares import in_parts

NET = Network(4, [Dense(16), BatchNorm(), GELU(), Dense(2)])
X = np.random.default_rng(0).standard_normal((201, 4))
Y = (X[:, 0] + X[:, 1] > 0).astype(int)


def assert_same_step(one, other, tolerance=1e-11):
    """Of two results of `batch_gradient`."""
    assert_close(one[0], other[0], tolerance)
    for found, expected in zip(one[1:], other[1:], strict=True):
        for name in expected:
            assert_close(found[name] + 1, expected[name] + 1, tolerance)


@pytest.mark.parametrize("name", NORMALIZED)
def test_a_weight_counts_as_so_many_rows(xp, name):
    net, counts = NORMALIZED[name], np.array([2, 0, 1, 3, 0, 1, 1])
    params, x, y = problem(net)
    x[1] = 1e6
    weighted = net.check_data(tuple(to_xp(xp, [x, y, 0.01 * counts])))
    repeated = x.repeat(counts, axis=0), y.repeat(counts, axis=0)
    found = net.batch_gradient(to_xp(xp, params), weighted, None, 0)
    assert_same_step(found, net.batch_gradient(params, repeated, None, 0))
    found, expected = (
        net.calibrated(to_xp(xp, params), weighted, 20),
        net.calibrated(params, repeated, 20),
    )
    for key in net.state_names:
        assert_close(found[key], expected[key], 1e-11)


def test_a_batch_without_weight_has_no_gradient():
    loss, grads, carry = NET.batch_gradient(NET.init(), (X[:5], Y[:5], np.zeros(5)), None, 0)
    assert loss == 0
    assert not any(gradient.any() for gradient in grads.values())
    assert all(np.isfinite(values).all() for values in carry.values())


@pytest.mark.parametrize("name", NORMALIZED)
@pytest.mark.parametrize("weights", [(), (np.arange(7.0) // 4,)])
@pytest.mark.parametrize("parts", [3, 7, 9])
def test_ranks_split_the_rows_and_get_the_whole_result(name, weights, parts):
    net = NORMALIZED[name]
    params, x, y = problem(net)
    assert_same_step(*in_parts(net, (x, y, *weights), params, parts))


@pytest.mark.parametrize(("norm", "rows"), [(BatchNorm(), [2, 2, 3]), (UsersBatchNorm(), [7] * 3)])
def test_only_a_users_state_keeps_the_batch_whole(norm, rows):
    class Spy(Tanh):
        def forward(self, params, x, key):
            seen.append(len(x))
            return super().forward(params, x, key)

    net, seen = Network(4, [Dropout(0.2), Spy(), norm, Dense(2)]), []
    assert_same_step(*in_parts(net, (X, Y), net.init(), 3), 1e-5)
    assert sorted(seen[:3]) == rows


@pytest.mark.parametrize("optimizer", [None, psd.optim.adam(0.01)])
def test_a_last_batch_of_one_row_a_constant_column_and_an_offset(optimizer):
    x = (1e4 + X * [1, 1, 1, 0]).astype(np.float32)
    net = Network(4, [BatchNorm(), *NET.layers])
    run = psd.fit(net, x, Y, batch_size=20, epochs=10, optimizer=optimizer)
    assert net.evaluate(run.params, x, Y)["accuracy"] > 0.93
    assert_close(net.apply(run.params, x[:1]), net.apply(run.params, x)[:1], 1e-4)


@pytest.mark.parametrize("optimizer", [None, psd.optim.adam(0.01)])
def test_one_value_for_each_channel_is_refused(optimizer):
    with pytest.raises(ValueError, match="batch of one row"):
        psd.fit(NET, X, Y, batch_size=1, optimizer=optimizer)
    with pytest.raises(ValueError, match="batch of one row"):
        NET.loss_and_grad(NET.init(), X[:1], Y[:1])
    pixels = Network((2, 2, 1), [BatchNorm(), Dense(2)])
    assert psd.fit(pixels, X, Y, batch_size=1, steps=2, optimizer=optimizer).state.step == 2


def test_a_rare_column_is_predicted_as_it_was_trained(rng):
    x = np.c_[rng.standard_normal(4000), np.arange(4000) % 400 == 0, np.zeros(4000)]
    net, y = Network(3, [BatchNorm(), Dense(1)], "squared_error"), x[:, 0] + 3 * x[:, 1]
    params = psd.fit(net, x, y, batch_size=32).params
    found = net.predict(params, np.array([[0, 0, 0], [0, 1, 0], [0, 0, 1]]))
    assert found[:2] == pytest.approx([0, 3], abs=0.3)
    assert abs(found[2]) < 3


def test_an_offset_costs_float32_no_digits():
    x = (1e4 + X).astype(np.float32)
    output, _ = BatchNorm(False).forward({"bias": np.zeros(4, "f")}, x, key=0)
    wide = x.astype(float)
    assert_close(output, (wide - wide.mean(0)) / np.sqrt(wide.var(0) + 1e-5), 1e-6)


def test_every_report_has_the_statistics_of_its_own_weights():
    def check(run):
        hidden = x @ run.params["0.weight"].T + run.params["0.bias"]
        assert_close(run.params["1.mean"], hidden.mean(axis=0), 1e-6)
        assert_close(run.params["1.variance"], hidden.var(axis=0), 1e-3)
        steps.append(run.state.step)

    # Each step moves the hidden units by hundreds of times their spread.
    x, steps = 1e4 + X, []
    options = {"params": NET.init(), "optimizer": psd.optim.adam(0.01), "report_every": 2}
    check(psd.fit(NET, x, Y, steps=5, callbacks=[check], **options))
    check(psd.fit(NET, x, Y, steps=3, **options))
    assert steps == [2, 4, 5, 5, 3]


def test_a_calibration_in_several_passes_pools_them():
    net = Network((32, 32, 2), [BatchNorm(), Conv(64), Dense(2)])
    x = np.random.default_rng(0).random((150, 32, 32, 2)) + np.arange(150)[:, None, None, None]
    start = net.init()
    params = net.calibrated(start, (x, Y[:150]), batch_size=1)
    assert_close(params["0.mean"], x.mean(axis=(0, 1, 2)), 1e-6)
    assert_close(params["0.variance"], x.var(axis=(0, 1, 2)), 1e-6)
    assert_identical(start, net.init())


def test_a_resnet_resumes_exactly_and_loads(tmp_path):
    net, x = ResNet((5, 4, 1), [4, 4], 2), np.random.default_rng(0).random((21, 5, 4, 1))
    settings = {"steps": 8, "batch_size": 5, "report_every": 1, "sample_weight": np.arange(21)}
    settings["augment"] = psd.datasets.FlipAndShift(1)
    whole, settings["checkpoint"] = psd.fit(net, x, Y[:21], **settings), tmp_path / "run.npz"
    psd.fit(net, x, Y[:21], callbacks=[lambda run: run.state.step == 5], **settings)
    assert_identical(psd.fit(net, x, Y[:21], **settings).params, whole.params)
    loaded = psd.load(tmp_path / "run.npz")
    assert_identical(loaded.model.apply(loaded.params, x), net.apply(whole.params, x))
