"""A perceptron's parameters: their checks, and which solver takes which."""

import math
from typing import Any

import numpy as np

from .. import _checks
from ._inputs import is_auto
from ._objective import HIDDEN_ACTIVATIONS

SOLVERS = ("spectral", "adam", "sgd", "lbfgs")
_STOCHASTIC, _ADAMS = SOLVERS[:3], SOLVERS[:2]
# The solvers that take a parameter, and scikit-learn's default, which the others let pass.
_SCOPES: dict[str, tuple[tuple[str, ...], Any]] = {
    "batch_size": (_STOCHASTIC, "auto"),
    "learning_rate": (_STOCHASTIC, "constant"),
    "learning_rate_init": (_STOCHASTIC, 1e-3),
    "power_t": (_STOCHASTIC, 0.5),
    "shuffle": (_STOCHASTIC, True),
    "momentum": (("sgd",), 0.9),
    "nesterovs_momentum": (("sgd",), True),
    "beta_1": (_ADAMS, 0.9),
    "beta_2": (_ADAMS, 0.999),
    "epsilon": (_ADAMS, 1e-8),
    "weight_decay": (("spectral",), 0),
    "max_fun": (("lbfgs",), 15000),
}


def positive(name: str, value: Any) -> float:
    """A finite number above 0."""
    if _checks.number(name, value) == 0:
        raise ValueError(f"{name} must be above 0")
    return float(value)


def check_verbose(verbose: Any) -> None:
    """A flag or a level."""
    if not isinstance(verbose, bool | np.bool_):
        _checks.count("verbose", verbose, minimum=0)


def hidden_sizes(mlp: Any) -> list[int]:
    """A bare number stands for one layer."""
    sizes = mlp.hidden_layer_sizes
    return [
        _checks.count("hidden_layer_sizes", n) for n in (sizes if np.iterable(sizes) else [sizes])
    ]


def check_settings(mlp: Any) -> None:
    """Refuse a value that is wrong, or that the chosen solver would not use."""
    _check_values(mlp)
    for name, (solvers, default) in _SCOPES.items():
        value = getattr(mlp, name)
        if mlp.solver not in solvers and value != default and not is_auto(value):
            raise ValueError(
                f"solver={mlp.solver!r} would not use {name}={value!r}; leave it out, or choose "
                f"solver={' or '.join(map(repr, solvers))}"
            )


def _check_values(mlp: Any) -> None:
    hidden_sizes(mlp)
    check_verbose(mlp.verbose)
    _checks.choice("activation", mlp.activation, HIDDEN_ACTIVATIONS)
    _checks.choice("solver", mlp.solver, SOLVERS)
    _checks.choice(
        "learning_rate", mlp.learning_rate, ("auto", "constant", "invscaling", "adaptive")
    )
    _checks.count("max_fun", mlp.max_fun)
    positive("epsilon", mlp.epsilon)
    _checks.number("power_t", mlp.power_t)
    for name in "momentum", "validation_fraction", "beta_1", "beta_2":
        _checks.number(name, getattr(mlp, name), below=1)
    for name in "shuffle", "warm_start", "nesterovs_momentum", "early_stopping":
        _checks.flag(name, getattr(mlp, name))
    for name in "batch_size", "max_iter":
        if not is_auto(getattr(mlp, name)):
            _checks.count(name, getattr(mlp, name))
    if not is_auto(mlp.learning_rate_init):
        positive("learning_rate_init", mlp.learning_rate_init)
    for name in "alpha", "tol", "weight_decay":
        if not is_auto(getattr(mlp, name)):
            _checks.number(name, getattr(mlp, name))
    if mlp.n_iter_no_change != math.inf:
        _checks.count("n_iter_no_change", mlp.n_iter_no_change)
