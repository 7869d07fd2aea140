"""Parameters whose leading axes count separate matrices, such as layers, experts or heads."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .. import _checks
from .._backend import Array, namespace
from .._foreign import Bridge
from .._kinds import storable
from .._tree import Leaves
from ._optimizer import Moves, Optimizer, Rule
from ._state import SKIPPED, Shapes, State


@storable("stacked")
@dataclass(frozen=True)
class Stacked(Optimizer):
    """An optimizer that gives each member of a stack the step that it would take alone."""

    optimizer: Optimizer
    stack_axes: int

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, Optimizer):
            raise TypeError(f"optimizer must be one of psd's, not {self.optimizer!r}")
        _checks.store(self, stack_axes=_checks.count("stack_axes", self.stack_axes))

    def _groups(self, params: Leaves) -> list[tuple[Rule, Leaves]]:
        axes = self.stack_axes
        stacks = {name: x for name, x in params.items() if x.ndim > axes and 0 not in x.shape}
        members = {name: x[(0,) * axes + (...,)] for name, x in stacks.items()}
        return self.optimizer._groups({k: x for k, x in params.items() if k not in stacks}) + [
            (EachMember(rule, axes), {name: stacks[name] for name in own})
            for rule, own in self.optimizer._groups(members)
        ]


def stacked(optimizer: Optimizer, stack_axes: int) -> Optimizer:
    """The optimizer, for parameters that have this many leading axes of separate members."""
    is_plain = _checks.count("stack_axes", stack_axes, minimum=0) == 0
    return optimizer if is_plain else Stacked(optimizer, stack_axes)


@dataclass(frozen=True)
class EachMember(Rule):
    """A rule applied to each member of a stack. Its slots are stacked in the same way."""

    rule: Rule
    axes: int

    def __post_init__(self) -> None:
        _checks.store(self, learning_rate=self.rule.learning_rate)

    def _indices(self, param: Array) -> list[tuple[Any, ...]]:
        return [(*index, ...) for index in itertools.product(*map(range, param.shape[: self.axes]))]

    def _joined(self, members: Sequence[Leaves], param: Array) -> Leaves:
        xp, leading = namespace(param), param.shape[: self.axes]
        return {
            slot: xp.reshape(xp.stack([own[slot] for own in members]), leading + first.shape)
            for slot, first in members[0].items()
        }

    def _slot_shapes(self, shape: tuple[int, ...]) -> Shapes | None:
        shapes = self.rule._slot_shapes(shape[self.axes :])
        return shapes and {slot: shape[: self.axes] + own for slot, own in shapes.items()}

    def _init_slots(self, param: Array) -> Leaves:
        return self._joined([self.rule._init_slots(param[i]) for i in self._indices(param)], param)

    def _move(
        self,
        params: Leaves,
        grads: Leaves,
        state: State,
        extras: Mapping[str, Any],
        bridge: Bridge | None,
    ) -> Moves:
        def move(name: str, index: tuple[Any, ...]) -> tuple[Array, Leaves, Array]:
            slots = {k: x if k == SKIPPED else x[index] for k, x in state.slots[name].items()}
            member = {name: params[name][index]}, {name: grads[name][index]}
            return self.rule._move(*member, State(state.step, {name: slots}), extras, bridge)[name]

        moves = {}
        for name in filter(grads.__contains__, params):
            param, xp = params[name], namespace(params[name])
            moved, slots, peaks = zip(*(move(name, i) for i in self._indices(param)), strict=True)
            joined = self._joined(slots, param)
            if SKIPPED in joined:
                joined[SKIPPED] = state.slots[name][SKIPPED]
            whole = xp.reshape(xp.stack(moved), param.shape)
            moves[name] = whole, joined, functools.reduce(xp.maximum, peaks)
        return moves
