"""`stack_axes` gives each member of a stack the step that it would take alone."""

import functools

import numpy as np
import pytest

import psd
from psd import optim
from tests.helpers import assert_close, assert_identical
from tests.optim.test_out_axis import MAKERS, run


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize(
    ("leading", "shape", "out_axis"),
    [((3,), (12, 20), 0), ((2, 2), (3, 2, 9), -1), ((2,), (7,), 0)],
)
def test_each_member_takes_its_own_step(xp, rng, name, leading, shape, out_axis):
    make = functools.partial(MAKERS[name], 0.1, out_axis=out_axis)
    sizes = 10 ** rng.uniform(-2, 2, leading + (1,) * len(shape))
    arrays = sizes * rng.standard_normal((4, *leading, *shape))
    found = run(xp, make(stack_axes=len(leading)), arrays)
    for index in np.ndindex(leading):
        assert_close(found[index], run(xp, make(), [x[index] for x in arrays]), 1e-12)


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("shape", [(), (5,), (0, 3, 4), (2, 0, 4)], ids=str)
def test_a_parameter_with_no_members_is_stepped_whole(rng, name, shape):
    arrays = rng.standard_normal((3, *shape))
    found = run(np, MAKERS[name](0.1, stack_axes=1), arrays)
    assert_identical(found, run(np, MAKERS[name](0.1), arrays))


def test_missing_gradients_and_rates_by_name(rng):
    start, *gradients = rng.standard_normal((3, 2, 6, 5))
    optimizer = optim.adamspectral({"early": 0.1, "late": 0.2}, stack_axes=1)
    params = {"early": start, "late": start}
    state = optimizer.init(params)
    for late in None, *gradients:
        params, state = optimizer.step(params, {"early": start, "late": late}, state)
    expected = run(np, optim.adamspectral(0.2, stack_axes=1), [start, *gradients])
    assert_identical(params["late"], expected)


@pytest.mark.parametrize("name", MAKERS)
def test_a_member_that_is_not_finite_is_reported(xp, name):
    optimizer, gradient = MAKERS[name](0.1, stack_axes=1), np.ones((3, 9, 12))
    gradient[1, 0, 0] = np.nan
    with pytest.raises(ValueError, match="must be finite"):
        run(xp, optimizer, [np.ones_like(gradient), gradient])


def test_a_stack_resumes_from_a_checkpoint(rng, tmp_path):
    target, optimizer = rng.standard_normal((2, 6, 5)), optim.adamspectral(rank=2, stack_axes=1)

    def fit(steps, **options):
        def function(params, batch, rng):
            return np.sum((params - target) ** 2) / 2, params - target

        return psd.fit(function, params=0 * target, optimizer=optimizer, steps=steps, **options)

    fit(3, checkpoint=tmp_path / "run.npz")
    assert psd.load(tmp_path / "run.npz").optimizer == optimizer
    assert_identical(fit(6, checkpoint=tmp_path / "run.npz").params, fit(6).params)


@pytest.mark.parametrize("axes", [-1, 1.0, True, None])
def test_a_bad_count_is_named(axes):
    with pytest.raises((TypeError, ValueError), match="stack_axes"):
        optim.muon(stack_axes=axes)
