"""Clocks and scales that every benchmark shares."""

import contextlib
import importlib.util
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc

import torch
from threadpoolctl import threadpool_limits

# Idle threads of OpenBLAS and OpenMP spin for a while, and would slow the next contestant.
_SETTLE_SECONDS, _SETTLE_LOOKS = 0.015, 10
# psd keeps large freed blocks for a while, and reusing one would hide it from the count.
_RECYCLING_SECONDS = 3.1

DEVICES = ["cpu", "cuda"]


def require(device):
    """To asv, NotImplementedError in a ``setup`` means "skip"."""
    if device == "cuda" and not (torch.cuda.is_available() and importlib.util.find_spec("cupy")):
        raise NotImplementedError("needs a GPU, CuPy and a PyTorch for CUDA")


def synchronize(device):
    if device == "cuda":
        # This waits for the whole device, and so for CuPy's work too.
        torch.cuda.synchronize()


def seconds(function, device="cpu"):
    start = time.perf_counter()
    function()
    synchronize(device)
    return time.perf_counter() - start


def _settle():
    """Sleep until no thread of this process is busy."""
    for _ in range(_SETTLE_LOOKS):
        used = time.process_time()
        time.sleep(_SETTLE_SECONDS)
        if time.process_time() - used < _SETTLE_SECONDS / 20:
            return


def times(function, budget, device="cpu"):
    """The seconds of as many calls as fill the budget, once the machine is quiet."""
    synchronize(device)
    _settle()
    found, end = [], time.perf_counter() + budget
    while not found or time.perf_counter() < end:
        found.append(seconds(function, device))
    return found


def typical_seconds(function, budget, device="cpu"):
    return statistics.median(times(function, budget, device))


def peak_bytes(function, device="cpu"):
    """The most that a call holds at once in arrays and Python objects, with its result."""
    if device == "cuda":
        return _pool_growth(function)
    time.sleep(_RECYCLING_SECONDS)
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def _pool_growth(function):
    import cupy

    # The pool keeps what is freed, so its size is a high-water mark.
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    before = pool.total_bytes()
    function()
    return pool.total_bytes() - before


def run_python(*arguments, **options):
    """In an empty folder, so that it imports the installed psd and leaves no file."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


@contextlib.contextmanager
def limited_threads(count):
    """For BLAS, and so for psd, and for PyTorch."""
    before = torch.get_num_threads()
    with threadpool_limits(count):
        torch.set_num_threads(count)
        yield
    torch.set_num_threads(before)
