"""`out_axis` takes the step of the parameter with that axis moved to the front."""

import functools
import pickle

import numpy as np
import pytest

from psd import _kernels, optim
from psd._backend import namespace
from tests.helpers import assert_close, to_numpy, to_xp


def unit_rows(x):
    """A geometry that tells rows from columns, and one column from another."""
    xp = namespace(x)
    weights = xp.arange(1, x.shape[-1] + 1, dtype=x.dtype)
    return weights * x / xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True))


MAKERS = {
    "ssd": optim.ssd,
    "adaspectral": functools.partial(optim.adaspectral, rank=3),
    "rmsspectral": functools.partial(optim.rmsspectral, rank=None),
    "adamspectral": functools.partial(optim.adamspectral, rank=3),
    "kronspectral": functools.partial(optim.kronspectral, rank=3),
    "muon": optim.muon,
    "function": functools.partial(optim.steepest, geometry=unit_rows, momentum=0.5),
}
CASES = [
    ((20, 12), -1),
    ((50, 52), 1),
    ((3, 3, 2, 14), -1),
    ((3, 14, 2, 3), 1),
    ((12, 20), -2),
    ((5, 1), -1),
]


def run(xp, optimizer, arrays):
    param, *gradients = to_xp(xp, list(arrays))
    state = optimizer.init(param)
    for gradient in gradients:
        param, state = optimizer.step(param, gradient, state)
    return to_numpy(param)


@pytest.mark.parametrize("name", MAKERS)
def test_the_step_is_that_of_the_moved_axis(xp, rng, name):
    for shape, axis in CASES:
        arrays = [np.zeros(shape), *rng.standard_normal((3, *shape))]
        expected = run(xp, MAKERS[name](0.1), [np.moveaxis(x, axis, 0) for x in arrays])
        optimizer = pickle.loads(pickle.dumps(MAKERS[name](0.1, out_axis=axis)))
        assert_close(run(xp, optimizer, arrays), np.moveaxis(expected, 0, axis), 1e-7)


@pytest.mark.parametrize("name", MAKERS)
def test_vectors_and_numbers_have_no_axis_to_choose(rng, name):
    for arrays in rng.standard_normal((3, 5)), rng.standard_normal(3):
        expected = run(np, MAKERS[name](0.1), arrays)
        assert_close(run(np, MAKERS[name](0.1, out_axis=3), arrays), expected, 0)


@pytest.mark.parametrize(("name", "most"), [("ssd", 0), ("muon", 0), ("adamspectral", 1)])
def test_only_a_sketch_needs_the_transpose_in_memory(rng, monkeypatch, name, most):
    copies, contiguous = [], _kernels.contiguous

    def counting(matrix):
        copies.append(matrix.size == 9 * 8 * 40 and not matrix.flags.c_contiguous)
        return contiguous(matrix)

    monkeypatch.setattr(_kernels, "contiguous", counting)
    run(np, MAKERS[name](0.1, out_axis=-1), rng.standard_normal((2, 3, 3, 8, 40)))
    assert sum(copies) == most


@pytest.mark.parametrize("axis", [2, -3, 1.0, True, None, "last"])
def test_a_bad_axis_is_named(axis):
    with pytest.raises((TypeError, ValueError), match="out_axis"):
        optim.adamspectral(out_axis=axis).init(np.ones((2, 3)))
