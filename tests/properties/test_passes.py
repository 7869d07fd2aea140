"""The passes over entries and over rows, against their portable definitions."""

import numpy as np
import pytest
from hypothesis import strategies as st

from psd import _kernels
from psd._kernels import Direction, History
from psd._kernels.kronecker import whiten
from psd.optim import Kronecker
from tests.helpers import Moments, assert_identical, diagonal_step
from tests.properties.drawing import dtypes, eps, for_all, keys, normal, rngs, sizes
from tests.properties.twins import assert_twins, compiled, layout_lists, portable

# From less than a vector to several tasks, and past the runs in which long rows are summed.
shapes = st.tuples(sizes(1, 130), sizes(1, 260)) | st.tuples(sizes(1, 17), sizes(900, 2100))
anything = {"rng": rngs, "dtype": dtypes, "layouts": layout_lists(), "shape": shapes}
histories = st.builds(
    History, *[st.sampled_from([0.5, 0.9, 1.0])] * 6, *[st.sampled_from([0.0, 0.1])] * 2,
    st.sampled_from([1.0, 0.25]), st.just(1e-38),
)  # fmt: skip
SPECIAL = [0.0, -0.0, np.nan, np.inf, -np.inf, 1e-40, -1e-40]


def with_specials(rng, x, specials=SPECIAL):
    x.flat[rng.integers(x.size, size=len(specials))] = specials
    return x


def moments(rng, dtype, shape, kept):
    momentum, root = normal(rng, dtype, 2, *shape)
    return Moments(momentum if "m" in kept else None, 0.1 + root**2 if "s" in kept else None)


@for_all(special=st.sampled_from(SPECIAL), **anything)
def test_largest_magnitude(rng, dtype, layouts, shape, special):
    x = with_specials(rng, normal(rng, dtype, *shape), [special])
    found = compiled("largest_magnitude", _kernels.largest_magnitude, [x], layouts)
    assert_identical(found, np.abs(x).max())


@for_all(
    special=st.sampled_from(SPECIAL), shapes=st.lists(shapes, min_size=1), rng=rngs, dtype=dtypes
)
def test_largest_magnitudes(rng, dtype, shapes, special):
    arrays = [normal(rng, dtype, *shape) for shape in shapes]
    with_specials(rng, arrays[-1], [special])

    def peaks(arrays):
        return np.array(_kernels.largest_magnitudes(arrays), dtype)

    found = compiled("largest_magnitudes", peaks, [arrays], ["among_nans"])
    assert_identical(found, np.array([np.abs(x).max() for x in arrays]))


@for_all(
    shapes=st.lists(st.tuples(sizes(2, 70), sizes(2, 260)), min_size=1, max_size=4),
    max_side=st.sampled_from([8, 4096]),
    rng=rngs,
    dtype=dtypes,
    layouts=layout_lists(),
)
def test_whiten(rng, dtype, layouts, shapes, max_side):
    part, history = Kronecker(max_side=max_side), History(0.9, 0.5, 0.5)
    # The last is long enough for its sums to be split.
    shapes = [shape[:: rng.choice([1, -1])] for shape in (*shapes, (4200, 9))]

    def four_steps(gradients, slots):
        slots, layouts = [*map(dict, slots)], [*map(part._layout, shapes)]
        for step, own in zip((0, 1, 9, 10), gradients, strict=True):
            results = whiten(own, slots, layouts, part._averaging(step), history, step == 10)
        return results, [own["momentum"] for own in slots]

    gradients = [[normal(rng, dtype, *shape) for shape in shapes] for _ in range(4)]
    slots = [part.init(x) | {"momentum": 0 * x} for x in gradients[0]]
    assert_twins("whiten", four_steps, (gradients, slots), layouts, 2e-3)


@for_all(history=histories, kept=st.sampled_from(["", "m", "s", "ms"]), **anything)
def test_diagonal_step(rng, dtype, layouts, shape, history, kept):
    # Without damping, a step takes the two passes of any other geometry.
    history = history._replace(damping=history.damping or 1e-8)
    param, gradient = normal(rng, dtype, 2, *shape)
    arguments = 9 + param, gradient, moments(rng, dtype, shape, kept), history, 0.9, 0.1
    assert_twins("diagonal_step", diagonal_step, arguments, layouts, 50 * eps(dtype))


@for_all(history=histories, kept=st.sampled_from(["m", "s", "ms"]), **anything)
def test_precondition(rng, dtype, layouts, shape, history, kept):
    history = history if "s" in kept else history._replace(relative_damping=0.0)
    arguments = 9 + normal(rng, dtype, *shape), moments(rng, dtype, shape, kept), history
    assert_twins("precondition", _kernels.precondition, arguments, layouts, 50 * eps(dtype))


@for_all(
    rank=sizes(0, 33), spare=sizes(0, 3), is_scaled=st.booleans(),
    rms=st.sampled_from([None, 0.2]), **anything,
)  # fmt: skip
def test_descend_and_form(rng, dtype, layouts, shape, rank, spare, is_scaled, rms):
    param, dense, scale = 3 + normal(rng, dtype, 3, *shape)
    sides = [rng.random((n, rank + spare)).astype(dtype) if rank else None for n in shape]

    def both(param, direction, scale):
        # The result may take the place of the scale.
        scale = 1 * scale if is_scaled else None
        return _kernels.form(direction), _kernels.descend(param, direction, scale, 0.9, -0.1, rms)

    arguments = param, Direction(dense, 0.5, *sides, rank), scale
    assert_twins("descend", both, arguments, layouts, 200 * eps(dtype))


