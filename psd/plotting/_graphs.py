"""Line graphs: learning curves, and a gradient's spectrum."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import _checks, _kernels
from .._backend import to_numpy
from .._extras import import_extra
from ..linalg import approx_sharp, sharp
from ..training import Run

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes = Any

# The Text properties under which the result of `literal` is right, whatever the user's rcParams.
PLAIN: dict[str, Any] = {"usetex": False, "parse_math": True}
_X_NAMES = {"step": "step", "epoch": "epoch", "seconds": "training time (seconds)"}
_MOST_MARKERS = 64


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
        By default that of a new pyplot figure. The curves are added to any that it has.
    **style
        For ``Axes.plot``, such as ``linestyle="--"``.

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


def spectrum(gradient: Any, *, rank: int | None = None, ax: Axes | None = None) -> Axes:
    """Draw a gradient's singular values, and those of its sharp step, on a logarithmic scale.

    The step gives every direction that the gradient has the same size, the sum of all its values.
    Values that are zero to rounding are left out.

    Parameters
    ----------
    gradient : array of shape (out, ...)
        With three or more axes it is one ``out × rest`` matrix, as for the optimizers.
    rank : int or None
        Also draw `psd.approx_sharp` of this rank.
    ax : matplotlib Axes or None
        By default that of a new pyplot figure.

    Examples
    --------
    >>> before, after = psd.plotting.spectrum(np.diag([3.0, -4.0])).lines
    >>> before.get_ydata(), after.get_ydata()
    (array([4., 3.]), array([7., 7.]))
    """
    array = to_numpy(_checks.floats("gradient", gradient, allow_complex=True))
    if array.ndim < 2 or not array.size:
        raise ValueError(f"gradient must be a matrix or filters, not have shape {array.shape}")
    if not _checks.require_finite("gradient", np.abs(array).max()):
        raise ValueError("gradient is zero, so it has no spectrum")
    before = _singular_values(matrix := array.reshape(len(array), -1))
    curves = {"gradient": before, "after the sharp step": _singular_values(sharp(matrix))}
    if rank is not None:
        step = approx_sharp(matrix, rank=rank, rng=0)
        curves[f"after the sharp step of rank {rank}"] = _singular_values(step)
    ax, marker = axes_or_new(ax), "." if len(before) <= _MOST_MARKERS else None
    for (label, values), line in zip(curves.items(), ("-", "-", "--"), strict=False):
        # Beyond the gradient's rank, a step has only magnified rounding errors.
        values = values[: len(before)]
        ax.semilogy(np.arange(1, len(values) + 1), values, line, marker=marker, label=label)
    count_along_x(ax)
    return finish_graph(ax, "direction, from the largest", "singular value")


def _singular_values(matrix: np.ndarray) -> np.ndarray:
    values = _kernels.svd(matrix)[1]
    shares = values / values[0]
    # Rounding each entry moves a singular value by at most eps times the Frobenius norm.
    return values[shares > np.finfo(values.dtype).eps * np.linalg.norm(shares)]


def axes_or_new(ax: Axes | None, **figure: Any) -> Axes:
    """The given Axes, or that of a new pyplot figure."""
    if ax is None:
        pyplot = import_extra("matplotlib.pyplot", "plotting")
        return pyplot.subplots(layout="constrained", **figure)[1]
    if not isinstance(ax, import_extra("matplotlib.axes", "plotting").Axes):
        raise TypeError(f"ax must be one matplotlib Axes, not {type(ax).__name__}")
    return ax


def literal(text: object) -> str:
    """Text that matplotlib neither reads as a formula nor leaves out of a legend."""
    # Escaped in the string itself, so that it also survives the user's own call of `legend`.
    escaped = str(text).replace("$", r"\$")
    return f"\N{ZERO WIDTH SPACE}{escaped}" if escaped.startswith("_") else escaped


def finish_graph(ax: Axes, x_name: str, y_name: str) -> Axes:
    """Name the axes, and add a light grid and a legend of the lines that have labels."""
    ax.set_xlabel(literal(x_name), **PLAIN)
    ax.set_ylabel(literal(y_name), **PLAIN)
    ax.grid(alpha=0.25)
    ax.spines[["top", "right"]].set_visible(False)
    if ax.get_legend_handles_labels()[0]:
        add_legend(ax)
    return ax


def add_legend(ax: Axes, **options: Any) -> None:
    """A legend of labels that came from `literal`."""
    # On long curves, matplotlib warns that "best" is slow, unless it is asked for by name.
    for text in ax.legend(**{"loc": "best"} | options).get_texts():
        text.update(PLAIN)


def count_along_x(ax: Axes) -> None:
    """Put the horizontal ticks on whole numbers."""
    if ax.get_xscale() == "linear":
        ax.locator_params(axis="x", integer=True)
