"""From Python values to exactly the bytes that a kernel's parameters take.

CuPy checks none of this: it would pass a Python float as a double, and ignore strides.
"""

import numbers
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import cupy
import numpy as np

from ..._backend import Array
from ..formulas import History
from ..windows import Window

# From a value and the number of the current device to what CuPy is given.
Converter: TypeAlias = Callable[[Any, int], Any]

_NULL = np.uint64(0)
_SCALARS = {"double": "f8", "int": "i4", "unsigned": "u4", "Index": "i8", "bool": "?"}


def _struct(fields: Any, dtype: Any) -> Array:
    """CuPy passes a NumPy array of one item by value."""
    array = np.array(fields, dtype).ravel()
    return array.view(f"V{array.nbytes}")


def _require_array(value: Any, dtype: np.dtype, device: int) -> None:
    if not isinstance(value, cupy.ndarray):
        raise TypeError(f"must be a CuPy array, not {type(value).__name__}")
    if value.dtype != dtype:
        raise TypeError(f"must have dtype {dtype}, not {value.dtype}")
    if value.data.device_id != device:
        raise ValueError(
            f"is on GPU {value.data.device_id}, but the current one is {device}; "
            "call psd inside `with array.device:`"
        )


def _pointer(dtype: np.dtype, is_input: bool) -> Converter:
    def convert(value: Array | None, device: int) -> Any:
        if value is None:
            return _NULL
        _require_array(value, dtype, device)
        if value.flags.c_contiguous:
            return value
        if not is_input:
            raise ValueError("is written to, and must be contiguous")
        # Even a vector from `ravel` may come here: CuPy's keeps a stride if it can.
        return cupy.ascontiguousarray(value)

    return convert


def _strided(dtype: np.dtype) -> Converter:
    def convert(value: Array, device: int) -> Any:
        _require_array(value, dtype, device)
        if value.ndim != 2:
            raise ValueError(f"must be a matrix, not of shape {value.shape}")
        down, across = value.strides
        return _struct((value.data.ptr, down // dtype.itemsize, across // dtype.itemsize), np.int64)

    return convert


def _record(kind: type, dtype: Any) -> Converter:
    def convert(value: Any, device: int) -> Any:
        if not isinstance(value, kind):
            raise TypeError(f"must be a {kind.__name__}, not {type(value).__name__}")
        return _struct(value, dtype)

    return convert


def _scalar(dtype: np.dtype) -> Converter:
    def real(value: Any, device: int) -> Any:
        # `float` of an array would wait for the device.
        if not isinstance(value, float | numbers.Real):
            raise TypeError(f"must be a number on the host, not {type(value).__name__}")
        return dtype.type(value)

    def integer(value: Any, device: int) -> Any:
        # NumPy refuses a Python integer that does not fit.
        return dtype.type(operator.index(value))

    return real if dtype.kind == "f" else integer


def converter(c_type: str, dtype: np.dtype) -> Converter:
    """For a parameter of this C++ type, in a kernel whose ``T`` is ``dtype``."""
    if c_type == "Strided<T>":
        return _strided(dtype)
    if c_type == "History<T>":
        return _record(History, dtype)
    if c_type == "Window":
        return _record(Window, np.int32)
    base = c_type.removeprefix("const ").removesuffix("*")
    element = dtype if base == "T" else np.dtype(_SCALARS[base])
    if c_type.endswith("*"):
        return _pointer(element, is_input=c_type.startswith("const "))
    return _scalar(element)
