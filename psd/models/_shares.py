"""One process's part of a batch, when several split it."""

from collections.abc import Callable
from typing import NamedTuple

from .. import _keys
from .._backend import Array, device_of, namespace, take_rows


class Share(NamedTuple):
    """One MPI rank's part of a batch, for `Model.split_gradient`.

    Attributes
    ----------
    number, parts : int
        This rank, from 0, and how many there are.
    rows : int
        Of the whole batch.
    take : function
        From a range of row numbers to a tuple with those rows of each array. Past the end of the
        batch, the numbers start over.
    sum : function
        ``sum(values, like, weight=1)`` adds a list of arrays over the ranks, each rank's times its
        ``weight``, in one message. ``like`` is a list of arrays with the shapes and dtypes of the
        sums. A value of None counts as zeros, but a sum is None if every rank gave None. All ranks
        must call it in the same order.
    """

    number: int
    parts: int
    rows: int
    take: Callable[[range], tuple[Array, ...]]
    sum: Callable[..., list[Array]]

    def of(self, count: int) -> range:
        """The rank's range of so many things. Ranges differ by at most one, and may be empty.

        Parameters
        ----------
        count : int
            Of rows, for example, or of Markov chains.
        """
        return range(count * self.number // self.parts, count * (self.number + 1) // self.parts)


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
