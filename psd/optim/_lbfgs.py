"""L-BFGS and its line search, on one vector of all the parameters: `Automatic` without noise."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from .._backend import Array, namespace
from .._kinds import storable

# From a point to its loss and gradient. The loss is infinite outside the function's domain.
Objective: TypeAlias = Callable[[Array], tuple[float, Array]]

_PAIRS = 10
_MOST_TRIALS = 40
# Where a search starts when nothing is known. Any length will do, but a short one is safest.
FIRST_LENGTH = 1e-6
# The share of the slope that may remain after a step, as usual for quasi-Newton methods.
_WOLFE = 0.9
# Near a minimum, rounding may raise the loss by this share of itself.
_ROUNDING = 1e-6


class Point(NamedTuple):
    """Parameters, with their loss and gradient."""

    x: Array
    loss: float
    gradient: Array


@storable("lbfgs_memory")
class Memory(NamedTuple):
    """What L-BFGS has learnt of the curvature."""

    gradient: Array  # at the point where the last step ended
    pairs: tuple[tuple[Array, Array], ...]  # steps s and changes y of the gradient, with s @ y = 1
    step_squares: Array  # running sums of s**2 and y**2
    change_squares: Array


def ratio(top: Array, bottom: Array) -> Array:
    """``top / bottom``, and 0 where ``bottom`` is 0."""
    xp = namespace(bottom)
    return top / xp.where(bottom == 0, xp.full_like(bottom, math.inf), bottom)


def line_search(
    objective: Objective, start: Point, direction: Array, length: float
) -> tuple[float, Point] | None:
    """A length at which the slope has flattened and the loss is no higher, or None if none is.

    Slopes lead the search, since they stay accurate long after differences of losses have not.
    """
    steepest, short, long = float(start.gradient @ direction), 0.0, math.inf
    for _ in range(_MOST_TRIALS if steepest < 0 else 0):
        x = start.x + length * direction
        loss, gradient = objective(x)
        slope = float(gradient @ direction)
        if loss > start.loss + _ROUNDING * abs(start.loss) or slope > -_WOLFE * steepest:
            long = length
        elif slope < _WOLFE * steepest:
            short = length
        else:
            return length, Point(x, loss, gradient)
        length = 4 * length if long == math.inf else (short + long) / 2 if short else length / 4
    return None


def search_by_signs(objective: Objective, start: Point) -> tuple[float, Point] | None:
    """`line_search` along the direction that moves every entry equally far downhill."""
    signs = namespace(start.x).sign(start.gradient)
    return line_search(objective, start, -signs, FIRST_LENGTH)


def _newton_direction(memory: Memory, gradient: Array) -> Array:
    """The two-loop recursion of L-BFGS."""
    shares, q = [], -gradient
    for s, y in reversed(memory.pairs):
        shares.append(s @ q)
        q = q - shares[-1] * y
    # Two guesses at the inverse Hessian, each scaled to the last pair. The first suits entries
    # in any units, and the second, a multiple of the identity, those that have yet to move.
    diagonal, y = ratio(memory.step_squares, memory.change_squares) ** 0.5, memory.pairs[-1][1]
    q = q * (diagonal / (y @ (diagonal * y)) + 1 / (y @ y)) / 2
    for (s, y), share in zip(memory.pairs, reversed(shares), strict=True):
        q = q + (share - y @ q) * s
    return q


def step(
    objective: Objective, start: Point, memory: Memory | None, is_free: Array
) -> tuple[Array, Memory] | None:
    """The next point and memory, or None if no step leads further down.

    Only the entries that ``is_free`` marks with 1 move.
    """
    if memory:
        direction = is_free * _newton_direction(memory, start.gradient)
        found = line_search(objective, start, direction, 1.0)
    else:
        found, zeros = search_by_signs(objective, start), namespace(start.x).zeros_like(start.x)
        memory = Memory(zeros, (), zeros, zeros)
    if found is None:
        return None
    x, _, gradient = found[1]
    s, y = x - start.x, gradient - start.gradient
    if not 0 < (curvature := float(s @ y)) < math.inf:
        return None
    s, y = s / math.sqrt(curvature), y / math.sqrt(curvature)
    keep = 1 - 1 / _PAIRS
    return x, Memory(
        gradient,
        (*memory.pairs, (s, y))[-_PAIRS:],
        keep * memory.step_squares + s * s,
        keep * memory.change_squares + y * y,
    )
