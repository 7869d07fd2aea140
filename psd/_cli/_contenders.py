"""The optimizers that the command line knows, and their built-in step sizes."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .. import optim
from ..models import RBM, Model

RANK = 30
_FACTORIES: dict[str, Callable[..., optim.Optimizer]] = {
    "sgd": optim.sgd,
    "adagrad": optim.adagrad,
    "rmsprop": optim.rmsprop,
    "ssd": optim.ssd,
    "ssd-f": functools.partial(optim.ssd, rank=RANK),
    "adaspectral": optim.adaspectral,
    "rmsspectral": optim.rmsspectral,
    "adam": optim.adam,
    "muon": optim.muon,
    "adamspectral": optim.adamspectral,
}
NAMES = (*_FACTORIES, "default")
PAPER, MODERN = NAMES[:7], ("adam", "muon", "adamspectral")
EUCLIDEAN = ("sgd", "adagrad", "rmsprop", "adam")

# The first column comes from the sweep in docs/command-line.md, and the others from Tables 1 and 2
# of the paper's supplement. For RBMs, spectral step sizes are in units of 1 / sqrt(M J).
_COLUMNS = ("digits rbm", "rbm", "mlp", "cnn")
_STEP_SIZES = {
    "sgd": (1.0, 0.1, 0.05, 0.05),
    "adagrad": (0.2, 0.1, 0.03, 0.03),
    "rmsprop": (0.02, 1e-3, 0.02, 0.02),
    "ssd": (4.0, 1.0, 0.02, 5e-3),
    "ssd-f": (4.0, 1.0, 0.02, 5e-3),
    "adaspectral": (0.64, 0.313, 0.01, 0.01),
    "rmsspectral": (0.128, 0.1565, 1e-3, 0.01),
}
# Table 2's step sizes belong with these. Table 1's settings are the optimizers' defaults.
_NETWORK_SETTINGS = {
    "adagrad": {"damping": 0.1},
    "rmsprop": {"damping": 0.1, "decay": 0.9},
    "adaspectral": {"damping": 0.05},
    "rmsspectral": {"damping": 0.05, "decay": 0.9},
}


@dataclass(frozen=True)
class Contender:
    """One optimizer of a comparison. That of `psd.fit`'s own choice has no step size."""

    name: str
    step_size: float | None = None
    settings: Mapping[str, float] = field(default_factory=dict)
    scales: Mapping[str, float] = field(default_factory=dict)  # of the step size, by parameter

    def optimizer(self, steps: int) -> optim.Optimizer | None:
        """With the schedule that all share: constant for half of ``steps``, then falling to 0."""
        if (peak := self.step_size) is None:
            return None
        schedule = functools.partial(optim.LinearDecay, steps=steps, hold=0.5)
        rates: Any = {name: schedule(peak * scale) for name, scale in self.scales.items()}
        return _FACTORIES[self.name](rates or schedule(peak), **self.settings)


def contender(name: str, step_size: float | None, model: Model, kind: str, data: str) -> Contender:
    """The optimizer ``name`` for a model of the given kind, by default at a built-in step size."""
    if name == "default":
        return Contender(name)
    step_size = step_size or _built_in_step_size(name, model, kind, data)
    if not isinstance(model, RBM):
        return Contender(name, step_size, _NETWORK_SETTINGS.get(name, {}))
    if name in ("ssd", "ssd-f"):
        # The paper's 1 / sqrt(M J) for the weights goes with 1 / M and 1 / J for the biases.
        ratio = math.sqrt(model.n_hidden / model.n_visible)
        scales = {"weight": 1.0, "visible_bias": ratio, "hidden_bias": 1 / ratio}
        return Contender(name, step_size, scales=scales)
    return Contender(name, step_size)


def _built_in_step_size(name: str, model: Model, kind: str, data: str) -> float:
    if name in MODERN:
        return inspect.signature(_FACTORIES[name]).parameters["learning_rate"].default
    row = dict(zip(_COLUMNS, _STEP_SIZES[name], strict=True))
    step_size = row.get(f"{data} {kind}", row[kind])
    if isinstance(model, RBM) and name not in EUCLIDEAN:
        return step_size / math.sqrt(model.n_visible * model.n_hidden)
    return step_size
