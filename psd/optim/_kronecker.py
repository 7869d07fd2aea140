"""A preconditioner with one factor for a matrix's rows and one for its columns."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from .. import _checks, _kernels
from .._backend import Array, namespace, reshaped, zeros_like
from .._kernels import Direction, matmul
from .._kinds import storable
from .._tree import Leaves
from ..linalg._randomized import power_step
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
# A full factor changes slowly. After the first steps, it takes in a gradient and renews its inverse
# root at these intervals.
_FIRST_STEPS, _STEPS_PER_TERM, _STEPS_PER_ROOT = 8, 3, 12


def _over(x: Array, divisor: Array) -> Array:
    return x / (divisor + _TINY)


def _averaged(old: Array, term: Array, mean: Array, gain: Array) -> Array:
    """A running average, after a term that is first scaled from this mean to a mean of 1."""
    return (1 - gain) * old + _over(gain, mean) * term + _TINY


class _Full(NamedTuple):
    """The covariance of a matrix's rows (axis 0) or of its columns (axis 1)."""

    axis: int

    def shapes(self, side: int) -> Shapes:
        return {"covariance": (side, side), "inverse_root": (side, side)}

    def steps_covered(self, step: int) -> int:
        """For how many steps this one's gradient stands; 0 if it is left out."""
        return 1 if step < _FIRST_STEPS else _STEPS_PER_TERM * (step % _STEPS_PER_TERM == 0)

    def whitened(self, x: Array, slots: Leaves) -> Array:
        root = slots["inverse_root"]
        return matmul(x, root) if self.axis else matmul(root, x)

    def updated(self, x: Array, slots: Leaves, gain: Array, step: int) -> Leaves:
        xp, term = namespace(x), _kernels.gram(x if self.axis else x.T)
        covariance = _averaged(slots["covariance"], term, xp.mean(xp.linalg.diagonal(term)), gain)
        if step % _STEPS_PER_ROOT and step not in (1, 3, _FIRST_STEPS - 1):
            return {"covariance": covariance}
        # On a GPU, a gradient that is not finite gets this far. The momentum reports it.
        values, vectors = _kernels.eigh(xp.where(xp.isfinite(covariance), covariance, 0.0))
        values = _over(xp.where(values > _UNSEEN * values[-1], values, values[-1]), xp.mean(values))
        root = _kernels.gram((vectors * (values + _DAMPING) ** -0.25).T)
        return {"covariance": covariance, "inverse_root": root}


class _LowRank(NamedTuple):
    """The same, as each row's or column's size and the leading eigenvectors of what is left."""

    axis: int
    rank: int

    def slot(self, name: str) -> str:
        return f"column_{name}" if self.axis else f"row_{name}"

    def shapes(self, side: int) -> Shapes:
        shapes = {"square": (side,), "vectors": (side, self.rank), "values": (self.rank,)}
        return {self.slot(name): shape for name, shape in shapes.items()}

    def steps_covered(self, step: int) -> int:
        return 1

    def measured(self, x: Array, slots: Leaves, gain: Array) -> Leaves:
        xp, slot = namespace(x), self.slot("square")
        term = _kernels.column_sums(x * x) if self.axis else xp.vecdot(x, x)
        return {slot: _averaged(slots[slot], term, xp.mean(term), gain)}

    def sizes(self, slots: Leaves) -> Array:
        """As a column or a row that broadcasts, with 1 for the largest."""
        square = slots[self.slot("square")]
        sizes = namespace(square).sqrt(_over(square, namespace(square).max(square)))
        return sizes[None, :] if self.axis else sizes[:, None]

    def whitened(self, x: Array, slots: Leaves) -> Array:
        xp, sizes = namespace(x), self.sizes(slots)
        vectors, values = slots[self.slot("vectors")], slots[self.slot("values")]
        # The other eigenvalues count as equal, and are shared among the rows that are not idle.
        side, variances = x.shape[self.axis], (sizes / (sizes + _SIZE_DAMPING)) ** 2
        crowding = _over(xp.mean(variances**2), xp.mean(variances) ** 2)
        other = crowding * xp.abs(side - xp.sum(values)) / (side - self.rank) + _DAMPING
        # While some of the vectors are unseen, so is every other direction.
        seen, levels = values > 0, xp.maximum(values, other)
        other = xp.where(seen[-1], other, levels[0])
        shrinking = xp.where(seen, xp.sqrt(other / levels) - 1, 0.0)
        along = matmul(x if self.axis else x.T, vectors) * shrinking
        factors = (along, vectors) if self.axis else (vectors, along)
        return _kernels.form(Direction(x, 1.0, *factors, self.rank))

    def updated(self, x: Array, slots: Leaves, gain: Array, step: int) -> Leaves:
        """One step of subspace iteration on the new average, from the old eigenvectors."""
        xp, names = namespace(x), (self.slot("vectors"), self.slot("values"))
        vectors, values = slots[names[0]], slots[names[1]]
        mean, x = xp.sum(xp.vecdot(x, x)) / x.shape[self.axis], x if self.axis else x.T
        # Random vectors of about unit length stand in for those that are still missing.
        noise = _kernels.add_noise(xp.zeros_like(vectors), math.sqrt(3 / x.shape[1]), step)
        probe = vectors + noise * xp.where(values > 0, _REFRESH, xp.ones_like(values))
        if not step:
            probe = _kernels.orthonormalize(power_step(x, probe))
        image = _averaged(vectors * values, matmul(x.T, matmul(x, probe)), mean, gain)
        vectors, values, _ = _kernels.thin_svd(image)
        values, vectors = _kernels.drop_noise(values, vectors, image, _UNSEEN)
        return {names[0]: vectors, names[1]: values}


