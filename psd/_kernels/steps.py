"""The passes of an optimizer step. They take coefficients, so every optimizer shares them.

A "peak" is the largest magnitude in a result, left on its device. It is NaN or infinite if
anything that the pass read or wrote was, which makes it the check for finiteness too.

A pass's ``stack`` is ``()`` for one parameter, and ``(n,)`` if the first axis of every array counts
``n`` parameters. Each then has its own peak. Only compiled kernels take stacks.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._backend import Array, asarray_like, cast, is_numpy, namespace, on_host, reshaped
from . import formulas
from .dispatch import allocator, cpu_kernels, cuda_kernels, empty_like, kernels_for
from .formulas import History

Stack: TypeAlias = tuple[int, ...]
# What a parameter remembers of its gradients: momentum, square and unit, or None for each that it
# does not keep. With a unit, an array of one number, the square is that of ``gradient / unit``.
Moments: TypeAlias = tuple[Array | None, Array | None, Array | None]
# A GPU's reductions have scratch space for this many members.
MAX_STACK = 64

# A float32 sum of squares below this may have lost terms to underflow.
_LEAST_SQUARES = 1e-25


class Direction(NamedTuple):
    """The matrix ``weight * dense + left[:, :rank] @ right[:, :rank].T``, not yet formed."""

    dense: Array
    weight: Any = 1.0
    left: Array | None = None
    right: Array | None = None
    rank: int = 0


def _numbers(x: Array) -> list[float]:
    if not x.ndim:
        return [float(x)]
    # A tensor on another device is never copied to the host, but only read a number at a time.
    return x.ravel().tolist() if is_numpy(x) else [float(x[i]) for i in range(x.shape[0])]


def largest_magnitude(x: Array, stack: Stack = ()) -> Array:
    """The peak of ``x``; 0 if it is empty."""
    if kernels := kernels_for(x):
        return kernels.largest_magnitude(x.T if not stack and x.flags.f_contiguous else x, stack)
    xp = namespace(x)
    return xp.max(xp.abs(x)) if math.prod(x.shape) else asarray_like(0.0, x)


def concatenate(arrays: Sequence[Array], flattens: bool = False) -> Array:
    """The arrays along their first axis, or all their entries as one vector."""
    cuda, row = cuda_kernels(first := arrays[0]), () if flattens else first.shape[1:]
    if not cuda or not all(
        x.dtype == first.dtype and x.flags.c_contiguous and (flattens or x.shape[1:] == row)
        for x in arrays
    ):
        return namespace(first).concat(arrays, axis=None if flattens else 0)
    out = cuda.empty((sum(x.size for x in arrays) // math.prod(row), *row), first.dtype)
    cuda.concatenate(arrays, out)
    return out


def largest_magnitudes(arrays: list[Array]) -> list[Array]:
    """The peak of each of some arrays of one dtype and device."""
    if (cpu := cpu_kernels(arrays[0])) and cpu.are_plain(arrays, len(arrays)):
        return cpu.largest_magnitudes(arrays).tolist()
    return [*map(largest_magnitude, arrays)]


_LIMITS: dict[Any, tuple[float, float]] = {}


def _limits(x: Array) -> tuple[float, float]:
    """The smallest normal number of the dtype, and its machine epsilon."""
    if (key := (type(x), x.dtype)) not in _LIMITS:
        limits = namespace(x).finfo(x.dtype)
        _LIMITS[key] = float(limits.smallest_normal), float(limits.eps)
    return _LIMITS[key]


def smallest_normal(x: Array) -> float:
    """The least positive number of this array's dtype that is not subnormal."""
    return _limits(x)[0]


def zero_if_negligible(x: Array, peak: Array) -> Array:
    """``x``, or zeros if it is so small that subnormal numbers would decide what is made of it."""
    smallest, eps = _limits(x)
    if on_host(x) and not peak.ndim:
        return namespace(x).zeros_like(x) if float(peak) < smallest / eps else x
    peak = peak.reshape(peak.shape + (1,) * (x.ndim - peak.ndim))
    return namespace(x).where(peak < smallest / eps, 0.0, x)


