"""What a comparison prints and draws."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .. import plotting
from .._extras import import_extra
from ..models import Estimate
from ..plotting._graphs import PLAIN, add_legend, literal
from ..plotting._grids import first_weight
from ..presets import RANK
from ._comparison import Comparison, Result

_EUCLIDEAN = ("sgd", "adagrad", "rmsprop", "adam")
_COLUMNS = "{:<13}{:>10}{:>8}{:>9}  {}"
_SUFFIXES = (".png", ".pdf", ".svg")
_MOST_UNITS = 32
# Cool for the Euclidean optimizers and warm for the spectral ones.
COLOURS = {
    "sgd": "#8c96a0",
    "adagrad": "#2a9d8f",
    "rmsprop": "#1f6fb5",
    "adam": "#274472",
    "ssd": "#d9b310",
    "ssd-f": "#9c6b30",
    "adaspectral": "#f08a24",
    "rmsspectral": "#d1273b",
    "muon": "#8e5bb5",
    "adamspectral": "#e0457b",
    "default": "#222222",
}


def heading(comparison: Comparison) -> str:
    """What is about to run, and the names of the columns."""
    lines = [comparison.data.note, f"{comparison.title}: {_terms(comparison)}."]
    if comparison.trials:
        lines.append(
            f"Step sizes that you did not give are the best of {comparison.trials} trials each, "
            "on held-out training rows."
        )
    lines.append("Seconds leave out trials, scoring, and the compiling that delays a first run.")
    has_ssd_f = any(contender.name == "ssd-f" for contender in comparison.contenders)
    matrices = [shape for shape in comparison.model.param_shapes().values() if len(shape) > 1]
    if has_ssd_f and all(min(shape[0], math.prod(shape[1:])) <= RANK for shape in matrices):
        lines.append(f"Rank {RANK} covers a model this small, so ssd-f is the same as ssd.")
    names = _COLUMNS.format("optimizer", "step size", "steps", "seconds", comparison.score_name)
    return "\n".join([*filter(None, lines), "", names])


def _terms(comparison: Comparison) -> str:
    steps, seconds, batch_size = comparison.steps, comparison.seconds, comparison.batch_size
    budget = f"{steps:,} steps" if steps else f"{seconds:g} s"
    return f"{budget} for each optimizer, in batches of {batch_size}, seed {comparison.seed}"


def with_bounds(score: Estimate, width: int = 0) -> str:
    """A score, with its bounds unless it is exact."""
    bounds = "" if score.lower == score.upper else f" ({score.lower:.2f} to {score.upper:.2f})"
    return f"{score.value:{width}.2f}{bounds}"


def row(comparison: Comparison, result: Result) -> str:
    """One contender's line."""
    (name, step_size), state = result.contender, result.run.state
    if error := result.diverged:
        outcome = f"diverged at step {error.step}, in {error.parameter}"
    else:
        outcome = with_bounds(result.final, len(comparison.score_name))
    size = f"{step_size:.3g}" if step_size else "-"
    return _COLUMNS.format(name, size, state.step, f"{state.seconds:.2f}", outcome)


def verdict(comparison: Comparison, results: Sequence[Result]) -> str:
    """The baseline's score, the best run, and how soon that matched the best Euclidean run."""
    baseline, floor = comparison.baseline()
    text = f"\nFor comparison, {baseline} would score {floor:.2f}.\n"
    winner = _best(results)
    if winner.final.value <= floor:
        return f"{text}No optimizer does better than that."
    text += f"Best: {_label(comparison, winner)}."
    others = [r for r in results if not r.diverged and r is not winner]
    if ties := [_label(comparison, r) for r in others if _is_tie(winner, r)]:
        text += f" Within two standard errors of it: {', '.join(ties)}."
    euclidean = [r for r in (winner, *others) if r.contender.name in _EUCLIDEAN]
    if not euclidean or _is_tie(winner, rival := _best(euclidean)):
        return text
    target = min(rival.scores[-1], winner.scores[-1])
    return (
        f"{text}\nIt holds {target:.2f} or better from {_holds_from(winner, target):.2f} s on;\n"
        f"the best Euclidean optimizer, {_label(comparison, rival)}, "
        f"from {_holds_from(rival, target):.2f} s on."
    )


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


