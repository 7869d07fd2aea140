"""Sweeps in one kernel, against the loop of products and draws."""

import numpy as np
import pytest

import psd
from psd._kernels import gibbs
from tests.helpers import assert_identical
from tests.properties.twins import compiled


@pytest.mark.parametrize("units", ["binary", "spin"])
@pytest.mark.parametrize(("rows", "visible", "hidden"), [(1, 1, 1), (13, 70, 33), (6, 16, 97)])
def test_the_kernel_draws_what_the_loop_does(dtype, rng, monkeypatch, units, rows, visible, hidden):
    rbm = psd.models.RBM(visible, hidden, units=units)
    # Eighths add up exactly, in any order.
    shapes = rbm.param_shapes().items()
    params = {name: rng.integers(-4, 5, shape).astype(dtype) / 8 for name, shape in shapes}
    start = np.where(rng.random((rows, visible)) < 0.5, 1, -(units == "spin")).astype(dtype)
    monkeypatch.setattr(gibbs, "_HALVES_PER_CALL", 4)
    found = compiled("sweep", lambda p, v: rbm.gibbs(p, v, 5, 3), (params, start), ["fortran"])
    monkeypatch.setattr(gibbs, "_MAX_MULTIPLY_ADDS", 0)
    assert_identical(found, rbm.gibbs(params, start, 5, 3))
