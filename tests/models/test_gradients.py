"""Gradients against central differences in float64, entry by entry."""

import numpy as np
import pytest

from tests.helpers import assert_close, to_numpy, to_xp
from tests.models.networks import NETWORKS, NORMALIZED, problem


def differences(net, params, x, y, name, step=1e-6):
    slopes = np.empty(params[name].shape)
    for index in np.ndindex(slopes.shape):
        move = np.zeros(slopes.shape)
        move[index] = step
        up, down = (
            net.loss_and_grad(params | {name: params[name] + m}, x, y, rng=0)[0]
            for m in (move, -move)
        )
        slopes[index] = (up - down) / (2 * step)
    return slopes


@pytest.mark.parametrize("name", NETWORKS)
def test_against_finite_differences(name):
    net = NETWORKS[name]
    params, x, y = problem(net)
    _, grads = net.loss_and_grad(params, x, y, rng=0)
    assert list(grads) == list(params)
    for key in grads.keys() - net.state_names:
        assert np.abs(grads[key]).max() > 1e-4
        assert_close(grads[key], differences(net, params, x, y, key), 1e-6)


@pytest.mark.parametrize("name", NETWORKS)
def test_the_gradient_for_the_input(name):
    net = NETWORKS[name]
    params, x, y = problem(net)
    move = 1e-6 * np.random.default_rng(1).standard_normal(x.shape)
    outputs, up, down = (net.apply(params, x + m).reshape(7, -1) for m in (0, move, -move))
    change = (up - down) / 2
    chosen = change[range(7), outputs.argmax(1)] if net.loss == "cross_entropy" else change.sum(1)
    up, down = (
        np.array([net.evaluate(params, (x + m)[[i]], y[[i]])["loss"] for i in range(7)])
        for m in (move, -move)
    )
    for options, expected in (
        ({}, chosen),
        ({"output": 0}, change[:, 0]),
        ({"y": y}, (up - down) / 2),
    ):
        found = net.input_gradient(params, x, **options)
        assert_close((found * move).reshape(7, -1).sum(axis=1), expected, 1e-6)


@pytest.mark.parametrize("name", NETWORKS)
def test_every_back_end_and_precision_agrees(xp, dtype, name):
    net = NETWORKS[name]
    params, x, y = problem(net)
    loss, grads = net.loss_and_grad(params, x, y, rng=0)
    found = net.loss_and_grad(to_xp(xp, params, dtype), *to_xp(xp, [x, y]), rng=0)
    for one, other in zip([found[0], *found[1].values()], [loss, *grads.values()], strict=True):
        assert to_numpy(one).dtype == dtype
        assert_close(one, other, 200 * np.finfo(dtype).eps)
    found = net.input_gradient(to_xp(xp, params, dtype), to_xp(xp, x))
    assert_close(found, net.input_gradient(params, x), 200 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    "name", [name for name in NETWORKS if name not in ("dropout", *NORMALIZED)]
)
def test_a_batch_is_the_mean_of_its_rows(name):
    net = NETWORKS[name]
    params, x, y = problem(net)
    loss, grads = net.loss_and_grad(params, x, y)
    rows = [net.loss_and_grad(params, x[i : i + 1], y[i : i + 1]) for i in range(len(x))]
    assert_close(loss, np.mean([row[0] for row in rows]), 1e-13)
    for key, gradient in grads.items():
        assert_close(gradient, np.mean([row[1][key] for row in rows], axis=0), 1e-13)
