"""Steps whose sizes grow while they point downhill: `Automatic` with noise."""

import math
from typing import Any, NamedTuple

import numpy as np

from .. import _kernels
from .._backend import Array, asarray_like, namespace, zeros_like
from .._kinds import storable
from ._correlations import Correlations, on_host
from ._lbfgs import ratio
from ._named import adamspectral

_MOMENTUM = 0.9
# The most by which a step size grows, and shrinks, in one step. Noise alone thus shrinks it.
_GROWTH, _SHRINKAGE = 0.28, 0.32
# The least step size, times the root of the step count, over the distance travelled. The size
# that is best for the next step alone is too short for a whole run. With momentum, a matrix's
# random walk feeds on itself above 0.23. A vector's steps are shorter in noise, and get twice this.
_FLOOR = 0.2
# Correlations are trusted after about this many steps.
_WARM_UP = 20
# A gradient is clipped at this multiple of its root mean square.
_WILD = 100
# A matrix's steps stop growing once its gradient falls below its average over so many steps.
_LONG_MEMORY = 100
# Its steps have a root mean square of 1. More damping would hold back columns in small units.
_SPECTRAL = adamspectral(5.0, relative_damping=1e-3)


class Clock(NamedTuple):
    """Where a step lies in the run."""

    taken: int  # noisy steps, with this one
    left: int  # to the end of the run, with this one
    total: int

    @property
    def patience(self) -> float:
        """How much longer memories are by now.

        Short ones forget the start's steep slopes, and long ones give rare rows their full weight.
        """
        return 1 + (self.taken / 300) ** 2

    @property
    def floor(self) -> float:
        """The least step size, over the distance travelled."""
        return _FLOOR * self.left / self.total / math.sqrt(self.taken)

    def adapted(self, sizes: Array, agreement: Array) -> Array:
        """The next step sizes. ``agreement`` is 1 if the last steps still point downhill."""
        xp = namespace(sizes)
        # Late in a long run the agreement is mostly noise.
        agreement = xp.clip(agreement, -1.0, 1.0) * min(1, 2 / math.sqrt(self.patience))
        change = xp.minimum(_GROWTH * agreement, _SHRINKAGE * agreement)
        # The sizes themselves fall to 0, so a finished run that goes on starts with short steps.
        return sizes * (1 + change) * (self.left / (self.left + 1))

    def average(self, old: Array, new: Array, memory: float) -> Array:
        """A running mean over about ``memory`` steps, or over all if there have been fewer."""
        return old + (new - old) / min(self.taken, memory)


