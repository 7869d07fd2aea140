"""A bounds-checked run of the kernels, which `make check-kernels` starts, is able to fail."""

import numpy as np
import pytest
from numba import config

from psd._kernels import cpu
from psd._kernels.layers import BACKWARD
from tests.kernels.teams import team_of

pytestmark = pytest.mark.skipif(not config.BOUNDSCHECK, reason="needs NUMBA_BOUNDSCHECK=1")


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("size", [3, 2**17], ids=["part_of_a_vector", "whole_vectors"])
@pytest.mark.parametrize("short", [0, 1], ids=["load", "store"])
def test_one_entry_too_far_is_caught(dtype, threads, size, short):
    x, *arrays = np.ones((3, size), dtype)
    arrays[short] = arrays[short][:-1]
    with team_of(threads), pytest.raises(IndexError, match="out of bounds"):
        cpu.channel_pass(BACKWARD, x[:, None], 0, None, None, None, *arrays)
