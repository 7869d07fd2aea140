"""A batch's gradient as the sum of its shares', in one collective."""

import functools
import math

import numpy as np

from ..._backend import Array, asarray_like, cast, namespace, to_numpy
from ..._kernels import aligned_empty
from ..._tree import Leaves
from ...models import RBM, Model
from ...models._shares import Share, Term
from .._batches import Batches
from .._run import RunState
from ._ranks import Ranks


class _Message:
    """The vector that the ranks add up, and views of its fields.

    The chains travel too, eight units to an entry, with zeros in the other ranks' rows. So every
    rank has the whole state after every step, and rank 0 can save it without asking.
    """

    def __init__(self, shapes: list[tuple[int, ...]], names: list[str], dtype: np.dtype) -> None:
        sizes = [math.prod(shape) for shape in shapes]
        # It is new at each step, since an optimizer may keep the gradients.
        self.vector, fields, start = aligned_empty((sum(sizes) + 1,), dtype), [], 0
        for shape, size in zip(shapes, sizes, strict=True):
            fields.append(self.vector[start : (start := start + size)].reshape(shape))
        *grads, self.chains, self.loss, self.counts = fields
        self.grads = dict(zip(names, grads, strict=True))
        self.vector[sum(sizes[: len(names)]) :] = 0

    def fill(self, terms: list[Term]) -> None:
        """Weigh and copy in one pass. The counts say how many shares gave each of the numbers."""
        for i, (name, field) in enumerate(self.grads.items()):
            own = [(term.weight, term.grads[name]) for term in terms if name in term.grads]
            self.counts[i] = _mix_into(own, field)
        losses = [(term.weight, term.loss) for term in terms if term.loss is not None]
        self.counts[-1] = _mix_into(losses, self.loss)


def _mix_into(pairs: list[tuple[float, Array]], out: np.ndarray) -> int:
    """Set ``out`` to the weighted sum, and count its terms."""
    if not pairs:
        out[...] = 0
        return 0
    (weight, first), *others = pairs
    np.multiply(to_numpy(first), weight, out=out)
    for weight, other in others:
        out += weight * to_numpy(other)
    return len(pairs)


class Split:
    """Stands in for `Model._gradient`, and gives every rank the result for the whole batch.

    There are as many ``parts`` as ranks, except in repeating the steps that others have taken.
    """

    def __init__(
        self,
        model: Model,
        batches: Batches,
        ranks: Ranks,
        parts: int,
        params: Leaves,
        state: RunState,
    ) -> None:
        self._model, self._batches, self._ranks, self._parts = model, batches, ranks, parts
        self._like, self._n_chains, self._units, self._off = next(iter(params.values())), 0, 0, 0.0
        if isinstance(model, RBM) and model.persistent:
            self._n_chains = model._count_chains(state.chains, batches.size_at(state.step))
            self._units, self._off = model.n_hidden, model._off
        # The order of a dict may differ between processes.
        names, bits = sorted(params), max(namespace(x).finfo(x.dtype).bits for x in params.values())
        shapes = [tuple(params[name].shape) for name in names]
        shapes += [(self._n_chains, math.ceil(self._units / 8)), (), (len(names) + 1,)]
        self._new_message = functools.partial(_Message, shapes, names, np.dtype(f"float{bits}"))
        vector = self._new_message().vector
        ranks.expect(vector.size, vector.dtype)

    def gradient(
        self, params: Leaves, state: RunState, key: int
    ) -> tuple[Array | None, Leaves, Array | None]:
        """The loss, the gradients and the next chains at this state's step."""
        shares = self._shares(state.step)
        terms = [self._model._term(params, share, key, state.chains) for share in shares]
        message = self._new_message()
        message.fill(terms)
        for share, term in zip(shares, terms, strict=True):
            if term.chains is not None:
                own = share.of(self._n_chains)
                message.chains[own.start : own.stop] = np.packbits(to_numpy(term.chains) > 0, 1)
        self._ranks.add(message.vector)
        present = dict(zip(message.grads, message.counts, strict=False))
        grads = {
            name: cast(asarray_like(message.grads[name], param), param.dtype)
            for name, param in params.items()
            if present[name]
        }
        return message.loss[()] if message.counts[-1] else None, grads, self._chains(message)

    def _shares(self, step: int) -> list[Share]:
        """A function with no data counts as a batch with one row for each part."""
        rows = self._batches.size_at(step) if self._batches.data else self._parts
        take = functools.partial(self._batches.part, step)
        numbers = range(self._ranks.number, self._parts, self._ranks.count)
        return [Share(number, self._parts, rows, take) for number in numbers]

    def _chains(self, message: _Message) -> Array | None:
        if not self._n_chains:
            return None
        bits = np.unpackbits(message.chains.astype(np.uint8), 1, self._units)
        on = cast(asarray_like(bits, self._like), self._like.dtype)
        return on if self._off == 0 else self._off + (1 - self._off) * on