@storable("adaptive_vector")
class Vector(NamedTuple):
    """Entries that have a step size each."""

    sizes: Array
    momentum: Array
    square: Array  # the running mean of the squared gradient, once it is decorrelated
    raw_square: Array  # and before that
    # For few entries, R with RᵀR the gradients' covariance, which float32 cannot hold.
    factor: Array | None = None
    correlations: Correlations | None = None  # for many

    @classmethod
    def start(cls, sizes: Array, gradient: Array, is_small: bool, decorrelates: bool) -> "Vector":
        """Before the first step."""
        n = sizes.shape[0]
        plain = cls(sizes, gradient, zeros_like(sizes, (n,)), zeros_like(sizes, (n,)))
        if is_small:
            return plain._replace(factor=zeros_like(sizes, (n, n)))
        return plain._replace(correlations=Correlations.start(gradient)) if decorrelates else plain

    def spread(self) -> np.ndarray:
        """The typical magnitude of each entry's gradient, on the host. It needs the factor."""
        return np.sqrt(np.sum(on_host(self.factor) ** 2, axis=0) + on_host(self.momentum) ** 2)

    def is_stale(self, gradient: Array) -> bool:
        """Whether the covariance comes from slopes far steeper than the present ones."""
        recent = np.abs(on_host(gradient)) + np.abs(on_host(self.momentum))
        return bool(np.max(ratio(recent, self.spread())) < 1e-3)

    def step(self, x: Array, start: Array, gradient: Array, clock: Clock) -> tuple[Array, "Vector"]:
        """The move and the next state."""
        xp, past = namespace(x), self.momentum
        if self.factor is None:
            # One wild gradient, as from near a pole, would stall its entry for the rest of the run.
            excess = ratio(xp.abs(gradient), _WILD * xp.sqrt(self.raw_square))
            gradient = gradient / xp.clip(excess, 1.0, None)
        memory = 10 * clock.patience
        new = self._replace(
            momentum=past + (1 - _MOMENTUM) * (gradient - past),
            raw_square=clock.average(self.raw_square, gradient * gradient, memory),
        )
        if leading := self.correlations:
            leading = leading.updated(gradient, self.sizes, clock.taken, clock.patience)
            gradient, past = leading.of_gradient(gradient), leading.of_gradient(past)
        if self.factor is not None:
            # Centred, or else entries that all have far to go would count as correlated.
            weight = 1 / min(clock.taken, (_WARM_UP + 2 * x.shape[0]) * clock.patience)
            rows = (
                (1 - weight) ** 0.5 * on_host(self.factor),
                weight**0.5 * on_host(gradient - past),
            )
            factor = np.linalg.qr(np.vstack(rows), mode="r")
            new = new._replace(factor=asarray_like(factor, x, x.dtype))
            whitening = new._whitening(clock.taken)
            gradient, past = (
                asarray_like(whitening @ on_host(g), x, x.dtype) for g in (gradient, past)
            )
        square = clock.average(self.square, gradient * gradient, memory)
        scale = ratio(xp.ones_like(x), xp.sqrt(square))
        gradient, past = gradient * scale, past * scale
        # Gradients that have fallen far below their average still count in full.
        recent = xp.clip(gradient * gradient + 4 * past * past, 1e-6, 1.0)
        sizes = clock.adapted(self.sizes, gradient * past / recent)
        if self.factor is None:
            distance, magnitude = xp.abs(x - start), xp.abs(x)
            # An entry that a bound holds in place always agrees with itself. One that only
            # rounding holds must still get free.
            sizes = xp.minimum(sizes, xp.maximum(self.sizes, distance + 1e-3 * magnitude))
            sizes = xp.maximum(sizes, 2 * clock.floor * xp.minimum(distance, magnitude))
        move = -self.sizes * (gradient + _MOMENTUM**2 * (past - gradient))
        new = new._replace(sizes=sizes, square=square, correlations=leading)
        return leading.of_move(move) if leading else move, new

    def lengthened(self, change: np.ndarray, clock: Clock) -> "Vector":
        """With longer steps for the entries where a step's ``change`` of the gradient is tiny.

        Within an epoch, shuffled batches cancel each other's noise. That looks like turning back,
        and would freeze the entries before they have averaged the noise away.
        """
        # Every fourth step is enough, and saves eigendecompositions.
        if clock.taken % 4:
            return self
        jumps = np.abs(self._whitening(clock.taken) @ change)
        is_slow = (change != 0) & (jumps < 2 * clock.left / clock.total / clock.taken)
        growth = asarray_like(1 + 0.08 * is_slow, self.sizes, self.sizes.dtype)
        return self._replace(sizes=self.sizes * growth)

    def _whitening(self, taken: int) -> np.ndarray:
        """``(A C A)^(-1/2) A``, for the step sizes ``A`` and the covariance ``C``."""
        sizes, spread = on_host(self.sizes), self.spread()
        # Only proportions matter, and these keep the eigenvalues within range.
        sizes = ratio(sizes, np.max(sizes * spread))
        factor, damping = on_host(self.factor) * sizes, math.exp(-taken / _WARM_UP) + 1e-12
        covariance = factor.T @ factor + np.diag(damping * (sizes * spread) ** 2)
        if not np.isfinite(covariance).all():
            return np.zeros_like(covariance)
        values, vectors = _kernels.eigh(covariance)
        roots = np.sqrt(np.abs(values) + np.finfo(float).eps)
        return (vectors / roots * (spread > 0)[:, None]) @ vectors.T * sizes


@storable("adaptive_matrix")
class Matrix(NamedTuple):
    """A matrix that takes spectral steps. Its vectors have an entry for each row, then column."""

    sizes: Array
    square: Array
    direction: Array  # of the last step
    spectral: Any

    @classmethod
    def start(cls, sizes: Array) -> "Matrix":
        """Before the first step."""
        zeros = zeros_like(sizes, sizes.shape)
        return cls(_means(sizes), _means(zeros), zeros, _SPECTRAL.init(zeros))

    def step(self, x: Array, start: Array, gradient: Array, clock: Clock) -> tuple[Array, "Matrix"]:
        """The move and the next state."""
        xp, rows = namespace(x), x.shape[0]
        direction, spectral = _SPECTRAL.step(zeros_like(x, x.shape), gradient, self.spectral)
        square = clock.average(self.square, _means(gradient * gradient), _LONG_MEMORY)
        norms = xp.sqrt(square * _means(xp.square(self.direction)))
        agreement = -ratio(_means(gradient * self.direction), norms)
        travel = _means(xp.square(x - start))
        # Spectral steps favour rare columns, whose own distances would feed on themselves.
        mean = xp.mean(travel[:rows])
        distance = ratio(xp.minimum(travel, mean), xp.sqrt(mean))
        sizes = xp.maximum(clock.adapted(self.sizes, agreement), clock.floor * distance)
        roots = xp.sqrt(sizes)
        move = direction * roots[rows:]
        move *= roots[:rows, None]
        return move, Matrix(sizes, square, direction, spectral)


def _means(matrix: Array) -> Array:
    """Those of the rows, then of the columns. Products are several times faster than `mean`."""
    for_columns, for_rows = (zeros_like(matrix, (n,)) + 1 / n for n in matrix.shape)
    return namespace(matrix).concat([matrix @ for_rows, for_columns @ matrix])
