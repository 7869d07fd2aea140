"""A small RBM's kernels, against the loop of products and draws."""

import numpy as np
import pytest

import psd
from psd._kernels import gibbs
from tests.helpers import assert_close
from tests.properties.twins import compiled


@pytest.mark.parametrize("units", ["binary", "spin", "gaussian"])
@pytest.mark.parametrize(("rows", "visible", "hidden"), [(1, 1, 1), (13, 70, 33), (6, 16, 97)])
def test_the_kernels_give_what_the_loop_does(dtype, rng, monkeypatch, units, rows, visible, hidden):
    rbm = psd.models.RBM(visible, hidden, units=units)
    # Eighths add up exactly, in any order.
    shapes = rbm.param_shapes().items()
    params = {name: rng.integers(-4, 5, shape).astype(dtype) / 8 for name, shape in shapes}
    if units == "gaussian":
        params |= {"scale": np.ones(visible, dtype), "log_variance": np.zeros(visible, dtype)}
    start = np.where(rng.random((rows, visible)) < 0.5, 1, -(units == "spin")).astype(dtype)
    methods = [
        ("sweep", lambda p, v: rbm.gibbs(p, v, 5, 3)),
        ("small_layer", rbm.hidden_means),
        ("small_layer", rbm.free_energy),
        ("small_layer", lambda p, v: np.array(rbm.reconstruction_error(p, v))),
    ]
    monkeypatch.setattr(gibbs, "_HALVES_PER_CALL", 4)
    found = [compiled(*method, (params, start), ["fortran"]) for method in methods]
    monkeypatch.setattr(gibbs, "_SMALL_LAYER", 0)
    monkeypatch.setattr(gibbs, "_SMALL_HALF_SWEEP", 0)
    for result, (_, method) in zip(found, methods, strict=True):
        assert_close(result, method(params, start), 10 * np.finfo(dtype).eps)
