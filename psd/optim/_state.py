"""What an optimizer carries from step to step, and the check that it fits."""

from typing import NamedTuple

from .. import _tree
from .._backend import Array, require_same_place
from .._kinds import storable
from .._tree import Leaves

Shapes = dict[str, tuple[int, ...]]

# Counts a parameter's gradients that were None. It joins the slots with the first of them, as a
# Python integer, which can be read without waiting for a device.
SKIPPED = "skipped"
# Small slots that version 1 checkpoints lack. Their readers have defaults.
UNIT, PEAKS = "unit", "peaks"


@storable("optimizer_state")
class State(NamedTuple):
    """What psd's optimizers carry from step to step.

    Attributes
    ----------
    step : int
        How many steps have been taken.
    slots : dict of dicts of arrays
        By parameter name, what the optimizer's parts remember. `Momentum` keeps ``"momentum"``,
        `Preconditioner` keeps ``"square"`` and ``"unit"``, `Spectral` keeps ``"sketch"``, and a
        normalised step of `steepest` keeps ``"peaks"``. The integer ``"skipped"`` counts a
        parameter's gradients that were None, if it has had any.
    """

    step: int
    slots: dict[str, Leaves]


def require_skipped(name: str, state: State) -> None:
    """Refuse a count of missing gradients that no run could have reached."""
    count = state.slots[name][SKIPPED]
    if getattr(count, "shape", ()) != () or not 0 <= int(count) == count <= int(state.step):
        raise ValueError(f"state[{name!r}][{SKIPPED!r}] must be a whole number up to the step")


def require_slots(argument: str, slots: Leaves, shapes: Shapes, param: Array) -> None:
    """Refuse slots that belong to another parameter or another optimizer."""
    slots = {slot: array for slot, array in slots.items() if slot != SKIPPED}
    if others := [slot for slot, array in slots.items() if not hasattr(array, "dtype")]:
        raise TypeError(f"{argument}[{others[0]!r}] must be an array")
    shapes = {slot: x for slot, x in shapes.items() if slot in slots or slot not in (UNIT, PEAKS)}
    _tree.require_shapes(argument, slots, shapes)
    require_same_place({"its parameter": param} | {f"{argument}[{k!r}]": slots[k] for k in slots})
    if any(slot.dtype != param.dtype for slot in slots.values()):
        raise TypeError(f"{argument} was made for another dtype than {param.dtype}")
