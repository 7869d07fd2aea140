"""Every way through a convolution against naive loops: fused, sparse, im2col and portable."""

import itertools
import tracemalloc

import numpy as np
import pytest

from psd import _kernels
from psd._kernels import convolution
from tests.conftest import BACK_ENDS
from tests.helpers import assert_close, assert_identical, to_numpy, to_xp
from tests.kernels import sliding
from tests.kernels.sliding import window
from tests.kernels.teams import team_of

# The window, the numbers of images, channels and filters, and a pooling's size, stride and padding.
CASES = {
    "usual": (window(8, 5, 1, 2), 6, 32, 32, (2, 2, 0)),
    "oblong": (window((5, 7), (2, 3), (2, 1), 1), 2, 3, 4, (2, 2, 0)),
    "even_filter": (window(9, 4, 1, 2), 7, 5, 33, (3, 3, 1)),
    "one_by_one": (window((4, 5), 1), 13, 1, 1, (2, 2, 1)),
    "one_by_one_with_gaps": (window((7, 8), 1, 3), 5, 67, 9, ((1, 2), (1, 2), 0)),
    "only_padding": (window((3, 4), 2, (1, 2), (3, 4)), 3, 2, 17, (2, 2, 0)),
    "larger_than_the_image": (window((2, 3), 5, 1, 3), 1, 7, 65, (3, 2, 1)),
    "pixels_left_over": (window((10, 11), 3, (3, 2)), 25, 9, 7, ((2, 3), (2, 3), 0)),
    "one_position": (window(3, 3), 4, 11, 5, (1, 1, 0)),
    "over_256_positions": (window((35, 33), 3, 1, 1), 2, 2, 3, (2, 2, 1)),
}


def problem(name, rng, dtype, pooled=True):
    way, count, depth, channels, pool = CASES[name]
    shapes = (
        (count, way.rows.length, way.columns.length, depth),
        (channels, way.rows.size, way.columns.size, depth),
        (channels,),
    )
    pooling = window([axis.positions for axis in way], *pool) if pooled else None
    return *(rng.standard_normal(shape).astype(dtype) for shape in shapes), way, pooling


def both_passes(images, weight, bias, way, pooling):
    out, winners = _kernels.convolve(images, weight, bias, way, pooling)
    return out, *_kernels.convolve_backward(images, weight, out, way, pooling, winners, True)


# Only NumPy has convolution kernels of its own.
every_path = pytest.mark.parametrize(
    ("xp", "path"),
    [
        ("numpy", "own_kernels"),
        *itertools.product(BACK_ENDS, ["im2col", "im2col_image_by_image"]),
    ],
    indirect=True,
)


@pytest.fixture
def path(request, monkeypatch):
    if request.param != "own_kernels":
        monkeypatch.setattr(convolution, "cpu_kernels", lambda array: None)
    if request.param == "im2col_image_by_image":
        monkeypatch.setattr(convolution, "_HOST_PATCHES", 1)
        monkeypatch.setattr(convolution, "_DEVICE_PATCHES", 1)


@pytest.mark.parametrize(
    ("pooled", "share"), [(True, 0.7), (False, 1), (False, 0.2)], ids=["pooled", "dense", "sparse"]
)
@pytest.mark.parametrize("name", CASES)
@every_path
def test_both_passes(xp, path, dtype, rng, name, pooled, share):
    images, weight, bias, way, pooling = problem(name, rng, dtype, pooled)
    tolerance = 50 * np.finfo(dtype).eps
    expected = sliding.convolve(images, weight, bias, way)
    out, winners = _kernels.convolve(*to_xp(xp, [images, weight, bias]), way, pooling)
    upstream = rng.uniform(-1, 2, out.shape).astype(dtype) * (rng.random(out.shape) < share)
    unpooled = upstream
    if pooled:
        expected, taps = sliding.max_pool(expected, pooling)
        assert_identical(winners, taps.astype(np.uint32))
        unpooled = sliding.max_unpool(upstream, pooling, taps)
    assert_close(out, expected, tolerance)
    rectified, _ = _kernels.convolve(*to_xp(xp, [images, weight, bias]), way, pooling, True)
    assert_identical(rectified, np.maximum(to_numpy(out), 0))
    arguments = *to_xp(xp, [images, weight, upstream]), way, pooling, winners
    grads = to_numpy(_kernels.convolve_backward(*arguments, True))
    references = sliding.convolve_backward(images, weight, unpooled, way)
    for found, reference in zip(grads, references, strict=True):
        assert found.dtype == dtype
        assert_close(found, reference, tolerance)
    unwanted, *rest = _kernels.convolve_backward(*arguments, False)
    assert unwanted is None
    assert_identical(rest, grads[1:])


