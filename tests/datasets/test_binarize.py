import numpy as np
import pytest

from psd.datasets import binarize


def test_pixels_are_on_as_often_as_they_are_grey(dtype):
    x = np.tile(np.array([0, 0.1, 0.5, 0.5, 1], dtype), (20_000, 1))
    x.flags.writeable = False
    drawn = binarize(x)
    assert drawn.dtype == dtype
    assert np.unique(drawn).tolist() == [0, 1]
    np.testing.assert_allclose(drawn.mean(axis=0), x[0], rtol=0.05)
    assert np.mean(drawn[:, 2] * drawn[:, 3]) == pytest.approx(0.25, abs=0.01)


def test_the_seed_alone_decides_the_draw(xp):
    x = np.full((10, 4, 4, 1), 0.5)
    assert xp.all(binarize(xp.asarray(x)) == xp.asarray(binarize(x.astype(np.float32), rng=0)))
    assert not np.array_equal(binarize(x), binarize(x, rng=1))


@pytest.mark.parametrize("value", [255, -1, np.nan])
def test_values_must_be_probabilities(value):
    with pytest.raises(ValueError, match=r"x must lie in \[0, 1\]"):
        binarize([0, value])
