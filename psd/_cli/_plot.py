"""The figure: every run's curve against time, and the best run's filters."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from .._extras import import_extra
from ._contenders import EUCLIDEAN
from ._experiment import Experiment
from ._table import label
from ._training import Result, best

Saver: TypeAlias = Callable[[Experiment, Sequence[Result]], Path]

_SUFFIXES = (".png", ".pdf", ".svg")
_MOST_FILTERS = 64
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


def saver(output: str) -> Saver:
    """A function that draws and saves the figure. What would stop it is raised now."""
    path = Path(os.path.expanduser(output))
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"--output {path} must end in one of {', '.join(_SUFFIXES)}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"--output {path}: there is no folder {path.parent}")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise PermissionError(f"--output {path} cannot be written")
    figure = blank_figure()

    def save(experiment: Experiment, results: Sequence[Result]) -> Path:
        figure.suptitle(experiment.title, fontsize=14, fontweight="bold")
        curves, filters = figure.subplots(1, 2, width_ratios=(1.6, 1))
        _draw_curves(curves, experiment, results)
        _draw_filters(filters, experiment, best(experiment, results))
        figure.savefig(path)
        return path

    return save


def _draw_curves(axes: Any, experiment: Experiment, results: Sequence[Result]) -> None:
    winner, sign = best(experiment, results), experiment.score.sign
    names = [result.contender.name for result in results]
    for i, (name, result) in enumerate(zip(names, results, strict=True)):
        outcome = "diverged" if result.diverged else f"{result.scores[-1]:.2f}"
        axes.plot(
            result.seconds,
            result.scores,
            color=COLOURS[name] if len(set(names)) == len(names) else f"C{i}",
            linestyle="--" if name in EUCLIDEAN else "-",
            linewidth=2.6 if result is winner else 1.6,
            marker="x" if result.diverged else "o",
            markevery=[-1] if result.scores else None,
            label=f"{label(experiment, result)}: {outcome}",
        )
    # A poor start or a blown-up run must not flatten the part where the curves differ.
    merits = sign * np.concatenate([result.scores for result in results if not result.diverged])
    top, bottom = merits.max(), np.percentile(merits, 4)
    if margin := 0.06 * (top - bottom):
        axes.set_ylim(sorted((sign * (bottom - margin), sign * (top + margin))))
    axes.set_xlim(left=0)
    axes.set(xlabel="training time (seconds)", ylabel=experiment.score_name)
    axes.set_title(experiment.terms, fontsize=10)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    corner = "lower right" if sign > 0 else "upper right"
    axes.legend(loc=corner, title="final score (dashed: Euclidean)", fontsize=9, handlelength=4)


def _draw_filters(axes: Any, experiment: Experiment, result: Result) -> None:
    params = result.run.params
    weight = params["weight"] if "weight" in params else params["0.weight"]
    filters = weight if weight.ndim == 4 else weight.reshape(-1, *experiment.data[0].shape[1:])
    axes.imshow(mosaic(filters[:_MOST_FILTERS]), interpolation="nearest")
    shown = f"{_MOST_FILTERS} of the " if len(filters) > _MOST_FILTERS else "the "
    axes.set_title(f"{shown}{len(filters)} filters of {label(experiment, result)}", fontsize=10)
    axes.set_axis_off()


def mosaic(filters: np.ndarray) -> np.ndarray:
    """One RGB image of ``(N, H, W, C)`` filters, each at full contrast with 0 as mid-grey."""
    count, height, width, _ = filters.shape
    columns = math.ceil(math.sqrt(count))
    image = np.ones((math.ceil(count / columns) * (height + 1), columns * (width + 1), 3))
    for i, weights in enumerate(filters):
        top, left = i // columns * (height + 1), i % columns * (width + 1)
        peak = np.abs(weights).max() or 1.0
        image[top : top + height, left : left + width] = (1 + weights / peak) / 2
    return image[:-1, :-1]
