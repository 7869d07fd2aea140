"""The one way to start a kernel, and the one way to cuBLAS. Both are given bare addresses.

CuPy's own ways check less, take several times as long, and could not be prepared for a replay.
"""

import functools
import math
import numbers
import os
import struct
from collections.abc import Callable, Iterable
from typing import Any

import cupy
import numpy as np

from ..._backend import Array, on_host
from ..dispatch import called_afresh, compiling
from ..formulas import History
from ..steps import Stack
from ..windows import Axis, Window
from . import program
from .queues import current_queue
from .recording import active

# The codes of both `struct` and NumPy.
_CODES = {"float": "f", "double": "d", "int": "i", "unsigned": "I", "Index": "q", "bool": "?"}
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
# The factors of a product and of what its memory held, which cuBLAS reads from the host.
_ONE_AND_ZERO = {char: np.array([1, 0], char) for char in program.C_TYPES}


def empty(shape: Any, dtype: Any) -> Array:
    """Room for a result."""
    return (active.recording.allocate if active.recording else cupy.ndarray)(shape, dtype)


def _issue(function: Callable[..., None], *args: Any) -> None:
    return active.recording.perform(function, *args) if active.recording else function(*args)


def _address(array: Array | None, dtype: np.dtype, device: int) -> int:
    if array is None:
        return 0
    if active.recording:
        active.recording.variable(array)
    if type(array) is not cupy.ndarray and on_host(array):
        raise TypeError(f"must be a CuPy array, not {type(array).__name__}")
    if array.dtype != dtype:
        raise TypeError(f"must have dtype {dtype}, not {array.dtype}")
    if (memory := array.data).device_id != device:
        raise ValueError(
            f"is on GPU {memory.device_id}, but the current one is {device}; "
            "call psd inside `with array.device:`"
        )
    return memory.ptr


def _real(value: Any) -> float:
    # `float` of an array would wait for the device.
    if type(value) is not float and not isinstance(value, numbers.Real):
        raise TypeError(f"must be a number on the host, not {type(value).__name__}")
    return float(value)


def _single(value: Any) -> float:
    """`struct` may refuse what float32 rounds to infinity."""
    return value * math.inf if abs(value := _real(value)) > _LARGEST_FLOAT else value


def _packed(*fields: int) -> bytes:
    return struct.pack(f"{len(fields)}q", *fields)


