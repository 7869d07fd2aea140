"""The pass of `psd.optim.Kronecker`, whose docstring has the equations.

A vector of ``m + n`` numbers holds one for each of a matrix's rows, and then one for each column.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._backend import Array, cast, identity_like, namespace, reshaped
from . import formulas
from .allocation import aligned_empty
from .dispatch import cpu_kernels
from .factorizations import eigh, inverse_root_times, orthonormalize, thin_svd, tridiagonal_form
from .formulas import History
from .products import column_sums, gram, matmul
from .spectrum import drop_noise
from .steps import largest_magnitude, smallest_normal
from .units import add_noise

Slots = dict[str, Array]
Shapes = dict[str, tuple[int, ...]]

# Added to a factor's eigenvalues, whose mean is 1.
DAMPING = 1e-4
# An eigenvalue below this share of the largest belongs to a direction that no gradient has had.
# It counts as the largest, so that neither rounding noise nor a first gradient there is magnified.
UNSEEN = 1e-6
# Added to a row's size, relative to the largest, so that rare rows do not take the whole step.
SIZE_DAMPING = 0.03
# Added to running averages, so that they never decay into subnormal numbers.
TINY = 1e-20
# The noise that lets a factor of low rank find new directions, relative to its vectors.
REFRESH = 1e-4
# A row whose sum of squares is below this share of the mean holds none of a factor's variance.
IDLE = 1e-3
# A row without a gradient moves for this many steps, and fades over as many.
IDLE_STEPS = 12


class Averaging(NamedTuple):
    """What one step does to the running averages."""

    step: int
    decay: float  # of the rows' and columns' sizes
    gain: float  # the gradient's weight in the factors, which may be 0
    renews_root: bool


def unit_length(x: Array, peak: Array) -> tuple[Array, Array]:
    """``x`` at a norm of 1, which itself might overflow, and how much it counts.

    That is 1, unless ``x`` is zero or subnormal. Then it stays shorter.
    """
    unit = peak + 16 * smallest_normal(x)
    x, presence = x / unit, peak / unit
    return x * (namespace(x).sum(x * x) + (1 - presence)) ** -0.5, presence


def outer(factors: Array, rows: int) -> Array:
    """The matrix of each row's factor times each column's."""
    return factors[:rows, None] * factors[None, rows:]


def _inverse_root(covariance: Array) -> Array:
    xp = namespace(covariance)
    covariance = covariance / (xp.linalg.trace(covariance) / covariance.shape[0] + TINY)
    if cpu_kernels(covariance):
        # Several times faster than eigenvectors, which only unseen directions need.
        form = tridiagonal_form(cast(covariance, xp.float64), UNSEEN)
        if form and form.least > UNSEEN * form.greatest:
            return inverse_root_times(form, identity_like(covariance), DAMPING)
    # A gradient that is not finite gets this far. The momentum reports it.
    values, vectors = eigh(xp.where(xp.isfinite(covariance), covariance, 0.0))
    values = xp.where(values > UNSEEN * values[-1], values, values[-1])
    return gram((vectors * (values + DAMPING) ** -0.25).T)


class Full(NamedTuple):
    """The covariance of a matrix's rows (axis 0) or of its columns (axis 1)."""

    axis: int
    side: int
    rank: int = 0

    @property
    def shapes(self) -> Shapes:
        """Those of its slots."""
        return dict.fromkeys(("covariance", "inverse_root"), (self.side, self.side))

    def whitened(self, x: Array, slots: Slots) -> Array:
        """``x`` with this covariance undone."""
        return matmul(x, slots["inverse_root"]) if self.axis else matmul(slots["inverse_root"], x)

    def update(self, x: Array, slots: Slots, gain: Array, averaging: Averaging) -> None:
        """Enter a sample."""
        term = gram(x if self.axis else x.T)
        term *= gain * self.side / (namespace(x).linalg.trace(term) + TINY)
        slots["covariance"] = (1 - gain) * slots["covariance"] + TINY + term
        if averaging.renews_root:
            slots["inverse_root"] = _inverse_root(slots["covariance"])


class LowRank(NamedTuple):
    """The same, as its leading eigenvectors. The other eigenvalues count as equal."""

    axis: int
    side: int
    rank: int

    @property
    def shapes(self) -> Shapes:
        """Those of its slots."""
        of, rank = "column" if self.axis else "row", self.rank
        return {
            f"{of}_vectors": (self.side, rank),
            f"{of}_values": (rank,),
            f"{of}_shrinking": (rank,),
        }

    def whitened(self, x: Array, slots: Slots) -> Array:
        """``x`` with this covariance undone."""
        vectors, _, shrinking = (slots[name] for name in self.shapes)
        along = matmul(x if self.axis else x.T, vectors) * shrinking
        return x + (matmul(along, vectors.T) if self.axis else matmul(vectors, along.T))

    def update(self, x: Array, slots: Slots, gain: Array, averaging: Averaging) -> None:
        """One step of subspace iteration on the new average, from the old eigenvectors."""
        xp, side, x = namespace(x), self.side, x if self.axis else x.T
        vectors, values, _ = (slots[name] for name in self.shapes)
        squares = column_sums(x * x) + TINY
        mean = xp.sum(squares) / side
        probe = add_noise(vectors, REFRESH * math.sqrt(3 / side), averaging.step)
        if not averaging.step:
            probe = REFRESH * orthonormalize(matmul(x.T, orthonormalize(matmul(x, probe))))
        # Where a vector is still missing, its noise stands in, at unit length.
        weights = gain / mean * xp.where(values > 0, xp.ones_like(values), 1 / REFRESH)
        image = matmul(x.T, matmul(x, probe) * weights) + (vectors * ((1 - gain) * values) + TINY)
        vectors, values, _ = thin_svd(image)
        values, vectors = drop_noise(values, vectors, image, UNSEEN)
        # The other eigenvalues are shared among the rows that are not idle.
        crowding = side / xp.sum(squares / (squares + IDLE * mean))
        other = crowding * xp.abs(side - xp.sum(values)) / (side - self.rank) + DAMPING
        # While some of the vectors are unseen, so is every other direction.
        seen, levels = values > 0, xp.maximum(values, other)
        other = xp.where(seen[-1], other, levels[0])
        shrinking = xp.where(seen, xp.sqrt(other / levels) - 1, 0.0)
        slots.update(zip(self.shapes, (vectors, values, shrinking), strict=True))


