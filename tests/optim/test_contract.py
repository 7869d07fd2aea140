"""What every optimizer promises, whatever its formula."""

import collections
import functools
import pickle

import array_api_strict
import numpy as np
import pytest

from psd import optim
from tests.helpers import (
    LAYOUTS,
    arrays_in,
    assert_close,
    assert_identical,
    map_arrays,
    to_numpy,
    to_xp,
)

MAKERS = {
    "sgd": optim.sgd,
    "nesterov": functools.partial(optim.sgd, momentum=0.9, nesterov=True),
    "adagrad": optim.adagrad,
    "undamped_rmsprop": functools.partial(optim.rmsprop, damping=0),
    "ssd": optim.ssd,
    "sketched_ssd": functools.partial(optim.ssd, rank=3),
    "undamped_adaspectral": functools.partial(optim.adaspectral, damping=0, rank=3),
    "rmsspectral": functools.partial(optim.rmsspectral, rank=3),
    "adam": optim.adam,
    "muon": optim.muon,
    "adamspectral": functools.partial(optim.adamspectral, rank=3),
    "kronspectral": functools.partial(optim.kronspectral, rank=3),
}
SHAPES = {"weight": (12, 20), "wide": (50, 52), "filters": (4, 3, 3, 2), "bias": (12,)}


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


def tree(seed, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape).astype(dtype) for name, shape in SHAPES.items()}


def run(optimizer, params, *gradients):
    state = optimizer.init(params)
    for grads in gradients:
        params, state = optimizer.step(params, grads, state)
    return params, state


