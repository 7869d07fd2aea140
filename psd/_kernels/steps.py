"""The passes of an optimizer step. They take coefficients, so every optimizer shares them.

A "peak" is the largest magnitude in a result, left on its device. It is NaN or infinite if
anything that the pass read or wrote was, which makes it the check for finiteness too.

A pass's ``stack`` is ``()`` for one parameter, and ``(n,)`` if the first axis of every array counts
``n`` parameters. Each then has its own peak. Only compiled kernels take stacks.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._backend import (
    Array,
    Namespace,
    asarray_like,
    cast,
    is_numpy,
    namespace,
    on_host,
    reshaped,
)
from . import formulas
from .dispatch import cuda_kernels, empties_like, empty_like, kernels_for
from .formulas import History

Stack: TypeAlias = tuple[int, ...]
# A GPU's reductions have scratch space for this many members.
MAX_STACK = 64

# A float32 sum of squares below this may have lost terms to underflow.
_LEAST_SQUARES = 1e-25


class Moments(NamedTuple):
    """What a parameter remembers of its gradients; None for what it does not keep.

    With a ``unit``, an array of one number, ``square`` holds the squares of ``gradient / unit``.
    """

    momentum: Array | None = None
    square: Array | None = None
    unit: Array | None = None


class Direction(NamedTuple):
    """The matrix ``weight * dense + left[:, :rank] @ right[:, :rank].T``, not yet formed."""

    dense: Array
    weight: Any = 1.0
    left: Array | None = None
    right: Array | None = None
    rank: int = 0


def _numbers(x: Array) -> list[float]:
    if is_numpy(x):
        return x.ravel().tolist()
    # A tensor on another device is never copied to the host, but only read a number at a time.
    return [float(x[i]) for i in range(x.shape[0])] if x.ndim else [float(x)]


def largest_magnitude(x: Array, stack: Stack = ()) -> Array:
    """The peak of ``x``; 0 if it is empty."""
    if kernels := kernels_for(x):
        return kernels.largest_magnitude(x.T if not stack and x.flags.f_contiguous else x, stack)
    xp = namespace(x)
    return xp.max(xp.abs(x)) if math.prod(x.shape) else asarray_like(0.0, x)


@functools.cache
def _limits(xp: Namespace, dtype: Any) -> tuple[float, float]:
    limits = xp.finfo(dtype)
    return float(limits.smallest_normal), float(limits.eps)


def smallest_normal(x: Array) -> float:
    """The least positive number of this array's dtype that is not subnormal."""
    return _limits(namespace(x), x.dtype)[0]


def zero_if_negligible(x: Array, peak: Array) -> Array:
    """``x``, or zeros if it is so small that subnormal numbers would decide what is made of it."""
    xp = namespace(x)
    smallest, eps = _limits(xp, x.dtype)
    if on_host(x) and not peak.ndim:
        return xp.zeros_like(x) if float(peak) < smallest / eps else x
    return xp.where(peak.reshape(peak.shape + (1,) * (x.ndim - peak.ndim)) < smallest / eps, 0.0, x)


def fading(gradient_peak: Array, peaks: Array, decay: float, hold: float, fall: float) -> Any:
    """Each member's factor for a normalised step, and its two new ``peaks``; see `steepest`."""
    least = _limits(namespace(peaks), peaks.dtype)[1]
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
    return fades, reshaped(asarray_like(new, peaks, peaks.dtype), peaks.shape)


def _push(gradient: Array, moments: Moments, history: History) -> tuple[Array, Moments]:
    xp, (momentum, square, unit), blend = namespace(gradient), moments, gradient
    if momentum is not None:
        momentum, blend = formulas.push_momentum(xp, gradient, momentum, history)
    if square is not None:
        square = formulas.push_square(xp, gradient, square, history)
        blend = formulas.propagate_nan(blend, square)
    return blend, Moments(momentum, square, unit)


def _plain(like: Array, arrays: Sequence[Array | None]) -> list[Any]:
    """Contiguous arrays of the class of ``like``. A state may also hold NumPy's scalars."""
    kind = type(like)
    return [
        x
        if x is None or (type(x) is kind and x.flags.c_contiguous)
        else namespace(like).asarray(x).copy()
        for x in arrays
    ]


def _checked(like: Array, *arrays: Array | None) -> list[Any]:
    """Arrays for a kernel, which needs no more of their shapes than the size."""
    for x in arrays:
        if x is not None and (x.size != like.size or x.dtype != like.dtype):
            raise ValueError(
                f"expected shape {like.shape} and {like.dtype}, not {x.shape} and {x.dtype}"
            )
    return _plain(like, arrays)


