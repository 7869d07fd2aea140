"""Names that every doctest may use, and a guard that keeps every test from downloading."""

import numpy as np
import pytest

import psd
from psd._extras import missing

# Their doctests cannot even be collected without the framework.
collect_ignore = [f"psd/{name}.py" for name in missing("torch", "optax")]


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path_factory):
    """Through the environment, so that it holds for the processes that tests start too."""
    monkeypatch.setenv("PSD_MIRROR", "off")
    monkeypatch.setenv("PSD_CACHE", str(tmp_path_factory.getbasetemp() / "empty-cache"))


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(np=np, psd=psd)
