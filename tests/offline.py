"""Keeps tests, and the processes that they start, from downloading and from the user's cache."""

import pytest


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("PSD_MIRROR", "off")
    monkeypatch.setenv("PSD_CACHE", str(tmp_path_factory.getbasetemp() / "empty-cache"))