def fading(
    gradient_peak: Array,
    peaks: Array,
    decay: float,
    hold: float,
    fall: float,
    in_place: bool = False,
) -> Any:
    """Each member's factor for a normalised step, and its two new ``peaks``; see `steepest`."""
    least = _limits(peaks)[1]
    if not on_host(peaks):
        return cuda_kernels(peaks).fading(gradient_peak, peaks, decay, hold, fall, least)
    old, fades = _numbers(peaks), []
    new: list[float] = []
    for member, peak in enumerate(_numbers(gradient_peak)):
        recent = decay * old[2 * member] + (1 - decay) * peak
        reference = max(recent, hold * old[2 * member + 1] - fall * peak)
        fade = 2 * recent / reference if 2 * recent < reference else 1.0
        fades.append(fade if fade > least else 0.0)
        new += recent, reference
    if in_place and type(peaks) is np.ndarray:
        peaks.flat[:] = new
        return fades, peaks
    return fades, reshaped(asarray_like(new, peaks, peaks.dtype), peaks.shape)


def _plain(kernels: Any, arrays: list[Any], count: int = 1) -> list[Any]:
    """Contiguous arrays for a kernel, of one dtype, and with sizes that repeat every ``count``."""
    first = arrays[0]
    if type(first) is np.ndarray and kernels.are_plain(arrays, count):
        return arrays
    plain = []
    for i, x in enumerate(arrays):
        if x is not None:
            like = arrays[i % count]
            if x.size != like.size or x.dtype != first.dtype:
                raise ValueError(
                    f"expected shape {like.shape} and {first.dtype}, not {x.shape} and {x.dtype}"
                )
            # A state may also hold NumPy's scalars.
            if type(x) is not type(first) or not x.flags.c_contiguous:
                x = namespace(first).asarray(x).copy()
        plain.append(x)
    return plain


def diagonal_step(
    gradients: list[Array],
    old: list[Array],
    kept: tuple[bool, bool],
    history: History,
    keep: float,
    rate: float,
    in_place: bool = False,
) -> tuple[list[Array], Sequence[Array]]:
    """Whole Euclidean steps, in one pass over parameters of one dtype, none of which is empty.

    ``old`` lists the parameters, then their momenta and then their squares, as far as those two are
    ``kept``. It returns the new arrays in the same order, and the parameters' peaks. The history
    must have no relative damping, and a damping that keeps every divisor above 0.
    """
    count, like = len(gradients), gradients[0]
    if kernels := kernels_for(like):
        arrays, sizes = _plain(kernels, gradients + old, count), [x.size for x in gradients]
        empty, dtype = allocator(like, max(sizes)), like.dtype
        new = arrays[count:] if in_place else [empty(x.shape, dtype) for x in old]
        return new, kernels.diagonal_step(arrays + new, sizes, kept, history, keep, rate)
    xp, new = namespace(old[0]), list(old)
    with np.errstate(all="ignore"):
        for i, gradient in enumerate(gradients):
            blend, at = gradient, count + i
            if kept[0]:
                new[at], blend = formulas.push_momentum(xp, gradient, old[at], history)
            if kept[1]:
                square = new[i - count] = formulas.push_square(
                    xp, gradient, old[i - count], history
                )
                divisor = formulas.damped_rms(xp, square, history)
                blend = formulas.propagate_nan(blend, square) / divisor
            new[i] = formulas.moved(old[i], blend, keep, rate)
    return new, [*map(largest_magnitude, new[:count])]


