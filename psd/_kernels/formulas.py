"""Elementwise formulas. Each serves whole arrays and the vectors of the CPU kernels alike.

``xp`` is an array namespace, or the kernels' stand-in for one.
"""

import math
from typing import NamedTuple

from .._backend import Array, Namespace

_ODD_RANGE = 2.0**31
_STALE = 0.06
# The activations that `activated` knows.
IDENTITY, RELU, GELU, SILU, LOGISTIC, TANH = range(6)
# The normal distribution's tail is a series in 1 / (1 + TAIL_SCALE * x), times its density.
TAIL_SCALE = 0.3


class History(NamedTuple):
    """The coefficients of one step's momentum and diagonal preconditioner."""

    momentum_decay: float = 0.0
    from_momentum: float = 0.0
    from_gradient: float = 1.0
    square_decay: float = 0.0
    square_gain: float = 0.0
    square_correction: float = 1.0
    damping: float = 0.0
    relative_damping: float = 0.0
    gradient_scale: float = 1.0  # multiplies the gradient before it is squared
    smallest: float = 0.0  # moments up to this size become 0


def flushed(xp: Namespace, moment: Array, history: History) -> Array:
    """0 in place of a subnormal number, as on a GPU. A CPU is many times slower on those."""
    return xp.where(xp.abs(moment) <= history.smallest, 0.0, moment)


def push_momentum(
    xp: Namespace, gradient: Array, momentum: Array, history: History
) -> tuple[Array, Array]:
    """The new momentum, and the blend with the gradient that the step follows."""
    momentum = flushed(xp, history.momentum_decay * momentum + gradient, history)
    return momentum, history.from_momentum * momentum + history.from_gradient * gradient


def push_square(xp: Namespace, gradient: Array, square: Array, history: History) -> Array:
    """The new sum or average of squared gradients."""
    scaled = history.gradient_scale * gradient
    square = history.square_decay * square + history.square_gain * scaled * scaled
    return flushed(xp, square, history)


def in_new_unit(unit: float, gradient_peak: float, history: History) -> tuple[float, History]:
    """A unit in which old and new squares are at most 1, and coefficients that convert to it."""
    carried = math.sqrt(history.square_decay) * unit
    unit = max(gradient_peak, carried, history.smallest)
    return unit, History(
        history.momentum_decay,
        history.from_momentum,
        history.from_gradient,
        (carried / unit) * (carried / unit),
        history.square_gain,
        history.square_correction,
        history.damping,
        history.relative_damping,
        1 / unit,
        history.smallest,
    )


def damped_rms(xp: Namespace, square: Array, history: History) -> Array:
    """What a Euclidean step divides by. Other geometries divide twice by its root."""
    return history.damping + xp.sqrt(history.square_correction * square)


def least_root(mean_root: Array, idle: Array, history: History) -> Array:
    """What relative damping adds to each root, given the share of the gradient that is zero.

    Without absolute damping, the largest recent gradient is 1. The power is the chance that an
    entry stays idle for as long as momentum remembers, so dense gradients never feel it.
    """
    return history.relative_damping * (mean_root + (0.0 if history.damping else 2.0) * idle**10)


def without_stale(xp: Namespace, blend: Array, gradient: Array, rms: Array) -> Array:
    """0 where an entry has no gradient, and its momentum has decayed to a trace of its usual size.

    A geometry that levels singular values would blow up what is left of an idle row.
    """
    return xp.where(gradient == 0.0, xp.where(xp.abs(blend) <= _STALE * rms, 0.0, blend), blend)


def reciprocal(xp: Namespace, divisor: Array) -> Array:
    """``1 / divisor``, or 0 where it is 0: an entry with no history does not move."""
    return xp.where(divisor > 0.0, 1.0 / divisor, 0.0)


def propagate_nan(value: Array, source: Array) -> Array:
    """``value``, or NaN where ``source`` is not finite."""
    return value + 0.0 * source


def step_factor(fade: float, squares: float) -> float:
    """``fade / sqrt(squares)``; 0 for 0, and NaN if ``squares`` is not finite."""
    return propagate_nan(fade / math.sqrt(squares) if squares > 0 else 0.0, squares)


