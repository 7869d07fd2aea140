"""A gradient of None leaves its parameter, and all that it remembers, alone."""

import functools

import numpy as np
import pytest

from psd import optim
from psd.optim._stepping import stepper
from tests.helpers import assert_close, assert_identical, to_numpy, to_xp

MAKERS = {
    "sgd": optim.sgd,
    "heavy_ball": functools.partial(optim.sgd, momentum=0.9),
    "adam": optim.adam,
    "muon": optim.muon,
    "sketched_ssd": functools.partial(optim.ssd, rank=3),
    "adamspectral": functools.partial(optim.adamspectral, rank=3),
}


@pytest.mark.parametrize("name", MAKERS)
def test_a_parameter_moves_as_if_the_steps_without_it_had_not_been(xp, rng, name):
    optimizer = MAKERS[name](0.1, weight_decay=0.5)
    alone, *gradients = to_xp(xp, list(rng.standard_normal((4, 12, 20))))
    params = {"rare": alone, "busy": alone}
    state, own_state = optimizer.init(params), optimizer.init(alone)
    for gradient in None, None, gradients[0], gradients[1], None, gradients[2]:
        params, state = optimizer.step(params, {"rare": gradient, "busy": gradients[0]}, state)
        if gradient is not None:
            alone, own_state = optimizer.step(alone, gradient, own_state)
        assert_identical(params["rare"], alone)
    assert state.step == 6


def test_the_core_takes_an_absent_gradient_for_none():
    optimizer, params = optim.adam(0.1), {"idle": np.ones(2), "busy": np.ones(2)}
    state, grads = optimizer.init(params), {"busy": np.ones(2)}
    *results, peaks = stepper(optimizer, params, state)(params, grads, state, {})
    assert_identical(results, optimizer.step(params, grads | {"idle": None}, state))
    assert peaks.read() == pytest.approx({"busy": 0.9})


def test_a_schedule_counts_every_step():
    optimizer, x = optim.sgd(lambda step: 10.0**step, momentum=0.5), np.zeros(1)
    x, state = optimizer.step(x, None, optimizer.init(x))
    assert optimizer.step(x, np.ones(1), state)[0] == -10


def test_none_stands_for_a_whole_branch():
    params = {"body": {"w": np.ones(2), "b": [np.ones(1)]}, "bodyguard": np.ones(2)}
    optimizer = optim.sgd(0.5)
    moved, _ = optimizer.step(
        params, {"body": None, "bodyguard": np.ones(2)}, optimizer.init(params)
    )
    assert_identical(moved, params | {"bodyguard": np.full(2, 0.5)})


@pytest.mark.parametrize(
    ("grads", "message"),
    [(None, "lacks 'w'"), ({"w": None, "v": None}, "unknown entry 'v'")],
)
def test_none_excuses_no_wrong_name(grads, message):
    params = {"w": np.ones(2)}
    with pytest.raises(ValueError, match=message):
        optim.sgd().step(params, grads, optim.sgd().init(params))


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_newton_minimises_over_the_other_parameters(xp, rng, scale):
    factor, gradient = rng.standard_normal((5, 5)), scale * rng.standard_normal(3)
    hessian, optimizer = scale * (factor @ factor.T + np.eye(5)), optim.newton()
    params = to_xp(xp, [np.zeros(2), np.zeros(3)])
    moved, _ = optimizer.step(
        params, [None, to_xp(xp, gradient)], optimizer.init(params), hessian=to_xp(xp, hessian)
    )
    assert not to_numpy(moved[0]).any()
    assert_close(moved[1], -np.linalg.solve(hessian[2:, 2:], gradient), 1e-10)


def test_a_preconditioner_sees_zeros_in_their_place():
    optimizer = optim.preconditioned(1.0, np.array([[2.0, 1.0], [1.0, 3.0]]))
    params = [np.zeros(1), np.zeros(1)]
    moved, state = optimizer.step(params, [None, np.ones(1)], optimizer.init(params))
    assert_identical(moved, [np.zeros(1), np.full(1, -3.0)])
    assert_identical(optimizer.step(moved, [None, None], state)[0], moved)


def test_a_parameter_without_a_gradient_keeps_its_dtype():
    params = {"w": np.ones(2), "half": np.ones(2, np.float16), "count": np.arange(2)}
    optimizer, grads = optim.adam(), {"w": np.ones(2), "half": None, "count": None}
    moved, _ = optimizer.step(params, grads, optimizer.init(params))
    assert (moved["half"].dtype, moved["count"].dtype) == (np.float16, params["count"].dtype)
