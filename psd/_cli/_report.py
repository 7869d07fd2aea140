"""``python -m psd``: run a comparison, print its table and draw its figure."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .. import plotting
from .._extras import advice, import_extra, missing
from ..models import Estimate
from ..plotting._graphs import PLAIN, add_legend, literal
from ..plotting._grids import first_weight
from ..presets import RANK
from ._arguments import comparison_flags
from ._comparison import Comparison, Result

_EUCLIDEAN = ("sgd", "adagrad", "rmsprop", "adam")
_COLUMNS = "{:<13}{:>10}{:>8}{:>9}  {}"
_SUFFIXES = (".png", ".pdf", ".svg")
_MOST_UNITS = 32


class Report:
    """The command. Making one checks all that it needs, before any training."""

    def __init__(self, argv: Sequence[str]) -> None:
        flags, no_plot = comparison_flags(argv), missing("matplotlib")
        if flags.output and no_plot:
            raise ModuleNotFoundError(advice("--output", *no_plot))
        no_digits = [] if flags.data else missing("sklearn")
        flags.data = flags.data or ("bars" if no_digits else "digits")
        try:
            self.comparison = comparison = Comparison(flags)
        except ModuleNotFoundError as error:
            # So that the second attempt does not end without its plot.
            package = str(error.name).partition(".")[0]
            raise ModuleNotFoundError(advice("this command", package, *no_plot)) from None
        output = flags.output or f"psd-{comparison.kind}-{Path(flags.data).stem}.png"
        self.output = None if no_plot else _writable(Path(os.path.expanduser(output)))
        lacking = no_digits + no_plot
        self.advice = lacking and advice("The full demo" if no_digits else "A plot", *lacking)
        self.title = f"{comparison.model_name} on {comparison.data.name}"
        budget = f"{comparison.steps:,} steps" if comparison.steps else f"{flags.seconds:g} s"
        batch_size = comparison.batch_size
        self.terms = f"{budget} for each optimizer, in batches of {batch_size}, seed {flags.seed}"
        self.results: list[Result] = []

    def run(self) -> None:
        """Print each optimizer's line as it finishes."""
        print(self._heading(), flush=True)
        for contender in self.comparison.contenders:
            self.results.append(self.comparison.train(*contender))
            print(self._row(self.results[-1]), flush=True)
        if all(result.diverged for result in self.results):
            raise FloatingPointError("every optimizer diverged; give a smaller NAME=STEP_SIZE")
        print(self.verdict())
        if self.output:
            figure = blank_figure(self.title)
            curves, filters = figure.subplots(1, 2, width_ratios=(1.6, 1))
            self._draw_curves(curves)
            self._draw_filters(filters, _best(self.results))
            figure.savefig(self.output)
            print(f"Saved {self.output}")
        if self.advice:
            print(self.advice)

    def _heading(self) -> str:
        comparison = self.comparison
        lines = [comparison.data.note, f"{self.title}: {self.terms}."]
        if comparison.trials:
            lines.append(
                f"Step sizes that you did not give are the best of {comparison.trials} trials "
                "each, on held-out training rows."
            )
        lines.append("Seconds leave out trials, scoring, and the compiling before a first run.")
        shapes = comparison.model.param_shapes().values()
        rank = max(min(shape[0], math.prod(shape[1:])) for shape in shapes)
        if rank <= RANK and "ssd-f" in dict(comparison.contenders):
            lines.append(f"Rank {RANK} covers a model this small, so ssd-f is the same as ssd.")
        names = _COLUMNS.format("optimizer", "step size", "steps", "seconds", comparison.score_name)
        return "\n".join([*filter(None, lines), "", names])

    def _row(self, result: Result) -> str:
        if error := result.diverged:
            outcome = f"diverged at step {error.step}, in {error.parameter}"
        else:
            outcome = with_bounds(result.final, len(self.comparison.score_name))
        size, state = f"{result.step_size:.3g}" if result.step_size else "-", result.run.state
        return _COLUMNS.format(result.name, size, state.step, f"{state.seconds:.2f}", outcome)

    def verdict(self) -> str:
        """The baseline's score, the best run, and how soon that matched the best Euclidean run."""
        (baseline, floor), winner = self.comparison.baseline(), _best(self.results)
        text = f"\nFor comparison, {baseline} would score {floor:.2f}.\n"
        if winner.final.value <= floor:
            return f"{text}No optimizer does better than that."
        text += f"Best: {self._label(winner)}."
        finished = [result for result in self.results if not result.diverged]
        if ties := [self._label(r) for r in finished if r is not winner and _is_tie(winner, r)]:
            text += f" Within two standard errors of it: {', '.join(ties)}."
        euclidean = [result for result in finished if result.name in _EUCLIDEAN]
        if not euclidean or _is_tie(winner, rival := _best(euclidean)):
            return text
        target = min(rival.scores[-1], winner.scores[-1])
        return (
            f"{text}\nIt holds {target:.2f} or better from {_holds_from(winner, target):.2f} s on;"
            f"\nthe best Euclidean optimizer, {self._label(rival)}, "
            f"from {_holds_from(rival, target):.2f} s on."
        )

    def _label(self, result: Result) -> str:
        """An optimizer's name, with its step size if another has the same name."""
        is_shared = result.step_size and sum(r.name == result.name for r in self.results) > 1
        return f"{result.name}={result.step_size:.3g}" if is_shared else result.name

    def _draw_curves(self, axes: Any) -> None:
        name = self.comparison.score_name
        for result in self.results:
            outcome = "diverged" if result.diverged else f"{result.final.value:.2f}"
            curve = {"seconds": result.seconds, name: result.scores}
            draw_curve(axes, curve, name, result.name, f"{self._label(result)}: {outcome}")
        # A poor start or a blown-up run must not flatten the part where the curves differ.
        scores = np.concatenate([result.scores for result in self.results if not result.diverged])
        top, bottom = scores.max(), np.percentile(scores, 4)
        if margin := 0.06 * (top - bottom):
            axes.set_ylim(bottom - margin, top + margin)
        axes.set_xlim(left=0)
        axes.set_title(self.terms, fontsize=10)
        add_legend(axes, title="final score (dashed: Euclidean)", fontsize=9, handlelength=4)

    def _draw_filters(self, axes: Any, result: Result) -> None:
        params, row = result.run.params, self.comparison.rows.x_train.shape[1:]
        if len(row) > 1:
            plotting.filters(params, None if self.comparison.kind == "cnn" else row, ax=axes)
            title = f"{axes.get_title()} of {self._label(result)}"
        else:
            # A table's features do not form an image, so the weight matrix is drawn, a row a unit.
            plotting.filters(first_weight(params)[None, :_MOST_UNITS], ax=axes).set_axis_on()
            axes.set(aspect="auto", xlabel="feature, from 0", ylabel="hidden unit")
            axes.locator_params(integer=True)
            title = f"weights of {self._label(result)} (white: positive, black: negative)"
        axes.set_title(title, fontsize=10)


