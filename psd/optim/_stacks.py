"""Stacks of matrices: those that a step makes, and parameters whose leading axes count layers."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .. import _checks
from .._backend import Array, asarray_like, namespace, on_host
from .._kinds import storable
from .._tree import Leaves
from ._optimizer import Move, Optimizer, Request, Rule
from ._state import SKIPPED, Shapes, State


def joined(members: Sequence[Array], stack: tuple[int, ...] | None = None) -> Array:
    """Arrays of one shape along new leading axes. It is several times faster than `stack`."""
    xp, shape = namespace(members[0]), members[0].shape
    whole = xp.concat(members) if shape else xp.stack(members)
    return xp.reshape(whole, (stack or (len(members),)) + shape)


def joined_slots(members: Sequence[Leaves], stack: tuple[int, ...] | None = None) -> Leaves:
    """Each of the members' arrays, `joined`."""
    return {k: joined([own[k] for own in members], stack) for k in members[0] if k != SKIPPED}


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

    def _members(self, stack: Array) -> Leaves:
        indices = itertools.product(*map(range, stack.shape[: self.axes]))
        return {str(index): stack[(*index, ...)] for index in indices}

    def _slot_shapes(self, shape: tuple[int, ...]) -> Shapes | None:
        shapes = self.rule._slot_shapes(shape[self.axes :])
        return shapes and {slot: shape[: self.axes] + own for slot, own in shapes.items()}

    def _init_slots(self, param: Array) -> Leaves:
        members = self._members(param).values()
        return joined_slots([*map(self.rule._init_slots, members)], param.shape[: self.axes])

    def _move(self, params: Leaves, request: Request) -> Iterator[Move]:
        for (step, rate), names in request.cohorts(params, self.learning_rate).items():
            for name in names:
                yield self._move_members(name, params[name], request, step, rate)

    def _move_members(
        self, name: str, param: Array, request: Request, step: int, rate: float
    ) -> Move:
        xp, stack, slots = namespace(param), param.shape[: self.axes], request.state.slots[name]
        members, grads = self._members(param), self._members(request.grads[name])
        split = {slot: self._members(x) for slot, x in slots.items() if slot != SKIPPED}
        state = State(step, {key: {slot: x[key] for slot, x in split.items()} for key in members})
        inner = Request(grads, state, {"learning_rate": rate}, request.bridge, in_place=False)
        # The members are alike, so they keep their order.
        _, *results, peaks = zip(*self.rule._move(members, inner), strict=True)
        moved, new = ([*itertools.chain(*parts)] for parts in results)
        if on_host(param):
            peaks = (asarray_like([float(x) for own in peaks for x in own], param),)
        peak = xp.max(xp.concat(peaks), keepdims=True)
        return Move([name], [joined(moved, stack)], [slots | joined_slots(new, stack)], peak)