class Layout:
    """A matrix's shape and its factors, of which only the first may be full."""

    def __init__(self, shape: tuple[int, ...], factors: Sequence[Full | LowRank]) -> None:
        self.shape, self.factors = shape, factors
        self.slot_shapes: Shapes = dict.fromkeys(("margins", "awake"), (sum(shape),))
        for factor in factors:
            self.slot_shapes |= factor.shapes
        self.sizes = [math.prod(x) for x in (shape, shape, *self.slot_shapes.values())]


def _whiten(
    gradient: Array,
    slots: Slots,
    layout: Layout,
    averaging: Averaging,
    history: History,
    is_euclidean: bool,
) -> tuple[Array, Array, Array]:
    xp, rows, factors = namespace(gradient), layout.shape[0], layout.factors
    peak, x = largest_magnitude(gradient), slots["momentum"]
    matrix, presence = unit_length(reshaped(gradient, layout.shape), peak)
    squares = matrix * matrix
    term = xp.concat([xp.sum(squares, axis=1), column_sums(squares)])
    slots["margins"] = average = averaging.decay * slots["margins"] + term + TINY
    # Stale momentum would be magnified as fast as it decays, so idle rows are stopped.
    slots["awake"] = xp.where(term > UNSEEN * average, 2.0, slots["awake"] - 1 / IDLE_STEPS)
    # A full factor holds its side's sizes itself.
    sized = [factor.axis for factor in factors if factor.rank]
    sides = [
        xp.sqrt(side / xp.max(side)) if axis in sized else xp.ones_like(side)
        for axis, side in enumerate((average[:rows], average[rows:]))
    ]
    inverse = 1 / (xp.concat(sides) + SIZE_DAMPING)
    if averaging.gain:
        scaled = matrix * outer(inverse, rows)
        for factor, other in zip(factors, reversed(factors), strict=True):
            sample = scaled if other is factor else other.whitened(scaled, slots)
            factor.update(sample, slots, averaging.gain * presence, averaging)
    entering = reshaped(history.gradient_scale * matrix, x.shape)
    slots["momentum"], x = formulas.push_momentum(xp, entering, x, history)
    before = xp.sqrt(inverse)
    x, after = (
        reshaped(x, layout.shape) * outer(before, rows),
        before * xp.clip(slots["awake"], 0.0, 1.0),
    )
    for factor in factors:
        x = factor.whitened(x, slots)
    return reshaped(x * outer(after, rows) if is_euclidean else x, gradient.shape), after, peak


def whiten(
    gradients: Sequence[Array],
    slots: Sequence[Slots],
    layouts: list[Layout],
    averaging: Averaging,
    history: History,
    is_euclidean: bool = False,
    in_place: bool = False,
) -> list[tuple[Array, Array, Array]]:
    """Enter gradients of one dtype into the dicts of slots, and whiten the momenta.

    For each it returns the geometry's input, the factors of ``1 / P``, and the gradient's peak. If
    the geometry ``is_euclidean``, the first is already divided by ``P`` a second time.
    """
    members, dtype = zip(gradients, slots, layouts, strict=True), gradients[0].dtype
    if not (cpu := cpu_kernels(gradients[0])) or (1, 1) in [x.shape for x in layouts]:
        return [_whiten(*member, averaging, history, is_euclidean) for member in members]
    arrays: list[Array] = []
    results = []
    for gradient, own, layout in members:
        given = [np.asarray(x, dtype, "C") for x in (gradient, own["momentum"])]
        for slot in layout.slot_shapes:
            is_copied = not in_place and (averaging.gain > 0 or slot in ("margins", "awake"))
            own[slot] = np.asarray(own[slot], dtype, "C", copy=is_copied or None)
            given.append(own[slot])
        if [x.size for x in given] != layout.sizes:
            raise ValueError(f"expected a gradient and slots for the shape {layout.shape}")
        own["momentum"] = given[1] if in_place else aligned_empty(given[1].shape, dtype)
        results.append((aligned_empty(gradient.shape, dtype), np.empty(layout.sizes[2], dtype)))
        arrays += *results[-1], own["momentum"], *given
    job = arrays, layouts, averaging, history, is_euclidean
    if averaging.renews_root:
        cpu.whiten(*job, True, False)
        for own in slots:
            if "covariance" in own:
                own["inverse_root"][...] = _inverse_root(own["covariance"])
    peaks = cpu.whiten(*job, not averaging.renews_root, True)
    return [(*pair, peaks[i]) for i, pair in enumerate(results)]
