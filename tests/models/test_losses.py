"""Losses at known values, and the targets that they take and refuse."""

import math

import numpy as np
import pytest

import psd
from psd.models import MLP
from tests.helpers import assert_close, assert_identical, to_numpy, to_xp
from tests.mpi.test_shares import in_parts


def identity(xp, loss, outputs, dtype=np.float64):
    """A linear model, parameters and inputs that give these outputs."""
    width = len(outputs[0])
    params = {"0.weight": np.eye(width), "0.bias": np.zeros(width)}
    return MLP([width, width], loss=loss), *to_xp(xp, [params, np.array(outputs)], dtype)


# The loss, outputs and targets; the value, and the gradient for the bias.
KNOWN = [
    ("cross_entropy", [[1000, -1000]], [1], 2000, [1, -1]),
    ("cross_entropy", [[1000, -1000]], [0], 0, [0, 0]),
    ("cross_entropy", [[5, 5, 5, 5]] * 3, [2, 2, 2], np.log(4), [0.25, 0.25, -0.75, 0.25]),
    ("cross_entropy", [[0, np.log(3)]], [[1.0]], np.log(4 / 3), [0.25, -0.25]),
    ("cross_entropy", [[0, np.log(3)]], [False], np.log(4), [-0.75, 0.75]),
    ("logistic", [[1000], [-1000]], [0, 0], 500, [0.5]),
    ("logistic", [[1000], [-1000]], [1, 1], 500, [-0.5]),
    ("logistic", [[np.log(3), 0]], [[-1, 1]], np.log(8), [0.75, -0.5]),
    ("logistic", [[np.log(3), 0]], [[False, True]], np.log(8), [0.75, -0.5]),
    ("logistic", [[0]], [0.25], np.log(2), [0.25]),
    ("squared_error", [[1], [2], [3]], [1, 4, 7], 10 / 3, [-2]),
    ("squared_error", [[1], [2], [3]], [[1], [4], [7]], 10 / 3, [-2]),
    ("squared_error", [[1, 2]], np.uint8([[4, 6]]), 12.5, [-3, -4]),
    ("poisson", [[0], [0]], [0, 3], (3 * np.log(3) - 1) / 2, [-0.5]),
    ("poisson", [[-1000]], [1], 999, [-1]),
]


@pytest.mark.parametrize(("loss", "outputs", "y", "value", "gradient"), KNOWN)
def test_known_values(xp, dtype, loss, outputs, y, value, gradient):
    net, params, x = identity(xp, loss, outputs, dtype)
    found, grads = net.loss_and_grad(params, x, xp.asarray(np.array(y)))
    assert_close(found, value, 4 * np.finfo(dtype).eps)
    assert_close(grads["0.bias"], gradient, 4 * np.finfo(dtype).eps)


def test_the_poisson_loss_of_large_counts_is_not_lost_in_float32():
    net, params, x = identity(np, "poisson", [[16.0]], np.float32)
    # A count that is one standard deviation off has half a unit of loss.
    assert net.evaluate(params, x, [np.exp(16) + np.exp(8)])["loss"] == pytest.approx(0.5, 1e-3)


@pytest.mark.parametrize("y", [[2**30 + 3], [2.0**30 + 3]])
def test_targets_are_not_rounded_to_the_precision_of_the_parameters(xp, y):
    net, params, x = identity(xp, "squared_error", [[2**30]], np.float32)
    assert net.evaluate(params, x, xp.asarray(y)) == {"loss": 4.5}
    assert float(net.loss_and_grad(params, x, xp.asarray(y))[1]["0.bias"][0]) == -3


def test_logistic_labels_of_either_sign_are_zeros_and_ones(xp, rng):
    (net, params, x), y = identity(xp, "logistic", rng.normal(size=(9, 1))), np.arange(9) % 2
    for method in net.loss_and_grad, lambda *a: np.array([*net.evaluate(*a).values()]):
        assert_identical(method(params, x, xp.asarray(2 * y - 1)), method(params, x, xp.asarray(y)))


