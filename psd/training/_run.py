"""The record of a training run."""

from dataclasses import dataclass
from typing import NamedTuple

from .._backend import Array
from .._tree import Tree
from ..optim import Optimizer, State


class RunState(NamedTuple):
    """With the parameters, all that `psd.fit` needs to go on exactly where it stopped."""

    optimizer: State
    key: int  # of all the run's random numbers
    chains: Array | None = None
    seconds: float = 0.0

    @property
    def step(self) -> int:
        """How many steps the run has taken."""
        return self.optimizer.step


@dataclass(frozen=True)
class Run:
    """The result of `psd.fit`.

    Attributes
    ----------
    params : dict of arrays, or the structure that was given
    state : RunState
    optimizer : Optimizer
        The one given, or the one that `psd.fit` chose.
    history : dict of lists
        One entry for each report: ``"step"``, ``"epoch"``, ``"seconds"``, ``"loss"``, and what
        validation adds.
    """

    params: Tree
    state: RunState
    optimizer: Optimizer
    history: dict[str, list[float]]

    def __repr__(self) -> str:
        latest = ", ".join(
            f"{name}={values[-1]:.6g}" for name, values in self.history.items() if values
        )
        return f"Run({latest})"
