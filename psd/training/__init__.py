"""The training loop and its records."""

from ._divergence import DivergenceError
from ._fit import fit
from ._run import Run, RunState

__all__ = ["DivergenceError", "Run", "RunState", "fit"]
