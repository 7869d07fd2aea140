"""``python -m asv_benchmarks.defaults``: fit's defaults, on problems not used to tune them."""

import math
import statistics

import numpy as np

import psd
from psd.models import CNN, MLP

from .racing import load

STEP_SIZES = (0.001, 0.003, 0.01, 0.03, 0.1)
BATCH, EPOCHS = 50, 4


def _silhouettes(net):
    return lambda: (net, load("silhouettes"))


def _cifar10():
    x, y, x_test, y_test = load("cifar10")
    return MLP([3072, 48, 10]), (x[:5000], y[:5000], x_test, y_test)


def _lower_halves():
    """Predict the lower half of a digit, in grey levels up to 255, from the upper half."""
    x, _, x_test, _ = load("mnist")
    halves = [np.split(images.reshape(-1, 784), 2, axis=1) for images in (x[:5000], x_test)]
    data = [array for upper, lower in halves for array in (upper, 255 * lower)]
    return MLP([392, 128, 392], loss="squared_error"), data


PROBLEMS = {
    "Silhouettes, MLP 784-700-101": _silhouettes(MLP([784, 700, 101])),
    "Silhouettes, CNN 12-24": _silhouettes(CNN((28, 28, 1), [12, 24], [101], kernel_size=3)),
    "CIFAR-10, MLP 3072-48-10": _cifar10,
    "MNIST regression, MLP 392-128-392": _lower_halves,
}


def _score(net, data, step_size):
    """Test accuracy or explained variance, in percent: the median of three seeds."""
    x, y, x_test, y_test = data
    schedule = psd.optim.LinearDecay(step_size or 0, EPOCHS * math.ceil(len(x) / BATCH), hold=0.3)
    optimizer = psd.optim.adamspectral(schedule) if step_size else None
    options = {"optimizer": optimizer, "epochs": EPOCHS, "batch_size": BATCH, "progress": False}
    scores = []
    for seed in range(3):
        found = net.evaluate(psd.fit(net, x, y, rng=seed, **options).params, x_test, y_test)
        scores.append(found.get("accuracy", 1 - 2 * found["loss"] / y_test.var(axis=0).sum()))
    return 100 * float(statistics.median(scores))


def scores(problem):
    """The default's score, and those of the five step sizes."""
    net, data = PROBLEMS[problem]()
    return [_score(net, data, step_size) for step_size in (None, *STEP_SIZES)]


def track_shortfall(problem):
    default, *swept = scores(problem)
    return max(swept) - default


def setup(problem):
    PROBLEMS[problem]()


track_shortfall.params = list(PROBLEMS)
track_shortfall.param_names = ["problem"]
track_shortfall.unit = "points"

if __name__ == "__main__":
    print("| problem | default |", " | ".join(map(str, STEP_SIZES)), "|")
    for name in PROBLEMS:
        print(f"| {name} |", " | ".join(f"{score:.1f}" for score in scores(name)), "|", flush=True)
