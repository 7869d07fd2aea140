import math

import scipy.linalg
import torch

import psd

from . import peers
from .floors import Work, polar_flops, sketch_flops
from .racing import Race, matrix

SHAPES = [(100, 784), (500, 784), (1024, 1024), (3072, 768), (4096, 256)]


class Sharp(Race):
    """Against the faster SVD alone, without the product that would make it a sharp."""

    params = (["gaussian", "power law"], SHAPES)
    param_names = ("spectrum", "shape")
    against, headline = "the faster SVD", "sharp"

    def work(self, spectrum, shape):
        return Work(polar_flops(shape), 2 * math.prod(shape))

    def contestants(self, spectrum, shape):
        x = matrix(shape, spectrum, device=self.device)
        tensor = torch.from_dlpack(x)
        return (
            lambda: psd.sharp(x),
            lambda: torch.linalg.svd(tensor, full_matrices=False),
            lambda: scipy.linalg.svd(x, full_matrices=False, check_finite=False),
        )


class MiddlingSharp(Sharp):
    """Sizes at which the SVD still works inside the caches."""

    params = (["power law"], [(120, 120), (120, 400), (300, 450), (700, 333), (900, 900)])


class ApproxSharp(Race):
    params = Sharp.params
    param_names = Sharp.param_names
    headline = "approx_sharp"

    def work(self, spectrum, shape):
        return Work(sketch_flops(shape, passes=5), 2 * math.prod(shape))

    def contestants(self, spectrum, shape):
        x = matrix(shape, spectrum, device=self.device)
        tensor = torch.from_dlpack(x)
        return lambda: psd.approx_sharp(x, rank=30), lambda: peers.approx_sharp(tensor, rank=30)
