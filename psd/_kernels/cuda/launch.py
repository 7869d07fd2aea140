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

# From a value to what CuPy is given.
Converter: TypeAlias = Callable[[Any], Any]

_SCALARS = {"double": "f8", "int": "i4", "unsigned": "u4", "Index": "i8", "bool": "?"}


def _packer(layout: str) -> Callable[..., Array]:
    """From the fields of a C struct to a NumPy array of one item, which CuPy passes by value."""
    pack, dtype = struct.Struct(layout).pack, np.dtype(f"V{struct.calcsize(layout)}")
    return lambda *fields: np.frombuffer(pack(*fields), dtype)


def _address(dtype: np.dtype, device: int) -> Callable[[Any], int]:
    """From an array, which must be of this dtype and on this device, to its address."""

    def convert(value: Any) -> int:
        if value is None:
            return 0
        if not isinstance(value, cupy.ndarray):
            raise TypeError(f"must be a CuPy array, not {type(value).__name__}")
        if value.dtype != dtype:
            raise TypeError(f"must have dtype {dtype}, not {value.dtype}")
        if (memory := value.data).device_id != device:
            raise ValueError(
                f"is on GPU {memory.device_id}, but the current one is {device}; "
                "call psd inside `with array.device:`"
            )
        return memory.ptr

    return convert


def _pointer(dtype: np.dtype, device: int, is_input: bool) -> Converter:
    address = _address(dtype, device)

    def convert(value: Any) -> Any:
        if not address(value):
            return 0
        if value.flags.c_contiguous:
            return value
        if not is_input:
            raise ValueError("is written to, and must be contiguous")
        # Even a vector from `ravel` may come here: CuPy's keeps a stride if it can.
        return cupy.ascontiguousarray(value)

    return convert


def _strided(dtype: np.dtype, device: int) -> Converter:
    address, pack, itemsize = _address(dtype, device), _packer("4q"), dtype.itemsize

    def convert(value: Array) -> Any:
        start = address(value)
        if value.ndim not in (2, 3):
            raise ValueError(f"must be a matrix or a stack, not of shape {value.shape}")
        member, down, across = (0, *value.strides)[-3:]
        return pack(start, member // itemsize, down // itemsize, across // itemsize)

    return convert


def _table(dtype: np.dtype, device: int) -> Converter:
    """Each row is seven contiguous arrays and three integers."""
    address, row = _address(dtype, device), struct.Struct("10q")
    pack = _packer(f"{program.TABLE_ROWS * row.size}s")
    return lambda rows: pack(b"".join([row.pack(*map(address, x[:7]), *x[7:]) for x in rows]))


def _record(kind: Any, layout: str) -> Converter:
    pack = _packer(layout)

    def convert(value: Any) -> Any:
        if not isinstance(value, kind):
            raise TypeError(f"must be a {kind.__name__}, not {type(value).__name__}")
        return pack(*(itertools.chain(*value) if kind is Window else value))

    return convert


def _scalar(dtype: np.dtype) -> Converter:
    def real(value: Any) -> Any:
        # `float` of an array would wait for the device.
        if type(value) is not float and not isinstance(value, numbers.Real):
            raise TypeError(f"must be a number on the host, not {type(value).__name__}")
        return dtype.type(value)

    # Most are sizes, which are the same at each step.
    @functools.lru_cache(typed=True)
    def integer(value: Any) -> Any:
        # NumPy refuses a Python integer that does not fit.
        return dtype.type(operator.index(value))

    return real if dtype.kind == "f" else integer


def _converter(c_type: str, dtype: np.dtype, device: int) -> Converter:
    """For a parameter of this C++ type, in a kernel whose ``T`` is ``dtype``."""
    if c_type == "Strided<T>":
        return _strided(dtype, device)
    if c_type == "Table<T>":
        return _table(dtype, device)
    if c_type == "History<T>":
        return _record(History, dtype.char * len(History._fields))
    if c_type == "Window":
        return _record(Window, "i" * len(Window._fields) * len(Axis._fields))
    base = c_type.removeprefix("const ").removesuffix("*")
    element = dtype if base == "T" else np.dtype(_SCALARS[base])
    if c_type.endswith("*"):
        return _pointer(element, device, is_input=c_type.startswith("const "))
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
    return kernel, threads, [_converter(c_type, dtype, device) for c_type, _ in parameters]


def launch(name: str, dtype: np.dtype, blocks: int, *args: Any, stack: Stack = ()) -> None:
    """Queue a kernel on the current stream, after checking ``args`` against its declaration.

    ``blocks`` is how many the work could use, for each member of the ``stack``. Kernels loop over
    what a smaller grid leaves.
    """
    kernel, threads, converters = _kernel(name, dtype, cupy.cuda.runtime.getDevice())
    if len(args) != len(converters):
        raise TypeError(f"{name} takes {len(converters)} arguments, not {len(args)}")
    values: list[Any] = []
    try:
        # After an error, the list has the values before the one at fault.
        values += map(operator.call, converters, args)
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
