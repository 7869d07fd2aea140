"""What an optimizer carries from step to step."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import _tree
from .._backend import Array, asarray_like, namespace, require_same_place
from .._tree import Leaves

# Counts a parameter's gradients that were None. It joins the slots with the first of them.
SKIPPED = "skipped"


class State(NamedTuple):
    """What an optimizer carries from step to step.

    Attributes
    ----------
    step : int
        How many steps have been taken.
    slots : dict of dicts of arrays
        By parameter name, then ``"momentum"``, ``"square"`` or ``"sketch"``, as the optimizer
        needs. ``"skipped"`` counts a parameter's gradients that were None, if it has had any.
    """

    step: int
    slots: dict[str, Leaves]


def gradients_seen(slots: Leaves, step: int) -> int:
    """How many gradients have entered a parameter's slots before this step."""
    return step - int(slots[SKIPPED]) if SKIPPED in slots else step


def _skipping(slots: Leaves, param: Array) -> Leaves:
    if SKIPPED in slots:
        count = slots[SKIPPED]
        return slots | {SKIPPED: namespace(count).asarray(count + 1)}
    return slots | {SKIPPED: asarray_like(1, param)} if slots else slots


def next_state(state: State, params: Leaves, slots: dict[str, Leaves]) -> State:
    """The state after a step, given the new slots of the parameters that had gradients."""
    if len(slots) < len(params):
        slots = {
            name: slots[name] if name in slots else _skipping(state.slots[name], param)
            for name, param in params.items()
        }
    return State(state.step + 1, slots)


def _fits(slots: Leaves, shapes: Mapping[str, tuple[int, ...]], param: Array) -> bool:
    """The usual case, decided without preparing any message."""
    if len(slots) != len(shapes) or type(param) is not np.ndarray:
        return False
    for name, shape in shapes.items():
        slot = slots.get(name)
        if type(slot) is not np.ndarray or slot.shape != shape or slot.dtype != param.dtype:
            return False
    return True


def require_state(rules: Mapping[str, Any], params: Leaves, state: State) -> None:
    """Refuse a state that belongs to other parameters or another optimizer."""
    if not isinstance(state, State):
        raise TypeError(f"state must come from the optimizer's init or step, not {type(state)}")
    _tree.require_names("state", state.slots, params)
    for name, param in params.items():
        slots, shapes = state.slots[name], rules[name].slot_shapes(param.shape)
        if _fits(slots, shapes, param):
            continue
        slots = {slot: array for slot, array in slots.items() if slot != SKIPPED}
        _tree.require_shapes(f"state[{name!r}]", slots, shapes)
        require_same_place({f"params[{name!r}]": param, **slots})
        if any(slot.dtype != param.dtype for slot in slots.values()):
            raise TypeError(f"state[{name!r}] was made for another dtype than {param.dtype}")
