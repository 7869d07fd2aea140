"""Schedules, step sizes by name, and `partition`."""

import numpy as np
import pytest

from psd import optim
from tests.helpers import assert_identical

ONES = {"0": {"weight": np.ones(1), "bias": np.ones(1)}, "1": {"weight": np.ones(1)}}


def rates(optimizer, steps=1, **extras):
    """The three parameters' step sizes at each step."""
    state, found = optimizer.init(ONES), []
    for _ in range(steps):
        moved, state = optimizer.step(ONES, ONES, state, **extras)
        found.append([1 - leaf.item() for layer in moved.values() for leaf in layer.values()])
    return np.array(found)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (optim.LinearDecay(1, 4), [1, 0.75, 0.5, 0.25, 0, 0]),
        (optim.LinearDecay(1, 4, hold=0.5, final=0.2), [1, 1, 1, 0.6, 0.2, 0.2]),
        (optim.LinearDecay(1, 100, hold=0.5, warmup=3), [0.25, 0.5, 0.75, 1, 1]),
        (optim.CosineDecay(2, 6), 1 + np.cos(np.pi * np.r_[0:7, 6] / 6)),
        (optim.ExponentialDecay(1, 2), [1, 0.5**0.5, 0.5]),
        (optim.InverseTimeDecay(1, 2), [1, 2 / 3, 0.5, 0.4]),
        (optim.ExponentialDecay(1, 1, warmup=2), [1 / 3, 1 / 3, 0.25, 0.125]),
        (optim.InverseTimeDecay(1, 2, warmup=1), [0.5, 2 / 3, 0.5, 0.4]),
        (lambda step: step / 10, [0, 0.1, 0.2]),
    ],
)
def test_a_schedule_counts_steps_from_zero(schedule, expected):
    assert rates(optim.sgd(schedule), len(expected))[:, 0] == pytest.approx(expected)


def test_rates_by_name():
    optimizer = optim.sgd({"0.weight": 0.1, "0.bias": lambda step: step + 2, "1.weight": 0})
    np.testing.assert_allclose(rates(optimizer, 2), [[0.1, 2, 0], [0.1, 3, 0]])


def test_a_rate_given_to_one_step_replaces_the_optimizers():
    np.testing.assert_allclose(rates(optim.sgd(0.1), learning_rate=0.5), [[0.5] * 3])


def test_the_first_matching_group_wins():
    groups = {"0.weight": optim.sgd(0.1), "*.weight": optim.sgd({"1.weight": 0.2})}
    np.testing.assert_allclose(rates(optim.partition(groups, optim.sgd(0.3))), [[0.1, 0.3, 0.2]])


def test_a_partition_steps_like_its_parts(rng):
    parts = {"a": optim.rmsspectral(rank=2), "b": optim.sgd(0.1, 0.9)}
    start, gradients = rng.standard_normal((12, 15)), rng.standard_normal((3, 12, 15))

    def trained(optimizer, names):
        params = dict.fromkeys(names, start)
        state = optimizer.init(params)
        for gradient in gradients:
            params, state = optimizer.step(params, dict.fromkeys(names, gradient), state)
        return params

    separate = trained(parts["a"], "a") | trained(parts["b"], "b")
    assert_identical(trained(optim.partition(parts), "ab"), separate)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rates(optim.sgd({})), "learning_rate"),
        (lambda: rates(optim.sgd({"0.weight": 1})), "no entry for '0.bias'"),
        (lambda: rates(optim.sgd({"wieght": 1})), "wieght"),
        (lambda: rates(optim.sgd(lambda step: np.nan)), r"learning_rate\(0\)"),
        (lambda: rates(optim.sgd(), learning_rate=-1), "learning_rate"),
        (lambda: rates(optim.sgd(), lr=1), "lr"),
        (lambda: rates(optim.partition({"2.*": optim.sgd()}, optim.sgd())), "matches none"),
        (lambda: rates(optim.partition({"0.*": optim.sgd()})), "no optimizer for.*1.weight"),
        (lambda: optim.partition({"0.*": optim.sgd}), "must be an optimizer"),
        (lambda: optim.LinearDecay(1, 0), "steps"),
        (lambda: optim.CosineDecay(1, 10, hold=1), "hold"),
        (lambda: optim.ExponentialDecay(np.nan, 10), "peak"),
        (lambda: optim.InverseTimeDecay(1, 10, warmup=-1), "warmup"),
        (lambda: optim.sgd().init({}), "no arrays"),
        (lambda: optim.sgd().init({"a.b": 1.0, "a": {"b": 1.0}}), "two entries named 'a.b'"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
