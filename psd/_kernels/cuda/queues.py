"""Sparing the host the Python between a function's launches, which takes longer than they do."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import cupy
import numpy as np

from ..._backend import Array
from ..steps import MAX_STACK
from .program import MAX_BLOCKS
from .recording import Recording, active, is_container, split

_WORKSPACE_BYTES = 2**26
# Arguments of one layout may take so many ways through a function. Further ones are not recorded.
_MAX_WAYS = 8
_MAX_LAYOUTS = 128
# Recordings are paid for from what replays have saved, and from a share of all other calls, so that
# arguments which seldom recur cost little more than without them. The unit is a plain call's time.
_RECORDING_COST, _MOST_SAVINGS, _SHARE = 10, 300, 0.1
_NUMBERS = int, float, np.float32, np.float64, np.int64


def _shared(array: Array) -> Array:
    return active.recording.constant(array) if active.recording else array


class Queue:
    """What one thread keeps for one stream. Work that could overlap must not share its memory."""

    def __init__(self, device: int, stream: Any) -> None:
        self.device, self.stream, self.owner = device, stream.ptr, weakref.ref(stream)
        self.savings: float = _MOST_SAVINGS
        self.kernels: dict[tuple[str, np.dtype], Any] = {}
        self._partials = cupy.zeros((2 * MAX_STACK, 1 + MAX_BLOCKS), np.float64)
        self._ones: dict[np.dtype, Array] = {}
        # By layout: the replays, and the objects whose ids are part of the layout.
        self.replays: dict[tuple[Any, ...], tuple[list[Callable[..., Any]], list[Any]]] = {}

    @property
    def partials(self) -> Array:
        """For reductions: enough for two results from each member of a stack."""
        return _shared(self._partials)

    def ones(self, count: int, dtype: np.dtype) -> Array:
        """A row of ones, which must not be written to."""
        if len(self._ones.get(dtype, ())) < count:
            self._ones[dtype] = cupy.ones(2 * count, dtype)
        return _shared(self._ones[dtype][None, :count])

    @functools.cached_property
    def workspace(self) -> Array:
        """For the temporaries of all replays, which run one after another."""
        return cupy.empty(_WORKSPACE_BYTES, np.uint8)


class _Queues(threading.local):
    def __init__(self) -> None:
        self.by_stream: dict[tuple[int, int], Queue] = {}


_queues = _Queues()


def current_queue() -> Queue:
    """That of this thread, on the current stream of the current device."""
    device, stream = cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream()
    if (queue := _queues.by_stream.get(key := (device, stream.ptr))) is None:
        _queues.by_stream = {k: old for k, old in _queues.by_stream.items() if old.owner()}
        queue = _queues.by_stream[key] = Queue(device, stream)
    return queue


def _describe(items: Iterable[Any], layout: list[Any], inputs: list[Any], fixed: list[Any]) -> None:
    """Sort the leaves into the ``inputs`` that may change and the ``fixed`` objects."""
    for x in items:
        if isinstance(x, cupy.ndarray):
            layout += x.shape, x.strides, x.dtype, x.data.device_id
            inputs.append(x)
        elif (kind := type(x)) in _NUMBERS:
            layout.append(kind)
            inputs.append(x)
        elif not is_container(x):
            layout.append(x if kind is str else id(x))
            fixed.append(x)
        elif isinstance(x, dict):
            layout.append(tuple(x))
            _describe(x.values(), layout, inputs, fixed)
        else:
            layout += kind, len(x)
            _describe(x, layout, inputs, fixed)


def _stand_ins(recording: Recording, tree: Any) -> Any:
    if isinstance(tree, cupy.ndarray) or type(tree) in _NUMBERS:
        return recording.parameter(tree)
    if is_container(tree):
        join, items = split(tree)
        return join(*[_stand_ins(recording, x) for x in items])
    return tree


# Whatever the function does about NumPy's warnings of overflow is not replayed.
@np.errstate(all="ignore")
def replay(function: Callable[..., Any], *args: Any) -> Any:
    """``function(*args)``. The second call with one layout is recorded, and later ones replayed."""
    if active.recording:
        return function(*args)
    inputs: list[Any] = []
    fixed: list[Any] = []
    layout, queue = [function], current_queue()
    _describe(args, layout, inputs, fixed)
    queue.savings = min(queue.savings + _SHARE, _MOST_SAVINGS)
    if (entry := queue.replays.get(key := tuple(layout))) is None:
        if len(queue.replays) >= _MAX_LAYOUTS:
            queue.replays.clear()
        queue.replays[key] = [], fixed
        return function(*args)
    for way in (ways := entry[0]):
        if (result := way(*inputs)) is not NotImplemented:
            queue.savings += 1
            return result
    if len(ways) >= _MAX_WAYS or queue.savings < _RECORDING_COST:
        return function(*args)
    queue.savings -= _RECORDING_COST
    recording = active.recording = Recording()
    try:
        result = recording.variable(function(*_stand_ins(recording, args)))
    finally:
        active.recording = None
    ways.append(recording.compiled(result, queue.workspace))
    return result.value
