"""The one way to start a kernel."""

import functools
import threading
from typing import Any

import cupy
import numpy as np

from ..._backend import Array
from ..compiling import compiling
from . import program
from .arguments import Converter, converter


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
    return kernel, threads, [converter(c_type, dtype) for c_type, _ in parameters]


def launch(name: str, dtype: np.dtype, blocks: int, *args: Any) -> None:
    """Queue a kernel on the current stream, after checking ``args`` against its declaration.

    ``blocks`` is how many the work could use. Kernels loop over what a smaller grid leaves.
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
    kernel((min(blocks, program.MAX_BLOCKS),), (threads,), tuple(values))


def blocks_for(count: int, per_block: int = program.THREADS) -> int:
    """How many blocks cover ``count`` items."""
    return -(-count // per_block)


def blocks_for_warps(count: int) -> int:
    """How many blocks cover ``count`` items, when a warp takes each."""
    return blocks_for(32 * count)


def blocks_for_packs(array: Array) -> int:
    """How many blocks cover an array, when each thread takes 16 bytes."""
    return blocks_for(array.nbytes, 16 * program.THREADS)


class _Tallies(threading.local):
    """The scratch space of reductions. Launches that could overlap must not share one."""

    def __init__(self) -> None:
        self.by_stream: dict[tuple[int, int], Array] = {}

    def current(self) -> Array:
        stream = cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream().ptr
        if stream not in self.by_stream:
            self.by_stream[stream] = cupy.zeros(1 + program.MAX_BLOCKS, np.float64)
        return self.by_stream[stream]


_tallies = _Tallies()


def launch_reduction(name: str, dtype: np.dtype, blocks: int, *args: Any) -> Array:
    """`launch` a kernel that ends in ``over_grid``, and return its result, left on the device."""
    result = cupy.empty((), dtype)
    launch(name, dtype, blocks, *args, _tallies.current(), result)
    return result
