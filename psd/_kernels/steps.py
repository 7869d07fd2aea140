"""The passes of an optimizer step. They take coefficients, so every optimizer shares them.

A "peak" is the largest magnitude in a result, left on its device. It is NaN or infinite if
anything that the pass read or wrote was, which makes it the check for finiteness too.
"""

import functools
import math
from typing import Any, NamedTuple

from .._backend import Array, Namespace, asarray_like, cast, namespace, on_host
from . import formulas
from .dispatch import as_flat, cuda_kernels, empty_flat, empty_like, kernels_for
from .formulas import History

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


def largest_magnitude(x: Array) -> Array:
    """The peak of ``x``; 0 if it is empty."""
    if kernels := kernels_for(x):
        return kernels.largest_magnitude((x.T if x.flags.f_contiguous else x).ravel())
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
    if not on_host(x):
        return xp.where(peak < smallest / eps, 0.0, x)
    return xp.zeros_like(x) if float(peak) < smallest / eps else x


def fading(gradient_peak: Array, peaks: Array, decay: float, hold: float, fall: float) -> Any:
    """The factor for a normalised step's length, and the two new ``peaks``; see `steepest`."""
    least = _limits(namespace(peaks), peaks.dtype)[1]
    if not on_host(peaks):
        return cuda_kernels(peaks).fading(gradient_peak, peaks, decay, hold, fall, least)
    peak = float(gradient_peak)
    recent = decay * float(peaks[0]) + (1 - decay) * peak
    reference = max(recent, hold * float(peaks[1]) - fall * peak)
    fade = 2 * recent / reference if 2 * recent < reference else 1.0
    return fade if fade > least else 0.0, asarray_like([recent, reference], peaks, peaks.dtype)


def _in_new_unit(unit: Array, gradient_peak: Array, history: History) -> tuple[Array, History]:
    """A unit in which old and new squares are at most 1, and coefficients that convert to it."""
    carried = math.sqrt(history.square_decay) * float(unit[0])
    new = max(float(gradient_peak), carried, history.smallest)
    history = history._replace(square_decay=(carried / new) ** 2, gradient_scale=1 / new)
    return asarray_like([new], unit, unit.dtype), history


def _push(gradient: Array, moments: Moments, history: History) -> tuple[Array, Moments]:
    xp, (momentum, square, unit), blend = namespace(gradient), moments, gradient
    if momentum is not None:
        momentum, blend = formulas.push_momentum(xp, gradient, momentum, history)
    if square is not None:
        square = formulas.push_square(xp, gradient, square, history)
        blend = formulas.propagate_nan(blend, square)
    return blend, Moments(momentum, square, unit)


def _room_for(like: Array, *arrays: Array | None) -> list[Array | None]:
    """A flat result for ``like``, and for each of the others that is there."""
    shape = (like.size,)
    return [None if array is None else empty_like(like, shape) for array in (like, *arrays)]


def _shaped(like: Array, arrays: list[Array | None]) -> list[Any]:
    return [None if array is None else array.reshape(like.shape) for array in arrays]


def diagonal_step(
    param: Array, gradient: Array, moments: Moments, history: History, keep: float, rate: float
) -> tuple[Array, Moments, Array]:
    """A whole Euclidean step: the new parameter, the new moments and the parameter's peak.

    The moments must have no unit, and the history no relative damping.
    """
    if kernels := kernels_for(param):
        inputs = as_flat(param, param, gradient, *moments[:2])
        outputs = _room_for(param, *moments[:2])
        peak = kernels.diagonal_step(*inputs, history, keep, rate, *outputs)
        param, momentum, square = _shaped(param, outputs)
        return param, Moments(momentum, square), peak
    xp = namespace(param)
    blend, moments = _push(gradient, moments, history)
    if moments.square is not None:
        blend = blend * formulas.reciprocal(xp, formulas.damped_rms(xp, moments.square, history))
    param = formulas.moved(param, blend, keep, rate)
    return param, moments, largest_magnitude(param)


