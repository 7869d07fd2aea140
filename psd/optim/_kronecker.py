"""A preconditioner with one factor for a matrix's rows and one for its columns."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from .. import _checks, _kernels
from .._backend import Array, cast, identity_like, namespace, reshaped
from .._kernels import Direction, History, matmul
from .._kinds import storable
from .._tree import Leaves
from ..linalg._randomized import power_step
from ._geometries import matrix_shape
from ._history import unit_length
from ._parts import Part, checked
from ._state import Shapes

# Added to a factor's eigenvalues, whose mean is 1.
_DAMPING = 1e-4
# An eigenvalue below this share of the largest belongs to a direction that no gradient has had.
# It counts as the largest, so that neither rounding noise nor a first gradient there is magnified.
_UNSEEN = 1e-6
# Added to a row's size, relative to the largest, so that rare rows do not take the whole step.
_SIZE_DAMPING = 0.03
# Added to running averages, so that they never decay into subnormal numbers.
_TINY = 1e-20
# The noise that lets a factor of low rank find new directions, relative to its vectors.
_REFRESH = 1e-4
# After the first steps, the factors take in a gradient and renew a root at these intervals.
_FIRST_STEPS, _STEPS_PER_TERM, _STEPS_PER_ROOT = 8, 3, 12
# A row whose sum of squares is below this share of the mean holds none of a factor's variance.
_IDLE = 1e-3
# A row without a gradient moves for this many steps, and fades over as many.
_IDLE_STEPS = 12


def _over(x: Array, divisor: Array) -> Array:
    return x / (divisor + _TINY)


def formed(direction: Direction) -> Array:
    """What a factor has whitened, as one array."""
    return direction.dense if direction.left is None else _kernels.form(direction)


def _inverse_root(covariance: Array) -> Array:
    xp = namespace(covariance)
    covariance = _over(covariance, xp.mean(xp.linalg.diagonal(covariance)))
    if _kernels.cpu_kernels(covariance):
        # Several times faster than eigenvectors, which only unseen directions need.
        form = _kernels.tridiagonal_form(cast(covariance, xp.float64), _UNSEEN)
        if form and form.least > _UNSEEN * form.greatest:
            return _kernels.inverse_root_times(form, identity_like(covariance), _DAMPING)
    # On a GPU, a gradient that is not finite gets this far. The momentum reports it.
    values, vectors = _kernels.eigh(xp.where(xp.isfinite(covariance), covariance, 0.0))
    values = xp.where(values > _UNSEEN * values[-1], values, values[-1])
    return _kernels.gram((vectors * (values + _DAMPING) ** -0.25).T)


class _Full(NamedTuple):
    """The covariance of a matrix's rows (axis 0) or of its columns (axis 1)."""

    axis: int

    def shapes(self, side: int) -> Shapes:
        return {"covariance": (side, side), "inverse_root": (side, side)}

    def whitened(self, x: Array, slots: Leaves) -> Direction:
        root = slots["inverse_root"]
        return Direction(matmul(x, root) if self.axis else matmul(root, x))

    def updated(self, x: Array, slots: Leaves, gain: Array, step: int) -> Leaves:
        xp, covariance = namespace(x), _kernels.gram(x if self.axis else x.T)
        covariance *= _over(gain * x.shape[self.axis], xp.linalg.trace(covariance))
        covariance += (1 - gain) * slots["covariance"] + _TINY
        if step % _STEPS_PER_ROOT and step not in (1, 3, _FIRST_STEPS - 1):
            return {"covariance": covariance}
        return {"covariance": covariance, "inverse_root": _inverse_root(covariance)}


