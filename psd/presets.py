"""The published settings, as ready optimizers and batch sizes.

They are Tables 1 and 2 of the supplement to Carlson, Collins, Hsieh, Carin and Cevher,
*Preconditioned Spectral Descent for Deep Learning* (NIPS 2015). Table 1 serves RBMs. Table 2 serves
networks, with its CNN entries for those that have a convolution.

The manual's page *Bounds and presets* lists what the presets use where the tables are silent.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from . import _checks, optim
from .models import RBM, Model, Network

__all__ = ["NAMES", "Settings", "batch_size", "optimizer", "settings", "step_scales"]

FACTORIES: dict[str, Callable[..., optim.Optimizer]] = {
    "sgd": optim.sgd,
    "adagrad": optim.adagrad,
    "rmsprop": optim.rmsprop,
    "ssd": optim.ssd,
    "ssd-f": optim.ssd,
    "adaspectral": optim.adaspectral,
    "rmsspectral": optim.rmsspectral,
}
NAMES = tuple(FACTORIES)
"""The optimizers that have published settings."""
RANK = 30
_SSD = ("ssd", "ssd-f")
_FOR_FILTERS = {"adaspectral": "adagrad"} | dict.fromkeys((*_SSD, "rmsspectral"), "rmsprop")


class Settings(NamedTuple):
    """One column of a table.

    Attributes
    ----------
    learning_rate : float
        The step size of the weights.
    batch_size : int
        The rows of one step.
    keywords : dict
        The optimizer's ``damping`` (λ), ``decay`` (α) and ``rank`` (projections), if it has them.
    """

    learning_rate: float
    batch_size: int
    keywords: dict[str, Any]


def _table_1(rbm: RBM) -> dict[str, Settings]:
    step, rows = 1 / math.sqrt(rbm.n_visible * rbm.n_hidden), 1000
    return {
        "sgd": Settings(0.1, rows, {}),
        "adagrad": Settings(0.1, rows, {"damping": 1e-3}),
        "rmsprop": Settings(1e-3, rows, {"damping": 1e-3, "decay": 0.95}),
        "ssd": Settings(step, rows, {}),
        "ssd-f": Settings(step, rows, {"rank": RANK}),
        "adaspectral": Settings(5e-4, rows, {"damping": 1e-3, "rank": RANK}),
        "rmsspectral": Settings(5e-4, rows, {"damping": 1e-3, "decay": 0.95, "rank": RANK}),
    }


def _table_2(is_cnn: bool) -> dict[str, Settings]:
    rows, ssd_step, rms_step = (1500, 5e-3, 1e-2) if is_cnn else (500, 2e-2, 1e-3)
    return {
        "sgd": Settings(5e-2, 100, {}),
        "adagrad": Settings(3e-2, 100, {"damping": 0.1}),
        "rmsprop": Settings(2e-2, 100, {"damping": 0.1, "decay": 0.9}),
        **dict.fromkeys(_SSD, Settings(ssd_step, rows, {"rank": RANK})),
        "adaspectral": Settings(1e-2, rows, {"damping": 5e-2, "rank": RANK}),
        "rmsspectral": Settings(rms_step, rows, {"damping": 5e-2, "decay": 0.9, "rank": RANK}),
    }


def _convolutions(model: Model) -> list[str]:
    """A pattern for the parameters of each layer that has filters."""
    shapes = model.param_shapes() if isinstance(model, Network) else {}
    return [f"{name.partition('.')[0]}.*" for name in shapes if len(shapes[name]) > 2]


def settings(name: str, model: Model) -> Settings:
    """The published numbers for one optimizer on this kind of model.

    Parameters
    ----------
    name : {"sgd", "adagrad", "rmsprop", "ssd", "ssd-f", "adaspectral", "rmsspectral"}
    model : RBM or Network
        Its kind chooses the table.

    Examples
    --------
    >>> psd.presets.settings("rmsprop", psd.models.MLP([784, 300, 10]))
    Settings(learning_rate=0.02, batch_size=100, keywords={'damping': 0.1, 'decay': 0.9})
    """
    name = _checks.choice("name", name, NAMES)
    if not isinstance(model, RBM | Network):
        raise TypeError(f"model must be an RBM or a network from psd.models, not {model!r}")
    table = _table_1(model) if isinstance(model, RBM) else _table_2(bool(_convolutions(model)))
    return table[name]


def batch_size(name: str, model: Model) -> int:
    """The published batch size for one optimizer on this kind of model.

    Parameters
    ----------
    name, model
        As for `settings`.

    Examples
    --------
    >>> psd.presets.batch_size("rmsspectral", psd.models.RBM(784, 500))
    1000
    """
    return settings(name, model).batch_size


def step_scales(name: str, model: Model) -> dict[str, float]:
    """Each parameter's published step size, as a multiple of that of the weights.

    Parameters
    ----------
    name, model
        As for `settings`.

    Returns
    -------
    dict
        By the parameter's name. It is empty if all parameters share one step size.

    Examples
    --------
    >>> psd.presets.step_scales("ssd", psd.models.RBM(16, 4))
    {'weight': 1.0, 'visible_bias': 0.5, 'hidden_bias': 2.0}
    """
    settings(name, model)
    if name not in _SSD or not isinstance(model, RBM):
        return {}
    ratio = math.sqrt(model.n_hidden / model.n_visible)
    biases = {"visible_bias": ratio, "hidden_bias": 1 / ratio}
    return dict.fromkeys(model.param_shapes(), 1.0) | biases


def optimizer(
    name: str,
    model: Model,
    *,
    scale: float = 1.0,
    schedule: Callable[[float], Callable[[int], float]] | None = None,
) -> optim.Optimizer:
    """The optimizer as it was published for this kind of model.

    Parameters
    ----------
    name, model
        As for `settings`.
    scale : float
        Multiplies every step size, as in a sweep.
    schedule : function or None
        From a step size to a schedule, such as ``lambda peak: LinearDecay(peak, 1000)``. By
        default the step sizes are constant.

    Examples
    --------
    >>> psd.presets.optimizer("rmsspectral", psd.models.RBM(784, 500)) == psd.optim.rmsspectral()
    True
    """
    column, scale = settings(name, model), _checks.number("scale", scale)
    if schedule is not None and not callable(schedule):
        raise TypeError(f"schedule must be a function of a step size, not {schedule!r}")

    def rate(share: float) -> Any:
        peak = column.learning_rate * scale * share
        return peak if schedule is None else schedule(peak)

    rates = {parameter: rate(share) for parameter, share in step_scales(name, model).items()}
    main = FACTORIES[name](rates or rate(1.0), **column.keywords)
    if name not in _FOR_FILTERS or not (patterns := _convolutions(model)):
        return main
    plain = optimizer(_FOR_FILTERS[name], model, scale=scale, schedule=schedule)
    return optim.partition(dict.fromkeys(patterns, plain), default=main)
