"""Winograd's convolution against naive float64 loops."""

from itertools import product
from unittest import mock

import numpy as np
import pytest

from psd import _kernels
from psd._kernels import convolution, cpu
from tests.helpers import assert_close, assert_identical
from tests.kernels import sliding
from tests.kernels.sliding import window
from tests.properties.drawing import NATIVE
from tests.properties.twins import compiled

TOLERANCE = 50 * np.finfo(np.float32).eps
# The image, the filter's size, the padding, and the numbers of images, channels and filters.
CASES = {
    "one_tile": (3, 3, 1, 29, 64, 32),
    "ragged": ((15, 7), 3, 1, 5, 24, 37),
    "many_groups": ((9, 31), 3, 1, 37, 9, 5),
    "no_padding": ((4, 13), 3, 0, 3, 100, 8),
    "wide_padding": ((2, 5), 3, (4, 2), 1, 33, 70),
    "four_taps": ((9, 7), 4, 2, 5, 24, 37),
    "four_taps_one_tile": (3, 4, 1, 5, 9, 5),
    "five_taps": ((7, 10), 5, 2, 7, 70, 33),
    "five_taps_one_output": (5, 5, 0, 3, 9, 5),
}
# A tile of three outputs cannot be pooled, nor can a single output.
POOLED = [name for name in CASES if "four" not in name and "one_output" not in name]


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(convolution, "_suits_winograd", lambda *_: True)


@pytest.mark.parametrize(("name", "pooled"), [*product(CASES, [False]), *product(POOLED, [True])])
def test_both_passes(always, rng, name, pooled):
    image, size, padding, count, depth, channels = CASES[name]
    way = window(image, size, 1, padding)
    pooling = window([axis.positions for axis in way], 2, 2) if pooled else None
    shapes = (count, way.rows.length, way.columns.length, depth), (channels, size, size, depth)
    images, weight, bias = (rng.standard_normal(shape, "f") for shape in (*shapes, channels))

    def forward(*arrays):
        return _kernels.convolve(*arrays, way, pooling)

    def backward(images, weight, gradient, winners):
        return _kernels.convolve_backward(images, weight, gradient, way, pooling, winners, True)

    out, winners = compiled("winograd", forward, (images, weight, bias), NATIVE)
    expected = sliding.convolve(images, weight, bias, way)
    upstream = unpooled = rng.standard_normal(out.shape, np.float32)
    if pooled:
        candidates = sliding.patches(expected, pooling)
        expected, unpooled = candidates.max(axis=3), sliding.max_unpool(upstream, pooling, winners)
        chosen = np.take_along_axis(candidates, winners[..., None, :], axis=3)
        assert_close(chosen[..., 0, :], expected, TOLERANCE)
    assert_close(out, expected, TOLERANCE)
    rectified, _ = _kernels.convolve(images, weight, bias, way, pooling, True)
    assert_identical(rectified, np.maximum(out, 0))
    grads = compiled("winograd_backward", backward, (images, weight, upstream, winners), NATIVE)
    references = sliding.convolve_backward(images, weight, unpooled, way)
    for found, reference in zip(grads, references, strict=True):
        assert found.dtype == np.float32
        assert_close(found, reference, TOLERANCE)
    _, *rest = _kernels.convolve_backward(images, weight, upstream, way, pooling, winners, False)
    assert_identical(rest, grads[1:])


@pytest.mark.parametrize(("size", "stride"), [(7, 2), (5, 2), ((3, 8), (1, 3))], ids=str)
def test_a_stride_becomes_channels(always, rng, size, stride):
    way = window((13, 16), size, stride, (2, 3))
    shapes = (3, 13, 16, 9), (35, way.rows.size, way.columns.size, 9), 35
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    out, _ = compiled("winograd", _kernels.convolve, (*arrays, way, None), NATIVE)
    assert_close(out, sliding.convolve(*arrays, way), TOLERANCE)


def test_an_image_changes_no_other(always, rng):
    images, weight = (
        rng.standard_normal((9, 7, 7, 24), "f"),
        rng.standard_normal((8, 3, 3, 24), "f"),
    )
    alone, _ = _kernels.convolve(images[4:5], weight, None, window(7, 3, 1, 1), None)
    images[:4] = images[5:] = np.nan
    together, _ = _kernels.convolve(images, weight, None, window(7, 3, 1, 1), None)
    assert_identical(together[4:5], alone)


@pytest.mark.parametrize(
    ("way", "pooling", "dtype", "is_used"),
    [
        (window(15, 3, 1, 1), window(15, 2, 2), "f", True),
        (window(15, 3, 1, 1), window(15, 2, 2), "d", False),
        (window(15, 3, 1, 1), window(15, 2, 2, 1), "f", False),
        (window(15, 3, 1, 1), window(15, 3, 3), "f", False),
        (window(15, 3, (1, 2), 1), None, "f", False),
        (window(15, (3, 5), 1, 1), None, "f", False),
        (window(15, 5, 1, 2), window(15, 2, 2), "f", True),
        (window(15, 4, 1, 2), window(16, 2, 2), "f", False),
        (window(15, 6, 1, 2), None, "f", False),
    ],
)
def test_it_serves_only_the_windows_that_it_knows(way, pooling, dtype, is_used):
    images = np.ones((20, 15, 15, 32), dtype)
    weight = np.ones((32, way.rows.size, way.columns.size, 32), dtype)
    with mock.patch.object(cpu, "winograd") as tiled, mock.patch.object(cpu, "convolve") as plain:
        _kernels.convolve(images, weight, None, way, pooling)
    assert (tiled.called, plain.called) == (is_used, not is_used)
