"""A user's function that gives some parameters no gradient."""

import numpy as np
import pytest

import psd
from psd import optim
from tests.helpers import assert_identical
from tests.training.checkpoints import assert_refused, assert_same_run, interrupt_at, rewrite

START = {"always": np.ones((3, 2)), "sometimes": np.ones(2), "never": np.ones(2)}


def gradients(params, draw):
    return params | {"sometimes": params["sometimes"] if draw < 0.5 else None, "never": None}


def fit(draws=None, **options):
    def function(params, batch, rng):
        ([] if draws is None else draws).append(draw := rng.random())
        return (params["always"] ** 2).sum() / 2, gradients(params, draw)

    return psd.fit(function, params=START, optimizer=optim.adam(0.1), steps=12, **options)


def test_fit_takes_the_optimizers_own_steps():
    run, adam = fit(draws := []), optim.adam(0.1)
    params, state = START, adam.init(START)
    for draw in draws:
        params, state = adam.step(params, gradients(params, draw), state)
    assert_identical((run.params, run.state.optimizer), (params, state))
    assert 0 < state.slots["sometimes"]["skipped"] < state.slots["never"]["skipped"] == 12


def test_the_count_of_skipped_steps_is_saved_and_resumed(path):
    with pytest.raises(KeyboardInterrupt):
        fit(checkpoint=path, callbacks=[interrupt_at(6)])
    count = psd.load(path).state.optimizer.slots["never"]["skipped"]
    assert (count, type(count)) == (6, int)
    assert_same_run(fit(checkpoint=path), fit())
    assert_same_run(psd.load(path), fit())


@pytest.mark.parametrize("count", [-1, 13, 0.5], ids=str)
def test_an_impossible_count_is_refused(path, count):
    def edit(manifest, arrays):
        manifest["optimizer_state"]["slots"]["values"][-1]["values"][-1] = count

    fit(checkpoint=path)
    rewrite(path, edit)
    assert_refused(path, lambda: psd.load(path), "damaged: .*skipped")


def test_a_parameter_that_grew_is_watched_while_it_rests():
    def function(params, batch, rng):
        has_grown = params["b"][0] > 1
        push = None if has_grown else np.array([-1e6])
        return 1e3 if has_grown else 1.0, {"a": np.zeros(1), "b": push}

    start = {"a": np.ones(1), "b": np.ones(1)}
    with pytest.raises(psd.DivergenceError, match="step 2: 'b' grew"):
        psd.fit(function, params=start, optimizer=optim.sgd(1.0), steps=3)


def test_check_grad_takes_none_for_zeros():
    def function(params, batch, rng):
        return (params["always"] ** 2).sum() / 2 + params["sometimes"].sum(), gradients(params, 1)

    with pytest.raises(AssertionError, match=r"differences: 'sometimes' by 1$"):
        psd.check_grad(function, params=START)
