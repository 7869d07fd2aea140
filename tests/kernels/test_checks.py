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
@pytest.mark.parametrize(("place", "size"), [(0, 70), (31, 70), (69, 70), (-1, 40_001)])
def test_one_entry_that_is_not_finite_shows(dtype, value, place, size):
    sound, x = np.full((2, size), np.finfo(dtype).max)
    x[place] = value
    assert not np.isfinite(_kernels.extremes(x)).all()
    assert _kernels.are_finite_floats([sound, sound])
    assert not _kernels.are_finite_floats([sound, x])


@pytest.mark.parametrize(
    "other", [None, [1.0], np.ones(3, int), np.ones(3, "f4"), np.ones(3, ">f8"), np.ones(6)[::2]]
)
def test_only_arrays_like_the_first_pass_as_finite(other):
    assert not _kernels.are_finite_floats([np.ones(3), other])
