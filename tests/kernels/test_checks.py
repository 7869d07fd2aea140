"""The passes that check arguments, against NumPy."""

import numpy as np
import pytest

from psd import _kernels
from tests.helpers import to_xp


@pytest.mark.parametrize("size", [1, 7, 32, 33, 1001])
@pytest.mark.parametrize("offset", [-9, 0, 9])
def test_extremes(xp, dtype, rng, size, offset):
    x = (offset + rng.standard_normal(size)).astype(dtype)
    assert [*map(float, _kernels.extremes(to_xp(xp, x)))] == [x.min(), x.max()]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", [0, 31, 69])
def test_one_entry_that_is_not_finite_shows(dtype, value, place):
    sound, x = np.full((2, 70), np.finfo(dtype).max)
    x[place] = value
    assert not np.isfinite(_kernels.extremes(x)).all()
    assert _kernels.are_finite_floats([sound, sound])
    assert not _kernels.are_finite_floats([sound, x])
