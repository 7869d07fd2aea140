"""Patches, pooling and convolution, for windows of any shape."""

import numpy as np
import pytest
from hypothesis import strategies as st

from psd import _kernels
from psd._kernels import Axis, Window
from tests.properties.drawing import dtypes, eps, for_all, rngs, sizes
from tests.properties.twins import assert_twins, layout_lists

anything = {"data": st.data(), "rng": rngs, "dtype": dtypes, "layouts": layout_lists()}


@st.composite
def axes(draw, length, pools):
    """With any padding on either side, except that a pooling window always meets the image."""
    size, stride = draw(st.integers(1, 4)), draw(st.integers(1, 3))
    most = size - 1 if pools else size + 1
    before = draw(st.integers(0, most))
    after = draw(st.integers(max(size - length - before, 0), most))
    return Axis(length, size, stride, before, (before + length + after - size) // stride + 1)


def windows(lengths=None, pools=False):
    lengths = st.tuples(sizes(1, 9), sizes(1, 9)) if lengths is None else st.just(lengths)
    return lengths.flatmap(lambda pair: st.builds(Window, *(axes(n, pools) for n in pair)))


def whole_numbers(rng, dtype, *shape):
    """Sums of their products are exact, and maxima tie."""
    return rng.integers(-3, 4, shape).astype(dtype)


def images_for(data, rng, dtype, window, counts):
    count, depth = data.draw(st.integers(*counts)), data.draw(sizes(1, 33))
    return whole_numbers(rng, dtype, count, window.rows.length, window.columns.length, depth)


@for_all(window=windows(), **anything)
def test_patches(data, rng, dtype, layouts, window):
    images = images_for(data, rng, dtype, window, (1, 3))
    assert_twins("im2col", _kernels.im2col, (images, window), layouts, 0)


@pytest.mark.parametrize("takes_max", [True, False], ids=["max", "mean"])
@for_all(window=windows(pools=True), **anything)
def test_pooling(takes_max, data, rng, dtype, layouts, window):
    images = images_for(data, rng, dtype, window, (1, 3))
    tolerance = 0 if takes_max else 20 * eps(dtype)
    assert_twins("pool", _kernels.pool, (images, window, takes_max), layouts, tolerance)
    out, winners = _kernels.pool(images, window, takes_max)
    assert_twins("unpool", _kernels.unpool, (4 + out, window, winners), layouts, tolerance)


@pytest.mark.parametrize(
    ("forward", "backward", "counts", "gradient_kind"),
    [
        ("convolve", "dense_backward", (4, 19), "dense"),
        ("convolve", "sparse_backward", (4, 13), "sparse"),
        ("convolve", "sparse_backward", (4, 13), "pooled"),
        ("convolve", "dense_backward", (1, 3), "dense"),
        ("convolve", "sparse_backward", (1, 3), "pooled"),
    ],
    ids=["dense", "sparse", "pooled", "small_batch", "small_batch_pooled"],
)
@for_all(window=windows(), channels=sizes(1, 65), **anything)
def test_convolution(
    forward, backward, counts, gradient_kind, data, rng, dtype, layouts, window, channels
):
    images, pooling = images_for(data, rng, dtype, window, counts), None
    filters = channels, window.rows.size, window.columns.size, images.shape[3]
    weight, bias = whole_numbers(rng, dtype, *filters), whole_numbers(rng, dtype, channels)
    if gradient_kind == "pooled":
        pooling = data.draw(windows([axis.positions for axis in window], pools=True))
    arguments = images, weight, bias, window, pooling
    assert_twins(forward, _kernels.convolve, arguments, layouts, 0)
    out, winners = _kernels.convolve(*arguments)
    gradient = rng.choice([-1, 1, 2], out.shape).astype(dtype)
    if gradient_kind == "sparse":
        gradient *= np.arange(gradient.size).reshape(gradient.shape) % 7 == 6
    arguments = images, weight, gradient, window, pooling, winners, True
    assert_twins(backward, _kernels.convolve_backward, arguments, layouts, 0)