@storable("kronecker")
@dataclass(frozen=True)
class Kronecker(Part):
    """Undo the covariances ``L`` of a gradient's rows and ``R`` of its columns.

    The shorter side gets a full factor. The longer one keeps the size of each row and a few leading
    eigenvectors, so its cost grows only in proportion to its length. For a tall matrix, with ``~``
    for a running average of terms that are each scaled to a mean of 1::

        r ~ the sum of G * G over each row
        P = sqrt(max(abs(M)) * (sqrt(r / max(r)) + 0.03))
        H = G / P²
        L ~ H R⁻¹ H.T        R ~ H.T L⁻¹ H
        D = geometry(L^(-1/2) (M / P) R^(-1/2)) / P

    Each factor is measured after the other is undone, as in KL-Shampoo (Lin et al. 2025). After
    the first 8 steps, the full one takes in every third gradient, and its inverse root is renewed
    every 12 steps. A vector counts as a matrix of one row.

    Parameters
    ----------
    decay : float in [0, 1)
        Of the running averages, for each step.
    rank : int
        The most eigenvectors that a factor of low rank keeps.
    max_side : int
        If even the shorter side is longer than this, both factors are of low rank.
    """

    is_normalized = True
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
        axis, short = int(shape[1] <= shape[0]), min(shape)
        # These limits keep the factors within about twice the matrix's size.
        rank = min(self.rank, short, (max(shape) + 2) // 4)
        if short > self.max_side:
            return [_LowRank(axis, min(rank, short // 2)), _LowRank(1 - axis, rank)]
        return [_Full(axis), _LowRank(1 - axis, rank)] if rank else [_Full(axis)]

    def _slot_shapes(self, shape: tuple[int, ...]) -> Shapes:
        shape = (1, *shape)[-2:]
        return {k: x for f in self._factors(shape) for k, x in f.shapes(shape[f.axis]).items()}

    def _updated(self, gradient: Array, slots: Leaves, step: int) -> tuple[Leaves, Array]:
        """The slots that change when a gradient enters the averages, and ``P²`` up to its scale."""
        peak, factors = _kernels.largest_magnitude(gradient), self._factors(gradient.shape)
        # A gradient that is zero or subnormal is far below its unit, and so gets no weight.
        unit = peak + 16 * _kernels.smallest_normal(gradient)

        def gain(steps: int) -> Array:
            return (1 - self.decay**steps) / (1 - self.decay ** (step + 1)) * (peak / unit)

        new: Leaves = {}
        x, sizes = _kernels.contiguous(gradient) / unit, 1.0
        for factor in factors:
            if isinstance(factor, _LowRank):
                new |= factor.measured(x, slots, gain(1))
                sizes = sizes * (factor.sizes(new) + _SIZE_DAMPING)
        x = x / sizes
        for factor, other in zip(factors, reversed(factors), strict=True):
            if steps := factor.steps_covered(step):
                sample = x if other is factor else other.whitened(x, slots | new)
                new |= factor.updated(sample, slots, gain(steps), step)
        return new, sizes

    def _entering(
        self, x: Array, peak: Array, gradient: Array, slots: Leaves, step: int
    ) -> tuple[Array, Array, Leaves]:
        """The geometry's input, ``1 / P`` and the slots that have changed."""
        xp, shape, matrix_shape = namespace(x), x.shape, (1, *x.shape)[-2:]
        new, sizes = self._updated(reshaped(gradient, matrix_shape), slots, step)
        inverse = sizes**-0.5 / xp.sqrt(peak + _kernels.smallest_normal(x))
        inverse = inverse + zeros_like(x, matrix_shape)
        x = reshaped(x, matrix_shape) * inverse
        for factor in self._factors(matrix_shape):
            x = factor.whitened(x, slots | new)
        return reshaped(x, shape), reshaped(inverse, shape), new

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
        peak = _kernels.largest_magnitude(x)
        x, inverse, new = self._entering(
            _kernels.zero_if_negligible(x, peak), peak, gradient, slots, step
        )
        return geometry(x) * inverse, slots | new
