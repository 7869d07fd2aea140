"""The training loop and its records."""

from ._check_grad import check_grad
from ._checkpoints import CheckpointError, load, save
from ._divergence import DivergenceError
from ._fit import fit
from ._run import Run, RunState
from ._settling import ConvergenceWarning
from ._sweep import Sweep, sweep

__all__ = [
    "CheckpointError",
    "ConvergenceWarning",
    "DivergenceError",
    "Run",
    "RunState",
    "Sweep",
    "check_grad",
    "fit",
    "load",
    "save",
    "sweep",
]
