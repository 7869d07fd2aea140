"""The figure: every run's curve against time, and the best run's filters."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .. import plotting
from .._extras import import_extra
from ..plotting._graphs import PLAIN, add_legend, literal
from ..plotting._grids import first_weight
from ._contenders import EUCLIDEAN
from ._experiment import Experiment
from ._table import label
from ._training import Result, best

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


def comparison(experiment: Experiment, results: Sequence[Result]) -> Any:
    """The figure."""
    figure = blank_figure()
    figure.suptitle(literal(experiment.title), fontsize=14, fontweight="bold", **PLAIN)
    curves, filters = figure.subplots(1, 2, width_ratios=(1.6, 1))
    _draw_curves(curves, experiment, results)
    _frame_curves(curves, experiment, results)
    _draw_filters(filters, experiment, best(experiment, results))
    return figure


def _draw_curves(axes: Any, experiment: Experiment, results: Sequence[Result]) -> None:
    winner, score = best(experiment, results), experiment.score_name
    names = [result.contender.name for result in results]
    for i, (name, result) in enumerate(zip(names, results, strict=True)):
        outcome = "diverged" if result.diverged else f"{result.scores[-1]:.2f}"
        plotting.learning_curves(
            {"seconds": result.seconds, score: result.scores},
            score,
            x="seconds",
            ax=axes,
            label=f"{label(experiment, result)}: {outcome}",
            color=COLOURS[name] if len(set(names)) == len(names) else f"C{i}",
            linestyle="--" if name in EUCLIDEAN else "-",
            linewidth=2.6 if result is winner else 1.6,
            marker="x" if result.diverged else "o",
            markevery=[-1] if result.scores else None,
        )


def _frame_curves(axes: Any, experiment: Experiment, results: Sequence[Result]) -> None:
    # A poor start or a blown-up run must not flatten the part where the curves differ.
    sign = experiment.score.sign
    merits = sign * np.concatenate([result.scores for result in results if not result.diverged])
    top, bottom = merits.max(), np.percentile(merits, 4)
    if margin := 0.06 * (top - bottom):
        axes.set_ylim(sorted((sign * (bottom - margin), sign * (top + margin))))
    axes.set_xlim(left=0)
    axes.set_title(experiment.terms, fontsize=10)
    add_legend(axes, title="final score (dashed: Euclidean)", fontsize=9, handlelength=4)


def _draw_filters(axes: Any, experiment: Experiment, result: Result) -> None:
    params, row = result.run.params, experiment.data[0].shape[1:]
    if len(row) > 1:
        plotting.filters(params, None if experiment.kind == "cnn" else row, ax=axes)
        title = f"{axes.get_title()} of {label(experiment, result)}"
    else:
        # A table's features have no places in an image, so each unit is one row of a single one.
        weight = first_weight(params)[:_MOST_UNITS]
        plotting.filters(weight[None], ax=axes).set_axis_on()
        axes.set(aspect="auto", xlabel="feature, from 0", ylabel="hidden unit")
        axes.locator_params(integer=True)
        title = f"weights of {label(experiment, result)} (white: positive, black: negative)"
    axes.set_title(title, fontsize=10)
