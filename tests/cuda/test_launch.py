"""The launch helper refuses what CuPy would pass on, and the stand-in notices broken kernels."""

import ast
import inspect
import re
import struct
from pathlib import Path

import numpy as np
import pytest

from psd import _kernels
from psd._kernels import formulas


@pytest.fixture
def cuda(cupy):
    from psd._kernels import cuda

    return cuda


@pytest.mark.parametrize(
    ("position", "spoil", "error", "message"),
    [
        (0, lambda x: x.get(), TypeError, "matrix: must be a CuPy array"),
        (0, lambda x: x.astype(np.float64), TypeError, "matrix: must have dtype float32"),
        (5, lambda x: x.T, ValueError, "out: is written to, and must be contiguous"),
        (1, lambda x: "1", TypeError, "amplitude: must be a number on the host"),
        (2, lambda x: 2**32, struct.error, "range|requires"),
        (6, lambda x: 6.0, struct.error, "not an integer"),
    ],
)
def test_a_wrong_argument_is_named(cupy, cuda, position, spoil, error, message):
    args = [x := cupy.zeros((2, 3), np.float32), 1.0, 0, 0, 0, x, 6, 3]
    args[position] = spoil(args[position])
    with pytest.raises(error, match=message):
        cuda.launch.launch("add_noise", np.dtype("f"), 1, *args)


def test_the_count_of_arguments_and_the_dtype_are_checked(cupy, cuda):
    with pytest.raises(TypeError, match="takes 8 arguments, not 6"):
        cuda.add_noise(x := cupy.zeros((2, 3)), 1.0, (0,), x)
    with pytest.raises(TypeError, match="float32 or float64, not float16"):
        cuda.add_noise(x.astype(np.float16), 1.0, (0, 0, 0), x)


def test_an_array_on_another_gpu_is_refused(cupy, cuda, emulated):
    x = cupy.zeros(3)
    x.device = cupy.cuda.Device(1)
    with pytest.raises(ValueError, match="is on GPU 1, but the current one is 0"):
        cuda.largest_magnitude(x)


def test_streams_do_not_share_scratch_space(cupy, cuda, emulated, monkeypatch):
    first = cuda.queues.current_queue()
    assert cuda.queues.current_queue() is first
    monkeypatch.setattr(cupy.cuda.get_current_stream(), "ptr", 7)
    assert cuda.queues.current_queue() is not first


def test_each_parameter_has_the_size_that_the_compiler_gives_it(cuda, emulated, dtype):
    for name in cuda.program.signatures():
        kernel = cuda.launch._Kernel(name, np.dtype(dtype), 0)
        # The compiler's are negative for floats.
        sizes = [struct.calcsize(x) * (-1 if x in ("f", "d") else 1) for x in kernel.layouts]
        assert sizes == kernel.function.sizes, name


def test_a_number_beyond_float32_is_infinite(cupy):
    assert _kernels.mix(1.0, x := cupy.ones(2, np.float32), -1e300, x).tolist() == [-np.inf] * 2


def test_every_formula_has_one_twin(cuda):
    names = [name for name, value in vars(formulas).items() if inspect.isfunction(value)]
    names = {name.removesuffix("_parts") for name in names if name.islower()}
    text = Path(cuda.__file__).with_name("formulas.cu").read_text()
    assert sorted(re.findall(r"__device__ [\w<> ]+ (\w+)\(", text)) == sorted(names)


def test_the_gpu_has_every_kernel_that_entry_points_ask_of_any_back_end(cuda):
    asked = {
        node.attr
        for path in Path(formulas.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in ("kernels", "cuda")
    }
    assert "descend" in asked
    # That one is a check of NumPy's arrays.
    assert asked - {"are_plain"} <= vars(cuda).keys()


BROKEN = """
void racy(float* out) {
    __shared__ float tile[64];
    tile[threadIdx.x] = 1;
    out[threadIdx.x] = tile[63 - threadIdx.x];
}
void divergent(float* out) { if (threadIdx.x < 32) __syncthreads(); }
void overrunning(float* out) { out[threadIdx.x + 1] = 0; }
"""


def test_the_stand_in_notices_broken_kernels(cupy, emulated):
    names = "racy", "divergent", "overrunning"
    module = cupy.RawModule(code=BROKEN, options=("--std=c++17",), name_expressions=names)

    def run(name):
        out = cupy.empty(64, np.float32)
        pointer = np.array([out.data.ptr])
        arguments, function = np.array([pointer.ctypes.data]), module.get_function(name).kernel
        cupy.cuda.driver.launchKernel(function, 1, 1, 1, 64, 1, 1, 0, 0, arguments.ctypes.data, 0)
        return out.get()

    with pytest.raises(AssertionError, match="different barriers"):
        run("divergent")
    with pytest.raises(AssertionError, match="outside"):
        run("overrunning")
    assert np.isnan(run("racy")).any()
