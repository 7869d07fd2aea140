"""The one way to start a kernel, which turns Python values into the bytes of its parameters.

CuPy checks none of this: it would pass a Python float as a double, and ignore strides.
"""

import functools
import itertools
import numbers
import operator
import struct
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

import cupy
import numpy as np

from ..._backend import Array
from ..dispatch import compiling
from ..formulas import History
from ..steps import MAX_STACK, Stack
from ..windows import Axis, Window
from . import program
from .program import MAX_BLOCKS

# From a value and the number of the current device to what CuPy is given.
Converter: TypeAlias = Callable[[Any, int], Any]

_NULL = np.uint64(0)
_SCALARS = {"double": "f8", "int": "i4", "unsigned": "u4", "Index": "i8", "bool": "?"}


def _packer(layout: str) -> Callable[..., Array]:
    """From the fields of a C struct to a NumPy array of one item, which CuPy passes by value."""
    pack, dtype = struct.Struct(layout).pack, np.dtype(f"V{struct.calcsize(layout)}")
    return lambda *fields: np.frombuffer(pack(*fields), dtype)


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
    pack, itemsize = _packer("4q"), dtype.itemsize

    def convert(value: Array, device: int) -> Any:
        _require_array(value, dtype, device)
        if value.ndim not in (2, 3):
            raise ValueError(f"must be a matrix or a stack, not of shape {value.shape}")
        member, down, across = (0, *value.strides)[-3:]
        return pack(value.data.ptr, member // itemsize, down // itemsize, across // itemsize)

    return convert


def _table(dtype: np.dtype) -> Converter:
    def convert(rows: list[tuple[Any, ...]], device: int) -> Any:
        words = []
        for *arrays, size, first_block, blocks in rows:
            for array in arrays:
                if array is not None:
                    _require_array(array, dtype, device)
                words.append(0 if array is None else array.data.ptr)
            words += size, first_block, blocks
        table = np.zeros(program.TABLE_ROWS * len(rows[0]), np.int64)
        table[: len(words)] = words
        return table.view((np.void, table.nbytes))

    return convert


def _record(kind: type, layout: str) -> Converter:
    pack = _packer(layout)

    def convert(value: Any, device: int) -> Any:
        if not isinstance(value, kind):
            raise TypeError(f"must be a {kind.__name__}, not {type(value).__name__}")
        return pack(*(itertools.chain(*value) if kind is Window else value))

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


def _converter(c_type: str, dtype: np.dtype) -> Converter:
    """For a parameter of this C++ type, in a kernel whose ``T`` is ``dtype``."""
    if c_type == "Strided<T>":
        return _strided(dtype)
    if c_type == "History<T>":
        return _record(History, dtype.char * len(History._fields))
    if c_type == "Table<T>":
        return _table(dtype)
    if c_type == "Window":
        return _record(Window, "i" * len(Window._fields) * len(Axis._fields))
    base = c_type.removeprefix("const ").removesuffix("*")
    element = dtype if base == "T" else np.dtype(_SCALARS[base])
    if c_type.endswith("*"):
        return _pointer(element, is_input=c_type.startswith("const "))
    return _scalar(element)


@functools.cache
def _module(dtype: np.dtype) -> Any:
    names = tuple(program.instances(dtype.char).values())
    return cupy.RawModule(code=program.source(), options=program.OPTIONS, name_expressions=names)


@functools.cache
def _kernel(name: str, dtype: np.dtype, device: int) -> tuple[Any, int, list[Converter]]:
    """CuPy compiles for the current device, so that is part of the cache's key."""
    if dtype.char not in program.C_TYPES:
        raise TypeError(f"{name} takes float32 or float64, not {dtype}")
    threads, parameters = program.signatures()[name]
    with compiling():
        kernel = _module(dtype).get_function(program.instances(dtype.char)[name])
    return kernel, threads, [_converter(c_type, dtype) for c_type, _ in parameters]


def launch(name: str, dtype: np.dtype, blocks: int, *args: Any, stack: Stack = ()) -> None:
    """Queue a kernel on the current stream, after checking ``args`` against its declaration.

    ``blocks`` is how many the work could use, for each member of the ``stack``. Kernels loop over
    what a smaller grid leaves.
    """
    device = cupy.cuda.runtime.getDevice()
    kernel, threads, converters = _kernel(name, dtype, device)
    if len(args) != len(converters):
        raise TypeError(f"{name} takes {len(converters)} arguments, not {len(args)}")
    values: list[Any] = []
    try:
        for convert, value in zip(converters, args, strict=True):
            values.append(convert(value, device))
    except (TypeError, ValueError, OverflowError) as error:
        parameter = program.signatures()[name].parameters[len(values)][1]
        raise type(error)(f"{name}'s {parameter}: {error}") from None
    kernel((min(blocks, program.MAX_BLOCKS), *stack), (threads,), tuple(values))


def blocks_for(count: int, per_block: int = program.THREADS) -> int:
    """How many blocks cover ``count`` items."""
    return -(-count // per_block)


def blocks_for_warps(count: int) -> int:
    """How many blocks cover ``count`` items, when a warp takes each."""
    return blocks_for(32 * count)


def blocks_for_packs(array: Array) -> int:
    """How many blocks cover an array, when each thread takes 16 bytes."""
    return blocks_for(array.nbytes, 16 * program.THREADS)


class _Partials(threading.local):
    """The scratch space of reductions. Launches that could overlap must not share one."""

    def __init__(self) -> None:
        self.by_stream: dict[tuple[int, int], Array] = {}

    def current(self) -> Array:
        """Enough for two results from each member of a stack."""
        stream = cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream().ptr
        if stream not in self.by_stream:
            self.by_stream[stream] = cupy.zeros((2 * MAX_STACK, 1 + MAX_BLOCKS), np.float64)
        return self.by_stream[stream]


partials = _Partials()


def launch_reduction(
    name: str, dtype: np.dtype, blocks: int, *args: Any, stack: Stack = ()
) -> Array:
    """`launch` a kernel that ends in ``over_grid``, and return its result, left on the device."""
    result = cupy.empty(stack, dtype)
    launch(name, dtype, blocks, *args, partials.current(), result, stack=stack)
    return result