def _best(results: Sequence[Result]) -> Result:
    return max((r for r in results if not r.diverged), key=lambda result: result.final.value)


def _is_tie(winner: Result, other: Result) -> bool:
    """Whether the choice of held-out rows, or the error of annealing, could explain the gap."""
    differences = winner.by_row - other.by_row
    standard_error = differences.std() / math.sqrt(len(differences))
    return winner.final.lower - other.final.upper <= 2 * standard_error


def _holds_from(result: Result, target: float) -> float:
    # The first crossing would reward a noisy curve for one lucky point.
    misses = [i for i, score in enumerate(result.scores) if score < target]
    return result.seconds[max(misses, default=-1) + 1]


def _writable(path: Path) -> Path:
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"--output {path} must end in one of {', '.join(_SUFFIXES)}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"--output {path}: there is no folder {path.parent}")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise PermissionError(f"--output {path} cannot be written")
    return path


def with_bounds(score: Estimate, width: int = 0) -> str:
    """A score, with its bounds unless it is exact."""
    bounds = "" if score.lower == score.upper else f" ({score.lower:.2f} to {score.upper:.2f})"
    return f"{score.value:{width}.2f}{bounds}"


def blank_figure(title: str) -> Any:
    """A figure that pyplot does not know, which would choose a back end and look for a display."""
    figures = import_extra("matplotlib.figure", "the plot")
    figure = figures.Figure(figsize=(11.5, 5), dpi=130, layout="constrained")
    figure.suptitle(literal(title), fontsize=14, fontweight="bold", **PLAIN)
    return figure


def draw_curve(axes: Any, history: dict[str, Any], y: str, optimizer: str, label: str) -> None:
    """One run's score against time, dashed if its optimizer is Euclidean."""
    line = "--" if optimizer in _EUCLIDEAN else "-"
    plotting.learning_curves(history, y, x="seconds", ax=axes, label=label, linestyle=line)
