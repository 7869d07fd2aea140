"""Host memory for the kernels' results: aligned, and reused where it is large."""

import contextlib
import math
import os
import threading
import time
import weakref
from ctypes import addressof, c_char

import numpy as np

from .._backend import Array

_CACHE_LINE, _PAGE = 64, 4096
_MIN_ALIGNED_BYTES = 2**15
# Blocks of this size or more are reused. The C library would return them to the system after a
# step that frees many, and from the second size on it always does.
_MIN_RECYCLED_BYTES, _LARGE_BYTES = 2**21, 31 * 2**20
# Free blocks are kept up to this total while new ones are being allocated.
_SPARE_BYTES = 2**28
_IDLE_SECONDS = 3.0


class _Recycler:
    """Reuses the large blocks that one step frees in the next, for as long as steps keep coming.

    Fresh pages must be mapped and zeroed, which takes as long as an Adam step on them.
    """

    def __init__(self) -> None:
        # By size. Only atomic methods are used: a block may come back in any thread, at any moment.
        self.free: dict[int, list[Array]] = {}
        self.busy_until, self.sweeper, self.woken = 0.0, threading.Thread(), threading.Event()

    def lease(self, size: int) -> Array:
        """A buffer whose block comes back once no array uses it."""
        self.busy_until = time.monotonic() + _IDLE_SECONDS
        block = self._free_block(size)
        lease = (c_char * size).from_buffer(block)
        weakref.finalize(lease, self._take_back, block)
        if not self.sweeper.is_alive():
            with contextlib.suppress(RuntimeError):
                sweeper = threading.Thread(target=self._sweep, daemon=True)
                sweeper.start()
                self.sweeper = sweeper
        return lease

    def release(self) -> None:
        """Give back the free blocks now, and end the thread that would have."""
        if self.sweeper.is_alive():
            self.woken.set()
            self.sweeper.join()
            self.woken.clear()

    def _free_block(self, size: int) -> Array:
        with contextlib.suppress(KeyError, IndexError):
            return self.free[size].pop()
        free = self.free.copy()
        is_full = sum(other * len(blocks) for other, blocks in free.items()) > _SPARE_BYTES
        # A large block replaces the other large ones, so it does not raise the peak.
        for other in free:
            if is_full or min(size, other) >= _LARGE_BYTES:
                self.free.pop(other, None)
        return np.empty(size, np.uint8)

    def _take_back(self, block: Array) -> None:
        if time.monotonic() < self.busy_until and self.sweeper.is_alive():
            self.free.setdefault(block.size, []).append(block)

    def _sweep(self) -> None:
        while (rest := self.busy_until - time.monotonic()) > 0 and not self.woken.wait(rest):
            pass
        self.free.clear()


_recycler = _Recycler()
if hasattr(os, "register_at_fork"):
    # Python warns of a fork in a process that has threads.
    os.register_at_fork(before=_recycler.release)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """A NumPy array that starts a cache line, unless it is small: a split load costs double."""
    size = math.prod(shape) * dtype.itemsize
    if size < _MIN_ALIGNED_BYTES:
        return np.empty(shape, dtype)
    # NumPy's own large arrays start near the top of a page. Reading one while writing to the same
    # place in another page is several times slower.
    period, phase = (_CACHE_LINE, 0) if size < _LARGE_BYTES else (_PAGE, _PAGE // 2)
    room = size + period
    spare: Array = np.empty(room, np.uint8) if size < _MIN_RECYCLED_BYTES else _recycler.lease(room)
    return np.ndarray(shape, dtype, spare, (phase - addressof(c_char.from_buffer(spare))) % period)
