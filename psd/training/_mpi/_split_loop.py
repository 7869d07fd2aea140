"""The training loop on several ranks, each with a share of every batch."""

import contextlib
import functools
import math
import os
import socket
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from ..._backend import Array, asarray_like, cast, namespace, to_numpy
from ..._kernels import aligned_empty
from ..._tree import Leaves, Tree
from ...models import Share
from .._loop import Loop
from .._progress import Progress
from .._run import Run
from .._setup import Setup
from ._agreement import common_params, differ, from_first_rank
from ._ranks import Ranks


class SplitLoop(Loop):
    """Every rank steps from the same gradient. Rank 0 alone scores and calls the callbacks.

    On like machines the ranks' parameters stay identical by themselves. Other processors may round
    a step differently, and a user's code may be random. So checksums are compared now and then, and
    from the first difference on, rank 0 sends its parameters after every step.
    """

    def __init__(self, setup: Setup, run: Run, ranks: Ranks) -> None:
        super().__init__(setup, run)
        self.ranks, self._has_drifted = ranks, False
        self.shows_bar = False if ranks.number else self.shows_bar
        # Only rank 0 need have validation or callbacks.
        self.is_watched = ranks.gather(self.is_watched)[0]

    def steps(self, progress: Progress) -> Generator[None, None, None]:
        """As `Loop.steps`. All ranks end with rank 0's state."""
        with _sharing_cores(self.ranks):
            yield from super().steps(progress)
        params, state = progress.sound
        # The states can differ while the parameters do not.
        if differ(self.ranks, state):
            progress.adopt(params, from_first_rank(self.ranks, state, next(iter(params.values()))))

    def _advance(self, progress: Progress) -> None:
        super()._advance(progress)
        self.verify(progress)
        (params, state), reports = progress.sound, self._reports_at(progress.step)
        compares = reports or (state.step - progress.first_step).bit_count() == 1
        if self._has_drifted or (compares and differ(self.ranks, params)):
            self._has_drifted = True
            params = from_first_rank(self.ranks, params, next(iter(params.values())))
        if reports:
            state = state._replace(seconds=self.ranks.gather(state.seconds)[0])
        progress.adopt(params, state)

    def _batch(self, step: int) -> Share:
        # A function with no data counts as a batch with one row for each rank.
        rows = self.batches.size_at(step) if self.batches.data else self.ranks.count
        take, add = functools.partial(self.batches.part, step), functools.partial(_sum, self.ranks)
        return Share(self.ranks.number, self.ranks.count, rows, take, add)

    def _batch_gradient(self, params: Tree, batch: Share, carry: Tree, key: int) -> Any:
        try:
            return self.model.split_gradient(params, batch, carry, key)
        except Exception as error:
            # A line search may catch this, and the others would then wait in the wrong sum.
            self.ranks.fail(error)
            raise

    def _extras(self, params: Leaves, batch: Share) -> dict[str, Any]:
        return super()._extras(params, batch.take(range(batch.rows)))

    def _scores(self, progress: Progress) -> dict[str, float]:
        return self.ranks.from_first(functools.partial(super()._scores, progress))

    def _calibrated(self, params: Leaves) -> Leaves:
        return common_params(self.ranks, super()._calibrated(params))

    def _check_patience(self, progress: Progress) -> None:
        self.ranks.from_first(functools.partial(super()._check_patience, progress))

    def _wants_to_stop(self, progress: Progress) -> bool:
        return self.ranks.from_first(functools.partial(super()._wants_to_stop, progress))


def _sum(
    ranks: Ranks, values: Sequence[Array | None], like: Sequence[Array], weight: float = 1.0
) -> list[Array | None]:
    """`Share.sum`, as one vector: the values, how many ranks gave each, and an entry for MPI."""
    ends = np.cumsum([math.prod(x.shape) for x in like]).tolist()
    bits = max(namespace(x).finfo(x.dtype).bits for x in like)
    # It is new at each step, since an optimizer may keep the gradients.
    vector = aligned_empty((ends[-1] + len(like) + 1,), np.dtype(f"float{bits}"))
    fields = [vector[a:b].reshape(x.shape) for a, b, x in zip([0, *ends], ends, like, strict=False)]
    counts = vector[ends[-1] : -1]
    counts[:] = [value is not None for value in values]
    for value, part in zip(values, fields, strict=True):
        np.multiply(0.0 if value is None else to_numpy(value), weight, out=part)
    ranks.add(vector)
    return [
        cast(asarray_like(part, x), x.dtype) if count else None
        for part, x, count in zip(fields, like, counts, strict=True)
    ]


def fair_threads(rank: int, places: Sequence[tuple[str, frozenset[int]]]) -> int:
    """Each rank has a machine and cores. A core is split evenly among those that may run on it."""
    own_machine, own_cores = places[rank]
    users = Counter(core for machine, cores in places if machine == own_machine for core in cores)
    return max(math.floor(sum(Fraction(1, users[core]) for core in own_cores)), 1)


@contextlib.contextmanager
def _sharing_cores(ranks: Ranks) -> Iterator[None]:
    """Left alone, each rank would take every core. The kernels follow the limit of BLAS."""
    can_ask = hasattr(os, "sched_getaffinity")
    cores = frozenset(os.sched_getaffinity(0) if can_ask else range(os.cpu_count() or 1))
    most = fair_threads(ranks.number, ranks.gather((socket.gethostname(), cores)))
    with contextlib.ExitStack() as restoring:
        for library in ThreadpoolController().lib_controllers:
            if (threads := library.get_num_threads() or 0) > most:
                restoring.callback(library.set_num_threads, threads)
                library.set_num_threads(most)
        yield
