"""The lines and the figure that report a reproduction."""

from collections.abc import Sequence
from typing import Any

from .._plot import COLOURS

COLUMNS = "{:<13}{:>8}{:>9}  {}"


def _outcome(result: dict[str, Any]) -> str:
    if result["score"] is None:
        return "diverged"
    is_exact = result["lower"] == result["upper"]
    bounds = "" if is_exact else f" ({result['lower']:.2f} to {result['upper']:.2f})"
    return f"{result['score']:.2f}{bounds}"


def row(result: dict[str, Any]) -> str:
    """One run's line."""
    seconds = f"{result['seconds']:.1f}"
    return COLUMNS.format(result["optimizer"], result["steps"], seconds, _outcome(result))


def draw(
    figure: Any,
    results: Sequence[dict[str, Any]],
    curve_name: str,
    score_name: str,
    target: float | None,
) -> None:
    """Each run's curve, and its final score with its bounds, both against training time."""
    curves, finals = figure.subplots(1, 2)
    for result in results:
        colour, curve = COLOURS[result["optimizer"]], result["curve"]
        label = f"{result['optimizer']}, {result['steps']:,} steps: {_outcome(result)}"
        curves.plot(curve["seconds"], curve["value"], color=colour, marker=".", label=label)
        if (score := result["score"]) is not None:
            reach = [[score - result["lower"]], [result["upper"] - score]]
            finals.errorbar(result["seconds"], score, reach, color=colour, marker="o", capsize=4)
    if target is not None:
        finals.axhline(target, color="grey", linestyle=":")
    for axes, name in (curves, curve_name), (finals, f"final {score_name}"):
        axes.set(xlabel="training time (seconds)", ylabel=name)
        axes.set_xlim(0, 1.05 * max(result["seconds"] for result in results) or None)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    curves.legend(fontsize=8)
