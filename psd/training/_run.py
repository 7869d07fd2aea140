"""The record of a training run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._backend import Array
from .._tree import Tree
from ..models import Model
from ..optim import Optimizer, State
from ._encoding import decode, has_code
from ._fingerprints import Fingerprint


class RunState(NamedTuple):
    """With the parameters, all that `psd.fit` needs to go on exactly where it stopped.

    Attributes
    ----------
    optimizer : psd.optim.State
    key : int
        With the step, it fixes every batch and draw.
    chains : array of shape (n_chains, n_hidden), or None
        The hidden states of an RBM's persistent chains.
    seconds : float
        Spent on training so far.
    scales : dict or None
        By name, the factors of the default step size for a function's parameters, where not 1.
        None until the default optimizer has chosen them.
    """

    optimizer: State
    key: int
    chains: Array | None = None
    seconds: float = 0.0
    scales: dict[str, float] | None = None

    @property
    def step(self) -> int:
        """How many steps the run has taken."""
        return self.optimizer.step


class Origin(NamedTuple):
    """The call of `psd.fit` that made a run, as plain values, so that any run can be pickled."""

    model: Any  # its description
    data: Fingerprint
    start: Fingerprint | None  # of the parameters, if they were given
    first_step: int
    last_step: int
    batch_size: int | None  # None is all the rows
    sampling: str
    report_every: int
    has_default_optimizer: bool
    has_extras: bool
    library: str  # of the arrays
    ranks: int = 1  # that took the first steps


class Bookmark(NamedTuple):
    """What the loop needs, besides the state, to report as if it had never stopped."""

    opening: Sequence[list[Any]] = ()  # the first steps' losses, each followed by the step's peaks
    losses: Sequence[float] = ()  # since the last regular report
    awaits_callbacks: bool = False  # they were interrupted, or one of them ended the run


@dataclass(frozen=True)
class Run:
    """The result of `psd.fit`.

    Attributes
    ----------
    params : dict of arrays, or the structure that was given
    state : RunState
        With ``params``, what `psd.fit` needs to go on.
    optimizer : Optimizer
        The one given, or the one that `psd.fit` chose.
    history : dict of lists
        One entry for each report: ``"step"``, ``"epoch"``, ``"seconds"``, ``"loss"``, and what
        validation adds.
    origin, bookmark
        What a checkpoint needs to recognise the call and go on with it. Their form may change.
    """

    params: Tree
    state: RunState
    optimizer: Optimizer
    history: dict[str, list[float]]
    origin: Origin | None = field(default=None, compare=False)
    bookmark: Bookmark = field(default=Bookmark(), compare=False)

    @property
    def model(self) -> Model | None:
        """The model, with an MLP or a CNN as its `Network`. None if it had code of your own."""
        if self.origin is None or has_code(self.origin.model):
            return None
        return decode(self.origin.model)

    def __repr__(self) -> str:
        latest = ", ".join(
            f"{name}={values[-1]:.6g}" for name, values in self.history.items() if values
        )
        return f"Run({latest})"
