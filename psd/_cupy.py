"""CuPy, which is imported only once an array of its own or ``device="cuda"`` asks for it."""

import functools
import importlib
from types import ModuleType
from typing import Any


class StandIn:
    """What a function is given for a CuPy array while its calls are recorded."""


def require_gpu() -> Any:
    """The ``cupy`` module, or an error that says what is missing."""
    try:
        import cupy
    except ImportError as error:
        raise ImportError(
            'the device "cuda" needs CuPy: in a clone of this project, run pip install ".[cuda13]",'
            ' or ".[cuda12]" for a CUDA 12 driver'
        ) from error
    try:
        reason = None if cupy.cuda.runtime.getDeviceCount() else "none is visible"
    except RuntimeError as error:
        reason = str(error)
    if reason:
        raise RuntimeError(f'the device "cuda" needs an NVIDIA GPU and its driver: {reason}')
    return cupy


@functools.cache
def _if_usable() -> Any:
    try:
        return require_gpu()
    except (ImportError, RuntimeError):
        return None


def on_gpu(number: int | None) -> Any:
    """The ``cupy`` module if it is installed and this is its current GPU, and otherwise None."""
    cupy = None if number is None else _if_usable()
    return cupy if cupy and cupy.cuda.runtime.getDevice() == number else None


def _amended(name: str, **replacements: Any) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(vars(importlib.import_module(name)), **replacements)
    return module


@functools.cache
def namespace() -> ModuleType:
    """The namespace of array-api-compat, without its hidden waits and silent failures."""
    import cupy
    import cupyx

    def clip(x: Any, min: Any = None, max: Any = None) -> Any:
        return cupy.clip(x, min, max)

    def vecdot(x1: Any, x2: Any, axis: int = -1) -> Any:
        # Theirs is a stack of matrix products of one row by one column.
        x1 = x1.conj() if x1.dtype.kind == "c" else x1
        return x1 @ x2 if (x1.ndim, x2.ndim, axis) == (2, 1, -1) else (x1 * x2).sum(axis=axis)

    # By default CuPy ignores cuSOLVER's status, and returns whatever was in the memory.
    linalg = importlib.import_module("array_api_compat.cupy.linalg")
    solvers = {
        name: cupyx.errstate(linalg="raise")(getattr(linalg, name))
        for name in ("cholesky", "eigh", "eigvalsh", "qr", "solve", "svd")
    }
    # Their `sign` and `clip` assign through a mask, for which the host waits.
    return _amended(
        "array_api_compat.cupy",
        sign=cupy.sign,
        clip=clip,
        reshape=lambda x, shape: x.reshape(shape),
        vecdot=vecdot,
        linalg=_amended(linalg.__name__, **solvers),
    )
