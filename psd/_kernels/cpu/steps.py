"""Elementwise passes on flat arrays, chiefly an optimizer's. An absent array is an empty one."""

from typing import Any

import numpy as np

from ..._backend import Array
from .. import formulas
from ..formulas import History
from . import simd
from .compiler import compiled, inline
from .memory import full, lanes, load, store, stream
from .products import ceil_div
from .team import parallel

CHUNK = 16384
# From this size on, a result would leave the cache before the next step reads it.
_UNCACHED_BYTES = 2**23
NOTHING = {4: np.empty(0, np.float32), 8: np.empty(0, np.float64)}


def _present(like: Array, first: Array | None, second: Array | None) -> tuple[Array, Array]:
    nothing = NOTHING[like.itemsize]
    return nothing if first is None else first, nothing if second is None else second


def _over_chunks(kernel: Any, first: Array, *args: Any) -> Array:
    """Run a kernel whose last argument takes one number from each task."""
    summaries = np.empty(ceil_div(first.size, CHUNK), first.dtype)
    kernel(len(summaries), first.size, first, *args, summaries)
    return summaries


def largest(peaks: Array) -> Array:
    """The peak of the tasks' peaks."""
    return peaks[0] if len(peaks) == 1 else np.maximum.reduce(peaks)


@inline
def chunk(task: int, array: Array) -> range:
    """Where each vector of a task starts."""
    return range(task * CHUNK, min(task * CHUNK + CHUNK, array.size), lanes(array))


@compiled
def _peak_of_chunk(task: int, x: Array) -> float:
    peak = full(x, 0)
    for at in chunk(task, x):
        peak = simd.larger_magnitude(peak, load(x, at, x.size - at))
    return simd.max(peak)


@parallel
def _largest_magnitude(task: int, x: Array, peaks: Array) -> None:
    peaks[task] = _peak_of_chunk(task, x)


def largest_magnitude(x: Array) -> Array:
    """The peak of ``x``."""
    if x.size <= CHUNK:
        # Every argument is checked with this, so for small ones its overhead counts.
        return x.dtype.type(_peak_of_chunk(0, x))
    return largest(_over_chunks(_largest_magnitude, x))


@inline
def _push(at: int, gradient: Array, old: Any, new: Any, history: History, far: bool) -> Any:
    """Update one vector of both moments. Return the blend and the damped root mean square."""
    count = gradient.size - at
    blend = divisor = momentum = entries = load(gradient, at, count)
    if old[0].size:
        momentum, blend = formulas.push_momentum(simd, entries, load(old[0], at, count), history)
    if old[1].size:
        square = formulas.push_square(simd, entries, load(old[1], at, count), history)
        stream(new[1], at, count, square, far)
        blend = formulas.propagate_nan(blend, square)
        divisor = formulas.damped_rms(simd, square, history)
    # Large arrays lie whole pages apart, and a load would wait for a store that looks the same.
    if old[0].size:
        stream(new[0], at, count, momentum, far)
    return blend, divisor


@parallel
def _diagonal_step(
    task: int,
    param: Array,
    gradient: Array,
    old: Any,
    history: History,
    keep: float,
    rate: float,
    out: Array,
    new: Any,
    peaks: Array,
) -> None:
    peak, far = full(param, 0), param.nbytes >= _UNCACHED_BYTES
    for at in chunk(task, param):
        entries = load(param, at, param.size - at)
        blend, divisor = _push(at, gradient, old, new, history, far)
        if old[1].size:
            blend *= formulas.reciprocal(simd, divisor)
        entries = formulas.moved(entries, blend, keep, rate)
        stream(out, at, param.size - at, entries, far)
        peak = simd.larger_magnitude(peak, entries)
    peaks[task] = simd.max(peak)


def diagonal_step(
    param: Array,
    gradient: Array,
    momentum: Array | None,
    square: Array | None,
    history: History,
    keep: float,
    rate: float,
    out: Array,
    new_momentum: Array | None,
    new_square: Array | None,
) -> Array:
    """Fill the three outputs and return the new parameter's peak."""
    old, new = _present(param, momentum, square), _present(param, new_momentum, new_square)
    return largest(
        _over_chunks(_diagonal_step, param, gradient, old, history, keep, rate, out, new)
    )


@parallel
def _sum_roots(
    task: int, gradient: Array, square: Array, history: History, zeros: Array, sums: Array
) -> None:
    total = idle = full(gradient, 0)
    for at in chunk(task, gradient):
        count = gradient.size - at
        entries = load(gradient, at, count)
        pushed = formulas.push_square(simd, entries, load(square, at, count), history)
        root = simd.sqrt(formulas.damped_rms(simd, pushed, history))
        is_inside = simd.first_lanes(root, count)
        total += simd.where(is_inside, root, 0.0)
        idle += simd.where(is_inside, simd.where(entries == 0.0, full(gradient, 1), 0.0), 0.0)
    sums[task], zeros[task] = simd.sum(total), simd.sum(idle)


@parallel
def _precondition(
    task: int,
    gradient: Array,
    old: Any,
    history: History,
    floor: float,
    scaled: Array,
    scale: Array,
    new: Any,
    peaks: Array,
) -> None:
    # A spectral step goes on to fill the cache with more arrays than a diagonal one has.
    peak, far = full(gradient, 0), gradient.nbytes >= _UNCACHED_BYTES // 2
    root_scale = simd.sqrt(full(gradient, 1) * history.gradient_scale)
    unit = 1 / history.gradient_scale if history.relative_damping and not history.damping else 0.0
    for at in chunk(task, gradient):
        blend, divisor = _push(at, gradient, old, new, history, far)
        if old[1].size:
            factor = root_scale * formulas.reciprocal(simd, simd.sqrt(divisor) + floor)
            stream(scale, at, gradient.size - at, factor, far)
            entries = load(gradient, at, gradient.size - at)
            blend = factor * formulas.without_stale(simd, blend, entries, unit * divisor)
        # This one is read again at once.
        store(scaled, at, gradient.size - at, blend)
        peak = simd.larger_magnitude(peak, blend)
    peaks[task] = simd.max(peak)


def precondition(
    gradient: Array,
    momentum: Array | None,
    square: Array | None,
    history: History,
    scaled: Array,
    scale: Array | None,
    new_momentum: Array | None,
    new_square: Array | None,
) -> Array:
    """Fill the four outputs and return the peak of ``scaled``."""
    floor = 0.0
    if history.relative_damping:
        zeros = np.empty(ceil_div(gradient.size, CHUNK))
        roots = _over_chunks(_sum_roots, gradient, square, history, zeros)
        mean_root, idle = (float(np.add.reduce(sums)) / gradient.size for sums in (roots, zeros))
        floor = formulas.least_root(mean_root, idle, history)
    old, new = _present(gradient, momentum, square), _present(gradient, new_momentum, new_square)
    arguments = old, history, floor, *_present(gradient, scaled, scale), new
    return largest(_over_chunks(_precondition, gradient, *arguments))
