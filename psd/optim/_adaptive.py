"""Steps whose sizes grow while they point downhill: `Automatic` with noise."""

import math
from typing import Any, NamedTuple

import numpy as np

from .. import _kernels
from .._backend import Array, asarray_like, namespace, to_numpy, zeros_like
from .._kinds import storable
from ._lbfgs import ratio
from ._named import adamspectral

_MOMENTUM = 0.9
# The most by which a step size grows, and shrinks, in one step. Noise alone thus shrinks it.
_GROWTH, _SHRINKAGE = 0.28, 0.32
# The least step size, times the root of the step count, over the distance travelled. The size
# that is best for the next step alone is too short for a whole run.
_FLOOR = 0.3
# Correlations are trusted after about this many steps.
_WARM_UP = 20
# A matrix's steps stop growing once its gradient falls below its average over so many steps.
_LONG_MEMORY = 100
# Its steps have a root mean square of 1.
_SPECTRAL = adamspectral(5.0)


class Clock(NamedTuple):
    """Where a step lies in the run."""

    taken: int  # noisy steps, with this one
    left: int  # to the end of the run, with this one
    total: int

    def adapted(self, sizes: Array, agreement: Array, distance: Array) -> Array:
        """The next step sizes. ``agreement`` is 1 if the last steps still point downhill."""
        xp = namespace(sizes)
        change = xp.minimum(_GROWTH * agreement, _SHRINKAGE * agreement)
        # The sizes themselves fall to 0, so a finished run that goes on starts with short steps.
        sizes = sizes * (1 + change) * (self.left / (self.left + 1))
        return xp.maximum(sizes, _FLOOR * self.left / self.total / self.taken**0.5 * distance)

    def average(self, old: Array, new: Array, memory: float) -> Array:
        """A running mean over about ``memory`` steps, or over all if there have been fewer."""
        return old + (new - old) / min(self.taken, memory)


def _clipped(x: Array, low: float = -1.0) -> Array:
    return namespace(x).clip(x, low, 1.0)


@storable("adaptive_vector")
class Vector(NamedTuple):
    """Entries that have a step size each."""

    sizes: Array
    momentum: Array
    square: Array
    covariance: Array | None  # of the gradients, if they are to be decorrelated

    @classmethod
    def start(cls, sizes: Array, gradient: Array, decorrelates: bool) -> "Vector":
        """Before the first step."""
        n = sizes.shape[0]
        covariance = zeros_like(sizes, (n, n)) if decorrelates else None
        return cls(sizes, gradient, zeros_like(sizes, (n,)), covariance)

    def spread(self) -> Array:
        """The typical magnitude of each entry's gradient. It needs the covariance."""
        return (namespace(self.sizes).linalg.diagonal(self.covariance) + self.momentum**2) ** 0.5

    def step(self, x: Array, start: Array, gradient: Array, clock: Clock) -> tuple[Array, "Vector"]:
        """The move and the next state."""
        xp, past = namespace(x), self.momentum
        new = self._replace(momentum=past + (1 - _MOMENTUM) * (gradient - past))
        if self.covariance is not None:
            # Centred, or else entries that all have far to go would count as correlated.
            outer = (gradient - past)[:, None] * (gradient - past)
            memory = _WARM_UP + 2 * x.shape[0]
            new = new._replace(covariance=clock.average(self.covariance, outer, memory))
            whitening = new._whitening(clock.taken)
            gradient, past = whitening @ gradient, whitening @ past
        # A short memory forgets the start's steep slopes, and a long one is fair to rare rows.
        square = clock.average(self.square, gradient * gradient, 10 * clock.total / clock.left)
        root = xp.sqrt(square)
        gradient, past = ratio(gradient, root), ratio(past, root)
        # Gradients that have fallen far below their average still count in full.
        recent = _clipped(gradient * gradient + 4 * past * past, low=1e-6)
        # Decorrelated entries need no floor: nothing hides the way downhill from them.
        distance = xp.minimum(xp.abs(x - start), xp.abs(x)) * float(self.covariance is None)
        sizes = clock.adapted(self.sizes, _clipped(gradient * past / recent), distance)
        nesterov = gradient + _MOMENTUM**2 * (past - gradient)
        return -self.sizes * nesterov, new._replace(sizes=sizes, square=square)

    def _whitening(self, count: int) -> Array:
        """``(D C D)^(-1/2) D``, for the step sizes ``D`` and the covariance ``C``."""
        assert self.covariance is not None
        arrays = self.covariance, self.sizes, self.spread()
        covariance, sizes, spread = (to_numpy(x).astype(float) for x in arrays)
        # Only proportions matter, and these keep the eigenvalues within range.
        sizes = ratio(sizes, np.max(sizes * spread))
        rounding = float(namespace(self.sizes).finfo(self.sizes.dtype).eps)
        damping = math.exp(-count / _WARM_UP) + rounding
        damped = (covariance + np.diag(damping * spread**2)) * sizes * sizes[:, None]
        values, vectors = _kernels.eigh(damped) if np.isfinite(damped).all() else (1, damped)
        roots = np.sqrt(np.abs(values) + np.finfo(float).eps)
        whitening = (vectors / roots * (spread > 0)[:, None]) @ vectors.T * sizes
        return asarray_like(whitening, self.sizes, self.sizes.dtype)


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
        sizes = clock.adapted(self.sizes, _clipped(agreement), distance)
        roots = xp.sqrt(sizes)
        move = direction * roots[rows:]
        move *= roots[:rows, None]
        return move, Matrix(sizes, square, direction, spectral)


def _means(matrix: Array) -> Array:
    """Those of the rows, then of the columns. Products are several times faster than `mean`."""
    for_columns, for_rows = (zeros_like(matrix, (n,)) + 1 / n for n in matrix.shape)
    return namespace(matrix).concat([matrix @ for_rows, for_columns @ matrix])
