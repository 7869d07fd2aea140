"""What the package costs besides time: memory and imports."""

import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import psd
from psd import optim
from tests.helpers import LAYOUTS


def scratch_bytes(function):
    """The most memory that a call holds at once, less what it returns."""
    function()  # Compiling allocates too.
    tracemalloc.start()
    try:
        result = function()
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert result is not None
    return peak - kept


@pytest.mark.parametrize("shape", [(2048, 256), (256, 2048)], ids=str)
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "optimizer",
    [optim.sgd(0.1, 0.9), optim.rmsprop(), optim.ssd(0.1, rank=30), optim.rmsspectral()],
    ids=["sgd", "rmsprop", "ssd", "rmsspectral"],
)
def test_a_step_needs_at_most_four_times_the_parameter(rng, optimizer, shape, order):
    param, gradient = (rng.random(shape, np.float32).copy(order) for _ in range(2))
    cold = optimizer.init(param)
    for state in cold, optimizer.step(param, gradient, cold)[1]:
        assert scratch_bytes(lambda s=state: optimizer.step(param, gradient, s)) <= 4 * param.nbytes


@pytest.mark.parametrize(
    ("layout", "given"),
    [("read_only", bool), ("fortran", np.uint8), ("strided", np.uint8), ("memory_mapped", "f")],
)
def test_fit_never_copies_the_data_set(layout, given, tmp_path):
    x, rbm = LAYOUTS[layout](np.zeros((30_000, 784), given), tmp_path), psd.models.RBM(784, 4)
    assert scratch_bytes(lambda: psd.fit(rbm, x, steps=2)) < x.size / 2


def modules_after(statement):
    command = sys.executable, "-c", f"import psd, sys; {statement}; print(*sys.modules)"
    return set(
        subprocess.check_output(command, cwd=Path(psd.__file__).parents[1], text=True).split()
    )


def test_importing_the_package_loads_nothing_heavy():
    loaded = modules_after("pass")
    assert "psd.linalg" in loaded
    assert not {"numba", "llvmlite", "scipy", "sklearn", "matplotlib", "cupy"} & loaded


def test_a_cached_kernel_runs_without_what_numba_needs_to_compile():
    psd.flat([3.0, -4.0])
    loaded = modules_after("assert psd.flat([3.0, -4.0]).tolist() == [7, -7]")
    assert "numba" in loaded
    assert "numba.np.linalg" not in loaded
