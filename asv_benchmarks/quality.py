"""What the defaults reach on a fixed budget. Higher is better throughout."""

import psd
from psd.models import CNN, MLP, RBM

from . import estimators, networks
from .measuring import DEVICES, require
from .racing import matrix

# The data set, the model and the steps. The RBMs are small enough for an exact likelihood.
PROBLEMS = {
    "digits, MLP": ("digits", MLP([64, 100, 10]), 300),
    "digits, CNN": ("digits", CNN((8, 8, 1), [16, 32], [10], kernel_size=3), 200),
    "MNIST, MLP": ("mnist", MLP(networks.MLP), 600),
    "CIFAR-10, CNN": ("cifar10", CNN(*networks.CNNS["cifar10"]), 500),
    "digits, RBM": ("digits", RBM(64, 16), 400),
    "MNIST, RBM": ("mnist", RBM(784, 16), 1000),
}


class _Trained:
    param_names = ("problem", "device")

    def setup(self, problem, device):
        require(device)
        name, self.model, self.steps = PROBLEMS[problem]
        data = psd.datasets.load_digits() if name == "digits" else networks.dataset(name)
        self.data = psd.to_device(data, device)

    def trained(self, *arrays):
        return psd.fit(self.model, *arrays, steps=self.steps, progress=False).params


class NetworkQuality(_Trained):
    params = ([name for name in PROBLEMS if "RBM" not in name], DEVICES)

    def track_test_accuracy(self, problem, device):
        scores = self.model.evaluate(self.trained(*self.data[:2]), *self.data[2:])
        return 100 * scores["accuracy"]

    track_test_accuracy.unit = "%"


class RbmQuality(_Trained):
    params = ([name for name in PROBLEMS if "RBM" in name], DEVICES)

    def track_test_log_likelihood(self, problem, device):
        held_out = psd.datasets.binarize(self.data.x_test)
        return self.model.log_likelihood(self.trained(self.data.x_train), held_out).value

    track_test_log_likelihood.unit = "nats"


class DirectionQuality:
    """The slope along an approximate direction of spectral norm 1, over the steepest slope."""

    params = (["approx_sharp", "newton_schulz"], ["gaussian", "power law"], DEVICES)
    param_names = ("function", "spectrum", "device")

    def setup(self, function, spectrum, device):
        require(device)
        self.gradient = matrix((500, 784), spectrum, device=device)

    def track_slope(self, function, spectrum, device):
        direction = getattr(psd, function)(self.gradient)
        slope = float((direction * self.gradient).sum()) / psd.theory.norm(direction)
        return 100 * slope / psd.theory.dual_norm(self.gradient)

    track_slope.unit = "%"


class TableScores:
    params, param_names = (list(estimators.TABLES),), ("table",)

    def setup(self, name):
        self.score = estimators.table_scores(*estimators.table(name))[0][0]

    def track_score(self, name):
        return self.score

    track_score.unit = "accuracy or R²"
