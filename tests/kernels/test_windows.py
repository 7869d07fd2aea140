"""Patches and pooling against naive loops, and against their own adjoints."""

import numpy as np
import pytest

from psd import _kernels
from tests.helpers import assert_close, assert_identical, to_numpy, to_xp
from tests.kernels import sliding
from tests.kernels.sliding import window

# A window, the number of images, and their channels.
POOLS = {
    "usual": (window(8, 2, 2), 3, 32),
    "pixels_left_over": (window((5, 7), 2, 2), 2, 3),
    "oblong": (window((5, 7), (2, 3), (2, 1), 1), 2, 5),
    "overlapping": (window(7, 3, 2, 1), 7, 33),
    "with_gaps": (window((9, 8), 2, 3), 1, 17),
    "one_pixel": (window((3, 4), 1), 2, 1),
    "whole_image": (window((17, 19), (17, 19)), 2, 9),
    "larger_than_the_image": (window((2, 1), 4, 1, 3), 2, 2),
}
WINDOWS = POOLS | {"only_padding": (window((3, 4), 2, (1, 2), (3, 4)), 2, 3)}


def images_for(case, rng, dtype=np.float64):
    way, count, channels = case
    shape = count, way.rows.length, way.columns.length, channels
    return way, rng.standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("name", WINDOWS)
def test_patches_and_their_sums(xp, dtype, rng, name):
    way, images = images_for(WINDOWS[name], rng, dtype)
    expected = sliding.patches(images, way).astype(dtype)
    assert_identical(_kernels.im2col(to_xp(xp, images), way), expected)
    patches = rng.standard_normal(expected.shape).astype(dtype)
    sums = _kernels.col2im(to_xp(xp, patches), way)
    assert_close(sums, sliding.scattered(patches, way), 8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("name", WINDOWS)
def test_col2im_is_the_adjoint_of_im2col(xp, rng, name):
    way, images = images_for(WINDOWS[name], rng)
    there = to_numpy(_kernels.im2col(to_xp(xp, images), way))
    patches = rng.standard_normal(there.shape)
    back = to_numpy(_kernels.col2im(to_xp(xp, patches), way))
    assert np.vdot(there, patches) == pytest.approx(np.vdot(images, back), rel=1e-11)


VALUES = {
    "distinct": lambda x: x,
    "tied": np.round,
    "constant": np.ones_like,
    "negative": lambda x: -1 - np.abs(x),
}


@pytest.mark.parametrize("values", VALUES)
@pytest.mark.parametrize("name", POOLS)
def test_the_first_largest_real_pixel_wins(xp, dtype, rng, name, values):
    way, images = images_for(POOLS[name], rng, dtype)
    images = VALUES[values](images)
    maxima, taps = sliding.max_pool(images, way)
    found, winners = _kernels.pool(to_xp(xp, images), way, True)
    assert_identical([found, winners], [maxima.astype(dtype), taps.astype(np.uint32)])
    # Whole numbers, so that sums are exact.
    upstream = rng.integers(1, 9, maxima.shape).astype(dtype)
    gradient = to_numpy(_kernels.unpool(to_xp(xp, upstream), way, winners))
    assert_identical(gradient, sliding.max_unpool(upstream, way, taps).astype(dtype))
    assert_identical(gradient.sum(axis=(1, 2)), upstream.sum(axis=(1, 2)))


@pytest.mark.parametrize("name", POOLS)
def test_a_mean_leaves_out_the_padding_and_unpool_is_its_adjoint(xp, dtype, rng, name):
    way, images = images_for(POOLS[name], rng, dtype)
    expected, eps = np.nanmean(sliding.patches(images, way, np.nan), axis=3), np.finfo(dtype).eps
    means, winners = _kernels.pool(to_xp(xp, images), way, False)
    assert winners is None
    assert_close(means, expected, 50 * eps)
    upstream = (expected + 1).astype(dtype)
    back = to_numpy(_kernels.unpool(to_xp(xp, upstream), way, None))
    assert np.vdot(images.astype(float), back) == pytest.approx(
        np.vdot(expected, upstream), rel=200 * float(eps)
    )


@pytest.mark.parametrize("tap", range(4))
def test_max_pooling_does_not_hide_a_nan(xp, dtype, tap):
    images = np.arange(4, dtype=dtype).reshape(1, 2, 2, 1)
    images.flat[tap] = np.nan
    images, one = to_xp(xp, [images, np.ones((1, 1, 1, 1), dtype)])
    pooled, _ = _kernels.pool(images, window(2, 2), True)
    fused, _ = _kernels.convolve(images, one, one[0, 0, 0, :], window(2, 1), window(2, 2))
    assert np.isnan(to_numpy([pooled, fused])).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda x, way: _kernels.im2col(x, way),
        lambda x, way: _kernels.col2im(x[..., None], way),
        lambda x, way: _kernels.pool(x, way, True),
        lambda x, way: _kernels.unpool(x, way, None),
    ],
)
def test_a_kernel_is_never_given_an_array_of_another_shape(call):
    with pytest.raises(ValueError, match="shape"):
        call(np.ones((2, 3, 3, 1)), window(8, 2, 2))
