"""What two optional parts of the package gain: psd against itself with the part switched off."""

from unittest import mock

import numpy as np

import psd
from psd._kernels import allocation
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
