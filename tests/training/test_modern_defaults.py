"""`fit`'s defaults for networks with normalisation and residual blocks, in any units."""

import numpy as np
import pytest

import psd
from psd.models import GELU, BatchNorm, Conv, Dense, LayerNorm, Network, Residual, ResNet
from tests.helpers import assert_close, assert_identical

RNG = np.random.default_rng(0)
TABLE = RNG.standard_normal((600, 3))
CURVE = np.sin(TABLE[:, 0]) + TABLE[:, 1] * TABLE[:, 2]
BRANCH = [Dense(16), GELU(), Dense(3)]


def stripes(shape, rows=200):
    """Noisy images in [0, 1], whose class says whether they have stripes."""
    rng, y = np.random.default_rng(1), np.arange(rows) % 2
    waves = np.indices(shape).sum(axis=0) + rng.integers(2, size=(rows, 1, 1, 1))
    return 0.5 * rng.random((rows, *shape)) + 0.5 * np.where(y, waves.T % 2, 0.5).T, y


@pytest.mark.parametrize(
    ("shape", "gain", "offset", "dtype"),
    [
        ((9, 6, 3), 255, 0, np.uint8),
        ((8, 8, 1), 1, 1e4, np.float32),
        ((1, 24, 2), 1e-6, 0, np.float64),
        ((2, 3, 4), 1, 0, np.float32),
    ],
)
def test_a_resnet_takes_images_of_any_shape_and_unit(shape, gain, offset, dtype):
    x, y = stripes(shape)
    x, net = (gain * x + offset).astype(dtype), ResNet(shape, [8, 8, 8], classes=2)
    params = psd.fit(net, x[:120], y[:120], steps=100).params
    assert net.evaluate(params, x[120:], y[120:])["accuracy"] > 0.9


def test_a_resnet_sees_the_last_row():
    net, x = ResNet((16, 11, 1), [8, 8, 8], classes=2), RNG.random((100, 16, 11, 1), np.float32)
    x[1::2, -1] += 1
    y = np.arange(100) % 2
    params = psd.fit(net, x[:60], y[:60], steps=50).params
    assert net.evaluate(params, x[60:], y[60:])["accuracy"] > 0.9


def test_whitening_makes_no_channel_of_zeros_or_of_noise():
    grey = RNG.random((20, 6, 6, 1))
    net = Network((6, 6, 3), [Conv(16, 2, padding="valid", start="whitening")], "squared_error")
    x, noise = grey * [1, 0.5, 0.8], 1e-4 * RNG.standard_normal((20, 6, 6, 3))
    params = net.init(0, (x + noise, np.zeros((20, 400))))
    clean, noisy = (net.apply(params, images).reshape(-1, 16) for images in (x, x + noise))
    assert np.all((clean - noisy).std(axis=0) < 0.3 * clean.std(axis=0))


def test_images_of_weight_zero_do_not_set_the_units():
    (x, y), net = stripes((4, 4, 1), 20), psd.models.CNN((4, 4, 1), [2], [2])
    data = np.concatenate([x, x - 9999]), np.tile(y, 2), np.repeat([1, 0], 20)
    assert_identical(net.init(0, data), net.init(0, (x, y)))


def test_whitening_leaves_pairs_of_opposite_uncorrelated_channels():
    x = 100 * RNG.random((50, 6, 7, 2)).cumsum(axis=3)
    net = Network((6, 7, 2), [Conv(12, 2, padding="valid", start="whitening")], "squared_error")
    pixels = net.apply(net.init(0, (x, np.zeros((50, 360)))), x).reshape(-1, 12)
    assert_close(pixels[:, 1::2], -pixels[:, ::2], 1e-5)
    assert_close(pixels[:, ::2].T @ pixels[:, ::2] / len(pixels), np.eye(6), 0.02)
    assert np.abs(pixels.mean(axis=0)).max() < 0.1


@pytest.mark.parametrize("first", [Residual(BRANCH), Residual([LayerNorm(), *BRANCH]), BatchNorm()])
def test_a_table_needs_no_scaling_before_a_block(first):
    x, y = TABLE * [1e-4, 1, 100] + 300, 50 * CURVE + 1000
    net = Network(3, [first, Dense(32), GELU(), Dense(1)], "squared_error")
    params = psd.fit(net, x[:500], y[:500], steps=400).params
    assert np.mean((net.predict(params, x[500:]) - y[500:]) ** 2) < 0.1 * y.var()
    step = np.array([1e-8, 0, 0])
    slopes = (net.predict(params, x + step) - net.predict(params, x - step)) / 2e-8
    assert_close(net.input_gradient(params, x)[:, 0], slopes, 1e-3)


def test_a_block_alone_learns_a_small_correction_to_its_input():
    x, change = 10 * TABLE + 300, 0.1 * np.sin(TABLE[:, ::-1])
    net = Network(3, [Residual(BRANCH)], "squared_error")
    params = psd.fit(net, x, x + change, steps=300).params
    assert np.mean((net.predict(params, x) - x - change) ** 2) < 0.05 * change.var()


def test_batch_norm_does_not_undo_the_penalty_on_noisy_data():
    rng = np.random.default_rng(2)
    x = rng.standard_normal((1200, 10))
    y = x[:, 0] + rng.standard_normal(1200)
    net = Network(10, [Dense(64), BatchNorm(), GELU(), Dense(1)], "squared_error")
    params = psd.fit(net, x[:200], y[:200], steps=1000).params
    assert np.mean((net.predict(params, x[200:]) - y[200:]) ** 2) < 1.35


def test_batch_norm_refuses_a_run_of_single_rows():
    net = Network(3, [Dense(4), BatchNorm(), Dense(1)], "squared_error")
    with pytest.raises(ValueError, match="batch_size"):
        psd.fit(net, TABLE, CURVE, batch_size=1)