def test_a_step_is_pure_and_survives_pickling(xp, make):
    optimizer = make(optim.CosineDecay(0.01, 10))
    params, state = run(optimizer, *to_xp(xp, [tree(0), tree(1)]))
    inputs = params, to_xp(xp, tree(2)), state
    before, first = to_xp(xp, to_numpy(inputs)), optimizer.step(*inputs)
    assert_identical(inputs, before)
    copy = pickle.loads(pickle.dumps(optimizer))
    assert copy == optimizer
    assert_identical(copy.step(*before), first)
    assert (state.step, first[1].step) == (1, 2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_does_not_matter(make, layout, tmp_path):
    optimizer = make(0.01)
    params, state = run(optimizer, tree(0), tree(1))
    plain = params, tree(2), state
    given = map_arrays(lambda x: LAYOUTS[layout](x.copy(), tmp_path), plain)
    if layout == "byte_swapped":
        given = *given[:2], state  # A state has exactly the dtype that `init` gave it.
    results, expected = (arrays_in(optimizer.step(*inputs)) for inputs in (given, plain))
    for result, other in zip(results, expected, strict=True):
        assert_close(result, other, 1e-5)
        assert not any(np.shares_memory(result, x) for x in arrays_in(given))


def test_a_zero_gradient_moves_nothing(xp, dtype, make):
    optimizer, zeros = make(0.1), to_xp(xp, map_arrays(np.zeros_like, tree(0, dtype)))
    start, ordinary = to_xp(xp, [tree(0, dtype), tree(1, dtype)])
    assert_identical(run(optimizer, start, zeros, zeros)[0], start)
    params, state = run(optimizer, start, zeros, ordinary)
    later = optimizer.step(params, zeros, state)
    assert all(np.isfinite(x).all() for x in arrays_in(to_numpy(later)))
    if "momentum" not in state.slots["weight"]:
        assert_identical(later[0], params)


def test_weight_decay(xp, make):
    zeros = map_arrays(np.zeros_like, tree(0))
    params, _ = run(make(0.1, weight_decay=0.5), *to_xp(xp, [tree(0), zeros]))
    for name, start in tree(0).items():
        assert_close(params[name], 0.95 * start, 1e-6)


@pytest.mark.parametrize("rate", [np.float64(0.5), np.array(0.5), lambda step: np.float64(0.5)])
def test_the_parameters_choose_the_dtype(make, rate):
    results = run(make(rate), tree(0), tree(1, np.float64))
    assert_identical(results, run(make(0.5), tree(0), tree(1)))
    assert {x.dtype for x in arrays_in(results)} == {np.dtype(np.float32)}
    assert run(make(rate), np.arange(3), np.ones(3, bool))[0].dtype == np.float64


def test_structure_is_kept(make):
    pair = collections.namedtuple("pair", "first second")
    params = {"a": [np.ones(2), (np.ones((2, 3)), 1.0)], 7: pair(np.ones((0, 3)), np.ones(()))}
    moved, _ = run(make(0.1), params, params)
    assert map_arrays(np.shape, moved) == {"a": [(2,), ((2, 3), ())], 7: pair((0, 3), ())}
    assert moved[7].second < 1


def test_a_filter_bank_is_one_matrix(xp, make, rng):
    arrays = rng.standard_normal((3, 64, 3, 3, 1))
    bank, matrix = (run(make(0.1), *to_xp(xp, [*x]))[0] for x in (arrays, arrays.reshape(3, 64, 9)))
    assert_identical(xp.reshape(bank, (64, 9)), matrix)


@pytest.mark.parametrize(
    ("argument", "bad"), [("params", np.nan), ("grads", np.nan), ("grads", np.inf)]
)
def test_a_value_that_is_not_finite_is_named(xp, make, argument, bad):
    for name in SHAPES:
        inputs = {"params": tree(0), "grads": tree(1)}
        inputs[argument][name].flat[-1] = bad
        with pytest.raises(ValueError, match=rf"{argument}\['{name}'\] must be finite"):
            run(make(0.1), *to_xp(xp, inputs).values())


def test_an_overflow_is_named(xp, make):
    inputs = [{"w": np.full((4, 5), value)} for value in (-3.4e38, 1)]
    with pytest.raises(ValueError, match="'w' overflows"):
        run(make(1e38), *to_xp(xp, inputs, np.float32))


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ({"w": np.ones(3)}, r"grads\['w'\] has shape \(3,\), not \(3, 1\)"),
        ({"v": np.ones((3, 1))}, "lacks 'w'"),
        ({"w": np.ones((3, 1)), "v": np.ones(1)}, "unknown entry 'v'"),
        ({"w": "none"}, r"grads\['w'\] must hold real numbers"),
        ({"w": 1j * np.ones((3, 1))}, r"grads\['w'\] must hold real numbers"),
        ({"w": array_api_strict.ones((3, 1))}, "is a numpy array.* but its gradient is"),
    ],
)
def test_gradients_must_fit(make, grads, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(make(0.1), {"w": np.ones((3, 1))}, grads)


@pytest.mark.parametrize(
    "state",
    [
        None,
        optim.sgd().init(np.ones(3)),
        optim.rmsprop().init(np.ones(4)),
        optim.rmsprop().init(np.ones(3, np.float32)),
        optim.rmsprop().init({"other": np.ones(3)}),
    ],
)
def test_the_state_must_fit(state):
    with pytest.raises((TypeError, ValueError), match="state"):
        optim.rmsprop().step(np.ones(3), np.ones(3), state)


@pytest.mark.parametrize(
    ("maker", "name", "values"),
    [
        (optim.sgd, "learning_rate", [np.nan, np.inf, -1, "0.1", None, True, [0.1], {"w": -1}]),
        (optim.sgd, "learning_rate", [1j, np.array(1j), np.array("1"), optim.LinearDecay]),
        (optim.sgd, "momentum", [1, -0.1, None]),
        (optim.sgd, "nesterov", ["false", 1, True]),
        (optim.sgd, "weight_decay", [-1, np.nan]),
        (optim.rmsprop, "decay", [1, None]),
        (optim.adagrad, "damping", [-1, np.inf]),
        (optim.rmsspectral, "decay", [1, np.nan]),
        (optim.rmsspectral, "rank", [0, 2.5, True]),
        (functools.partial(optim.steepest, 0.1), "geometry", ["spectral", optim.Spectral]),
        (functools.partial(optim.steepest, 0.1, np.sign), "preconditioner", [0.9]),
    ],
)
def test_a_bad_option_is_named(maker, name, values):
    for value in values:
        with pytest.raises((TypeError, ValueError), match=name):
            maker(**{name: value})


@pytest.mark.parametrize(
    ("geometry", "message"), [(np.ravel, "shape"), (lambda g: None, "geometry")]
)
def test_a_geometry_that_returns_the_wrong_thing(geometry, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(optim.steepest(0.1, geometry), np.ones((2, 2)), np.ones((2, 2)))


def test_a_geometry_that_works_in_place_cannot_reach_the_gradient():
    grads = tree(1)
    run(optim.steepest(0.1, lambda g: np.sign(g, out=g)), tree(0), grads)
    assert_identical(grads, tree(1))


@pytest.mark.parametrize("damping", [0.0, 1e-50, 1e-40, 1e-37])
def test_an_entry_without_a_gradient_rests_however_small_the_damping(xp, damping):
    start, gradient = to_xp(xp, [np.ones(2), np.array([0.0, 3.0])], np.float32)
    assert_close(run(optim.adam(0.5, damping=damping), start, gradient)[0], [1.0, 0.5], 1e-6)