def moved(param: Array, direction: Array, keep: float, rate: float) -> Array:
    """The parameter after weight decay and a step."""
    return keep * param - rate * direction


def gated(xp: Namespace, value: Array, gate: Array) -> Array:
    """``value``, or 0 where ``gate`` is not positive. A gate of NaN is open, to hide nothing."""
    return xp.where(gate <= 0.0, 0.0, value)


def activated(xp: Namespace, x: Array, kind: int, series: tuple[float, ...]) -> tuple[Array, Array]:
    """An activation and its slope. GELU and SiLU are ``x`` times a distribution function."""
    if kind in (IDENTITY, RELU):
        ones = xp.where(x == x, 1.0, x)
        return (gated(xp, x, x), gated(xp, ones, x)) if kind == RELU else (x, ones)
    if kind == TANH:
        odds, is_near = xp.exp(-2.0 * xp.abs(x)), xp.abs(x) <= 0.5
        # Near 0, 1 - odds would lose digits, and Lambert's continued fraction is exact to rounding.
        near = xp.where(is_near, x, 0.0)
        square = near * near
        above = near * (135135.0 + square * (17325.0 + square * (378.0 + square)))
        under = 135135.0 + square * (62370.0 + square * (3150.0 + square * 28.0))
        above = xp.where(is_near, above, xp.where(x > 0.0, 1.0 - odds, odds - 1.0))
        slope = 4.0 * odds / ((1.0 + odds) * (1.0 + odds))
        return above / xp.where(is_near, under, 1.0 + odds), slope
    if kind == GELU:
        density = xp.exp(-0.5 * x * x) * 0.3989422804014327  # 1 / sqrt(2 pi)
        t = 1.0 / (1.0 + TAIL_SCALE * xp.abs(x))
        ratio = series[0] * t
        for power in range(1, len(series)):
            ratio = (ratio + series[power]) * t
        tail = ratio * density
    else:
        odds = xp.exp(0.0 - xp.abs(x))
        tail = odds / (1.0 + odds)
        density = tail * (1.0 - tail)
    below = xp.where(x > 0.0, 1.0 - tail, tail)
    return (below, density) if kind == LOGISTIC else (x * below, below + x * density)


def scramble(counter: Array, salt: Array) -> Array:
    """Random uint32 bits from a uint32 counter. The multipliers are from Wellons's hash search."""
    bits = (counter ^ counter >> 16) * 0x21F0AAAD
    bits = (bits ^ bits >> 15 ^ salt) * 0x735A2D97
    return bits ^ bits >> 15


def row_key(row: Array, key_low: int, key_high: int) -> tuple[Array, Array]:
    """The two words that select a row's stream of bits."""
    return scramble(row + key_low, key_high), scramble(row + key_high, key_low)


def random_odd(column: Array, offset: Array, salt: Array) -> Array:
    """A random odd number below 2^31, from a row's key. Times 2^-31 it is uniform on (0, 1)."""
    return scramble(column + offset, salt) >> 1 | 1


def centred(odd: Array, amplitude: float) -> Array:
    """A number from `random_odd`, mapped to between ``-amplitude`` and ``amplitude``."""
    return odd * (2.0 * amplitude / _ODD_RANGE) - amplitude


def part_of(odd: Array, total: Array) -> Array:
    """A number from `random_odd`, mapped to above 0 and at most ``total``."""
    return odd * (1.0 / _ODD_RANGE) * total


def logistic(xp: Namespace, logit: Array) -> Array:
    """``1 / (1 + exp(-logit))``."""
    return 1.0 / (1.0 + xp.exp(0.0 - logit))


def switches_on(xp: Namespace, logit: Array, odd: Array) -> Array:
    """A Bernoulli draw with probability ``logistic(logit)``, without the division."""
    return odd * (1.0 + xp.exp(0.0 - logit)) <= _ODD_RANGE


def softplus_parts(xp: Namespace, logit: Array) -> tuple[Array, Array]:
    """``(a, b)`` with ``log(1 + exp(logit)) = a + log(b)``, and ``b`` between 1 and 2."""
    return xp.where(logit > 0.0, logit, 0.0), 1.0 + xp.exp(0.0 - xp.abs(logit))
