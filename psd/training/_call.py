"""The arguments of `psd.fit`, and the boundary at which their arrays are converted."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .. import _checks, _tree
from .._device import to_device
from .._foreign import Bridge, bridge_among
from .._keys import Rng
from .._tree import Leaves, Tree, map_arrays
from ..optim._stepping import Stepper, is_optimizer, stepper
from ._batches import Augment
from ._run import Run, RunState


@dataclass(frozen=True)
class Call:
    """The arguments by their names in `psd.fit`. Those that need no other are checked here."""

    model: Any
    data: tuple[Any, ...]
    optimizer: Any
    epochs: int | None
    steps: int | None
    batch_size: int | str | None
    sampling: str
    augment: Augment | None
    params: Tree
    state: RunState | None
    extras: Callable[[Tree, tuple[Any, ...]], Mapping[str, Any]] | None
    validation: Any
    patience: int | None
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
        if self.augment is not None and not (callable(self.augment) and self.data):
            raise TypeError(f"augment needs data, and must be a function, not {self.augment!r}")
        if isinstance(self.augment, type):
            raise TypeError(f"augment must be an instance, such as {self.augment.__name__}()")
        if self.patience is not None:
            _checks.count("patience", self.patience)
        if self.epochs is not None and self.steps is not None:
            raise TypeError("give epochs or steps, not both")
        if self.checkpoint is None and self.checkpoint_every is not None:
            raise TypeError("checkpoint_every= needs checkpoint=, the path to save to")
        if isinstance(self.batch_size, str):
            _checks.choice("batch_size", self.batch_size, ["auto"])
        if self.progress is not None:
            _checks.flag("progress", self.progress)
        if self.divergence_factor != math.inf:
            _checks.number("divergence_factor", self.divergence_factor, minimum=1)

    @property
    def defaults(self) -> list[str]:
        """The settings that the call leaves to the model."""
        is_open = {
            "optimizer": self.optimizer is None,
            "batch_size": isinstance(self.batch_size, str),
            "steps": self.epochs is None and self.steps is None,
        }
        return [name for name in is_open if is_open[name]]

    def placed(self) -> "Call":
        """The same call, with the arrays that the loop works on."""
        if self.device is not None:
            return self._on(self.device)
        if not getattr(self.model, "takes_views", False):
            return self
        validation = self.validation if isinstance(self.validation, tuple) else (self.validation,)
        bridge = bridge_among(*self.data, *validation, self.params, self.state)
        return self._across(bridge) if bridge else self

    def returned(self, run: Run) -> Run:
        """A run of the placed call, in the caller's library."""
        if self.bridge is None:
            return run
        params, state = map_arrays(self.bridge.give, (run.params, run.state))
        return replace(run, params=params, state=state)

    def init(self, optimizer: Any, params: Tree) -> Tree:
        """The optimizer's first state. It sees the caller's kind of array."""
        return _with_callers_arrays(self.bridge, optimizer.init)(params)

    def augmentation(self) -> Augment | None:
        """``augment``, likewise."""
        return self.augment and _with_callers_arrays(self.bridge, self.augment)

    def stepper(self, run: Run) -> Stepper:
        """The step of a run's optimizer, likewise."""
        step = stepper(run.optimizer, run.params, run.state.optimizer, bridge := self.bridge)
        if bridge is None:
            return step

        def step_across(params: Leaves, grads: Leaves, state: Tree, extras: dict[str, Any]) -> Any:
            if objective := extras.get("objective"):
                extras = extras | {"objective": lambda x: bridge.give(objective(bridge.take(x)))}
            return step(params, grads, state, extras)

        return step_across

    def _on(self, device: str) -> "Call":
        """Lists and numbers that stand for arrays become arrays first, or they would stay."""
        data = tuple(_checks.rows(f"data[{i}]", x) for i, x in enumerate(self.data))
        validation, params = self.validation, self.params
        if validation is not None and not callable(validation):
            arrays = validation if isinstance(validation, tuple) else (validation,)
            validation = tuple(_checks.rows("validation", x) for x in arrays)
        if params is not None:
            params = _tree.unflatten(params, _tree.flatten("params", params))
        data, validation, params, state = to_device((data, validation, params, self.state), device)
        return replace(self, data=data, validation=validation, params=params, state=state)

    def _across(self, bridge: Bridge) -> "Call":
        def shown(callback: Callable[[Run], Any]) -> Callable[[Run], Any]:
            return lambda run: callback(placed.returned(run))

        arrays = self.data, self.validation, self.params, self.state
        data, validation, params, state = map_arrays(bridge.take, arrays)
        if callable(validation):
            validation = _with_callers_arrays(bridge, validation)
        placed = replace(
            self,
            data=data,
            params=params,
            state=state,
            validation=validation,
            extras=self.extras and _with_callers_arrays(bridge, self.extras),
            callbacks=[shown(callback) for callback in self.callbacks],
            bridge=bridge,
        )
        return placed


def _with_callers_arrays(bridge: Bridge | None, function: Any) -> Any:
    """A user's function still gets the user's kind of array."""
    if bridge is None:
        return function
    return lambda *args: bridge.take(function(*map_arrays(bridge.give, args)))


def _check_resumption(params: Tree, state: Any, optimizer: Any) -> None:
    if optimizer is not None and not is_optimizer(optimizer):
        raise TypeError(
            "optimizer must be an object with the methods init and step, such as "
            f"psd.optim.sgd(0.1), not {optimizer!r}"
        )
    if state is not None and not isinstance(state, RunState):
        raise TypeError(f"state must be the state of an earlier run, not {type(state).__name__}")
    if state is not None and params is None:
        raise TypeError("state= needs params= from the same run")


def _check_functions(extras: Any, optimizer: Any, callbacks: Any) -> None:
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise TypeError(f"callbacks must be a list of functions, not {callbacks!r}")
    if extras is not None and not callable(extras):
        raise TypeError(f"extras must be a function of params and batch, not {extras!r}")
    if extras is not None and optimizer is None:
        raise TypeError("extras= needs optimizer=, whose step takes them")
