"""What optional parts of the package gain: psd against itself with the part switched off."""

import functools
from unittest import mock

import numpy as np

import psd
from psd._kernels import allocation, classes
from psd.linalg import _polar

from .racing import Race, matrix


class InverseRoot(Race):
    params = ([(120, 120), (500, 784), (900, 900), (3072, 768)],)
    param_names = ("shape",)
    against, turns = "eigenvectors", 3

    def contestants(self, shape):
        x = matrix(shape, "power law")

        def without():
            with mock.patch.object(_polar, "_by_inverse_root", return_value=None):
                return psd.sharp(x)

        return lambda: psd.sharp(x), without


class ReusedMemory(Race):
    """Four steps on one 4096 x 4096 parameter."""

    params = (["adam", "adamspectral"],)
    param_names = ("optimizer",)
    against, turns = "fresh memory", 3

    def contestants(self, name):
        gradient, optimizer = matrix((4096, 4096)), getattr(psd.optim, name)()
        start = optimizer.step(gradient, gradient, optimizer.init(gradient))

        def steps():
            param, state = start
            for _ in range(4):
                param, state = optimizer.step(param, gradient, state)

        def without():
            with mock.patch.object(allocation._recycler, "lease", lambda n: np.empty(n, np.uint8)):
                steps()

        return steps, without


class PottsKernels(Race):
    """On 250 chains and 50 hidden units, for these sites and classes."""

    params = (["draw_classes", "gather_sums"], [(100, 4), (31, 21), (300, 21)])
    param_names = ("kernel", "shape")
    against, turns = "the portable definition", 3

    def contestants(self, name, shape):
        sites, q = shape
        field = matrix((250, sites * q))
        draw = field, field[0], q, 1.0, 0
        factor = matrix((sites * q, 50))
        arguments = draw if name == "draw_classes" else (classes.draw_classes(*draw), q, factor)
        kernel = functools.partial(getattr(classes, name), *arguments)
        return kernel, mock.patch.object(classes, "MOST_CLASSES", 0)(lambda: kernel())
