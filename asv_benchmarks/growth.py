"""Time and memory at ten times the rows, the parameters or the steps. The work grows tenfold."""

import functools
import math

import numpy as np

import psd
from psd.models import CNN, MLP, RBM

from .measuring import DEVICES, peak_bytes, require
from .racing import race

_ROWS, _BATCH = 3000, 100


def _cnn(factor):
    first, second, dense = (round(width * math.sqrt(factor)) for width in (16, 32, 64))
    return CNN((14, 14, 4), [first, second], [dense, 10], kernel_size=3)


# From a multiple of the usual number of parameters to a model of 784 inputs.
MODELS = {
    "MLP": lambda factor: MLP([784, 300 * factor, 10]),
    "RBM": lambda factor: RBM(784, 200 * factor),
    "CNN": _cnn,
}


def _training(name, device, rows=1, parameters=1, steps=1):
    """A default ``fit``. More rows make a longer epoch, and more steps make more epochs."""
    model, generator = MODELS[name](parameters), np.random.default_rng(0)
    x = (generator.random((rows * _ROWS, 784), np.float32) < 0.13).astype(np.float32)
    data = [x]
    if name != "RBM":
        data = [x.reshape(-1, *model.input_shape), generator.integers(10, size=len(x))]
    options = {"epochs": steps, "batch_size": _BATCH, "progress": False}
    return functools.partial(psd.fit, model, *psd.to_device(data, device), **options)


class Growth:
    """Memory is what ``fit`` holds beside the data."""

    params = (list(MODELS), ["rows", "parameters", "steps"], DEVICES)
    param_names = ("model", "ten times the", "device")

    def setup(self, model, grown, device):
        require(device)
        self.usual, self.tenfold = _training(model, device), _training(model, device, **{grown: 10})
        self.usual()
        self.tenfold(epochs=None, steps=3)

    def track_time(self, model, grown, device):
        return race(self.usual, self.tenfold, rounds=3, warm_up=False, device=device).ratio

    def track_memory(self, model, grown, device):
        return peak_bytes(self.tenfold, device) / peak_bytes(self.usual, device)

    track_time.unit = track_memory.unit = "times"

    def peakmem_process(self, model, grown, device):
        self.tenfold()
