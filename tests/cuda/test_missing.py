"""What a user is told where there is no CuPy, or no GPU."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import psd


def test_without_cupy_the_error_names_the_extras(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[cuda13\]"'):
        psd.fit(psd.models.RBM(2, 2), np.ones((4, 2)), device="cuda")


def _no_driver():
    raise RuntimeError("cudaErrorInsufficientDriver")


@pytest.mark.parametrize(("count", "reason"), [(lambda: 0, "none"), (_no_driver, "cudaError")])
def test_without_a_gpu_the_error_gives_the_reason(monkeypatch, count, reason):
    cuda = SimpleNamespace(runtime=SimpleNamespace(getDeviceCount=count))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda, ndarray=bytearray))
    with pytest.raises(RuntimeError, match=f"needs an NVIDIA GPU and its driver: {reason}"):
        psd.to_device(np.ones(2), "cuda")


def test_an_unknown_device_is_named():
    with pytest.raises(ValueError, match="device must be one of 'cpu', 'cuda', not 'gpu'"):
        psd.to_device(np.ones(2), "gpu")
