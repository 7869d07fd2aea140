"""One process's part of a batch, when several split it."""

from collections.abc import Callable
from typing import NamedTuple

from .. import _keys
from .._backend import Array, device_of, namespace, take_rows
from .._tree import Leaves


class Share(NamedTuple):
    """One of so many parts of a batch. Their sizes differ by at most a row, and may be 0."""

    number: int
    parts: int
    rows: int  # of the whole batch
    take: Callable[[range], tuple[Array, ...]]  # reads any rows of it, as `rows_in` does

    def of(self, count: int) -> range:
        """Its part of so many rows, or chains."""
        return range(count * self.number // self.parts, count * (self.number + 1) // self.parts)


class Term(NamedTuple):
    """What a share adds to the loss and the gradients of its batch, and its own chains."""

    weight: float
    loss: Array | None
    grads: Leaves
    chains: Array | None


def rows_in(x: Array, span: range) -> Array:
    """A view of these rows or, if they run past the end, a copy that starts over there."""
    if span.stop <= x.shape[0]:
        return x if len(span) == x.shape[0] else x[span.start : span.stop, ...]
    numbers = namespace(x).arange(span.start, span.stop, device=device_of(x))
    return take_rows(x, numbers % x.shape[0])


class _LaterKey(int):
    """A key of its own, which also knows the whole batch's and where in that batch it starts."""

    whole: int
    first_row: int


def key_from_row(key: int, first_row: int) -> int:
    """The key for the rows of a batch from this one on.

    Users' code sees another number for each share. Ours asks `position`, and so draws for each
    row what it would draw in the whole batch.
    """
    if first_row == 0:
        return key
    later = _LaterKey(_keys.derive(key, -first_row - 1))
    later.whole, later.first_row = key, first_row
    return later


def position(key: int) -> tuple[int, int]:
    """The arguments of `key_from_row` that give this key."""
    return (key.whole, key.first_row) if isinstance(key, _LaterKey) else (key, 0)


def layer_key(key: int, number: int) -> int:
    """An independent key for each layer, for the same rows."""
    whole, first_row = position(key)
    return key_from_row(_keys.derive(whole, number), first_row)
