"""The time of the matrix products, or of the memory traffic, that a job cannot avoid.

Products count as dense, so a kernel that skips zeros or padding can go below its floor. So can
a peer that works in place, since a copy must also fetch the memory that it overwrites.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import psd
from psd._kernels import matmul

from .measuring import times

_GEMM_SIDES = {"cpu": 1024, "cuda": 8192}
# A copy has a rate for each level of cache. Below these sizes the call is timed, not the copy.
_LEAST_COPY, _MOST_COPY = {"cpu": 2**19, "cuda": 2**26}, 2**29


class Work(NamedTuple):
    flops: float
    entries: float  # read or written
    dtype: str = "float32"

    def floor(self, device):
        threads, traffic = torch.get_num_threads(), self.entries * np.dtype(self.dtype).itemsize
        size = min(max(4 ** int(math.log(traffic, 4)), _LEAST_COPY[device]), _MOST_COPY)
        return max(
            self.flops / _gemm_rate(self.dtype, device, threads),
            traffic / _copy_rate(size, device, threads),
        )


def _least_seconds(functions, device):
    return min(min(times(function, 0.2, device)) for function in functions)


@functools.cache
def _gemm_rate(dtype, device, threads):
    """Flops a second, by the fastest product. ``threads`` only tells the measurements apart."""
    side = _GEMM_SIDES[device]
    a, b = psd.to_device(list(np.random.default_rng(0).random((2, side, side), dtype)), device)
    left, right = torch.from_dlpack(a), torch.from_dlpack(b)
    products = [lambda: matmul(a, b), lambda: a @ b, lambda: left @ right]
    return 2 * side**3 / _least_seconds(products, device)


@functools.cache
def _copy_rate(traffic, device, threads):
    """Bytes read plus bytes written, in a second."""
    source, target = torch.ones((2, traffic // 8), device=device)
    return traffic / _least_seconds([lambda: target.copy_(source)], device)


def counted_flops(function):
    """Those of the products and convolutions that a PyTorch function runs."""
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def polar_flops(shape):
    """A Gram matrix on the short side, at half price for its symmetry, and the product back."""
    return 3 * math.prod(shape) * min(shape[-2:])


def newton_schulz_flops(shape, steps=5):
    """Between those two, each quintic takes at least two symmetric products on the short side."""
    return polar_flops(shape) + 2 * steps * math.prod(shape[:-2]) * min(shape[-2:]) ** 3


def sketch_flops(shape, passes, rank=30):
    return min(2 * passes * math.prod(shape) * rank, polar_flops(shape))


def rbm_flops(visible, hidden, rows, products):
    return 2 * visible * hidden * rows * products
