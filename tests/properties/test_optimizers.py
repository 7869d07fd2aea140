"""Any composition of rules, on parameters of any shape, is a pure function of its arguments."""

import copy
import itertools
import pickle

import array_api_strict
import numpy as np
import pytest
from hypothesis import strategies as st

from psd import optim
from tests.helpers import arrays_in, assert_close, assert_identical, map_arrays, to_xp
from tests.properties.drawing import dtypes, for_all, laid_out, normal, rngs, sizes
from tests.properties.twins import hostile, layout_lists

GEOMETRIES = {
    "euclidean": optim.Euclidean(),
    "max": optim.MaxNorm(),
    "exact": optim.Spectral(),
    "sketched": optim.Spectral(3),
    "newton_schulz": optim.NewtonSchulz(),
}
every_geometry = pytest.mark.parametrize("geometry", GEOMETRIES.values(), ids=GEOMETRIES)
momenta = st.builds(optim.Momentum, st.just(0.9), st.booleans(), st.booleans())
preconditioners = st.builds(
    optim.Preconditioner, st.sampled_from([None, 0.9]), st.sampled_from([1e-3, 0.0]),
    st.just(False), st.sampled_from([0.0, 0.1]),
)  # fmt: skip
rules = st.fixed_dictionaries(
    {
        "momentum": momenta | st.none(),
        "preconditioner": preconditioners | st.none(),
        "rms": st.sampled_from([None, 0.2]),
        "weight_decay": st.sampled_from([0.0, 0.5]),
        "out_axis": st.sampled_from([0, 1, -1]),
    }
)
# A matrix, and an array of any number of axes, which may be empty.
shape_lists = st.tuples(st.tuples(sizes(1, 65), sizes(1, 65)), st.lists(sizes(0, 5), max_size=4))
anything = {"rules": rules, "shapes": shape_lists, "rng": rngs}


def trees(rng, dtype, shapes, count):
    return [[normal(rng, dtype, *shape) for shape in shapes] for _ in range(count)]


def run(optimizer, params, *gradients):
    state = optimizer.init(params)
    for grads in gradients:
        params, state = optimizer.step(params, grads, state)
    return params, state


@every_geometry
@for_all(dtype=dtypes, layouts=layout_lists(), **anything)
def test_a_step_depends_on_its_arguments_alone(geometry, rules, shapes, rng, dtype, layouts):
    optimizer = optim.steepest(0.01, geometry, **rules)
    start, first, grads = trees(rng, dtype, shapes, 3)
    (params, state), turns = run(optimizer, start, first), itertools.cycle(layouts)
    given = map_arrays(lambda x: laid_out(x, next(turns)), (params, grads, state))
    before, result = copy.deepcopy(given), optimizer.step(*given)
    kept = copy.deepcopy(result)
    optimizer.step(result[0], first, result[1])
    with hostile(threads=3):
        again = pickle.loads(pickle.dumps(optimizer)).step(*given)
    assert_identical([given, result, again], [before, kept, kept])
    outputs = arrays_in(result)
    assert {x.dtype for x in outputs} == {np.dtype(dtype)}
    pairs = *itertools.product(outputs, arrays_in(given)), *itertools.combinations(outputs, 2)
    assert not any(np.shares_memory(*pair) for pair in pairs)


@every_geometry
@for_all(**anything)
def test_the_portable_steps_agree(geometry, rules, shapes, rng):
    optimizer, arrays = optim.steepest(0.01, geometry, **rules), trees(rng, float, shapes, 2)
    found, expected = (run(optimizer, *to_xp(xp, arrays))[0] for xp in (np, array_api_strict))
    for one, other in zip(found, expected, strict=True):
        assert_close(one, other, 1e-7)


@every_geometry
@for_all(dtype=dtypes, **anything)
def test_a_first_step_goes_downhill_and_a_zero_gradient_nowhere(
    geometry, rules, shapes, rng, dtype
):
    optimizer, (grads,) = optim.steepest(0.01, geometry, **rules), trees(rng, dtype, shapes, 1)
    zeros = map_arrays(np.zeros_like, grads)
    assert_identical(run(optimizer, zeros, zeros, zeros)[0], zeros)
    for gradient, step in zip(grads, run(optimizer, zeros, grads)[0], strict=True):
        assert np.vdot(gradient, step) < 0 or not gradient.size
