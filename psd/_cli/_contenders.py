"""The optimizers that the command line knows, and their built-in step sizes."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .. import optim, presets
from ..models import RBM, Model

_FACTORIES: dict[str, Callable[..., optim.Optimizer]] = {
    **presets.FACTORIES,
    "adam": optim.adam,
    "muon": optim.muon,
    "adamspectral": optim.adamspectral,
}
NAMES = (*_FACTORIES, "default")
PAPER, MODERN = presets.NAMES, ("adam", "muon", "adamspectral")
EUCLIDEAN = ("sgd", "adagrad", "rmsprop", "adam")

# From the sweep in docs/command-line.md. Spectral step sizes are in units of 1 / sqrt(M J).
_DIGITS_RBM_STEP_SIZES = {
    "sgd": 1.0,
    "adagrad": 0.2,
    "rmsprop": 0.02,
    "ssd": 4.0,
    "ssd-f": 4.0,
    "adaspectral": 0.64,
    "rmsspectral": 0.128,
}
# The size for which the presets' step sizes were published.
_PUBLISHED_RBM = RBM(784, 500)


@dataclass(frozen=True)
class Contender:
    """One optimizer of a comparison. That of `psd.fit`'s own choice has no step size."""

    name: str
    step_size: float | None = None
    settings: Mapping[str, float] = field(default_factory=dict)
    scales: Mapping[str, float] = field(default_factory=dict)  # of the step size, by parameter
    for_visible_bias: "Contender | None" = None

    def optimizer(self, steps: int) -> optim.Optimizer | None:
        """With the schedule that all share: constant for half of ``steps``, then falling to 0."""
        if (peak := self.step_size) is None:
            return None
        schedule = functools.partial(optim.LinearDecay, steps=steps, hold=0.5)
        rates: Any = {name: schedule(peak * scale) for name, scale in self.scales.items()}
        own = _FACTORIES[self.name](rates or schedule(peak), **self.settings)
        other = self.for_visible_bias and self.for_visible_bias.optimizer(steps)
        return optim.partition({"visible_bias": other}, default=own) if other else own


def contender(name: str, step_size: float | None, model: Model, is_small: bool) -> Contender:
    """The optimizer ``name`` for this model, by default at a built-in step size.

    Rows as small as the digits take the step sizes that were tuned on those.
    """
    if name == "default":
        return Contender(name)
    if name in MODERN:
        default = inspect.signature(_FACTORIES[name]).parameters["learning_rate"].default
        return Contender(name, step_size or default)
    published = presets.settings(name, model)
    # Here "ssd" is the exact one on networks too, so that it differs from "ssd-f".
    settings = {} if name == "ssd" else published.keywords
    step_size = step_size or (
        _rbm_step_size(name, model, is_small) if isinstance(model, RBM) else published.learning_rate
    )
    # As in `fit`'s default. Otherwise a mode that looks like no data costs MNIST 40 nats and more.
    is_at_risk = name == "rmsspectral" and isinstance(model, RBM) and not is_small
    for_visible = contender("rmsprop", None, model, is_small) if is_at_risk else None
    return Contender(name, step_size, settings, presets.step_scales(name, model), for_visible)


def _rbm_step_size(name: str, rbm: RBM, is_small: bool) -> float:
    def unit(model: RBM) -> float:
        return 1.0 if name in EUCLIDEAN else 1 / math.sqrt(model.n_visible * model.n_hidden)

    if is_small:
        return _DIGITS_RBM_STEP_SIZES[name] * unit(rbm)
    published = presets.settings(name, _PUBLISHED_RBM).learning_rate
    return published * (0.5 if name == "rmsspectral" else 1.0) * unit(rbm) / unit(_PUBLISHED_RBM)
