from types import SimpleNamespace

import numpy as np
import pytest

from tests.helpers import map_arrays


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.fixture(params=["torch", "jax"])
def library(request):
    """Each library's array type and dtypes, and copies of trees of arrays into it and out."""
    module = pytest.importorskip(request.param)
    if request.param == "torch":
        kind, xp, put, cast = module.Tensor, module, module.tensor, module.Tensor.to
    else:
        kind, xp, put, cast = module.Array, module.numpy, module.numpy.array, module.numpy.astype
    return SimpleNamespace(
        kind=kind,
        xp=xp,
        cast=cast,
        put=lambda tree: map_arrays(put, tree),
        get=lambda tree: map_arrays(lambda x: np.from_dlpack(x).copy(), tree),
    )
