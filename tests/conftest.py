import functools
import os
from pathlib import Path

import numpy as np
import pytest

BACK_ENDS = "numpy", "array_api_strict", "cupy"


@functools.cache
def why_no_gpu():
    try:
        import cupy

        return None if cupy.cuda.runtime.getDeviceCount() else "there is no GPU"
    except (ImportError, RuntimeError) as error:
        return f"CuPy is not usable ({type(error).__name__})"


@pytest.fixture(params=BACK_ENDS)
def xp(request):
    """Each back end's namespace. array_api_strict runs the portable definitions."""
    if request.param == "numpy":
        return np
    if request.param == "array_api_strict":
        return pytest.importorskip("array_api_strict")
    if reason := why_no_gpu():
        pytest.skip(reason)
    return pytest.importorskip("array_api_compat.cupy")


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real data sets."""
    if not (folder := os.environ.get("PSD_DATA")):
        pytest.skip("set PSD_DATA to the folder of real data sets")
    return Path(folder)
