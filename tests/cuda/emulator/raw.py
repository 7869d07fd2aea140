"""`cupy.RawModule`, by the host's C++ compiler, the driver's launch, and cuBLAS's product."""

import ctypes
import os
import re
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from .arrays import counts, guards_are_intact

COMPILER = shutil.which(os.environ.get("CXX", "c++"))
# The fortified longjmp refuses to change stacks.
_FLAGS = ["-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-w"]
_SHARED = re.compile(r"__shared__ (\w+) (\w+)([^;]*);")
_one_at_a_time = threading.Lock()


def _symbol(name):
    return re.sub(r"\W", "_", name)


def _by_columns(address, dtype, leading, rows=1, columns=1):
    assert leading >= rows
    size = leading * columns * np.dtype(dtype).itemsize
    entries = np.frombuffer((ctypes.c_char * size).from_address(address), dtype)
    return entries.reshape(columns, leading).T[:rows]


def gemm(handle, flips_a, flips_b, m, n, k, *args):
    counts["launches"] += 1
    alpha, a, b, beta, c, dtype = args[0], args[1:4], args[4:7], args[7], args[8:11], args[11]
    assert [_by_columns(factor, dtype, 1).item() for factor in (alpha, beta)] == [1, 0]
    a = _by_columns(*a, k, m).T if flips_a else _by_columns(*a, m, k)
    b = _by_columns(*b, n, k).T if flips_b else _by_columns(*b, k, n)
    with np.errstate(all="ignore"):
        _by_columns(*c, m, n)[...] = a @ b


class RawModule:
    # The order of blocks, warps and lanes. A correct kernel gives the same bits either way.
    backwards = False

    def __init__(self, *, code, options, name_expressions):
        exports = (f"EXPORT({_symbol(name)}, {name});" for name in name_expressions)
        shim = Path(__file__).with_name("shim.h").read_text()
        source = "\n".join([shim, _SHARED.sub(r"SHARED(\1, \2, \3);", code), *exports])
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "kernels.so")
            command = [COMPILER, *options, *_FLAGS, "-x", "c++", "-", "-o", path]
            subprocess.run(command, input=source, text=True, check=True)
            self._library = ctypes.CDLL(path)
        self._library.run.restype = ctypes.c_bool

    def get_function(self, name):
        body = ctypes.c_void_p.in_dll(self._library, f"{_symbol(name)}_call")
        layout = ctypes.POINTER(ctypes.c_int).in_dll(self._library, f"{_symbol(name)}_layout")
        function = SimpleNamespace(
            name=name, module=self, body=body, sizes=layout[1 : 1 + layout[0]]
        )
        function.ptr = function
        return SimpleNamespace(kernel=function)


def launch_kernel(function, blocks, members, _, threads, *rest):
    counts["launches"] += 1
    module, sizes = function.module, function.sizes
    addresses = (ctypes.c_void_p * len(sizes)).from_address(rest[-2])
    with _one_at_a_time:
        converged = module._library.run(
            function.body, addresses, blocks, members, threads, module.backwards
        )
    assert converged, f"the threads of {function.name} wait at different barriers"
    for address, size in zip(addresses, sizes, strict=True):
        words = (ctypes.c_size_t * (abs(size) // 8)).from_address(address)
        assert all(map(guards_are_intact, set(words))), f"{function.name} wrote outside an array"