def _label(comparison: Comparison, result: Result) -> str:
    """A contender's name, with its step size if another has the same name."""
    name, step_size = result.contender
    is_shared = sum(contender.name == name for contender in comparison.contenders) > 1
    return f"{name}={step_size:.3g}" if is_shared and step_size else name


def blank_figure() -> Any:
    """A figure for two panels."""
    # Not pyplot, which would choose a back end and might look for a display.
    figures = import_extra("matplotlib.figure", "the plot")
    return figures.Figure(figsize=(11.5, 5), dpi=130, layout="constrained")


def checked_output(output: str) -> Path:
    """A path to which a figure can be saved."""
    path = Path(os.path.expanduser(output))
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"--output {path} must end in one of {', '.join(_SUFFIXES)}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"--output {path}: there is no folder {path.parent}")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise PermissionError(f"--output {path} cannot be written")
    return path


def draw(comparison: Comparison, results: Sequence[Result]) -> Any:
    """The figure: every run's curve against time, and the best run's filters."""
    figure = blank_figure()
    figure.suptitle(literal(comparison.title), fontsize=14, fontweight="bold", **PLAIN)
    curves, filters = figure.subplots(1, 2, width_ratios=(1.6, 1))
    _draw_curves(curves, comparison, results)
    _frame_curves(curves, comparison, results)
    _draw_filters(filters, comparison, _best(results))
    return figure


def _draw_curves(axes: Any, comparison: Comparison, results: Sequence[Result]) -> None:
    winner, score = _best(results), comparison.score_name
    names = [result.contender.name for result in results]
    for i, (name, result) in enumerate(zip(names, results, strict=True)):
        outcome = "diverged" if result.diverged else f"{result.final.value:.2f}"
        plotting.learning_curves(
            {"seconds": result.seconds, score: result.scores},
            score,
            x="seconds",
            ax=axes,
            label=f"{_label(comparison, result)}: {outcome}",
            color=COLOURS[name] if len(set(names)) == len(names) else f"C{i}",
            linestyle="--" if name in _EUCLIDEAN else "-",
            linewidth=2.6 if result is winner else 1.6,
            marker="x" if result.diverged else "o",
            markevery=[-1] if result.scores else None,
        )


def _frame_curves(axes: Any, comparison: Comparison, results: Sequence[Result]) -> None:
    # A poor start or a blown-up run must not flatten the part where the curves differ.
    scores = np.concatenate([result.scores for result in results if not result.diverged])
    top, bottom = scores.max(), np.percentile(scores, 4)
    if margin := 0.06 * (top - bottom):
        axes.set_ylim(bottom - margin, top + margin)
    axes.set_xlim(left=0)
    axes.set_title(_terms(comparison), fontsize=10)
    add_legend(axes, title="final score (dashed: Euclidean)", fontsize=9, handlelength=4)


def _draw_filters(axes: Any, comparison: Comparison, result: Result) -> None:
    params, row = result.run.params, comparison.data.rows.x_train.shape[1:]
    if len(row) > 1:
        plotting.filters(params, None if comparison.kind == "cnn" else row, ax=axes)
        title = f"{axes.get_title()} of {_label(comparison, result)}"
    else:
        # A table's features do not form an image, so the weight matrix is drawn, a row a unit.
        weight = first_weight(params)[:_MOST_UNITS]
        plotting.filters(weight[None], ax=axes).set_axis_on()
        axes.set(aspect="auto", xlabel="feature, from 0", ylabel="hidden unit")
        axes.locator_params(integer=True)
        title = f"weights of {_label(comparison, result)} (white: positive, black: negative)"
    axes.set_title(title, fontsize=10)