@pytest.mark.parametrize("share", [1, 0.2])
@pytest.mark.parametrize("name", CASES)
def test_the_backward_pass_is_the_adjoint_in_images_and_in_filters(xp, rng, name, share):
    images, weight, bias, way, _ = problem(name, rng, np.float64, pooled=False)
    out = to_numpy(_kernels.convolve(*to_xp(xp, [images, weight, 0 * bias]), way, None)[0])
    upstream = out * (rng.random(out.shape) < share)
    arrays = to_xp(xp, [images, weight, upstream])
    grads = to_numpy(_kernels.convolve_backward(*arrays, way, None, None, True))
    products = [np.vdot(images, grads[0]), np.vdot(weight, grads[1])]
    assert products == pytest.approx([np.vdot(out, upstream)] * 2, rel=1e-12)


def test_of_tied_pixels_the_first_real_one_wins(xp, dtype):
    images, weight, bias = np.ones((7, 5, 5, 2)), np.ones((3, 1, 1, 2)), np.full(3, -9)
    arrays = to_xp(xp, [images, weight, bias], dtype)
    out, winners = to_numpy(_kernels.convolve(*arrays, window(5, 1), window(5, 2, 2, 1)))
    assert (out == -7).all()
    assert (winners == np.array([[3, 2, 2], [1, 0, 0], [1, 0, 0]])[..., None]).all()


def test_the_layout_of_the_winners_does_not_matter_but_their_shape_does(rng):
    images, weight, bias, way, pooling = problem("oblong", rng, np.float64)
    out, winners = _kernels.convolve(images, weight, bias, way, pooling)

    def backward(winners):
        return _kernels.convolve_backward(images, weight, out, way, pooling, winners, True)

    assert_identical(backward(np.asfortranarray(winners)), backward(winners))
    with pytest.raises(ValueError, match="shape"):
        backward(winners[:1])


@pytest.mark.parametrize("pooling", [None, window(16, 2, 2)], ids=["plain", "pooled"])
def test_the_same_bits_for_any_number_of_threads(dtype, rng, pooling):
    shapes = (29, 16, 16, 9), (35, 3, 3, 9), (35,)
    arrays, results = [rng.standard_normal(shape).astype(dtype) for shape in shapes], []
    for threads in 1, 2:
        with team_of(threads):
            results.append(both_passes(*arrays, window(16, 3, 1, 1), pooling))
    assert_identical(*results)


@pytest.mark.parametrize("pooling", [None, window(16, 2, 2)], ids=["plain", "pooled"])
@pytest.mark.parametrize(
    ("xp", "path"),
    [("numpy", "own_kernels"), ("numpy", "im2col"), ("array_api_strict", "im2col")],
    indirect=True,
)
def test_memory_for_patches_does_not_grow_with_the_batch(xp, path, pooling):
    def peak(count):
        arrays = to_xp(xp, [np.ones((count, 16, 16, 16)), np.ones((2, 7, 7, 16)), np.ones(2)])
        tracemalloc.start()
        try:
            both_passes(*arrays, window(16, 7, 1, 3), pooling)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # The first call loads kernels and starts threads.
    _, small, large = peak(24), peak(12), peak(24)
    # Patches are 49 times as large as their image.
    assert large - small < 5 * 12 * 16**3 * 8
