"""Parameters that share a pass, or a stack, take the steps that they would take alone."""

import functools
import pickle

import numpy as np
import pytest

from psd import optim
from psd.optim._optimizer import Request
from tests.helpers import arrays_in, assert_close, assert_identical, map_arrays, to_numpy, to_xp

MAKERS = {
    "sgd": optim.sgd,
    "heavy_ball": functools.partial(optim.sgd, momentum=0.9),
    "rmsprop": optim.rmsprop,
    "adam": optim.adam,
    "ssd": optim.ssd,
    "muon": optim.muon,
    "rmsspectral": optim.rmsspectral,
    "adamspectral": optim.adamspectral,
    "sketched": functools.partial(optim.adamspectral, rank=3),
}
SHAPES = [(9, 11)] * 4 + [(7, 2, 3)] * 2 + [(5,), (), (0, 3), (17000,), (5,)]


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


def tree(rng, dtype, scales=(1,)):
    pairs = zip(SHAPES, np.resize(scales, len(SHAPES)), strict=True)
    arrays = [np.asarray(scale * rng.standard_normal(shape), dtype) for shape, scale in pairs]
    return {str(i): x for i, x in enumerate(arrays)}


def run(optimizer, params, gradients):
    state = optimizer.init(params)
    for grads in gradients:
        params, state = optimizer.step(params, grads, state)
    return params, state


def test_each_moves_as_it_would_alone(xp, dtype, rng, make):
    optimizer = make(0.01, weight_decay=0.1)
    # Members of a stack differ in scale, and one has no gradient to speak of.
    scales = (1, 1e-15, 0, 1e9), (1e-4, 1e-15, 1, 1e9), (1,)
    params, *gradients = to_xp(xp, [tree(rng, dtype), *(tree(rng, dtype, x) for x in scales)])
    moved, state = run(optimizer, params, gradients)
    for name, param in params.items():
        alone, own = run(optimizer, param, [grads[name] for grads in gradients])
        together = arrays_in((moved[name], state.slots[name]))
        for one, other in zip(together, arrays_in((alone, own.slots)), strict=True):
            # A GPU's library may sum the products of a stack in another order.
            assert_close(one, to_numpy(other), 1e-3 if "cupy" in xp.__name__ else 0)


def test_dtypes_and_step_sizes_may_differ(rng, make):
    params, grads = (tree(rng, np.float32) for _ in range(2))
    params["1"], params["6"] = params["1"].astype(float), params["6"].astype(float)
    rates = dict.fromkeys(params, 0.01) | {"2": 0.03, "10": 0.02}
    moved, _ = run(make(rates), params, [grads] * 2)
    for name, param in params.items():
        assert_identical(moved[name], run(make(rates[name]), param, [grads[name]] * 2)[0])


@pytest.mark.parametrize("name", ["2", "5", "9", "10"])
def test_the_parameter_at_fault_is_named(xp, rng, make, name):
    params, grads = tree(rng, np.float32), tree(rng, np.float32)
    grads[name].flat[-1] = np.nan
    with pytest.raises(ValueError, match=rf"grads\['{name}'\] must be finite"):
        run(make(0.01), to_xp(xp, params), [to_xp(xp, grads)])


def test_results_share_no_memory_with_the_inputs(rng, make):
    optimizer, grads = make(0.01), tree(rng, np.float32)
    params, state = run(optimizer, tree(rng, np.float32), [grads])
    inputs, before = (params, grads, state), pickle.dumps((params, grads, state))
    for result in arrays_in(optimizer.step(*inputs)):
        assert not any(np.shares_memory(result, x) for x in arrays_in(inputs))
    assert_identical(inputs, pickle.loads(before))


def test_a_step_in_place_is_the_pure_step(rng, make):
    optimizer, grads = make(0.01), tree(rng, np.float32)
    params, state = run(optimizer, tree(rng, np.float32), [grads])
    params["0"], before = np.asfortranarray(params["0"]), pickle.dumps(grads)
    expected, new = optimizer.step(params, grads, state)
    moved, state, _ = optimizer._plan(params)._move(
        params, grads, state, Request({}, in_place=True)
    )
    assert_identical((moved, state, grads), (expected, new, pickle.loads(before)))
    assert moved["9"] is params["9"]


def test_a_state_may_hold_scalars(make):
    """Arithmetic on an array of no axes gives one."""
    optimizer, x = make(0.1), np.ones(())
    _, state = optimizer.step(x, x, optimizer.init(x))
    scalars = map_arrays(lambda slot: 1 * slot, state)
    assert_identical(optimizer.step(x, x, scalars), optimizer.step(x, x, state))


def test_a_state_is_checked_again_when_it_changes():
    optimizer, x = optim.adam(), np.ones(3)
    _, state = optimizer.step(x, x, optimizer.init(x))
    state.slots["params"]["square"] = np.ones((3, 1))
    with pytest.raises(ValueError, match="square"):
        optimizer.step(x, x, state)


def test_plans_are_neither_hoarded_nor_pickled():
    optimizer = optim.sgd()
    for size in range(100):
        optimizer.init(np.ones(size))
    assert len(optimizer._plans) < 50
    assert not pickle.loads(pickle.dumps(optimizer))._plans
