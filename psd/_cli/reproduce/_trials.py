"""Running a protocol: sweeps on validation rows, then runs that are scored once, at their end."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ... import presets
from ..._tree import Leaves
from ...datasets import Dataset, binarize
from ...models import RBM
from ...optim import LinearDecay, Optimizer
from ...training import CheckpointError, DivergenceError, fit, sweep
from .._data import validation_split
from ._ledger import Ledger
from ._studies import Protocol

_POINTS = 10
# With equal time, a run can stop only at a report, so it reports often.
_EQUAL_TIME_POINTS = 200
_CURVE_ROWS = 1000
# Enough annealing to rank runs, or to see that one is far from its target.
_ROUGH = {"max_temperatures": 2500, "n_chains": 20}


@dataclass(frozen=True)
class Trials:
    """A protocol with its data."""

    protocol: Protocol
    dataset: Dataset
    seed: int
    ledger: Ledger

    @property
    def is_rbm(self) -> bool:
        """Whether the score is a likelihood, not an accuracy."""
        return isinstance(self.protocol.model, RBM)

    def results(self) -> Iterator[dict[str, Any]]:
        """Each run's result, from the ledger if it is there."""
        for name, lengths in self.protocol.budgets.items():
            for length in lengths:
                steps = self._steps(name, length)
                if not (result := self.ledger.finished(name, steps)):
                    result = self._train(name, steps)
                    self.ledger.record["runs"].append(result)
                    self.ledger.save()
                self.ledger.checkpoint(name, steps).unlink(missing_ok=True)
                yield result
                if self._reaches_target(result["score"]):
                    break

    def _reaches_target(self, score: float | None) -> bool:
        target = self.protocol.target
        return target is not None and score is not None and score >= target

    def _arrays(self, dataset: Dataset) -> tuple[Any, ...]:
        return dataset[: 1 if self.is_rbm else 2]

    def _batch_size(self, name: str) -> int:
        model, given = self.protocol.model, self.protocol.batch_size
        if name == "default":
            return given or model.default_batch_size(self._arrays(self.dataset))
        return given or presets.batch_size(name, model)

    def _steps(self, name: str, length: int) -> int:
        per_epoch = math.ceil(len(self.dataset.x_train) / self._batch_size(name))
        return length if self.is_rbm else length * per_epoch

    def _scheduled(self, name: str, steps: int, scale: float) -> Optimizer:
        schedule = functools.partial(LinearDecay, steps=steps)
        return presets.optimizer(name, self.protocol.model, scale=scale, schedule=schedule)

    def _swept_scale(self, name: str) -> float:
        if name not in self.ledger.record["sweeps"]:
            split, steps = (
                validation_split(self.dataset),
                self._steps(name, self.protocol.budgets[name][0]),
            )

            def loss(params: Leaves) -> float:
                scores = self._score(params, split.x_test, split.y_test, **_ROUGH)
                return -(scores["lower"] + scores["upper"]) / 2

            found = sweep(
                self.protocol.model,
                *self._arrays(split),
                optimizer=functools.partial(self._scheduled, name, steps),
                step_sizes=self.protocol.sweeps[name],
                validation=loss,
                steps=steps,
                batch_size=self._batch_size(name),
                rng=self.seed,
            )
            scores = [
                [size, -loss if loss < math.inf else None] for size, loss in found.losses.items()
            ]
            self.ledger.record["sweeps"][name] = {"scale": found.step_size, "validation": scores}
            self.ledger.save()
        return self.ledger.record["sweeps"][name]["scale"]

    def _optimizer(self, name: str, steps: int) -> Optimizer | None:
        if name in self.protocol.sweeps:
            return self._scheduled(name, steps, self._swept_scale(name))
        return None if name == "default" else presets.optimizer(name, self.protocol.model)

    def _score(self, params: Leaves, x: Any, y: Any, **options: Any) -> dict[str, float]:
        model = self.protocol.model
        if not isinstance(model, RBM):
            accuracy = round(100 * model.evaluate(params, x, y)["accuracy"], 6)
            return dict.fromkeys(("score", "lower", "upper"), accuracy)
        estimate = model.log_likelihood(params, binarize(x, rng=0), **options)
        return dict(zip(("score", "lower", "upper"), estimate, strict=True))

    def _final_score(self, params: Any) -> dict[str, float]:
        x, y = self.dataset[2:] if self.protocol.scored == "test" else self.dataset[:2]
        if self.is_rbm and self.protocol.target is not None:
            rough = self._score(params, x, y, **_ROUGH)
            if not self._reaches_target(rough["upper"]):
                return rough
        return self._score(params, x, y)

    def _curve_point(self, params: Leaves) -> float:
        model, (x, y) = self.protocol.model, (array[:_CURVE_ROWS] for array in self.dataset[2:])
        if isinstance(model, RBM):
            return model.reconstruction_error(params, x)
        return self._score(params, x, y)["score"]

    def _train(self, name: str, steps: int) -> dict[str, Any]:
        earlier, batch_size = self.ledger.record["runs"], self._batch_size(name)
        limit = earlier[0]["seconds"] if self.protocol.equal_time and earlier else math.inf
        points = _EQUAL_TIME_POINTS if self.protocol.equal_time else max(_POINTS, steps // 2000)
        optimizer = self._optimizer(name, steps)
        try:
            run = fit(
                self.protocol.model,
                *self._arrays(self.dataset),
                optimizer=optimizer,
                steps=steps,
                batch_size=batch_size,
                validation=self._curve_point,
                callbacks=[lambda run: run.state.seconds >= limit],
                report_every=math.ceil(steps / points),
                checkpoint=self.ledger.checkpoint(name, steps),
                rng=self.seed,
            )
            scores: dict[str, Any] = self._final_score(run.params)
        except CheckpointError as error:
            # The command reports a file's fault in a line, and a ValueError as a bug.
            raise OSError(str(error)) from error
        except DivergenceError as error:
            run, scores = error.run, dict.fromkeys(("score", "lower", "upper"))
        curve = {
            "seconds": run.history["seconds"],
            "value": run.history.get("validation_score", []),
        }
        result = {"optimizer": name, "budget": steps, "batch_size": batch_size}
        length = {"steps": run.state.step, "seconds": run.state.seconds}
        return result | length | scores | {"curve": curve}
