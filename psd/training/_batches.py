"""Which rows each step sees. A batch is a function of the key and the step alone."""

import math

import numpy as np

from .. import _checks, _keys
from .._backend import Array, asarray_like, take_rows
from ..models._shares import rows_in

SAMPLINGS = ("shuffle", "replacement", "sequential")
# Row numbers reach a device this many at a time, at most, when they are drawn with replacement.
_DRAWS_AT_ONCE = 2**16


class Batches:
    """The batches of some arrays that have the same number of rows."""

    def __init__(
        self, data: tuple[Array, ...], batch_size: int | None, sampling: str, key: int
    ) -> None:
        lengths = [array.shape[0] if array.ndim else 0 for array in data]
        if len(set(lengths)) > 1 or 0 in lengths:
            raise ValueError(f"the data arrays must have rows, and as many each, not {lengths}")
        self.data, self.key, self.rows = data, key, lengths[0] if data else 1
        self.sampling = _checks.choice("sampling", sampling, SAMPLINGS)
        has_epochs = sampling != "replacement"
        self.size = self.rows if batch_size is None else _checks.count("batch_size", batch_size)
        self.is_full = not data or batch_size is None or (has_epochs and self.size >= self.rows)
        self.per_epoch = math.ceil(self.rows / self.size)
        self._period = self.per_epoch if has_epochs else math.ceil(_DRAWS_AT_ONCE / self.size)
        self._order: tuple[int, Array] = (-1, None)

    def at(self, step: int) -> tuple[Array, ...]:
        """The batch of a step, counted from 0."""
        return self.data if self.is_full else self._take(self._numbers(step))

    def size_at(self, step: int) -> int:
        """How many rows that batch has."""
        return self.rows if self.is_full else self._numbers(step).shape[0]

    def part(self, step: int, span: range) -> tuple[Array, ...]:
        """`rows_in` each array of that batch, without reading the others."""
        if self.is_full:
            return tuple(rows_in(array, span) for array in self.data)
        return self._take(rows_in(self._numbers(step), span))

    def _take(self, numbers: Array) -> tuple[Array, ...]:
        return tuple(take_rows(array, numbers) for array in self.data)

    def _numbers(self, step: int) -> Array:
        period, position = divmod(step, self._period)
        if self._order[0] != period:
            generator = np.random.default_rng(_keys.derive(self.key, period))
            if self.sampling == "replacement":
                order = generator.integers(self.rows, size=self._period * self.size)
            elif self.sampling == "shuffle":
                order = generator.permutation(self.rows)
            else:
                order = np.arange(self.rows)
            self._order = period, asarray_like(order, self.data[0])
        order, start = self._order[1], position * self.size
        return order[start : min(start + self.size, order.shape[0])]
