"""The one training loop."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from .. import _kernels, _keys, _tree
from .._backend import Array
from .._tree import Leaves, Tree
from ..models import Model
from ..optim._optimizer import Optimizer, Rule, advance
from ._batches import Batches
from ._clock import Clock
from ._divergence import DivergenceError, Watch
from ._run import Run, RunState


@dataclass
class Loop:
    """The checked settings of one call of `psd.fit`, and its history."""

    model: Model
    optimizer: Optimizer
    rules: Mapping[str, Rule]
    batches: Batches
    template: Tree
    noise_key: int
    extras: Callable[[Tree, tuple[Array, ...]], Mapping[str, Any]] | None
    validate: Callable[[Leaves], dict[str, float]]
    callbacks: Sequence[Callable[[Run], bool | None]]
    report_every: int
    progress: bool | None
    divergence_factor: float
    history: dict[str, list[float]] = field(
        default_factory=lambda: {name: [] for name in ("step", "epoch", "seconds", "loss")}
    )

    def run(self, params: Leaves, state: RunState, steps: int) -> Run:
        """Take ``steps`` steps, or fewer if a callback asks."""
        last, sound = state.step + steps, (params, state)
        peaks = {name: _kernels.largest_magnitude(param) for name, param in params.items()}
        watch, clock = Watch(peaks, self.divergence_factor), Clock(state.seconds)
        hidden = None if self.progress is None else not self.progress
        with tqdm(total=steps, unit="step", disable=hidden) as bar:
            while state.step < last:
                batch = self.batches.at(state.step)
                params, state = self._step(params, state, batch, watch)
                reports = state.step % self.report_every == 0 or state.step == last
                if reports or watch.is_due:
                    # Reading waits for the device, so the clock counts all the queued steps.
                    fault = watch.read()
                    if not fault and state.step == last and watch.has_doubts:
                        # A step's loss is from before it, so none has seen the last weights.
                        loss = self._gradient(params, state, batch)[0]
                        fault = watch.judge(None if loss is None else float(loss))
                    if fault:
                        raise DivergenceError(*fault, self._snapshot(*sound))
                    sound = params, (state := state._replace(seconds=clock.read()))
                bar.update()
                if reports:
                    if self._report(params, state, batch, watch, bar):
                        break
                    clock = Clock(state.seconds)
        return self._snapshot(params, state)

    def _gradient(
        self, params: Leaves, state: RunState, batch: tuple[Array, ...]
    ) -> tuple[Array | None, Leaves, Array | None]:
        key = _keys.derive(self.noise_key, state.step)
        # The watch reports an overflow, with the step and the parameter.
        with np.errstate(over="ignore", invalid="ignore"):
            return self.model._gradient(params, batch, key, state.chains)

    def _step(
        self, params: Leaves, state: RunState, batch: tuple[Array, ...], watch: Watch
    ) -> tuple[Leaves, RunState]:
        loss, grads, chains = self._gradient(params, state, batch)
        extras = self._extras(params, batch)
        params, optimizer_state, peaks = advance(
            self.rules, params, grads, state.optimizer, **extras
        )
        watch.note(optimizer_state.step, loss, peaks)
        return params, RunState(optimizer_state, state.key, chains, state.seconds)

    def _extras(self, params: Leaves, batch: tuple[Array, ...]) -> Mapping[str, Any]:
        if self.extras is None:
            return {}
        extras = self.extras(_tree.unflatten(self.template, params), batch)
        if not isinstance(extras, Mapping):
            raise TypeError(f"extras must return a dict of keywords, not {type(extras).__name__}")
        return extras

    def _report(
        self, params: Leaves, state: RunState, batch: tuple[Array, ...], watch: Watch, bar: tqdm
    ) -> bool:
        """Add an entry to the history, and say whether a callback wants to stop."""
        losses, watch.losses = watch.losses, []
        loss = statistics.fmean(losses) if losses else self.model._scores(params, *batch)["loss"]
        scores = {"loss": loss} | self.validate(params)
        place = {"step": state.step, "epoch": state.step / self.batches.per_epoch}
        for name, value in (place | {"seconds": state.seconds} | scores).items():
            self.history.setdefault(name, []).append(value)
        if not bar.disable:
            bar.set_postfix(scores, refresh=False)
        wishes = [callback(self._snapshot(params, state)) for callback in self.callbacks]
        return any(isinstance(wish, bool | np.bool_) and wish for wish in wishes)

    def _snapshot(self, params: Leaves, state: RunState) -> Run:
        history = {name: list(values) for name, values in self.history.items()}
        return Run(_tree.unflatten(self.template, params), state, self.optimizer, history)
