"""From flags to all that a comparison needs: data, model, budget, optimizers and score."""

import argparse
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .. import models
from ._contenders import MODERN, PAPER, Contender, contender
from ._data import Data, load_data
from ._scoring import Score, choose_score

MODELS = ("rbm", "mlp", "cnn")


class _Defaults(NamedTuple):
    hidden: int
    batch_size: int
    steps: int
    points: int = 20  # on a curve


# By model; the second of each pair is for small rows, such as the digits. A CNN is slow to score.
_DEFAULTS = {
    "rbm": (_Defaults(500, 250, 1000), _Defaults(16, 250, 400)),
    "mlp": (_Defaults(300, 100, 1800), _Defaults(100, 100, 750)),
    "cnn": (_Defaults(64, 100, 500, points=8), _Defaults(64, 100, 150)),
}
_MOST_SMALL_FEATURES = 64
_GIBBS_STEPS = 10
_CHANNELS = (32, 32, 64)


@dataclass(frozen=True)
class Experiment:
    """A checked comparison. Its budget is ``steps`` or ``seconds``, for each contender."""

    title: str
    kind: str  # of the model
    note: str  # on the data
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
    data = load_data(arguments)
    _require_suited(kind := arguments.model or data.model, arguments, data)
    x, y, x_held_out, y_held_out = data.rows
    defaults = _DEFAULTS[kind][is_small := x[0].size <= _MOST_SMALL_FEATURES]
    model, model_name = _model(kind, arguments, data, arguments.hidden or [defaults.hidden])
    batch_size = min(arguments.batch_size or defaults.batch_size, len(x))
    steps = arguments.steps or (None if arguments.seconds else defaults.steps)
    if arguments.epochs:
        steps = arguments.epochs * math.ceil(len(x) / batch_size)
    choices = arguments.optimizers or [(n, None) for n in (PAPER if kind == "rbm" else MODERN)]
    return Experiment(
        title=f"{model_name} on {data.name}",
        kind=kind,
        note=data.note,
        model=model,
        data=(x,) if kind == "rbm" else (x, y),
        held_out="validation" if arguments.validation else "test",
        score=choose_score(model, x_held_out, y_held_out),
        contenders=[contender(name, step, model, is_small) for name, step in choices],
        batch_size=batch_size,
        steps=steps,
        seconds=arguments.seconds,
        seed=arguments.seed,
        points=defaults.points,
    )


def _require_suited(kind: str, arguments: argparse.Namespace, data: Data) -> None:
    """Refuse a model that the data cannot train. A file's default model is known only now."""
    require_model_flags(kind, arguments)
    if kind != "rbm" and data.classes < 2:
        raise ValueError(f"--model {kind} needs labels, and {data.name} has none; give --label")
    if kind == "cnn" and data.rows.x_train.ndim != 4:
        raise ValueError(f"--model cnn needs images, and {data.name} has flat rows; give --image")


def require_model_flags(kind: str, arguments: argparse.Namespace) -> None:
    """Refuse the flags of another kind of model."""
    if arguments.gibbs_steps and kind != "rbm":
        raise ValueError(f"--gibbs-steps is for --model rbm, not {kind}")
    if arguments.channels and kind != "cnn":
        raise ValueError(f"--channels is for --model cnn, not {kind}")
    if kind == "rbm" and len(arguments.hidden or ()) > 1:
        raise ValueError("an rbm has one hidden layer, so --hidden takes one size")


def _model(
    kind: str, arguments: argparse.Namespace, data: Data, hidden: list[int]
) -> tuple[models.Model, str]:
    image, classes = data.rows.x_train.shape[1:], data.classes
    pixels = math.prod(image)
    if kind == "rbm":
        k = arguments.gibbs_steps or _GIBBS_STEPS
        return models.RBM(pixels, hidden[0], k), f"RBM {pixels} x {hidden[0]} (PCD-{k})"
    if kind == "mlp":
        sizes = [pixels, *hidden, classes]
        return models.MLP(sizes), f"MLP {_joined(sizes)}"
    channels, dense = list(arguments.channels or _CHANNELS), [*hidden, classes]
    if 2 ** len(channels) > (side := min(image[:2])):
        raise ValueError(f"--channels: {side} pixels cannot be halved {len(channels)} times")
    model = models.CNN(image, channels=channels, dense=dense, kernel_size=5)
    return model, f"CNN {_joined(channels)} (5x5), dense {_joined(dense)}"


def _joined(sizes: list[int]) -> str:
    return "-".join(map(str, sizes))