def _parameter(c_type: str, dtype: np.dtype, device: int) -> tuple[str, Callable[[Any], Iterable]]:
    """The layout of a parameter, and the function that gives a value's fields in that layout."""
    base = c_type.removeprefix("const ").removesuffix("*")
    code = _CODES.get(base, dtype.char)
    element = np.dtype(code)

    def pointer(array: Array | None) -> tuple[int]:
        address = _address(array, element, device)
        if array is not None and not array.flags.c_contiguous:
            raise ValueError("is written to, and must be contiguous")
        return (address,)

    def strided(array: Array) -> list[int]:
        address = _address(array, dtype, device)
        if array.ndim not in (2, 3):
            raise ValueError(f"must be a matrix or a stack, not of shape {array.shape}")
        return [address, *(stride // dtype.itemsize for stride in (0, *array.strides)[-3:])]

    def table(rows: list[Any], pointers: int) -> tuple[bytes]:
        """Each row is some contiguous arrays, and then integers."""
        fields: list[int] = []
        for row in rows:
            fields += *[_address(x, dtype, device) for x in row[:pointers]], *row[pointers:]
        recording = active.recording
        return (recording.call(_packed, *fields) if recording else _packed(*fields),)

    if c_type.endswith("*"):
        return "P", pointer
    if c_type == "Strided<T>":
        return "P3q", strided
    if c_type == "Table<T>":
        return f"0q{program.TABLE_ROWS * 10 * 8}s", lambda rows: table(rows, 7)
    if c_type == "Parts<T>":
        return f"0q{(program.PARTS + 1) * 2 * 8}s", lambda rows: table(rows, 1)
    if c_type == "History<T>":
        return code * len(History._fields), tuple
    if c_type == "Window":
        return "i" * len(Window._fields) * len(Axis._fields), lambda x: (*x.rows, *x.columns)
    if code in "fd":
        return code, lambda x: (called_afresh(_single if code == "f" else _real, x),)
    return code, lambda x: (x,)


@functools.cache
def _module(dtype: np.dtype) -> Any:
    names = tuple(program.instances(dtype.char).values())
    return cupy.RawModule(code=program.source(), options=program.OPTIONS, name_expressions=names)


class _Kernel:
    """A kernel on the current device, with room for its arguments, which a launch copies."""

    def __init__(self, name: str, dtype: np.dtype, device: int) -> None:
        if dtype.char not in program.C_TYPES:
            raise TypeError(f"{name} takes float32 or float64, not {dtype}")
        with compiling():
            self.function = _module(dtype).get_function(program.instances(dtype.char)[name]).kernel
        self.threads, parameters = program.signatures()[name]
        c_types, self.names = zip(*parameters, strict=True)
        self.inputs = [i for i, x in enumerate(c_types) if x.startswith("const ")]
        self.layouts, self.converters = zip(
            *(_parameter(x, dtype, device) for x in c_types), strict=True
        )
        layout = struct.Struct("".join(self.layouts))
        self.pack, self.arguments = layout.pack_into, bytearray(layout.size)
        starts = [
            struct.calcsize("".join(self.layouts[: i + 1])) - struct.calcsize(own)
            for i, own in enumerate(self.layouts)
        ]
        self.addresses = np.add(starts, np.frombuffer(self.arguments, np.uint8).ctypes.data)
        self.start = self.addresses.ctypes.data


def launch(name: str, dtype: np.dtype, blocks: int, *args: Any, stack: Stack = ()) -> None:
    """Queue a kernel on the current stream, after checking ``args`` against its declaration.

    ``blocks`` is how many the work could use, for each member of the ``stack``. Kernels loop over
    what a smaller grid leaves.
    """
    queue, values, fields = current_queue(), list(args), []
    if (kernel := queue.kernels.get((name, dtype))) is None:
        kernel = queue.kernels[name, dtype] = _Kernel(name, dtype, queue.device)
    if len(args) != len(kernel.names):
        raise TypeError(f"{name} takes {len(kernel.names)} arguments, not {len(args)}")
    for i in kernel.inputs:
        # Even a vector from `ravel` may need this: CuPy's keeps a stride if it can.
        if args[i] is not None and not args[i].flags.c_contiguous:
            values[i] = args[i].copy()
    for parameter, convert, value in zip(kernel.names, kernel.converters, values, strict=True):
        try:
            fields += convert(value)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}'s {parameter}: {error}") from None
    shape = max(min(blocks, program.MAX_BLOCKS), 1), math.prod(stack), 1, kernel.threads, 1, 1
    _issue(kernel.pack, kernel.arguments, 0, *fields)
    _issue(
        cupy.cuda.driver.launchKernel, kernel.function.ptr, *shape, 0, queue.stream, kernel.start, 0
    )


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
    out, device = empty((rows, columns), dtype), cupy.cuda.runtime.getDevice()
    a, b, c = (_address(x, dtype, device) for x in (*factors, out))
    one, zero, kind, arithmetic = _gemm_settings(dtype)
    cublas, handle = cupy.cuda.cublas, cupy.cuda.get_cublas_handle()
    operands = one, a, kind, ld_a, b, kind, ld_b, zero, c, kind, columns
    algorithm = cublas.CUBLAS_GEMM_DEFAULT
    _issue(cublas.gemmEx, handle, *flips, columns, rows, inner, *operands, arithmetic, algorithm)
    return out


def column_sums(matrix: Array) -> Array:
    """The sum of the rows."""
    return matmul(current_queue().ones(len(matrix), matrix.dtype), matrix)[0]
