"""Skips the pages whose examples need PyTorch or JAX, where that is missing."""

import pytest

NEEDS = {"pytorch.md": ["torch"], "frameworks.md": ["torch", "jax", "optax"]}


@pytest.fixture(autouse=True)
def _frameworks(request):
    for name in NEEDS.get(request.node.path.name, []):
        pytest.importorskip(name)
