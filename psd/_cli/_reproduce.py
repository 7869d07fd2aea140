"""``python -m psd reproduce NAME``: run a published experiment, or go on with one."""

import functools
import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import presets
from ..datasets import Dataset, fit_zca
from ..models import RBM, Estimate
from ..optim import LinearDecay, Optimizer
from ..training import DivergenceError, fit, sweep
from ..training._checkpoints._files import locked, replacing
from ._arguments import reproduction_flags
from ._comparison import evaluate, inputs
from ._data import DATA_SETS, split
from ._report import blank_figure, draw_curve, with_bounds
from ._studies import STUDIES

_COLUMNS = "{:<13}{:>8}{:>9}  {}"
# With equal time, a run can stop only at a report, so it reports often.
_POINTS, _EQUAL_TIME_POINTS = 10, 200
_CURVE_ROWS = 1000
# Enough annealing to rank runs, or to see that one is far from its target.
_ROUGH: dict[str, Any] = {"max_temperatures": 2500, "n_chains": 20}


class Reproduction:
    """The command. ``record``, which is saved as JSON, holds every finished sweep and run."""

    def __init__(self, argv: Sequence[str]) -> None:
        flags = reproduction_flags(argv)
        study, stem = STUDIES[flags.name], f"{flags.name}-{flags.protocol}-seed{flags.seed}"
        protocol = getattr(study, flags.protocol)
        if flags.budget:
            protocol = replace(protocol, budgets=dict.fromkeys(protocol.budgets, (flags.budget,)))
            stem += f"-budget{flags.budget}"
        self.study, self.protocol, self.seed = study, protocol, flags.seed
        self.model, self.is_rbm = protocol.model, isinstance(protocol.model, RBM)
        self.figure, self.rows = blank_figure(stem), DATA_SETS[study.data][1](flags.folder)
        self.path = Path(os.path.expanduser(flags.output), f"{stem}.json")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        settings = {"seed": self.seed, "published": study.published, "rows": len(self.rows.x_train)}
        self.record = _record_in(self.path, settings | vars(protocol) | {"model": repr(self.model)})

    def run(self) -> None:
        """Print each run's line as it finishes, and draw the curves."""
        score = f"{self.protocol.scored} {'log p (nats)' if self.is_rbm else 'accuracy (%)'}"
        print(f"Published {self.study.published}.\n")
        print(_COLUMNS.format("optimizer", "steps", "seconds", score), flush=True)
        if self.study.whitens:
            x_train, y_train, x_test, y_test = self.rows
            whiten = fit_zca(x_train).apply
            self.rows = Dataset(whiten(x_train), y_train, whiten(x_test), y_test)
        axes = self.figure.subplots()
        with locked(self.path):
            for result in self._results():
                name, steps, outcome = result["optimizer"], result["steps"], _outcome(result)
                print(_COLUMNS.format(name, steps, f"{result['seconds']:.1f}", outcome), flush=True)
                label = f"{name}, {steps:,} steps: {outcome}"
                draw_curve(axes, result["curve"], "value", name, label)
        curve = "reconstruction error" if self.is_rbm else "accuracy (%)"
        axes.set(xlim=(0, None), ylabel=f"{curve} on {_CURVE_ROWS:,} test rows")
        axes.get_legend().set_title(f"final {score}")
        self.figure.savefig(picture := self.path.with_suffix(".png"))
        print(f"\nSaved {self.path} and {picture}")

    def _results(self) -> Iterator[dict[str, Any]]:
        done = {(run["optimizer"], run["budget"]): run for run in self.record["runs"]}
        for name, lengths in self.protocol.budgets.items():
            for length in lengths:
                steps = self._steps(name, length)
                checkpoint = self.path.with_suffix(f".{name}-{steps}.npz")
                if not (result := done.get((name, steps))):
                    self.record["runs"].append(result := self._train(name, steps, checkpoint))
                    self._save()
                checkpoint.unlink(missing_ok=True)
                yield result
                if self._reaches_target(result["score"]):
                    break

    def _save(self) -> None:
        with replacing(self.path) as file:
            file.write(json.dumps(self.record, indent=1).encode())

    def _reaches_target(self, score: float | None) -> bool:
        target = self.protocol.target
        return target is not None and score is not None and score >= target

    def _batch_size(self, name: str) -> int:
        model, given = self.model, self.protocol.batch_size
        if name == "default":
            return given or model.default_batch_size(model.check_data(inputs(model, self.rows)))
        return given or presets.batch_size(name, model)

    def _steps(self, name: str, length: int) -> int:
        per_epoch = math.ceil(len(self.rows.x_train) / self._batch_size(name))
        return length if self.is_rbm else length * per_epoch

    def _optimizer(self, name: str, steps: int) -> Optimizer | None:
        if name not in self.protocol.sweeps:
            return None if name == "default" else presets.optimizer(name, self.model)
        if name not in self.record["sweeps"]:
            self.record["sweeps"][name] = self._sweep(name)
            self._save()
        return self._scheduled(name, steps, self.record["sweeps"][name]["scale"])

    def _scheduled(self, name: str, steps: int, scale: float) -> Optimizer:
        schedule = functools.partial(LinearDecay, steps=steps)
        return presets.optimizer(name, self.model, scale=scale, schedule=schedule)

    def _sweep(self, name: str) -> dict[str, Any]:
        rows = split("the data set", *self.rows[:2])
        steps = self._steps(name, self.protocol.budgets[name][0])

        def loss(params: Any) -> float:
            score = evaluate(self.model, params, *rows[2:], **_ROUGH)[0]
            return -(score.lower + score.upper) / 2

        found = sweep(
            self.model,
            *inputs(self.model, rows),
            optimizer=functools.partial(self._scheduled, name, steps),
            step_sizes=self.protocol.sweeps[name],
            validation=loss,
            steps=steps,
            batch_size=self._batch_size(name),
            rng=self.seed,
        )
        scores = [[size, -loss if loss < math.inf else None] for size, loss in found.losses.items()]
        return {"scale": found.step_size, "validation": scores}

    def _final_score(self, params: Any) -> Estimate:
        rows = self.rows[2:] if self.protocol.scored == "test" else self.rows[:2]
        if self.is_rbm and self.protocol.target is not None:
            rough = evaluate(self.model, params, *rows, **_ROUGH)[0]
            if not self._reaches_target(rough.upper):
                return rough
        return evaluate(self.model, params, *rows)[0]

    def _curve_point(self, params: Any) -> float:
        x, y = (array[:_CURVE_ROWS] for array in self.rows[2:])
        if self.is_rbm:
            return self.model.reconstruction_error(params, x)
        return evaluate(self.model, params, x, y)[0].value

    def _train(self, name: str, steps: int, checkpoint: Path) -> dict[str, Any]:
        earlier, batch_size = self.record["runs"], self._batch_size(name)
        limit = earlier[0]["seconds"] if self.protocol.equal_time and earlier else math.inf
        points = _EQUAL_TIME_POINTS if self.protocol.equal_time else max(_POINTS, steps // 2000)
        optimizer = self._optimizer(name, steps)
        try:
            run = fit(
                self.model,
                *inputs(self.model, self.rows),
                optimizer=optimizer,
                steps=steps,
                batch_size=batch_size,
                validation=self._curve_point,
                callbacks=[lambda run: run.state.seconds >= limit],
                report_every=math.ceil(steps / points),
                checkpoint=checkpoint,
                rng=self.seed,
            )
            score: Sequence[float | None] = self._final_score(run.params)
        except DivergenceError as error:
            run, score = error.run, [None] * 3
        seconds, values = run.history["seconds"], run.history.get("validation_score", [])
        result = {"optimizer": name, "budget": steps, "batch_size": batch_size}
        result |= {"steps": run.state.step, "seconds": run.state.seconds}
        result |= zip(("score", "lower", "upper"), score, strict=True)
        return result | {"curve": {"seconds": seconds, "value": values}}


def _record_in(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """What an earlier call has saved, or an empty record. Results of other settings are refused."""
    empty = {"settings": json.loads(json.dumps(settings)), "sweeps": {}, "runs": []}
    try:
        found = json.loads(path.read_bytes()) if path.exists() else empty
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error}); choose another --output") from None
    is_ours = isinstance(found, dict) and found.keys() == empty.keys()
    if not is_ours or found["settings"] != empty["settings"]:
        raise ValueError(f"{path} holds the results of other settings; choose another --output")
    return found


def _outcome(result: dict[str, Any]) -> str:
    if result["score"] is None:
        return "diverged"
    return with_bounds(Estimate(result["score"], result["lower"], result["upper"]))
