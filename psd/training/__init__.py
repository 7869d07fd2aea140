"""The training loop and its records."""

from ._check_grad import check_grad
from ._divergence import DivergenceError
from ._fit import fit
from ._run import Run, RunState

__all__ = ["DivergenceError", "Run", "RunState", "check_grad", "fit"]
