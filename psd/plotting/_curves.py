"""Learning curves."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import _checks
from ..training import Run
from ._axes import Axes, axes_or_new, count_along_x, finish_graph, literal

_X_NAMES = {"step": "step", "epoch": "epoch", "seconds": "training time (seconds)"}


def learning_curves(
    runs: Any, y: str = "loss", *, x: str = "step", ax: Axes | None = None, **style: Any
) -> Axes:
    """Draw one entry of each run's history against steps or time.

    Parameters
    ----------
    runs : Run, or a dict or list of them
        A dict's keys make the legend, and are shown as they are. A history, which is a dict of
        lists, may stand for a run.
    y : str
        The entry to draw, such as ``"validation_accuracy"``.
    x : {"step", "epoch", "seconds"}
    ax : matplotlib Axes or None
        By default that of a new pyplot figure. Curves that it has already stay.
    **style
        For ``Axes.plot``, such as ``linestyle="--"``.

    Returns
    -------
    Axes

    Examples
    --------
    >>> def bowl(w, batch, rng):
    ...     return (w * w).sum() / 2, w
    >>> run = psd.fit(bowl, params=np.ones(2), optimizer=psd.optim.sgd(0.5), steps=3)
    >>> psd.plotting.learning_curves({"sgd": run}).lines[0].get_ydata()
    array([1.    , 0.25  , 0.0625])
    """
    _checks.choice("x", x, _X_NAMES)
    label = style.pop("label", None)
    curves = [(name, _points(run, x, y)) for name, run in _named(runs, label)]
    ax = axes_or_new(ax)
    for name, points in curves:
        # A curve of one point would be invisible.
        marker: dict[str, Any] = {"marker": "o"} if len(points[0]) == 1 else {}
        ax.plot(*points, label=None if name is None else literal(name), **marker | style)
    if x == "step":
        count_along_x(ax)
    return finish_graph(ax, _X_NAMES[x], y.replace("validation_", "validation ", 1))


def _named(runs: Any, label: str | None) -> list[tuple[Any, Any]]:
    if isinstance(runs, Mapping) and all(isinstance(run, Run | Mapping) for run in runs.values()):
        named = list(runs.items())
    elif isinstance(runs, list | tuple):
        named = [(f"run {number}", run) for number, run in enumerate(runs, 1)]
    else:
        return [(label, runs)]
    if not named:
        raise ValueError("runs is empty")
    if label is not None:
        raise TypeError("label= is for one run; to name several, give a dict of them")
    return named


def _points(run: Any, x: str, y: str) -> tuple[np.ndarray, np.ndarray]:
    history = run.history if isinstance(run, Run) else run
    if not isinstance(history, Mapping):
        raise TypeError(f"runs must hold results of psd.fit or histories, not {type(run).__name__}")
    across, up = (
        _checks.numeric(f"the history's {key!r}", history[_checks.choice(name, key, history)])
        for name, key in (("x", x), ("y", y))
    )
    if across.ndim != 1 or across.shape != up.shape:
        raise ValueError(f"the history's {x!r} has shape {across.shape}, but its {y!r} {up.shape}")
    return across, up