def precondition(
    gradient: Array,
    moments: Moments,
    history: History,
    gradient_peak: Array = None,
    stack: Stack = (),
    in_place: bool = False,
) -> tuple[Array, Array | None, Moments, Array]:
    """The way into a geometry: ``blend / P``, ``1 / P``, the new moments and the first's peak.

    Give the gradient's own peak if it is known, to spare a pass.
    """
    momentum, square, unit = moments
    is_plain = momentum is None and square is None
    if gradient_peak is None and (is_plain or unit is not None):
        gradient_peak = largest_magnitude(gradient, stack)
    if is_plain:
        return gradient, None, moments, gradient_peak
    if kernels := kernels_for(gradient):
        gradient, momentum, square = _plain(kernels, [gradient, momentum, square])
        inputs = gradient, momentum, square, unit, gradient_peak, history
        empty, shape, dtype = allocator(gradient, gradient.size), gradient.shape, gradient.dtype
        scaled, scale = empty(shape, dtype), None if square is None else empty(shape, dtype)
        new = (
            momentum if in_place or momentum is None else empty(momentum.shape, dtype),
            square if in_place or square is None else empty(square.shape, dtype),
            None if unit is None else empty(unit.shape, dtype),
        )
        return scaled, scale, new, kernels.precondition(stack, *inputs, scaled, scale, *new)
    xp, scaled, scale = namespace(gradient), gradient, None
    if unit is not None:
        new_unit, history = formulas.in_new_unit(float(unit[0]), float(gradient_peak), history)
        unit = asarray_like([new_unit], unit, unit.dtype)
    if momentum is not None:
        momentum, scaled = formulas.push_momentum(xp, gradient, momentum, history)
    if square is not None:
        square = formulas.push_square(xp, gradient, square, history)
        root = xp.sqrt(rms := formulas.damped_rms(xp, square, history))
        if history.relative_damping and not history.damping:
            scaled = formulas.without_stale(xp, scaled, gradient, rms / history.gradient_scale)
        if history.relative_damping:
            idle = xp.mean(cast(gradient == 0, gradient.dtype))
            root = root + formulas.least_root(xp.mean(root), idle, history)
        scale = math.sqrt(history.gradient_scale) * formulas.reciprocal(xp, root)
        scaled = formulas.propagate_nan(scaled, square) * scale
    return scaled, scale, (momentum, square, unit), largest_magnitude(scaled)


def form(direction: Direction) -> Array:
    """The direction as one array."""
    dense, weight, left, right, rank = direction
    if kernels := kernels_for(dense):
        (dense,), out = _plain(kernels, [dense]), empty_like(dense, dense.shape)
        kernels.descend(None, dense, None, weight, left, right, rank, 0.0, 0.0, out)
        return out
    if left is None or right is None:
        return weight * dense
    return weight * dense + left[:, :rank] @ right[:, :rank].T


def _unit_factors(formed: Array, squares: Array, fade: Any, stack: Stack) -> list[float]:
    """What gives each member the norm ``fade``. One whose squares left the range is rescaled."""
    factors = []
    for member, total in enumerate(_numbers(squares)):
        if not _LEAST_SQUARES < total < math.inf:
            own = formed[member] if stack else formed
            own /= largest_magnitude(own) + smallest_normal(own)
            total = float(namespace(own).sum(own * own))
        factors.append(formulas.step_factor(fade[member] if fade else 1.0, total))
    return factors


def descend(
    param: Array,
    direction: Direction,
    scale: Array | None,
    keep: float,
    rate: float,
    rms: float | None = None,
    fade: Any = None,
    stack: Stack = (),
    in_place: bool = False,
) -> tuple[Array, Array]:
    """The way out of a geometry: ``keep * param - rate * D`` and its peak.

    ``D`` is ``direction * scale``, brought to the root mean square ``rms`` if that is given, and
    then multiplied by a ``fade`` from `fading`. All have their entries in the same order, whatever
    their shapes. The result may take the place of ``scale``, which spares a stream of writes.
    """
    dense, terms = direction.dense, direction[1:]
    if rms is not None:
        rate = rate * (rms * math.sqrt(param.size / stack[0] if stack else math.prod(param.shape)))
    if not (kernels := kernels_for(dense)):
        formed = reshaped(form(direction), param.shape)
        formed = formed if scale is None else formed * reshaped(scale, param.shape)
        if rms is not None:
            fade = _unit_factors(formed, namespace(formed).sum(formed * formed), fade, stack)
        moved = formulas.moved(param, fade[0] * formed if fade else formed, keep, rate)
        return moved, largest_magnitude(moved)
    shape, (dense, param, scale) = param.shape, _plain(kernels, [dense, param, scale])
    out = scale
    squares: tuple[Array, ...] = ()
    if out is None and (rms is not None or not in_place):
        out = allocator(param, param.size)(shape, param.dtype)
    if rms is not None:
        total = kernels.descend(None, dense, scale, *terms, 0.0, 0.0, out, stack)
        dense, scale, terms = out, None, (1.0, None, None, 0)
        if on_host(out):
            fade = _unit_factors(out, total, fade, stack)
        else:
            squares = (total,)  # in float64, so its kernel can take the root itself
    out = param if in_place else out
    peak = kernels.descend(param, dense, scale, *terms, keep, rate, out, stack, fade, *squares)
    return reshaped(out, shape), peak
