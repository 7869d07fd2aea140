"""NVIDIA's compiler accepts every kernel. This needs no GPU."""

import ctypes
import ctypes.util
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def nvrtc():
    wheels = [path for root in sys.path for path in Path(root).glob("nvidia/*/lib/libnvrtc.so.*")]
    if not wheels:
        if name := ctypes.util.find_library("nvrtc"):
            return ctypes.CDLL(name)
        pytest.skip("needs NVRTC: pip install nvidia-cuda-nvrtc")
    for builtins in wheels[0].parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(builtins)
    return ctypes.CDLL(wheels[0])


def compile_to_machine_code(nvrtc, source, names, options):
    """The status and the log."""
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"psd.cu", 0, None, None)
    for name in names:
        nvrtc.nvrtcAddNameExpression(program, name.encode())
    encoded = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    status = nvrtc.nvrtcCompileProgram(program, len(options), encoded)
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return status, log.value.decode()


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_every_kernel_compiles_and_keeps_its_arrays_in_registers(cupy, nvrtc, architecture):
    from psd._kernels.cuda import program

    # CuPy always adds -ftz.
    options = [*program.OPTIONS, f"-arch={architecture}", "-ftz=true", "--ptxas-options=-v"]
    source = program.source()

    def build(dtype_char):
        names = program.instances(dtype_char).values()
        return compile_to_machine_code(nvrtc, source, names, options)

    with ThreadPoolExecutor() as pool:
        for status, log in pool.map(build, program.C_TYPES):
            assert status == 0, log
            assert "warning" not in log, log
            assert log.count("Compiling entry function") == source.count("__global__")
            assert max(map(int, re.findall(r"(\d+) bytes stack frame", log))) <= 32, log
