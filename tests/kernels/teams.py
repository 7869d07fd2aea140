"""Giving the kernels a known number of threads."""

import contextlib
from unittest import mock

from threadpoolctl import threadpool_limits

from psd._kernels import threads
from psd._kernels.cpu import team


def fresh_size():
    """The team's size, with a helper running for each thread but the caller's."""
    # Otherwise it would go by the limit that it read in the last few milliseconds.
    team._team.stop()
    size = team.thread_count()
    assert sum(thread.is_alive() for thread, _ in team._team.helpers) == size - 1
    return size


@contextlib.contextmanager
def team_of(size):
    """Within the block the team has this size, however few cores the machine has."""
    with threadpool_limits(size), mock.patch.multiple(threads, usable_cores=lambda: size):
        assert fresh_size() == size
        yield
        assert team.thread_count() == size
    team._team.stop()
