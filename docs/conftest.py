"""Skips the page whose examples need PyTorch and JAX, where either is missing."""

import pytest


@pytest.fixture(autouse=True)
def _frameworks(request):
    if request.node.path.name == "your-own-model.md":
        pytest.importorskip("torch")
        pytest.importorskip("jax")
