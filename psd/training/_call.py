"""The arguments of `psd.fit`, and their way to where the run takes place."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .. import _checks, _tree
from .._device import to_device
from .._foreign import Bridge
from .._keys import Rng
from .._tree import Tree
from ..models import Model
from ..models._bridging import bridge_among, given, taken
from ..optim import Optimizer
from ._run import Run, RunState


@dataclass(frozen=True)
class Call:
    """The arguments by their names in `psd.fit`. Those that need no other are checked here."""

    model: Any
    data: tuple[Any, ...]
    optimizer: Optimizer | None
    epochs: int | None
    steps: int | None
    batch_size: int | str | None
    sampling: str
    params: Tree
    state: RunState | None
    extras: Callable[[Tree, tuple[Any, ...]], Mapping[str, Any]] | None
    validation: Any
    callbacks: Sequence[Callable[[Run], bool | None]]
    report_every: int | None
    progress: bool | None
    divergence_factor: float
    checkpoint: Any
    checkpoint_every: int | None
    device: str | None
    rng: Rng
    bridge: Bridge | None = None  # to the caller's arrays, if these are views of them

    def __post_init__(self) -> None:
        _check_resumption(self.params, self.state, self.optimizer)
        _check_functions(self.extras, self.optimizer, self.callbacks)
        if self.progress is not None:
            _checks.flag("progress", self.progress)

    def placed(self) -> "Call":
        """The same call, with the arrays that the loop works on."""
        if self.device is not None:
            return self._on(self.device)
        arrays = self.data, self.validation, self.params, self.state
        bridge = bridge_among(*arrays) if isinstance(self.model, Model) else None
        return self._across(bridge) if bridge else self

    def returned(self, run: Run) -> Run:
        """A run of the placed call, in the caller's library."""
        if self.bridge is None:
            return run
        params, state = given(self.bridge, (run.params, run.state))
        return replace(run, params=params, state=state)

    def _on(self, device: str) -> "Call":
        """Lists and numbers that stand for arrays become arrays first, or they would stay."""
        data = tuple(_checks.array(f"data[{i}]", x) for i, x in enumerate(self.data))
        validation, params = self.validation, self.params
        if validation is not None and not callable(validation):
            arrays = validation if isinstance(validation, tuple) else (validation,)
            validation = tuple(_checks.array("validation", x) for x in arrays)
        if params is not None:
            params = _tree.unflatten(params, _tree.flatten("params", params))
        data, validation, params, state = to_device((data, validation, params, self.state), device)
        return replace(self, data=data, validation=validation, params=params, state=state)

    def _across(self, bridge: Bridge) -> "Call":
        """The user's functions still get the user's kind of array."""

        def facing(function: Any) -> Any:
            return lambda *args: bridge.take(function(*given(bridge, args)))

        def shown(callback: Callable[[Run], Any]) -> Callable[[Run], Any]:
            return lambda run: callback(placed.returned(run))

        validation = self.validation
        placed = replace(
            self,
            data=taken(bridge, self.data),
            params=taken(bridge, self.params),
            state=taken(bridge, self.state),
            validation=facing(validation) if callable(validation) else taken(bridge, validation),
            extras=self.extras and facing(self.extras),
            callbacks=[shown(callback) for callback in self.callbacks],
            bridge=bridge,
        )
        return placed


def _check_resumption(params: Tree, state: Any, optimizer: Any) -> None:
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must come from psd.optim, such as sgd(0.1), not {optimizer!r}")
    if state is not None and not isinstance(state, RunState):
        raise TypeError(f"state must be the state of an earlier run, not {type(state).__name__}")
    if state is not None and params is None:
        raise TypeError("state= needs params= from the same run")


def _check_functions(extras: Any, optimizer: Optimizer | None, callbacks: Any) -> None:
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise TypeError(f"callbacks must be a list of functions, not {callbacks!r}")
    if extras is not None and not callable(extras):
        raise TypeError(f"extras must be a function of params and batch, not {extras!r}")
    if extras is not None and optimizer is None:
        raise TypeError("extras= needs optimizer=, whose step takes them")
