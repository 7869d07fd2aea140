"""The record of a training run."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._backend import Array
from .._tree import Leaves, Tree
from ..models import Model
from ._encoding import decode, has_code
from ._fingerprints import Fingerprint


class RunState(NamedTuple):
    """With the parameters, all that `psd.fit` needs to go on exactly where it stopped.

    Attributes
    ----------
    optimizer : tree of arrays
        The optimizer's state.
    key : int
        With the step, it fixes every batch and draw.
    carry : tree of arrays, or None
        What the model passes from one step to the next.
    seconds : float
        Spent on training so far.
    step : int
        How many steps the run has taken.
    """

    optimizer: Tree
    key: int
    carry: Tree = None
    seconds: float = 0.0
    step: int = 0

    @property
    def chains(self) -> Array | None:
        """The hidden states of an RBM's persistent chains, of shape (n_chains, n_hidden)."""
        return self.carry.get("chains") if isinstance(self.carry, dict) else self.carry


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
    defaults: list[str]  # which of "optimizer", "batch_size" and "steps" were left to the model
    has_extras: bool
    library: str  # of the arrays
    ranks: int  # that took the first step
    augment: Any = None  # its description


class Best(NamedTuple):
    """The report with the least validation loss so far."""

    loss: float
    params: Leaves
    state: RunState


def reports_since(best: Best | None, history: Mapping[str, Sequence[float]]) -> int:
    """How many reports have followed the best one. All of them, if none had a finite loss."""
    steps = history.get("step", ())
    return len(steps) - (bisect.bisect(steps, best.state.step) if best else 0)


class LoopState(NamedTuple):
    """What a resumed loop needs to report and to check as if it had never stopped."""

    first_loss: float | None = None
    losses: Sequence[float] = ()  # since the last regular report
    awaits_callbacks: bool = False  # they were interrupted, or one of them ended the run
    trial: list[float | None] | None = None  # what a user's code gave in a trial step
    best: Best | None = None  # only with patience


@dataclass(frozen=True)
class Run:
    """The result of `psd.fit`.

    Attributes
    ----------
    params : dict of arrays, or the structure that was given
    state : RunState
        With ``params``, what `psd.fit` needs to go on.
    optimizer : object with ``init`` and ``step``
        The one given, or the one that the model chose.
    history : dict of lists
        One entry for each report: ``"step"``, ``"epoch"``, ``"seconds"``, ``"loss"``, and what
        validation adds.
    origin, loop_state
        What a checkpoint needs to recognise the call and go on with it. Their form may change.
    """

    params: Tree
    state: RunState
    optimizer: Any
    history: dict[str, list[float]]
    origin: Origin | None = field(default=None, compare=False)
    loop_state: LoopState = field(default=LoopState(), compare=False)

    @property
    def model(self) -> Model | None:
        """The model, with an MLP or a CNN as its `Network`. None if it had code of your own."""
        if self.origin is None or has_code(self.origin.model):
            return None
        return decode(self.origin.model)

    @property
    def has_gone_back(self) -> bool:
        """Whether ``patience`` has returned an earlier step than the history's last."""
        return any(step > self.state.step for step in self.history.get("step", [])[-1:])

    def __repr__(self) -> str:
        latest = ", ".join(
            f"{name}={values[-1]:.6g}" for name, values in self.history.items() if values
        )
        return f"Run({latest})"
