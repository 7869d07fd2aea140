"""What the sharp step does to a gradient."""

from typing import Any

import numpy as np

from .. import _checks
from .._backend import to_numpy
from ..linalg import approx_sharp, sharp
from ._axes import Axes, axes_or_new, count_along_x, finish_graph

_MOST_MARKERS = 64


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

    Returns
    -------
    Axes

    Examples
    --------
    >>> before, after = psd.plotting.spectrum(np.diag([3.0, -4.0])).lines
    >>> before.get_ydata(), after.get_ydata()
    (array([4., 3.]), array([7., 7.]))
    """
    matrix = _checked_matrix(gradient)
    before = _singular_values(matrix)
    curves = [
        ("gradient", before, "-"),
        ("after the sharp step", _singular_values(sharp(matrix)), "-"),
    ]
    if rank is not None:
        step = approx_sharp(matrix, rank=rank, rng=0)
        curves.append((f"after the sharp step of rank {rank}", _singular_values(step), "--"))
    ax, marker = axes_or_new(ax), "." if len(before) <= _MOST_MARKERS else None
    for label, values, line in curves:
        # Beyond the gradient's rank, a step has only magnified rounding errors.
        values = values[: len(before)]
        ax.semilogy(np.arange(1, len(values) + 1), values, line, marker=marker, label=label)
    count_along_x(ax)
    return finish_graph(ax, "direction, from the largest", "singular value")


def _checked_matrix(gradient: Any) -> np.ndarray:
    array = to_numpy(_checks.floats("gradient", gradient, allow_complex=True))
    if array.ndim < 2 or not array.size:
        raise ValueError(f"gradient must be a matrix or filters, not have shape {array.shape}")
    if not _checks.require_finite("gradient", np.abs(array).max()):
        raise ValueError("gradient is zero, so it has no spectrum")
    return array.reshape(len(array), -1)


def _singular_values(matrix: np.ndarray) -> np.ndarray:
    values = np.linalg.svdvals(matrix)
    shares = values / values[0]
    # Rounding each entry moves a singular value by at most eps times the Frobenius norm.
    return values[shares > np.finfo(values.dtype).eps * np.linalg.norm(shares)]