@pytest.mark.parametrize(
    ("loss", "outputs", "y", "predictions", "accuracy"),
    [
        ("cross_entropy", [[0, 2, 1], [3, 2, 1]], [1, 2], [1, 0], 0.5),
        ("logistic", [[2], [-1], [0.1], [3]], [1, -1, -1, 1], [1, 0, 1, 1], 0.75),
        ("logistic", [[2, -1], [1, 1]], [[1, 0], [0, 1]], [[1, 0], [1, 1]], 0.75),
        ("squared_error", [[2], [-1]], [0, 0], [2.0, -1.0], None),
        ("poisson", [[0], [-1000]], [0, 0], [1.0, 0.0], None),
    ],
)
def test_predictions_and_accuracy(xp, loss, outputs, y, predictions, accuracy):
    net, params, x = identity(xp, loss, outputs)
    assert_identical(to_numpy(net.predict(params, x)), np.array(predictions))
    assert net.evaluate(params, x, xp.asarray(y)).get("accuracy") == accuracy


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        *(("cross_entropy", [0, bad]) for bad in (-1, 0.5, 2, np.nan, np.inf, 1j)),
        ("cross_entropy", [[1, 1], [0, 1]]),
        ("cross_entropy", [0, 1, 1]),
        ("cross_entropy", 0),
        *(("logistic", [[1, -1], [1, bad]]) for bad in (2, 0, -0.5, np.nan)),
        ("logistic", [0, 1]),
        ("poisson", [[0, 1], [2, -1]]),
        ("squared_error", [0, 1]),
        ("squared_error", [[0, 1]]),
        ("squared_error", [[0, 1], [0, np.inf]]),
    ],
    ids=str,
)
def test_targets_that_do_not_suit_are_refused(xp, loss, y):
    net, params, x = identity(xp, loss, np.eye(2))
    for method in net.loss_and_grad, net.evaluate:
        with pytest.raises((TypeError, ValueError), match=r"\by\b"):
            method(params, x, xp.asarray(np.array(y)))


@pytest.mark.parametrize(
    ("loss", "y", "expected"),
    [
        ("cross_entropy", [0], [-1, 1]),
        ("cross_entropy", [[1.0, 0.0]], [-1, 1]),
        ("logistic", [[1.0, 0.0]], [-math.exp(20), math.exp(20)]),
    ],
)
def test_a_learned_row_keeps_both_sides_of_its_gradient(xp, loss, y, expected):
    net, zero = psd.models.MLP([1, 2], loss=loss), xp.zeros((1, 1), dtype=xp.float32)
    params = {"0.weight": xp.concat([zero, zero]), "0.bias": xp.asarray(np.float32([20, -20]))}
    gradient = net.loss_and_grad(params, zero, xp.asarray(y))[1]["0.bias"]
    np.testing.assert_allclose(psd.to_device(gradient, "cpu") * math.exp(40), expected, rtol=1e-5)


X = np.random.default_rng(0).standard_normal((12, 3))
SOFT = np.random.default_rng(1).dirichlet(np.ones(4), 12)


@pytest.mark.parametrize("smoothing", [0, 0.3])
def test_a_soft_label_counts_as_a_weighted_row_for_each_class(xp, smoothing):
    net = MLP([3, 5, 4], label_smoothing=smoothing)
    params = {name: array.astype(float) for name, array in net.init().items()}
    loss, grads = net.loss_and_grad(*to_xp(xp, [params, X, SOFT]))
    rows = X.repeat(4, axis=0), np.tile(range(4), 12)
    expected = net.loss_and_grad(params, *rows, sample_weight=SOFT.ravel())
    assert_close(loss, expected[0], 1e-13)
    assert_close(grads["0.weight"], expected[1]["0.weight"], 1e-13)
    one_hot = to_xp(xp, [params, X, SOFT.argmax(axis=1)[:, None] == np.arange(4)])
    assert net.evaluate(*one_hot) == pytest.approx(net.evaluate(params, X, SOFT.argmax(axis=1)))


def half_squares(outputs, y):
    return (outputs - y) ** 2 / 2, outputs - y


def test_a_users_loss_is_weighted_split_and_resumed_as_ours(tmp_path):
    own, ours = (MLP([3, 5, 1], loss=loss) for loss in (half_squares, "squared_error"))
    data = X, X[:, 0], np.arange(12.0)
    settings = {"params": ours.init(), "optimizer": psd.optim.adam(), "steps": 6, "batch_size": 5}
    whole = psd.fit(own, *data, **settings).params
    assert_close(whole["0.weight"], psd.fit(ours, *data, **settings).params["0.weight"], 1e-6)
    settings |= {"checkpoint": tmp_path / "run.npz", "report_every": 1}
    psd.fit(own, *data, callbacks=[lambda run: run.state.step == 3], **settings)
    assert_identical(psd.fit(own, *data, **settings).params, whole)
    assert_identical(psd.load(tmp_path / "run.npz").params, whole)
    split, unsplit = in_parts(own, data, whole, 3)
    assert_close(split[1]["0.weight"], unsplit[1]["0.weight"], 1e-6)


@pytest.mark.parametrize("result", [1.0, (1.0, np.ones((12, 4))), (np.ones(12), np.ones(12))])
def test_a_users_loss_must_return_rows_and_their_gradient(result):
    net = MLP([3, 4], loss=lambda outputs, y: result)
    with pytest.raises((TypeError, ValueError), match="loss must return"):
        net.loss_and_grad(net.init(), X, SOFT)