def precondition(
    gradient: Array, moments: Moments, history: History, gradient_peak: Array | None = None
) -> tuple[Array, Array | None, Moments, Array]:
    """The way into a geometry: ``blend / P``, ``1 / P``, the new moments and the first's peak.

    Give the gradient's own peak if it is known, to spare a pass.
    """
    momentum, square, unit = moments
    is_plain = momentum is None and square is None
    if gradient_peak is None and (is_plain or unit is not None):
        gradient_peak = largest_magnitude(gradient)
    if is_plain:
        return gradient, None, moments, gradient_peak
    on_device = {}
    if unit is not None and on_host(gradient):
        unit, history = _in_new_unit(unit, gradient_peak, history)
    elif unit is not None:
        # Reading the unit would wait for the device, so there the kernels change it.
        unit = empty_flat(unit)
        on_device = {"unit": moments.unit, "gradient_peak": gradient_peak, "new_unit": unit}
    if kernels := kernels_for(gradient):
        inputs = as_flat(gradient, gradient, momentum, square)
        outputs = _room_for(gradient, square, momentum, square)
        peak = kernels.precondition(*inputs, history, *outputs, **on_device)
        scaled, scale, momentum, square = _shaped(gradient, outputs)
        return scaled, scale, Moments(momentum, square, unit), peak
    xp = namespace(gradient)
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
) -> tuple[Array, Array]:
    """The moved parameter and its peak or, without one, the direction and its sum of squares."""
    dense, weight, left, right, rank = direction
    if kernels := kernels_for(dense):
        out = empty_flat(dense) if out is None else out.ravel()
        inputs = as_flat(dense, param, dense, scale)
        summary = kernels.descend(*inputs, weight, left, right, rank, keep, rate, out)
        return out.reshape(dense.shape), summary
    formed = weight * dense
    if left is not None and right is not None:
        formed = formed + left[:, :rank] @ right[:, :rank].T
    if scale is not None:
        formed = formed * scale
    if param is None:
        return formed, namespace(dense).sum(formed * formed)
    param = formulas.moved(param, formed, keep, rate)
    return param, largest_magnitude(param)


def form(direction: Direction) -> Array:
    """The direction as one array."""
    return _recombine(None, direction, None, 0.0, 0.0)[0]


def descend(
    param: Array,
    direction: Direction,
    scale: Array | None,
    keep: float,
    rate: float,
    rms: float | None = None,
    fade: Any = None,
) -> tuple[Array, Array]:
    """The way out of a geometry: ``keep * param - rate * D`` and its peak.

    ``D`` is ``direction * scale``, brought to the root mean square ``rms`` if that is given, and
    then multiplied by a ``fade`` from `fading`. Only a dense direction can fade by itself.
    The result may take the place of ``scale``, which spares a stream of writes to memory.
    """
    if rms is None:
        if fade is not None and scale is not None:
            scale = scale * fade
        elif fade is not None:
            direction = Direction(direction.dense, direction.weight * fade)
        return _recombine(param, direction, scale, keep, rate, out=scale)
    xp = namespace(param)
    formed, squares = _recombine(None, direction, scale, 0.0, 0.0, out=scale)
    if on_host(param) and not _LEAST_SQUARES < squares < math.inf:
        # The squares left the dtype's range, which the entries may not have.
        formed = formed / (largest_magnitude(formed) + smallest_normal(param))
        squares = xp.sum(formed * formed)
    if cuda := cuda_kernels(param):
        weight = cuda.inverse_length(squares, fade, param.dtype)
    else:
        length = math.sqrt(squares)
        weight = (1.0 if fade is None else fade) / length if length else 0.0
    rate *= rms * math.sqrt(math.prod(param.shape))
    return _recombine(param, Direction(formed, weight), None, keep, rate, out=formed)