class _LowRank(NamedTuple):
    """The same, as its leading eigenvectors. The other eigenvalues count as equal."""

    axis: int
    rank: int

    @property
    def names(self) -> tuple[str, str, str]:
        if self.axis:
            return "column_vectors", "column_values", "column_shrinking"
        return "row_vectors", "row_values", "row_shrinking"

    def shapes(self, side: int) -> Shapes:
        return dict(zip(self.names, [(side, self.rank), (self.rank,), (self.rank,)], strict=True))

    def whitened(self, x: Array, slots: Leaves) -> Direction:
        vectors, _, shrinking = (slots[name] for name in self.names)
        along = matmul(x if self.axis else x.T, vectors) * shrinking
        return Direction(x, 1.0, *((along, vectors) if self.axis else (vectors, along)), self.rank)

    def updated(self, x: Array, slots: Leaves, gain: Array, step: int) -> Leaves:
        """One step of subspace iteration on the new average, from the old eigenvectors."""
        xp, side = namespace(x), x.shape[self.axis]
        vectors, values, _ = (slots[name] for name in self.names)
        squares = _kernels.margins(x, 1.0) + _TINY
        squares, x = (squares[-side:], x) if self.axis else (squares[:side], x.T)
        mean = xp.sum(squares) / side
        probe = _kernels.add_noise(vectors, _REFRESH * math.sqrt(3 / side), step)
        # Where a vector is still missing, its noise stands in, at unit length.
        weights = gain / mean * xp.where(values > 0, xp.ones_like(values), 1 / _REFRESH)
        if not step:
            probe = _REFRESH * _kernels.orthonormalize(power_step(x, probe))
        image = matmul(x.T, matmul(x, probe) * weights)
        image += vectors * ((1 - gain) * values) + _TINY
        vectors, values, _ = _kernels.thin_svd(image)
        values, vectors = _kernels.drop_noise(values, vectors, image, _UNSEEN)
        # The other eigenvalues are shared among the rows that are not idle.
        crowding = side / xp.sum(squares / (squares + _IDLE * mean))
        other = crowding * xp.abs(side - xp.sum(values)) / (side - self.rank) + _DAMPING
        # While some of the vectors are unseen, so is every other direction.
        seen, levels = values > 0, xp.maximum(values, other)
        other = xp.where(seen[-1], other, levels[0])
        shrinking = xp.where(seen, xp.sqrt(other / levels) - 1, 0.0)
        return dict(zip(self.names, (vectors, values, shrinking), strict=True))


class _Scaling(NamedTuple):
    """What `_kernels.equilibrate` needs for one step, and the slots that have changed."""

    unit: Array
    weight: Array
    before: Array  # 1 / P on the way into the geometry, by rows and columns
    after: Array  # and on the way out
    slots: Leaves


