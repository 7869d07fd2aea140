"""L-BFGS and its line search, on one vector of all the parameters: `Automatic` without noise."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from .._backend import Array, namespace, zeros_like
from .._kinds import storable

# From a point to its loss and gradient. The loss is infinite outside the function's domain.
Objective: TypeAlias = Callable[[Array], tuple[float, Array]]

# With twice as many pairs as entries, the method does as well as full BFGS. Beyond the fewest, the
# pairs may hold so many numbers.
_FEWEST_PAIRS, _ROOM = 10, 2**18
_MOST_TRIALS = 40
# Where a search starts when nothing is known. Any length will do, but a short one is safest.
FIRST_LENGTH = 1e-6
# The share of the slope that may remain after a step, as usual for quasi-Newton methods.
_WOLFE = 0.9
# A step that leaves less than this share is not worth refining.
_FLAT = 0.1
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
    steps: Array  # a row s for each pair, the oldest first
    changes: Array  # and a row y, the change of the gradient, with s @ y = 1
    inverse: Array  # of the upper triangle of steps @ changes.T
    step_squares: Array  # running sums of s**2 and y**2
    change_squares: Array

    @classmethod
    def empty(cls, x: Array) -> "Memory":
        """With pairs of zeros, which have no effect. JAX would compile anew for each new shape."""
        n = x.shape[0]
        pairs = max(_FEWEST_PAIRS, min(2 * n, _ROOM // n))
        zeros, rows = zeros_like(x, (n,)), zeros_like(x, (pairs, n))
        return cls(zeros, rows, rows, zeros_like(x, (pairs, pairs)), zeros, zeros)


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


def _refined(objective: Objective, start: Point, end: Point) -> Point:
    """The minimum on the line, if the loss is quadratic there; or else ``end``.

    In a narrow valley, only steps to the minimum keep what earlier steps have gained.
    """
    way = end.x - start.x
    before, after = float(start.gradient @ way), float(end.gradient @ way)
    if not 0 < -_FLAT * before < abs(after) < -before:
        return end
    x = start.x + before / (before - after) * way
    loss, gradient = objective(x)
    is_better = loss <= end.loss and abs(float(gradient @ way)) < abs(after)
    return Point(x, loss, gradient) if is_better else end


def _newton_direction(memory: Memory, gradient: Array) -> Array:
    """The two loops of L-BFGS, each as products of matrices (Byrd, Nocedal and Schnabel, 1994)."""
    shares = memory.inverse @ (memory.steps @ -gradient)
    q = -gradient - shares @ memory.changes
    # Two guesses at the inverse Hessian, each scaled to the last pair. The first suits entries
    # in any units, and the second, a multiple of the identity, those that have yet to move.
    diagonal, y = ratio(memory.step_squares, memory.change_squares) ** 0.5, memory.changes[-1, :]
    q = q * (diagonal / (y @ (diagonal * y)) + 1 / (y @ y)) / 2
    return q + ((shares - memory.changes @ q) @ memory.inverse) @ memory.steps


def _with_pair(memory: Memory, gradient: Array, s: Array, y: Array) -> Memory:
    """With a new pair in place of the oldest."""
    xp, keep = namespace(s), 1 - 1 / _FEWEST_PAIRS
    steps, inverse = memory.steps[1:, :], memory.inverse[1:, 1:]
    column = xp.concat([-(inverse @ (steps @ y)), xp.ones_like(s[:1])])
    inverse = xp.concat([inverse, xp.zeros_like(inverse[:1, :])])
    return Memory(
        gradient,
        xp.concat([steps, s[None, :]]),
        xp.concat([memory.changes[1:, :], y[None, :]]),
        xp.concat([inverse, column[:, None]], axis=1),
        keep * memory.step_squares + s * s,
        keep * memory.change_squares + y * y,
    )


def step(
    objective: Objective, start: Point, memory: Memory | None, is_free: Array
) -> tuple[Point, Memory] | None:
    """The next point and memory, or None if no step leads further down.

    Only the entries that ``is_free`` marks with 1 move.
    """
    if memory:
        direction = is_free * _newton_direction(memory, start.gradient)
        found = line_search(objective, start, direction, 1.0)
    else:
        found = search_by_signs(objective, start)
    if found is None:
        return None
    # Only a second step shows that there is no noise, which a refinement would fit.
    end = _refined(objective, start, found[1]) if memory else found[1]
    s, y = end.x - start.x, end.gradient - start.gradient
    if not 0 < (curvature := float(s @ y)) < math.inf:
        return None
    s, y = s / math.sqrt(curvature), y / math.sqrt(curvature)
    return end, _with_pair(memory or Memory.empty(s), end.gradient, s, y)
