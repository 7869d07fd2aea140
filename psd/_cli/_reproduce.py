"""``python -m psd reproduce NAME``: run a published experiment, or go on with one."""

import argparse
import functools
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .. import presets
from ..datasets import Dataset, fit_zca
from ..models import RBM, Estimate
from ..optim import LinearDecay, Optimizer
from ..plotting._graphs import finish_graph
from ..training import DivergenceError, fit, sweep
from ..training._checkpoints._files import locked, replacing
from ._arguments import Parser, count, natural
from ._comparison import bounded_likelihood, inputs
from ._data import DATA_SETS, split
from ._report import COLOURS, blank_figure, with_bounds
from ._studies import STUDIES, Protocol, Study

_COLUMNS = "{:<13}{:>8}{:>9}  {}"
_POINTS = 10
# With equal time, a run can stop only at a report, so it reports often.
_EQUAL_TIME_POINTS = 200
_CURVE_ROWS = 1000
# Enough annealing to rank runs, or to see that one is far from its target.
_ROUGH = {"max_temperatures": 2500, "n_chains": 20}


class ResultsFile:
    """The JSON file of one reproduction. It refuses to mix results of different settings."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path = path
        self.record = {"settings": json.loads(json.dumps(settings)), "sweeps": {}, "runs": []}
        if not path.exists():
            return
        try:
            found = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not JSON ({error}); choose another --output") from None
        is_ours = isinstance(found, dict) and found.keys() == self.record.keys()
        if not is_ours or found["settings"] != self.record["settings"]:
            raise ValueError(f"{path} holds the results of other settings; choose another --output")
        self.record = found

    def finished(self, optimizer: str, steps: int) -> dict[str, Any] | None:
        """The result of a run that is done."""
        runs = self.record["runs"]
        return next((r for r in runs if (r["optimizer"], r["budget"]) == (optimizer, steps)), None)

    def save(self) -> None:
        """Write the results."""
        with replacing(self.path) as file:
            file.write(json.dumps(self.record, indent=1).encode())

    def checkpoint(self, optimizer: str, steps: int) -> Path:
        """Where a run is kept until its result is saved."""
        return self.path.with_suffix(f".{optimizer}-{steps}.npz")


@dataclass(frozen=True)
class Reproduction:
    """A protocol with its data. Step sizes are chosen on validation rows; runs are scored once."""

    protocol: Protocol
    dataset: Dataset
    seed: int
    file: ResultsFile

    @property
    def is_rbm(self) -> bool:
        """Whether the score is a likelihood, not an accuracy."""
        return isinstance(self.protocol.model, RBM)

    def results(self) -> Iterator[dict[str, Any]]:
        """Each run's result, from the file if an earlier call has saved it."""
        for name, lengths in self.protocol.budgets.items():
            for length in lengths:
                steps = self._steps(name, length)
                if not (result := self.file.finished(name, steps)):
                    result = self._train(name, steps)
                    self.file.record["runs"].append(result)
                    self.file.save()
                self.file.checkpoint(name, steps).unlink(missing_ok=True)
                yield result
                if self._reaches_target(result["score"]):
                    break

    def _reaches_target(self, score: float | None) -> bool:
        target = self.protocol.target
        return target is not None and score is not None and score >= target

    def _batch_size(self, name: str) -> int:
        model, given = self.protocol.model, self.protocol.batch_size
        if name == "default":
            return given or model.default_batch_size(model.check_data(inputs(model, self.dataset)))
        return given or presets.batch_size(name, model)

    def _steps(self, name: str, length: int) -> int:
        per_epoch = math.ceil(len(self.dataset.x_train) / self._batch_size(name))
        return length if self.is_rbm else length * per_epoch

    def _scheduled(self, name: str, steps: int, scale: float) -> Optimizer:
        schedule = functools.partial(LinearDecay, steps=steps)
        return presets.optimizer(name, self.protocol.model, scale=scale, schedule=schedule)

    def _swept_scale(self, name: str) -> float:
        if name not in self.file.record["sweeps"]:
            rows = split("the data set", *self.dataset[:2])
            steps = self._steps(name, self.protocol.budgets[name][0])

            def loss(params: Any) -> float:
                _, lower, upper = self._score(params, rows.x_test, rows.y_test, **_ROUGH)
                return -(lower + upper) / 2

            found = sweep(
                self.protocol.model,
                *inputs(self.protocol.model, rows),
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
            self.file.record["sweeps"][name] = {"scale": found.step_size, "validation": scores}
            self.file.save()
        return self.file.record["sweeps"][name]["scale"]

    def _optimizer(self, name: str, steps: int) -> Optimizer | None:
        if name in self.protocol.sweeps:
            return self._scheduled(name, steps, self._swept_scale(name))
        return None if name == "default" else presets.optimizer(name, self.protocol.model)

    def _score(self, params: Any, x: Any, y: Any, **options: Any) -> Estimate:
        if isinstance(model := self.protocol.model, RBM):
            return bounded_likelihood(model, params, x, **options)
        accuracy = round(100 * model.evaluate(params, x, y)["accuracy"], 6)
        return Estimate(accuracy, accuracy, accuracy)

    def _final_score(self, params: Any) -> Estimate:
        x, y = self.dataset[2:] if self.protocol.scored == "test" else self.dataset[:2]
        if self.is_rbm and self.protocol.target is not None:
            rough = self._score(params, x, y, **_ROUGH)
            if not self._reaches_target(rough.upper):
                return rough
        return self._score(params, x, y)

    def _curve_point(self, params: Any) -> float:
        model, (x, y) = self.protocol.model, (array[:_CURVE_ROWS] for array in self.dataset[2:])
        if isinstance(model, RBM):
            return model.reconstruction_error(params, x)
        return self._score(params, x, y).value

    def _train(self, name: str, steps: int) -> dict[str, Any]:
        earlier, batch_size = self.file.record["runs"], self._batch_size(name)
        limit = earlier[0]["seconds"] if self.protocol.equal_time and earlier else math.inf
        points = _EQUAL_TIME_POINTS if self.protocol.equal_time else max(_POINTS, steps // 2000)
        optimizer = self._optimizer(name, steps)
        try:
            run = fit(
                self.protocol.model,
                *inputs(self.protocol.model, self.dataset),
                optimizer=optimizer,
                steps=steps,
                batch_size=batch_size,
                validation=self._curve_point,
                callbacks=[lambda run: run.state.seconds >= limit],
                report_every=math.ceil(steps / points),
                checkpoint=self.file.checkpoint(name, steps),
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


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser(
        prog="python -m psd reproduce",
        description="Run one of the paper's experiments, and save its numbers and curves. "
        "After an interruption, the same command goes on where it stopped.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("name", choices=STUDIES)
    add("--folder", metavar="DIR", help="your copy of the data set; default: download it, once")
    add("--protocol", choices=("short", "paper"), default="short", help="default: short")
    add("--budget", type=count, metavar="N", help="each run's steps (RBM) or epochs (CNN)")
    add("--seed", type=natural, default=0, metavar="N", help="default: 0")
    add("--output", metavar="DIR", default="psd-results", help="default: psd-results")
    return parser.parse_args(argv)


def prepare(argv: Sequence[str]) -> Callable[[], int]:
    """Check all that the command needs, and return the work that is left."""
    arguments = _parse(argv)
    study = STUDIES[arguments.name]
    protocol = getattr(study, arguments.protocol)
    stem = f"{arguments.name}-{arguments.protocol}-seed{arguments.seed}"
    if arguments.budget:
        protocol = replace(protocol, budgets=dict.fromkeys(protocol.budgets, (arguments.budget,)))
        stem += f"-budget{arguments.budget}"
    figure, dataset = blank_figure(), DATA_SETS[study.data][1](arguments.folder)
    folder = Path(os.path.expanduser(arguments.output))
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"seed": arguments.seed, "published": study.published, "rows": len(dataset.x_train)}
    file = ResultsFile(
        folder / f"{stem}.json", settings | vars(protocol) | {"model": repr(protocol.model)}
    )
    return functools.partial(
        _run, study, Reproduction(protocol, dataset, arguments.seed, file), figure
    )


def _run(study: Study, job: Reproduction, figure: Any) -> int:
    score = f"{job.protocol.scored} {'log p (nats)' if job.is_rbm else 'accuracy (%)'}"
    print(f"Published {study.published}.\n")
    print(_COLUMNS.format("optimizer", "steps", "seconds", score), flush=True)
    if study.whitens:
        x_train, y_train, x_test, y_test = job.dataset
        whiten = fit_zca(x_train).apply
        job = replace(job, dataset=Dataset(whiten(x_train), y_train, whiten(x_test), y_test))
    results = []
    with locked(job.file.path):
        for result in job.results():
            length = result["steps"], f"{result['seconds']:.1f}"
            print(_COLUMNS.format(result["optimizer"], *length, _outcome(result)), flush=True)
            results.append(result)
    figure.suptitle(job.file.path.stem, fontsize=14, fontweight="bold")
    _draw(figure, job, results, score)
    figure.savefig(picture := job.file.path.with_suffix(".png"))
    print(f"\nSaved {job.file.path} and {picture}")
    return 0


def _outcome(result: dict[str, Any]) -> str:
    if result["score"] is None:
        return "diverged"
    return with_bounds(Estimate(result["score"], result["lower"], result["upper"]))


def _draw(figure: Any, job: Reproduction, results: list[dict[str, Any]], score_name: str) -> None:
    """Each run's curve, and its final score with its bounds, both against training time."""
    curves, finals = figure.subplots(1, 2)
    for result in results:
        colour, curve = COLOURS[result["optimizer"]], result["curve"]
        label = f"{result['optimizer']}, {result['steps']:,} steps: {_outcome(result)}"
        curves.plot(curve["seconds"], curve["value"], color=colour, marker=".", label=label)
        if (score := result["score"]) is not None:
            reach = [[score - result["lower"]], [result["upper"] - score]]
            finals.errorbar(result["seconds"], score, reach, color=colour, marker="o", capsize=4)
    if job.protocol.target is not None:
        finals.axhline(job.protocol.target, color="grey", linestyle=":")
    curve_name = f"{'reconstruction error' if job.is_rbm else 'accuracy (%)'} on 1,000 test rows"
    for axes, name in (curves, curve_name), (finals, f"final {score_name}"):
        axes.set_xlim(0, 1.05 * max(result["seconds"] for result in results) or None)
        finish_graph(axes, "training time (seconds)", name)
    curves.legend(fontsize=8)
