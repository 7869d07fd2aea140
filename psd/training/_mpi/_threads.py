"""How many threads a rank may use. Left alone, each would take every core of its machine."""

import contextlib
import math
import os
import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from threadpoolctl import ThreadpoolController

from ._ranks import Ranks


class Seat(NamedTuple):
    """Where a process may run."""

    machine: str
    cores: frozenset[int]


def _own_seat() -> Seat:
    can_ask = hasattr(os, "sched_getaffinity")
    cores = os.sched_getaffinity(0) if can_ask else range(os.cpu_count() or 1)
    return Seat(socket.gethostname(), frozenset(cores))


def fair_threads(own: Seat, seats: Sequence[Seat]) -> int:
    """Each core is split evenly among the ranks that may run on it."""
    users = Counter(core for seat in seats if seat.machine == own.machine for core in seat.cores)
    return max(math.floor(sum(Fraction(1, users[core]) for core in own.cores)), 1)


@contextlib.contextmanager
def sharing_cores(ranks: Ranks) -> Iterator[None]:
    """Lower the limits of BLAS and OpenMP to this rank's part. The kernels follow BLAS's."""
    if ranks.count == 1:
        yield
        return
    most = fair_threads(own := _own_seat(), ranks.gather(own))
    with contextlib.ExitStack() as restoring:
        for library in ThreadpoolController().lib_controllers:
            if (threads := library.get_num_threads() or 0) > most:
                restoring.callback(library.set_num_threads, threads)
                library.set_num_threads(most)
        yield
