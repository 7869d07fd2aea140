"""A stand-in for CuPy that runs the real kernels on the host.

It has only names that CuPy has, and the real array-api-compat is layered over it.
``pytest -p tests.cuda.emulator -k cupy`` runs the whole suite's CuPy cases on it.
"""

import contextlib
import functools
import importlib
import sys
from types import ModuleType, SimpleNamespace

import numpy as np

from . import arrays, raw
from .arrays import on_device

_AS_THEY_ARE = """
    bool_ complex64 complex128 dtype float16 float32 float64 int8 int16 int32 int64 intp uint8
    uint16 uint32 uint64 complexfloating floating integer number signedinteger unsignedinteger
    broadcast_shapes finfo iinfo isdtype issubdtype inf nan
"""
_VIEWS = "broadcast_arrays broadcast_to diagonal flip moveaxis reshape transpose"
_KERNELS = """
    abs add all any arange arccos arccosh arcsin arcsinh arctan arctan2 arctanh argmax
    clip concatenate conj cos count_nonzero exp eye floor full invert isfinite
    isinf isnan left_shift log log1p matmul max maximum mean min minimum ones ones_like power
    right_shift round sign sin sqrt stack sum take tanh trace where zeros zeros_like
"""
_SOLVERS = "cholesky eigh eigvalsh lstsq qr solve svd"

# The names of the solvers whose next calls report a failure.
failing_solvers = set()
_errors = SimpleNamespace(linalg="ignore")


@contextlib.contextmanager
def _errstate(*, linalg):
    before, _errors.linalg = _errors.linalg, linalg
    try:
        yield
    finally:
        _errors.linalg = before


def _solver(name):
    def solve(*args, **kwargs):
        if _errors.linalg == "raise":
            arrays.counts["reads"] += 1
            if name in failing_solvers:
                raise np.linalg.LinAlgError(f"Error reported by {name} in cuSOLVER")
        return getattr(np.linalg, name)(*args, **kwargs)

    return on_device(solve)


class Stream:
    def __init__(self, ptr):
        self.ptr = ptr

    def synchronize(self):
        pass


@functools.cache
def _modules():
    modules = {}

    def module(name, **members):
        modules[name] = ModuleType(name)
        vars(modules[name]).update(members, __path__=[])
        return modules[name]

    stream = Stream(0)
    module("cupyx", errstate=_errstate)
    module(
        "cupy",
        **{name: getattr(np, name) for name in _AS_THEY_ARE.split()},
        **{name: on_device(getattr(np, name), launches=0) for name in _VIEWS.split()},
        **{name: on_device(getattr(np, name)) for name in _KERNELS.split()},
        ndarray=arrays.ndarray,
        empty=arrays.empty,
        array=arrays.array,
        asarray=functools.partial(arrays.array, copy=None),
        ascontiguousarray=lambda x: x if x.flags.c_contiguous else x.copy(),
        result_type=lambda *parts: np.result_type(*arrays.unwrap(parts)),
        RawModule=raw.RawModule,
        fft=module("cupy.fft"),
        linalg=module("cupy.linalg", **{name: _solver(name) for name in _SOLVERS.split()}),
        cuda=module(
            "cupy.cuda",
            Device=arrays.Device,
            device=module("cupy.cuda.device", Device=arrays.Device),
            runtime=SimpleNamespace(
                getDevice=lambda: 0, getDeviceCount=lambda: 1, CUDA_R_32F="f", CUDA_R_64F="d"
            ),
            cublas=SimpleNamespace(
                gemmEx=raw.gemm,
                CUBLAS_COMPUTE_32F="f",
                CUBLAS_COMPUTE_64F="d",
                CUBLAS_GEMM_DEFAULT=-1,
            ),
            driver=SimpleNamespace(launchKernel=raw.launch_kernel),
            get_cublas_handle=lambda: None,
            get_current_stream=lambda: stream,
        ),
    )
    return modules


def _take_cupy_modules():
    roots = "cupy", "cupyx", "array_api_compat.cupy"
    names = [name for name in sys.modules if f"{name}.".startswith(tuple(f"{r}." for r in roots))]
    vars(importlib.import_module("array_api_compat")).pop("cupy", None)
    return {name: sys.modules.pop(name) for name in names}


@contextlib.contextmanager
def installed():
    """Make ``import cupy`` give the stand-in. Only where no GPU is: psd keeps the CuPy it met."""
    real = _take_cupy_modules()
    sys.modules.update(_modules())
    try:
        yield sys.modules["cupy"]
    finally:
        _modules().update(_take_cupy_modules())
        sys.modules.update(real)


def pytest_configure(config):
    stack = contextlib.ExitStack()
    stack.enter_context(installed())
    config.add_cleanup(stack.close)