def diagonal_step(
    gradients: list[Array],
    old: list[Array],
    kept: tuple[bool, bool],
    history: History,
    keep: float,
    rate: float,
    in_place: bool = False,
) -> tuple[list[Array], Sequence[Array]]:
    """Whole Euclidean steps, in one pass over parameters of one dtype, which are all empty or none.

    ``old`` lists the parameters, then their momenta and then their squares, as far as those two are
    ``kept``. It returns the new arrays in the same order, and the parameters' peaks. The history
    must have no relative damping.
    """
    count, dtype = len(gradients), old[0].dtype
    if kernels := kernels_for(old[0]):
        arrays = _plain(old[0], gradients + old)
        sizes = [x.size for x in arrays if x.dtype == dtype]
        if len(sizes) < len(arrays) or sizes != sizes[:count] * (2 + kept[0] + kept[1]):
            raise ValueError(f"expected shapes {[x.shape for x in old[:count]]} and {dtype}")
        new = arrays[count:] if in_place else empties_like(arrays[count:])
        return new, kernels.diagonal_step(arrays + new, sizes[:count], kept, history, keep, rate)
    xp, new = namespace(old[0]), list(old)
    for i, gradient in enumerate(gradients):
        moments = Moments(old[count + i] if kept[0] else None, old[i - count] if kept[1] else None)
        with np.errstate(all="ignore"):
            blend, moments = _push(gradient, moments, history)
            if kept[1]:
                rms = formulas.damped_rms(xp, moments.square, history)
                blend = blend * formulas.reciprocal(xp, rms)
            moved = formulas.moved(old[i], blend, keep, rate)
        new[i::count] = [moved, *(x for x in moments if x is not None)]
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
        gradient, momentum, square = old = _checked(gradient, gradient, momentum, square)
        scaled, scale, new_unit = empties_like((gradient, square, unit))
        new = Moments._make([*(old[1:] if in_place else empties_like(old[1:])), new_unit])
        inputs = *old, unit, gradient_peak, history
        return scaled, scale, new, kernels.precondition(stack, *inputs, scaled, scale, *new)
    xp = namespace(gradient)
    if unit is not None:
        new_unit, history = formulas.in_new_unit(float(unit[0]), float(gradient_peak), history)
        unit = asarray_like([new_unit], unit, unit.dtype)
    scaled, moments = _push(gradient, Moments(momentum, square, unit), history)
    scale = None
    if moments.square is not None:
        root = xp.sqrt(rms := formulas.damped_rms(xp, moments.square, history))
        if history.relative_damping and not history.damping:
            scaled = formulas.without_stale(xp, scaled, gradient, rms / history.gradient_scale)
        if history.relative_damping:
            idle = xp.mean(cast(gradient == 0, gradient.dtype))
            root = root + formulas.least_root(xp.mean(root), idle, history)
        scale = math.sqrt(history.gradient_scale) * formulas.reciprocal(xp, root)
        scaled = scaled * scale
    return scaled, scale, moments, largest_magnitude(scaled)


def _recombine(
    param: Array | None,
    direction: Direction,
    scale: Array | None,
    keep: float,
    rate: float,
    out: Array | None = None,
    stack: Stack = (),
    fade: Any = None,
    squares: Any = None,
) -> tuple[Array, Array]:
    """The moved parameter and its peak or, without one, the direction and its sum of squares.

    The direction is multiplied by ``fade`` and divided by the root of ``squares``.
    """
    dense, weight, left, right, rank = direction
    if kernels := kernels_for(dense):
        param, dense, scale, out = _checked(dense, param, dense, scale, out)
        out = empty_like(dense, dense.shape) if out is None else out
        inputs = param, dense, scale, weight, left, right, rank, keep, rate
        return out, kernels.descend(*inputs, out, stack, fade, squares)
    formed = weight * dense
    if left is not None and right is not None:
        formed = formed + left[:, :rank] @ right[:, :rank].T
    if scale is not None:
        formed = formed * reshaped(scale, formed.shape)
    if param is None:
        return formed, namespace(dense).sum(formed * formed)
    factor = formulas.step_factor(
        fade[0] if fade else 1.0, 1 if squares is None else float(squares)
    )
    param = formulas.moved(param, reshaped(factor * formed, param.shape), keep, rate)
    return param, largest_magnitude(param)


def form(direction: Direction) -> Array:
    """The direction as one array."""
    return _recombine(None, direction, None, 0.0, 0.0)[0]


def _squares_in_range(formed: Array, squares: Array, stack: Stack) -> Array:
    """Rescale, in place, a direction whose squares left the dtype's range but not its entries."""
    if all(_LEAST_SQUARES < total < math.inf for total in _numbers(squares)):
        return squares
    xp = namespace(formed)
    if stack:
        pairs = zip(formed, squares, strict=True)
        return xp.asarray([_squares_in_range(*pair, ()) for pair in pairs])
    formed /= largest_magnitude(formed) + smallest_normal(formed)
    return xp.sum(formed * formed)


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
    out, squares = scale, None
    if rms is not None:
        out, squares = _recombine(None, direction, scale, 0.0, 0.0, scale, stack)
        squares = _squares_in_range(out, squares, stack) if on_host(out) else squares
        direction, scale = Direction(out), None
        rate *= rms * math.sqrt(math.prod(param.shape[len(stack) :]))
    out = param if in_place else out
    moved, peak = _recombine(param, direction, scale, keep, rate, out, stack, fade, squares)
    return reshaped(moved, param.shape), peak
