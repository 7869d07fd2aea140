"""Parameters whose leading axes count separate matrices, such as layers, experts or heads."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .. import _checks
from .._backend import Array, asarray_like, namespace, on_host
from .._kinds import storable
from .._tree import Leaves
from ._optimizer import Move, Optimizer, Request, Rule
from ._schedules import checked_learning_rate, rate_at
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
            if slot != SKIPPED
        }

    def _slot_shapes(self, shape: tuple[int, ...]) -> Shapes | None:
        shapes = self.rule._slot_shapes(shape[self.axes :])
        return shapes and {slot: shape[: self.axes] + own for slot, own in shapes.items()}

    def _init_slots(self, param: Array) -> Leaves:
        return self._joined([self.rule._init_slots(param[i]) for i in self._indices(param)], param)

    def _move(self, params: Leaves, request: Request) -> Iterator[Move]:
        rates = checked_learning_rate(request.extras.get("learning_rate", self.learning_rate))
        for name in filter(request.grads.__contains__, params):
            param, slots, step = params[name], request.state.slots[name], request.state.step
            shared = {SKIPPED: slots[SKIPPED]} if SKIPPED in slots else {}
            members, grads, own = {}, {}, {}
            for key, index in enumerate(self._indices(param)):
                members[str(key)], grads[str(key)] = param[index], request.grads[name][index]
                own[str(key)] = {
                    slot: x[index] for slot, x in slots.items() if slot != SKIPPED
                } | shared
            extras = {"learning_rate": rate_at(rates, name, int(step))}
            inner = Request(grads, State(step, own), extras, request.bridge, in_place=False)
            # The members are alike, so they are one group, and keep their order.
            moves = [*self.rule._move(members, inner)]
            xp, joined = namespace(param), self._joined([x for m in moves for x in m.slots], param)
            whole = xp.reshape(xp.stack([x for move in moves for x in move.params]), param.shape)
            peaks = xp.concat([_as_vector(move.peaks, param) for move in moves])
            yield Move([name], [whole], [joined | shared], xp.max(peaks, keepdims=True))


def _as_vector(peaks: Sequence[Array], like: Array) -> Array:
    return asarray_like([*map(float, peaks)], like) if on_host(peaks) else peaks
