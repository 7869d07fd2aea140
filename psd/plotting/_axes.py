"""What the pictures share: their Axes, and text that is shown as it is."""

from typing import TYPE_CHECKING, Any

from .._extras import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes = Any

# The Text properties under which the result of `literal` is right, whatever the user's rcParams.
PLAIN: dict[str, Any] = {"usetex": False, "parse_math": True}


def axes_or_new(ax: Axes | None) -> Axes:
    """The given Axes, or that of a new pyplot figure."""
    if ax is None:
        return import_extra("matplotlib.pyplot", "plotting").subplots(layout="constrained")[1]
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
    # Named outright, "best" does not warn that it is slow on long curves.
    for text in ax.legend(**{"loc": "best"} | options).get_texts():
        text.update(PLAIN)


def count_along_x(ax: Axes) -> None:
    """Put the horizontal ticks on whole numbers."""
    if ax.get_xscale() == "linear":
        ax.locator_params(axis="x", integer=True)
