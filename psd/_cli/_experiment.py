"""From flags to all that a comparison needs: data, model, budget, optimizers and score."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .. import datasets, models
from ._contenders import MODERN, PAPER, Contender, contender
from ._scoring import Score, choose_score

# The name in titles, and the loader.
DATA_SETS: dict[str, tuple[str, Callable[..., datasets.Dataset]]] = {
    "digits": ("the 8x8 digits", lambda folder: datasets.load_digits()),
    "mnist": ("MNIST", datasets.load_mnist),
    "fashion-mnist": ("Fashion-MNIST", datasets.load_fashion_mnist),
    "cifar10": ("CIFAR-10", datasets.load_cifar10),
    "silhouettes": ("Caltech-101 Silhouettes", datasets.load_silhouettes),
}
MODELS = ("rbm", "mlp", "cnn")


class _Defaults(NamedTuple):
    hidden: int
    batch_size: int
    steps: int
    points: int = 20  # on a curve


# By model; the second of each pair is for the digits. A CNN is slow to score.
_DEFAULTS = {
    "rbm": (_Defaults(500, 250, 1000), _Defaults(16, 250, 400)),
    "mlp": (_Defaults(300, 100, 1800), _Defaults(100, 100, 750)),
    "cnn": (_Defaults(64, 100, 500, points=8), _Defaults(64, 100, 150)),
}
_GIBBS_STEPS = 10
_CHANNELS = (32, 32, 64)


@dataclass(frozen=True)
class Experiment:
    """A checked comparison. Its budget is ``steps`` or ``seconds``, for each contender."""

    title: str
    model: models.Model
    data: tuple[np.ndarray, ...]
    held_out: str
    score: Score
    contenders: list[Contender]
    batch_size: int
    steps: int | None
    seconds: float | None
    seed: int
    points: int

    @property
    def score_name(self) -> str:
        """Such as "test accuracy (%)"."""
        unit = f" ({self.score.unit})" if self.score.unit else ""
        return f"{self.held_out} {self.score.name}{unit}"

    @property
    def terms(self) -> str:
        """What all the contenders share, in words."""
        budget = f"{self.steps:,} steps" if self.steps else f"{self.seconds:g} s"
        return f"{budget} for each optimizer, in batches of {self.batch_size}, seed {self.seed}"


def prepare(arguments: argparse.Namespace) -> Experiment:
    """Load the data and fill in the defaults."""
    kind, (data_name, load) = arguments.model, DATA_SETS[arguments.data]
    dataset, defaults = load(arguments.folder), _DEFAULTS[kind][arguments.data == "digits"]
    x, y, x_held_out, y_held_out = validation_split(dataset) if arguments.validation else dataset
    model, model_name = _model(arguments, dataset, arguments.hidden or [defaults.hidden])
    batch_size = min(arguments.batch_size or defaults.batch_size, len(x))
    steps = arguments.steps or (None if arguments.seconds else defaults.steps)
    if arguments.epochs:
        steps = arguments.epochs * math.ceil(len(x) / batch_size)
    choices = arguments.optimizers or [(n, None) for n in (PAPER if kind == "rbm" else MODERN)]
    return Experiment(
        title=f"{model_name} on {data_name}",
        model=model,
        data=(x,) if kind == "rbm" else (x, y),
        held_out="validation" if arguments.validation else "test",
        score=choose_score(model, x_held_out, y_held_out),
        contenders=[contender(name, step, model, arguments.data) for name, step in choices],
        batch_size=batch_size,
        steps=steps,
        seconds=arguments.seconds,
        seed=arguments.seed,
        points=defaults.points,
    )


def validation_split(dataset: datasets.Dataset) -> datasets.Dataset:
    """Every fifth training row, in place of the test set: a file may be sorted by class."""
    x, y = dataset.x_train, dataset.y_train
    kept = np.arange(len(x)) % 5 != 4
    return datasets.Dataset(x[kept], y[kept], x[~kept], y[~kept])


def _model(
    arguments: argparse.Namespace, dataset: datasets.Dataset, hidden: list[int]
) -> tuple[models.Model, str]:
    image = dataset.x_train.shape[1:]
    pixels, classes = math.prod(image), int(max(dataset.y_train.max(), dataset.y_test.max())) + 1
    if arguments.model == "rbm":
        k = arguments.gibbs_steps or _GIBBS_STEPS
        return models.RBM(pixels, hidden[0], k), f"RBM {pixels} x {hidden[0]} (PCD-{k})"
    if arguments.model == "mlp":
        sizes = [pixels, *hidden, classes]
        return models.MLP(sizes), f"MLP {_joined(sizes)}"
    channels, dense = list(arguments.channels or _CHANNELS), [*hidden, classes]
    if 2 ** len(channels) > (side := min(image[:2])):
        raise ValueError(f"--channels: {side} pixels cannot be halved {len(channels)} times")
    model = models.CNN(image, channels=channels, dense=dense, kernel_size=5)
    return model, f"CNN {_joined(channels)} (5x5), dense {_joined(dense)}"


def _joined(sizes: list[int]) -> str:
    return "-".join(map(str, sizes))