@for_all(**anything)
def test_a_relu_hides_no_nan(rng, dtype, layouts, shape):
    x = with_specials(rng, normal(rng, dtype, *shape))
    found = compiled("activation", _kernels.activation, (x, "relu"), layouts)
    assert_identical(found, portable(_kernels.activation, (x, "relu")))
    assert_identical(found, np.where((x > 0) | np.isnan(x), x, 0))


@for_all(name=st.sampled_from([None, "relu", "gelu", "silu", "logistic", "tanh"]), **anything)
def test_activation(rng, dtype, layouts, shape, name):
    def both(gradient, *arguments):
        for_x, *sums = _kernels.activation_backward(gradient, *arguments)
        return [9 + x for x in (_kernels.activation(*arguments), for_x, *sums)]

    arguments = *normal(rng, dtype, 2, *shape), name, *normal(rng, dtype, 3, shape[1])
    assert_twins("channel_pass", both, arguments, layouts, 100 * eps(dtype))


@for_all(rows=sizes(1, 7), **anything)
def test_dense(rng, dtype, layouts, shape, rows):
    arrays = [normal(rng, dtype, *each) for each in ((rows, shape[1]), shape, shape[:1])]
    out, sums = compiled("dense_for", _kernels.dense, (*arrays, "silu"), layouts)
    for found, expected in zip(
        (out, sums), portable(_kernels.dense, (*arrays, "silu")), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=10 * eps(dtype) * shape[1])


@for_all(offset=st.sampled_from([0, 1e4]), **anything)
def test_standardize(rng, dtype, layouts, shape, offset):
    def both(x, gradient):
        z, gains = _kernels.standardize(x, 0.1)
        return 9 + z, gains, 9 + _kernels.standardize_backward(1 * gradient, z, gains)

    x, gradient = normal(rng, dtype, 2, *shape)
    assert_twins("standardize_backward", both, (offset + x, gradient), layouts, 20 * eps(dtype))


@for_all(**anything)
def test_argmax_takes_the_first_of_equals(rng, dtype, layouts, shape):
    x = rng.integers(-3, 3, shape).astype(dtype)
    assert_identical(compiled("argmax", _kernels.argmax, (x,), layouts), x.argmax(axis=1))


@for_all(spread=st.sampled_from([1, 50, 1e30]), shift=st.sampled_from([0, -1e4, 1e4]), **anything)
def test_cross_entropy(rng, dtype, layouts, shape, spread, shift):
    arrays = spread * normal(rng, dtype, *shape) + shift, rng.integers(shape[1], size=shape[0])
    loss, gradient = compiled("cross_entropy", _kernels.cross_entropy, arrays, layouts)
    expected_loss, expected = portable(_kernels.cross_entropy, arrays)
    assert loss.dtype == gradient.dtype == dtype
    assert loss == pytest.approx(expected_loss, rel=50 * eps(dtype), abs=50 * eps(dtype))
    np.testing.assert_allclose(gradient, expected, rtol=0, atol=50 * eps(dtype))


@for_all(bad=st.sampled_from([np.nan, np.inf]), **anything)
def test_cross_entropy_hides_no_logit_that_is_not_finite(rng, dtype, layouts, shape, bad):
    logits = with_specials(rng, normal(rng, dtype, *shape), [bad])
    arrays = logits, np.zeros(shape[0], np.int64)
    loss, gradient = compiled("cross_entropy", _kernels.cross_entropy, arrays, layouts)
    assert np.isnan(loss).any()
    assert_identical(np.isnan(gradient).any(axis=1), ~np.isfinite(logits).all(axis=1))


@for_all(gain=st.sampled_from([0.0, 1.0, 30.0, 1e30]), off=st.sampled_from([0.0, -1.0]), **anything)
def test_means_and_softplus(rng, dtype, layouts, shape, gain, off):
    arguments = normal(rng, dtype, *shape), normal(rng, dtype, shape[1]), gain
    means = compiled("activate", _kernels.activate, (*arguments, off), layouts)
    expected = portable(_kernels.activate, (*arguments, off))
    np.testing.assert_allclose(means, expected, rtol=0, atol=8 * eps(dtype), strict=True)
    sums = compiled("softplus_sums", _kernels.softplus_sums, arguments, layouts)
    expected = portable(_kernels.softplus_sums, arguments)
    np.testing.assert_allclose(sums, expected, rtol=20 * eps(dtype), atol=shape[1] * eps(dtype))


@for_all(key=keys, first_row=st.integers(0, 2**31), **anything)
def test_draws(rng, dtype, layouts, shape, key, first_row):
    field = normal(rng, dtype, *shape)
    arguments = field, field[0], 2.0, -1.0, key, first_row
    draws = compiled("activate", _kernels.activate, arguments, layouts)
    # In float32, one draw in millions is within rounding of its threshold.
    assert np.sum(draws != portable(_kernels.activate, arguments)) <= (dtype == np.float32)
    assert_twins("add_noise", _kernels.add_noise, (9 + field, 0.5, key), layouts, 4 * eps(dtype))


@for_all(power=st.integers(-30, 30), **anything)
def test_weighted_signs(rng, dtype, layouts, shape, power):
    x = with_specials(rng, 10.0**power * normal(rng, dtype, *shape), [0.0, -0.0])
    assert_twins("weighted_signs", _kernels.weighted_signs, [x], layouts, 50 * eps(dtype))
