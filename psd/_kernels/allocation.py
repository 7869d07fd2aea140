"""Host memory for the kernels' results: aligned, and reused where it is large."""

import collections
import contextlib
import math
import threading
import time
import weakref
from ctypes import addressof, c_char

import numpy as np

from .._backend import Array

_CACHE_LINE, _PAGE = 64, 4096
MIN_ALIGNED_BYTES = 2**15
# From this size on, the C library returns every freed block to the system.
_MIN_RECYCLED_BYTES = 31 * 2**20
_IDLE_SECONDS = 3.0


class _Recycler:
    """Reuses the large blocks that one step frees in the next, for as long as steps keep coming.

    Fresh pages must be mapped and zeroed, which takes as long as an Adam step on them.
    """

    def __init__(self) -> None:
        # Its methods are atomic, and a block may come back in any thread, at any moment.
        self.free: collections.deque[Array] = collections.deque()
        self.busy_until, self.sweeper = 0.0, threading.Thread()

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

    def _free_block(self, size: int) -> Array:
        # Blocks of other sizes are let go, so the peak is no higher than without reuse.
        with contextlib.suppress(IndexError):
            while (block := self.free.pop()).size != size:
                del block
            return block
        return np.empty(size, np.uint8)

    def _take_back(self, block: Array) -> None:
        if time.monotonic() < self.busy_until and self.sweeper.is_alive():
            self.free.append(block)

    def _sweep(self) -> None:
        while (rest := self.busy_until - time.monotonic()) > 0:
            time.sleep(rest)
        self.free.clear()


_recycler = _Recycler()


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """A NumPy array that starts a cache line, unless it is small: a split load costs double."""
    size = math.prod(shape) * dtype.itemsize
    if size < MIN_ALIGNED_BYTES:
        return np.empty(shape, dtype)
    spare: Array
    if size < _MIN_RECYCLED_BYTES:
        spare, period, phase = np.empty(size + _CACHE_LINE, np.uint8), _CACHE_LINE, 0
    else:
        # NumPy's own large arrays start near the top of a page. Reading one while writing to the
        # same place in another page is several times slower.
        spare, period, phase = _recycler.lease(size + _PAGE), _PAGE, _PAGE // 2
    return np.ndarray(shape, dtype, spare, (phase - addressof(c_char.from_buffer(spare))) % period)
