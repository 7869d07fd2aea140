import tracemalloc

import numpy as np
import pytest

import psd
from psd._kernels import allocation

LARGE = (2**23,), np.dtype(np.float32)


@pytest.fixture
def recycler(monkeypatch):
    monkeypatch.setattr(allocation, "_recycler", allocation._Recycler())
    return allocation._recycler


def test_a_block_is_reused_only_after_its_last_view_is_gone(recycler):
    first = allocation.aligned_empty(*LARGE)
    address, views = first.ctypes.data, [first[5:][::2], np.from_dlpack(first), memoryview(first)]
    assert address % 64 == 0
    del first
    while views:
        assert not any(recycler.free.values())
        views.pop()
    assert len(recycler.free) == 1
    assert allocation.aligned_empty(*LARGE).ctypes.data == address


def test_blocks_of_several_sizes_are_reused_but_do_not_pile_up(recycler, monkeypatch):
    for _ in range(3):
        arrays = [allocation.aligned_empty((size << 20,), LARGE[1]) for size in (1, 2, 1, 3)]
        assert not any(recycler.free.values())
        arrays.clear()
        assert sorted(map(len, recycler.free.values())) == [1, 1, 2]
    monkeypatch.setattr(allocation, "_SPARE_BYTES", 2**24)
    for size in range(2**20, 2**20 + 20):
        allocation.aligned_empty((size,), LARGE[1])
    assert 0 < sum(block.size for blocks in recycler.free.values() for block in blocks) < 2**25
    recycler.release()
    assert not recycler.free
    assert not recycler.sweeper.is_alive()


def test_nothing_is_held_once_the_steps_stop(recycler, monkeypatch):
    monkeypatch.setattr(allocation, "_IDLE_SECONDS", 0.05)
    tracemalloc.start()
    try:
        arrays = [allocation.aligned_empty(*LARGE) for _ in range(2)]
        arrays.pop()
        recycler.sweeper.join()
        arrays.pop()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 2**20


def test_steps_on_recycled_memory_leave_earlier_results_alone(rng):
    gradient, optimizer = rng.random(2**23 + 5, np.float32), psd.optim.sgd(0.5, momentum=0.5)
    param, state, kept = 0 * gradient, optimizer.init(gradient), []
    for _ in range(3):
        param, state = optimizer.step(param, gradient, state)
        kept.append(param[-100:])
    for found, factor in zip(kept, [-0.5, -1.25, -2.125], strict=True):
        np.testing.assert_allclose(found, factor * gradient[-100:], rtol=1e-6)
    assert np.abs(param + 2.125 * gradient).max() < 1e-6
