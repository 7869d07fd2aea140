"""Stacks of matrices: those that a step makes, and parameters whose leading axes count layers."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from .. import _checks, _kernels
from .._backend import Array, asarray_like, namespace, on_host, reshaped
from .._kinds import storable
from .._tree import Leaves
from ._optimizer import Cohort, Group, Moved, Optimizer, Request
from ._state import SKIPPED, Shapes


def joined(members: Sequence[Array], stack: tuple[int, ...] | None = None) -> Array:
    """Arrays of one shape along new leading axes. It is several times faster than `stack`."""
    whole = _kernels.concatenate(members, flattens=not (shape := members[0].shape))
    return reshaped(whole, (stack or (len(members),)) + shape)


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

    def _groups(self, params: Leaves) -> list[Group]:
        axes = self.stack_axes
        stacks = {name: x for name, x in params.items() if x.ndim > axes and 0 not in x.shape}
        members = {name: x[(0,) * axes + (...,)] for name, x in stacks.items()}
        return self.optimizer._groups({k: x for k, x in params.items() if k not in stacks}) + [
            _Members(group, axes, {name: stacks[name]})
            for group in self.optimizer._groups(members)
            for name in group.names
        ]


def stacked(optimizer: Optimizer, stack_axes: int) -> Optimizer:
    """The optimizer, for parameters that have this many leading axes of separate members."""
    is_plain = _checks.count("stack_axes", stack_axes, minimum=0) == 0
    return optimizer if is_plain else Stacked(optimizer, stack_axes)


def _members(x: Array, stack: tuple[int, ...]) -> list[Array]:
    return [x[(*index, ...)] for index in itertools.product(*map(range, stack))]


class _Members(Group):
    """One parameter, whose members are moved by the group that each would join alone.

    Their slots are stacked as they are.
    """

    def __init__(self, inner: Group, axes: int, params: Leaves) -> None:
        super().__init__(inner.rule, params)
        self.inner, self.axes = inner, axes

    def slot_shapes(self, shape: tuple[int, ...]) -> Shapes | None:
        shapes = self.inner.slot_shapes(shape[self.axes :])
        return shapes and {slot: shape[: self.axes] + own for slot, own in shapes.items()}

    def init_slots(self, param: Array) -> Leaves:
        stack = param.shape[: self.axes]
        return joined_slots([*map(self.inner.init_slots, _members(param, stack))], stack)

    def move(self, cohort: Cohort, request: Request) -> Moved:
        (param,), (gradient,), (slots,), step, rate = cohort
        xp, stack = namespace(param), param.shape[: self.axes]
        members, grads = _members(param, stack), _members(gradient, stack)
        split = {slot: _members(x, stack) for slot, x in slots.items() if slot != SKIPPED}
        dicts = [{slot: x[i] for slot, x in split.items()} for i in range(len(members))]
        moved: list[Array] = []
        peaks, size = [], self.inner.capacity
        for start in range(0, len(members), size):
            some = slice(start, start + size)
            new, own = self.inner.move(
                (members[some], grads[some], dicts[some], step, rate), request
            )
            moved += new
            peaks.append(asarray_like([*map(float, own)], param) if on_host(param) else own)
        slots |= joined_slots(dicts, stack)
        return [joined(moved, stack)], xp.max(xp.concat(peaks), keepdims=True)
