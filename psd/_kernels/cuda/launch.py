"""The one way to start a kernel, which turns Python values into the bytes of its parameters.

CuPy checks none of this: it would pass a Python float as a double, and ignore strides.
"""

import functools
import math
import numbers
import operator
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import cupy
import numpy as np

from ..._backend import Array
from ..dispatch import compiling
from ..formulas import History
from ..steps import Stack
from ..windows import Axis, Window
from . import program
from .queues import current_queue
from .recording import active

# From a value to what CuPy is given.
Converter: TypeAlias = Callable[[Any], Any]

_SCALARS = {"double": "f8", "int": "i4", "unsigned": "u4", "Index": "i8", "bool": "?"}
# The factors of a product and of what its memory held, which cuBLAS reads from the host.
_ONE_AND_ZERO = {char: np.array([1, 0], char) for char in program.C_TYPES}


def _packer(layout: str) -> Callable[..., Array]:
    """From the fields of a C struct to a NumPy array of one item, which CuPy passes by value."""
    pack, dtype = struct.Struct(layout).pack, np.dtype(f"V{struct.calcsize(layout)}")
    return lambda *fields: np.frombuffer(pack(*fields), dtype)


@functools.cache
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
        if not address(value) or value.flags.c_contiguous:
            return 0 if value is None else value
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


def _scalar(dtype: np.dtype) -> Converter:
    def real(value: Any) -> Any:
        # `float` of an array would wait for the device.
        if type(value) is not float and not isinstance(value, numbers.Real):
            raise TypeError(f"must be a number on the host, not {type(value).__name__}")
        return dtype.type(value)

    # NumPy refuses a Python integer that does not fit.
    return real if dtype.kind == "f" else lambda value: dtype.type(operator.index(value))


def _converter(c_type: str, dtype: np.dtype, device: int) -> Converter:
    """For a parameter of this C++ type, in a kernel whose ``T`` is ``dtype``."""
    if c_type == "Strided<T>":
        return _strided(dtype, device)
    if c_type == "Table<T>":
        return _table(dtype, device)
    if c_type == "History<T>":
        pack = _packer(dtype.char * len(History._fields))
        return lambda history: pack(*history)
    if c_type == "Window":
        pack = _packer("i" * len(Window._fields) * len(Axis._fields))
        return lambda window: pack(*window.rows, *window.columns)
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


def empty(shape: Any, dtype: Any) -> Array:
    """Room for a result."""
    return (active.recording.allocate if active.recording else cupy.empty)(shape, dtype)


def _converted(converters: Iterable[Converter], args: Iterable[Any]) -> Iterator[Any]:
    return map(active.recording.call if active.recording else operator.call, converters, args)


def _issue(function: Callable[..., None], *args: Any) -> None:
    (active.recording.perform if active.recording else operator.call)(function, *args)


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
        values += _converted(converters, args)
    except (TypeError, ValueError, OverflowError) as error:
        parameter = program.signatures()[name].parameters[len(values)][1]
        raise type(error)(f"{name}'s {parameter}: {error}") from None
    _issue(kernel, (min(blocks, program.MAX_BLOCKS), *stack), (threads,), tuple(values))


def blocks_for(count: int, per_block: int = program.THREADS) -> int:
    """How many blocks cover ``count`` items."""
    return -(-count // per_block)


def blocks_for_warps(count: int) -> int:
    """How many blocks cover ``count`` items, when a warp takes each."""
    return blocks_for(32 * count)


def blocks_for_packs(array: Array, stack: Stack = ()) -> int:
    """How many blocks cover an array, or one member of a stack, when each thread takes 16 bytes."""
    return blocks_for(array.nbytes // math.prod(stack), 16 * program.THREADS)


def by_rows(name: str, shape: tuple[int, int], like: Array, *args: Any) -> Array:
    """`launch` a kernel with a warp for each row of its result. That and its shape come last."""
    out = empty(shape, like.dtype)
    launch(name, like.dtype, blocks_for_warps(shape[0]), like, *args, out, *shape)
    return out


def launch_reduction(
    name: str, dtype: np.dtype, blocks: int, *args: Any, stack: Stack = (), results: Stack = ()
) -> Array:
    """`launch` a kernel that ends in ``over_grid``, and return its result, left on the device."""
    result = empty(stack + results, dtype)
    launch(name, dtype, blocks, *args, current_queue().partials, result, stack=stack)
    return result


@functools.cache
def _gemm_settings(dtype: np.dtype) -> tuple[int, int, int, int]:
    """The addresses of 1 and 0, and cuBLAS's names for the dtype and for its arithmetic."""
    cublas, one = cupy.cuda.cublas, _ONE_AND_ZERO[dtype.char].ctypes.data
    if dtype == np.float64:
        return one, one + 8, cupy.cuda.runtime.CUDA_R_64F, cublas.CUBLAS_COMPUTE_64F
    allows_tf32 = int(os.environ.get("CUPY_TF32", "0")) > 0
    arithmetic = cublas.CUBLAS_COMPUTE_32F_FAST_TF32 if allows_tf32 else cublas.CUBLAS_COMPUTE_32F
    return one, one + 4, cupy.cuda.runtime.CUDA_R_32F, arithmetic


def matmul(left: Array, right: Array) -> Array:
    """``left @ right``, straight from cuBLAS: CuPy's way there takes as long as a small product."""
    if left.ndim > 2:
        # CuPy would copy a transposed stack, so the thin factor is transposed.
        return left @ right if left.flags.c_contiguous else (right.mT @ left.mT).mT
    (rows, inner), columns, dtype = left.shape, right.shape[-1], left.dtype
    if right.shape != (inner, columns) or right.dtype != dtype or not columns:
        return left @ right
    # To cuBLAS a matrix is stored by columns, so it is asked for `right.T @ left.T`.
    factors = [
        x if x.flags.c_contiguous or x.flags.f_contiguous else x.copy() for x in (right, left)
    ]
    flips = [int(not x.flags.c_contiguous) for x in factors]
    ld_a, ld_b = (x.shape[1 - flip] for x, flip in zip(factors, flips, strict=True))
    out, address = empty((rows, columns), dtype), _address(dtype, cupy.cuda.runtime.getDevice())
    a, b, c = _converted([address] * 3, [*factors, out])
    one, zero, kind, arithmetic = _gemm_settings(dtype)
    cublas, handle = cupy.cuda.cublas, cupy.cuda.get_cublas_handle()
    operands = one, a, kind, ld_a, b, kind, ld_b, zero, c, kind, columns
    algorithm = cublas.CUBLAS_GEMM_DEFAULT
    _issue(cublas.gemmEx, handle, *flips, columns, rows, inner, *operands, arithmetic, algorithm)
    return out


def column_sums(matrix: Array) -> Array:
    """The sum of the rows."""
    return matmul(current_queue().ones(len(matrix), matrix.dtype), matrix)[0]
