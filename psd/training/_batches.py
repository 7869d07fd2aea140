"""Which rows each step sees. A batch is a function of the key and the step alone."""

import functools
import math
from collections.abc import Callable

import numpy as np

from .. import _checks, _keys
from .._backend import (
    Array,
    asarray_like,
    is_sparse,
    namespace,
    on_host,
    require_same_place,
    take_rows,
)
from ..models._shares import rows_in

SAMPLINGS = ("shuffle", "replacement", "sequential")
# Row numbers reach a device this many at a time, at most, when they are drawn with replacement.
_DRAWS_AT_ONCE = 2**16
# The most numbers in the augmented rows that are kept for a model to measure.
_SAMPLE_ENTRIES = 2**24

Batch = tuple[Array, ...]
Augment = Callable[[Batch, np.random.Generator], Batch]


def count_rows(data: Batch) -> int:
    """How many rows each array has. No data counts as one row."""
    lengths = [array.shape[0] if array.ndim else 0 for array in data]
    if len(set(lengths)) > 1 or 0 in lengths:
        raise ValueError(f"the data arrays must have rows, and as many each, not {lengths}")
    return lengths[0] if data else 1


def hold_out(data: Batch, key: int) -> tuple[np.ndarray, Batch]:
    """The numbers of the rows to train on, and a copy of a random tenth to validate on."""
    if (rows := count_rows(data)) < 2:
        raise ValueError("patience= needs validation=, or data with rows to hold out")
    order, held = np.random.default_rng(key).permutation(rows), min(math.ceil(rows / 10), 10_000)
    numbers = asarray_like(np.sort(order[:held]), data[0])
    return np.sort(order[held:]), tuple(take_rows(array, numbers) for array in data)


class Batches:
    """The batches of some arrays that have the same number of rows, or of the rows in ``pool``."""

    def __init__(
        self,
        data: Batch,
        batch_size: int | None,
        sampling: str,
        key: int,
        pool: np.ndarray | None = None,
    ) -> None:
        self.data, self.key, self._pool = data, key, pool
        self.rows = count_rows(data) if pool is None else len(pool)
        self.sampling = _checks.choice("sampling", sampling, SAMPLINGS)
        has_epochs = sampling != "replacement"
        self.size = self.rows if batch_size is None else _checks.count("batch_size", batch_size)
        self.is_full = not data or batch_size is None or (has_epochs and self.size >= self.rows)
        self.per_epoch = math.ceil(self.rows / self.size)
        self.usual_rows = min(self.size, self.rows)
        self._period = self.per_epoch if has_epochs else math.ceil(_DRAWS_AT_ONCE / self.size)
        self._order: tuple[int, Array] = (-1, None)
        self._is_whole = self.is_full and pool is None

    def at(self, step: int) -> Batch:
        """The batch of a step, counted from 0."""
        return self.data if self._is_whole else self._take(self._numbers(step))

    def size_at(self, step: int) -> int:
        """How many rows that batch has."""
        return self.rows if self.is_full else self._numbers(step).shape[0]

    def part(self, step: int, span: range) -> Batch:
        """`rows_in` each array of that batch, without reading the others."""
        if self._is_whole:
            return tuple(rows_in(array, span) for array in self.data)
        return self._take(rows_in(self._numbers(step), span))

    @functools.cached_property
    def sample(self) -> Batch:
        """Rows like those of the batches, on which a model can measure scales and statistics."""
        return self.data

    def _take(self, numbers: Array) -> Batch:
        return tuple([take_rows(array, numbers) for array in self.data])

    def _numbers(self, step: int) -> Array:
        period, position = divmod(0 if self.is_full else step, self._period)
        if self._order[0] != period:
            generator = np.random.default_rng(_keys.derive(self.key, period))
            if self.is_full or self.sampling == "sequential":
                order = np.arange(self.rows)
            elif self.sampling == "shuffle":
                order = generator.permutation(self.rows)
            else:
                order = generator.integers(self.rows, size=self._period * self.size)
            order = order if self._pool is None else self._pool[order]
            self._order = period, asarray_like(order, self.data[0])
        order, start = self._order[1], position * self.size
        return order[start : min(start + self.size, order.shape[0])]


class AugmentedBatches(Batches):
    """Other batches, each changed by ``augment`` and then passed by the model's ``check``.

    Every MPI rank changes the whole batch, so that no row depends on the number of ranks.
    """

    def __init__(
        self, plain: Batches, augment: Augment, key: int, check: Callable[[Batch], Batch]
    ) -> None:
        vars(self).update(vars(plain))
        self._augment, self._noise_key, self._check = augment, key, check
        self._latest: tuple[int | None, Batch] = None, ()
        self._sampled: dict[int, Batch] = {}

    def at(self, step: int) -> Batch:
        """The batch of a step, counted from 0."""
        if self._latest[0] != step:
            self._latest = step, self._sampled.pop(step, ()) or self._augmented(step)
        return self._latest[1]

    @functools.cached_property
    def sample(self) -> Batch:
        """The first epoch, or batches from all over it: ``augment`` may change the rows' scale."""
        if any(map(is_sparse, self.data)):
            return self.data
        entries = self.size * sum(math.prod(x.shape[1:]) for x in self.data)
        steps = range(0, self.per_epoch, math.ceil(self.per_epoch * entries / _SAMPLE_ENTRIES) or 1)
        self._sampled = {step: self._augmented(step) for step in steps}
        columns = zip(*self._sampled.values(), strict=True)
        return tuple(_joined(parts) for parts in columns)

    def _augmented(self, step: int) -> Batch:
        # Always a copy, which the function may write to.
        rng = np.random.default_rng(_keys.derive(self._noise_key, step))
        batch = self._as_batch(self._augment(self._take(self._numbers(step)), rng))
        # A check makes a GPU wait.
        if step == 0 or on_host(batch[0]):
            self._check_changes(batch, step)
        return batch

    def size_at(self, step: int) -> int:
        """How many rows that batch has."""
        return self.at(step)[0].shape[0]

    def part(self, step: int, span: range) -> Batch:
        """`rows_in` each array of that batch."""
        return tuple(rows_in(array, span) for array in self.at(step))

    def _as_batch(self, result: object) -> Batch:
        if not isinstance(result, tuple | list) or len(result) != len(self.data):
            raise TypeError(
                f"augment must return a tuple of {len(self.data)}, one array for each that it got"
            )
        batch = tuple(_checks.rows("augment's batch", array) for array in result)
        require_same_place({"the data": self.data[0], "augment's batch": batch[0]})
        count_rows(batch)
        return batch

    def _check_changes(self, batch: Batch, step: int) -> None:
        try:
            self._check(batch)
        except (TypeError, ValueError) as error:
            try:
                self._check(super().at(step))
            # A batch need not be a valid data set: all of its weights may be 0.
            except ValueError:
                return
            raise type(error)(f"augment: {error}") from None


def _joined(parts: Batch) -> Array:
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise ValueError(f"augment must give a model rows of one shape, not of {sorted(shapes)}")
    return namespace(parts[0]).concat(parts)
