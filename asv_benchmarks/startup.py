"""How long a new process waits, with and without compiled kernels on disk."""

import os
import statistics
import tempfile
import time

from .measuring import run_python

# Like MNIST's and CIFAR-10's, since the share of zeros chooses among kernels.
_PIXELS = "(r.random((2000, 784), 'float32') < 0.13).astype('float32')"
_IMAGES, _LABELS = "r.random((500, 32, 32, 3), 'float32')", "r.integers(10, size={})"
MODELS = {
    "MLP": f"MLP([784, 300, 10]), {_PIXELS}, {_LABELS.format(2000)}",
    "RBM": f"RBM(784, 500), {_PIXELS}",
    "CNN": f"CNN((32, 32, 3), [32, 32, 64], [64, 10]), {_IMAGES}, {_LABELS.format(500)}",
}
_SCRIPT = """
import time, numpy, psd
r = numpy.random.default_rng(0)
psd.fit(psd.models.{}, steps=1)
print(time.time())
"""


class FirstStep:
    """From the start of Python to the end of the first step of a default ``fit``."""

    params, param_names = (list(MODELS),), ("model",)

    def setup(self, model):
        self.cache = tempfile.TemporaryDirectory()
        self.cold = self.seconds(model)

    def teardown(self, model):
        self.cache.cleanup()

    def seconds(self, model):
        environment, start = os.environ | {"NUMBA_CACHE_DIR": self.cache.name}, time.time()
        return float(run_python("-c", _SCRIPT.format(MODELS[model]), env=environment)) - start

    def track_empty_cache(self, model):
        return self.cold

    def track_warm_cache(self, model):
        return statistics.median(self.seconds(model) for _ in range(3))

    track_empty_cache.unit = track_warm_cache.unit = "seconds"


def timeraw_import():
    return "import psd"