@storable("kronecker")
@dataclass(frozen=True)
class Kronecker(Part):
    """Undo the covariances ``L`` of a gradient's rows and ``R`` of its columns.

    The shorter side gets a full factor. The longer one keeps the size of each row and a few leading
    eigenvectors, so its cost grows only in proportion to its length. For a tall matrix, with ``~``
    for a running average of terms that are each scaled to the same total::

        r ~ the sum of G * G over each row
        P = sqrt(sqrt(r / max(r)) + 0.03)
        H = G / P²
        L ~ H R⁻¹ H.T        R ~ H.T L⁻¹ H
        D = geometry(L^(-1/2) (M / P) R^(-1/2)) / P

    Each factor is measured after the other is undone, as in KL-Shampoo (Lin et al. 2025). After the
    first 8 steps they take in every third gradient, and the full one's inverse root is renewed
    every 12 steps. A row or column of ``D`` fades to 0 between 12 and 24 steps after its gradient
    has vanished. A vector counts as a matrix of one row.

    Parameters
    ----------
    decay : float in [0, 1)
        Of the running averages, for each step.
    rank : int
        The most eigenvectors that a factor of low rank keeps.
    max_side : int
        If even the shorter side is longer than this, both factors are of low rank.
    """

    decay: float = 0.9
    rank: int = 64
    max_side: int = 4096

    def __post_init__(self) -> None:
        _checks.store(
            self,
            decay=_checks.number("decay", self.decay, below=1),
            rank=_checks.count("rank", self.rank),
            max_side=_checks.count("max_side", self.max_side),
        )

    def _factors(self, shape: tuple[int, ...]) -> list[_Full | _LowRank]:
        """The shorter side's, which in a square is that of the inputs, and then the other's."""
        axis, short, long = int(shape[1] <= shape[0]), min(shape), max(shape)
        # These limits keep the state within four times the matrix. A small one's vectors count too.
        rank = min(self.rank, short, long // 3 if long > 20 else (long + 3) // 5)
        if short > self.max_side:
            return [_LowRank(axis, min(rank, short // 2)), _LowRank(1 - axis, rank)]
        return [_Full(axis), _LowRank(1 - axis, rank)] if rank else [_Full(axis)]

    def _slot_shapes(self, shape: tuple[int, ...]) -> Shapes:
        shape = (1, *shape)[-2:]
        shapes: Shapes = {"margins": (sum(shape),), "awake": (sum(shape),)}
        for factor in self._factors(shape):
            shapes |= factor.shapes(shape[factor.axis])
        return shapes

    def _updated(self, gradient: Array, peak: Array, slots: Leaves, step: int) -> _Scaling:
        """Enter a gradient into the averages."""
        xp, rows, factors = namespace(gradient), gradient.shape[0], self._factors(gradient.shape)
        margins, unit, weight = unit_length(gradient, peak)
        term = margins * weight**2
        average = self.decay * slots["margins"] + term + _TINY
        # Stale momentum would be magnified as fast as it decays, so idle rows are stopped.
        awake = xp.where(term > _UNSEEN * average, 2.0, slots["awake"] - 1 / _IDLE_STEPS)
        new = {"margins": average, "awake": awake}
        # A full factor holds its side's sizes itself.
        sized = [factor.axis for factor in factors if isinstance(factor, _LowRank)]
        sides = [
            xp.sqrt(x / xp.max(x)) if axis in sized else xp.ones_like(x)
            for axis, x in enumerate((average[:rows], average[rows:]))
        ]
        inverse = 1 / (xp.concat(sides) + _SIZE_DAMPING)
        if step % (steps := 1 if step < _FIRST_STEPS else _STEPS_PER_TERM) == 0:
            # A gradient that is zero or subnormal is far below its unit, and so gets no weight.
            gain = (1 - self.decay**steps) / (1 - self.decay ** (step + 1)) * (peak / unit)
            x = _kernels.equilibrate(gradient, unit, weight, inverse)[0]
            for factor, other in zip(factors, reversed(factors), strict=True):
                sample = x if other is factor else formed(other.whitened(x, slots | new))
                new |= factor.updated(sample, slots, gain, step)
        before = xp.sqrt(inverse)
        return _Scaling(unit, weight, before, before * xp.clip(awake, 0.0, 1.0), new)

    def _whitened(self, x: Array, slots: Leaves) -> Direction:
        direction = Direction(x)
        for factor in self._factors(x.shape):
            direction = factor.whitened(formed(direction), slots)
        return direction

    def _entering(
        self,
        gradient: Array,
        peak: Array,
        history: History,
        slots: Leaves,
        step: int,
        in_place: bool,
    ) -> tuple[Direction, Array, Leaves]:
        """The geometry's input, ``1 / P`` and the changed slots, with a normalising momentum's."""
        shape, old = (1, *matrix_shape(gradient.shape))[-2:], slots["momentum"]
        matrix, view = reshaped(gradient, shape), reshaped(old, shape)
        unit, weight, before, after, new = self._updated(matrix, peak, slots, step)
        x, scale, momentum = _kernels.equilibrate(
            matrix, unit, weight, before, after, view, history, in_place
        )
        new["momentum"] = old if momentum is view else reshaped(momentum, old.shape)
        return self._whitened(x, slots | new), scale, new

    @checked
    def wrap(
        self, x: Array, slots: Leaves, step: int, gradient: Array, geometry: Callable[..., Array]
    ) -> tuple[Array, Leaves]:
        """Enter a gradient into the factors, and take the geometry's direction under them.

        Parameters
        ----------
        x : array of shape (n,) or (m, n)
            The momentum, or the gradient if there is none.
        slots : dict of arrays
            From `init` or the last call.
        step : int
            How many gradients came before this one.
        gradient : array of the shape of ``x``
        geometry : function
            From an array of that shape to its steepest direction.

        Returns
        -------
        array, dict of arrays
            The direction ``D``, and the new slots.
        """
        shape = (1, *x.shape)[-2:]
        matrix = reshaped(gradient, shape)
        scaling = self._updated(matrix, _kernels.largest_magnitude(matrix), slots, step)
        before, after = (_kernels.outer(v, shape[0]) for v in (scaling.before, scaling.after))
        slots = slots | scaling.slots
        whitened = formed(self._whitened(reshaped(x, shape) * before, slots))
        return geometry(reshaped(whitened, x.shape)) * reshaped(after, x.shape), slots
