"""One hidden unit's weights: as a sequence logo, or as a line."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _checks
from .._backend import to_numpy
from ._graphs import PLAIN, Axes, axes_or_new, count_along_x, finish_graph, literal
from ._grids import first_weight

# Amino acids by their chemistry: basic, acidic, polar, aromatic, aliphatic, and special.
_PROTEIN_COLOURS = {
    "KRH": "#0072b2",
    "DE": "#d55e00",
    "STNQ": "#009e73",
    "FWY": "#8e44ad",
    "AVILM": "#222222",
    "CGP": "#e69f00",
}
_BASE_COLOURS = {"A": "#009e73", "C": "#0072b2", "G": "#e69f00", "TU": "#d55e00"}
_OTHER_COLOUR = "#aaaaaa"
_LETTER_WIDTH = 0.9
_MOST_NAMES_ACROSS = 8


def logo(weight: Any, alphabet: str, unit: int = 0, *, ax: Axes | None = None) -> Axes:
    """Draw a hidden unit's weights as a sequence logo.

    A letter is as tall as its weight. Positive weights are stacked above the axis and negative
    ones below it, with the largest outermost. Sites are numbered from 1.

    Parameters
    ----------
    weight : array of shape (hidden, sites, classes) or (hidden, sites * classes), or parameters
        Those of an RBM with Potts units.
    alphabet : str
        One letter for each class, such as an `psd.datasets.Alignment`'s ``alphabet``.
    unit : int
        The hidden unit to draw, from 0.
    ax : matplotlib Axes or None
        By default that of a new, wide pyplot figure.

    Examples
    --------
    >>> weight = np.random.default_rng(0).standard_normal((3, 12, 5))
    >>> psd.plotting.logo(weight, "-ACGT", unit=2).get_title()
    'hidden unit 2'
    """
    if not isinstance(alphabet, str) or not alphabet:
        raise TypeError(f"alphabet must be a string of letters, not {alphabet!r}")
    row, classes = _unit_weights(weight, unit), len(alphabet)
    if row.size % classes or row.shape[1:] not in ((), (classes,)):
        raise ValueError(
            f"a unit's weights, of shape {row.shape}, do not fit an alphabet of {classes} letters"
        )
    row = row.reshape(-1, classes)
    ax = axes_or_new(ax, figsize=(np.clip(len(row) / 4, 5, 40), 2.6))
    ax.add_collection(_letters(row, alphabet))
    ax.axhline(0, color="black", linewidth=0.6)
    ax.autoscale_view()
    if not row.any():
        ax.set_ylim(-1, 1)
    ax.set(xlim=(0.4, len(row) + 0.6), title=f"hidden unit {unit}")
    count_along_x(ax)
    finish_graph(ax, "site", "weight").grid(False)
    return ax


def _letters(weights: np.ndarray, alphabet: str) -> Any:
    """The outlines of a logo's letters, as one collection."""
    from matplotlib.collections import PathCollection
    from matplotlib.path import Path

    groups = _BASE_COLOURS if set(alphabet) <= set("-ACGTUN") else _PROTEIN_COLOURS
    palette = {letter: colour for letters, colour in groups.items() for letter in letters}
    glyphs, paths, colours = [_glyph(letter) for letter in alphabet], [], []
    for site, column in enumerate(weights, 1):
        below = above = 0.0
        for k in sorted(np.flatnonzero(column), key=lambda k: abs(column[k])):
            below, above = below + min(column[k], 0), above + max(column[k], 0)
            corner = site - _LETTER_WIDTH / 2, below if column[k] < 0 else above - column[k]
            vertices, codes = glyphs[k]
            paths.append(Path(corner + vertices * (_LETTER_WIDTH, abs(column[k])), codes))
            colours.append(palette.get(alphabet[k], _OTHER_COLOUR))
    return PathCollection(paths, facecolors=colours, linewidths=0)


def _glyph(letter: str) -> tuple[np.ndarray, np.ndarray]:
    """The vertices of a letter's outline, stretched to the unit square, and their path codes."""
    from matplotlib.font_manager import FontProperties
    from matplotlib.path import Path
    from matplotlib.textpath import text_to_path

    # This font comes with matplotlib, and its I has serifs. A stretched dash would be a block.
    font = FontProperties(family="DejaVu Sans Mono", weight="bold")
    sign = "\N{WHITE SQUARE}" if letter in "-. " else letter
    vertices, codes = map(np.asarray, text_to_path.get_text_path(font, sign, ismath=False))
    # The vertex that closes an outline is not drawn, and may be anywhere.
    drawn = vertices[codes != Path.CLOSEPOLY]
    return (vertices - drawn.min(axis=0)) / np.ptp(drawn, axis=0), codes


def profile(
    weight: Any,
    unit: int = 0,
    *,
    x: Sequence[Any] | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw a hidden unit's weights as a line, for data that is not an image.

    Parameters
    ----------
    weight : array of shape (out, in), or a model's parameters
        Given parameters, it draws the first layer's weight.
    unit : int
        The hidden unit to draw, from 0.
    x : sequence of ``in`` numbers or names, or None
        What the inputs stand for, such as wavelengths or a table's columns. By default 0, 1, 2, ...
    ax : matplotlib Axes or None
        By default that of a new pyplot figure. The line is added to any that it has.
    **style
        For ``Axes.plot``, such as ``marker="o"``. A ``label`` replaces the unit's number.

    Examples
    --------
    >>> psd.plotting.profile([[0.5, -1.0, 2.0]], x=[400, 500, 600]).lines[0].get_ydata()
    array([ 0.5, -1. ,  2. ])
    """
    row = _unit_weights(weight, unit)
    if row.ndim != 1:
        raise ValueError(f"a unit's weights have shape {row.shape}; draw them with logo or filters")
    inputs = np.arange(len(row)) if x is None else to_numpy(_checks.array("x", x))
    if inputs.shape != row.shape:
        raise ValueError(f"x must have one entry for each of {len(row)} inputs, not {inputs.shape}")
    ax, label = axes_or_new(ax), literal(style.pop("label", f"hidden unit {unit}"))
    if inputs.dtype.kind in "OSU":
        names, inputs = [literal(name) for name in inputs], np.arange(len(row))
        ax.set_xticks(inputs, names, rotation=90 * (len(row) > _MOST_NAMES_ACROSS), **PLAIN)
    elif x is None:
        count_along_x(ax)
    ax.plot(inputs, row, label=label, **style)
    return finish_graph(ax, "input", "weight")


def _unit_weights(weight: Any, unit: int) -> np.ndarray:
    weight = _checks.numeric("weight", first_weight(weight))
    if weight.ndim < 2 or 0 in weight.shape:
        raise ValueError(f"weight must have a row for each unit, not shape {tuple(weight.shape)}")
    if _checks.count("unit", unit, 0) >= weight.shape[0]:
        raise ValueError(f"unit must be below {weight.shape[0]}, the number of units, not {unit}")
    row = to_numpy(weight[unit, ...]).astype(np.float64)
    _checks.require_finite("weight", np.abs(row).max())
    return row
