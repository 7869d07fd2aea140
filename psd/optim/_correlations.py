"""The strongest correlations among many noisy gradients, which `Automatic` takes out."""

import math
from typing import NamedTuple

import numpy as np

from .. import _kernels
from .._backend import Array, asarray_like, namespace, to_numpy, zeros_like
from .._kinds import storable
from ._lbfgs import ratio

# The directions are brought up to date after every so many steps.
_BLOCK = 8
# How many directions are kept. Beyond the fewest, they may hold `_ROOM` numbers.
_FEWEST, _MOST, _ROOM = 4, 64, 2**18
# Directions count if the strongest exceeds chance by the first factor. They then shrink to the
# second times the last one's deviation, which truncation has made too small.
_BEYOND_CHANCE, _MARGIN = 2, 1.5
# An entry's unit is at least this share of what its step size suggests.
_LEAST_UNIT = 0.1
# The shortest memory, in steps.
_MEMORY = 20


def on_host(x: Array) -> np.ndarray:
    """In NumPy's float64."""
    return np.asarray(to_numpy(x), float)


@storable("correlations")
class Correlations(NamedTuple):
    """The leading eigenvectors of the running correlation matrix of the gradient's changes.

    Gradients and moves both shrink along them, until none is much stronger than the last. That is
    a change of coordinates, so a move that was downhill stays so.
    """

    spread: Array  # of each entry's changes
    units: Array  # in which the entries are compared
    directions: Array  # orthonormal rows, then rows of zeros
    deviations: Array  # along them, the largest first
    shares: Array  # that are taken out along them
    last_gradient: Array
    samples: tuple[Array, ...] = ()  # changes of the gradient, which wait for a full block

    @classmethod
    def start(cls, gradient: Array) -> "Correlations":
        """Before the first step."""
        n = gradient.shape[0]
        # The weaker half is left alone: it holds the directions in which the loss is flat.
        zeros = zeros_like(gradient, (min(n // 2, max(_FEWEST, min(_MOST, _ROOM // n))), n))
        return cls(zeros[0, :], zeros[0, :] + 1, zeros, zeros[:, 0], zeros[:, 0], gradient)

    def of_gradient(self, gradient: Array) -> Array:
        """A gradient in the new coordinates."""
        return self._shrunk(gradient / self.units) * self.units

    def of_move(self, move: Array) -> Array:
        """A move that was found in the new coordinates, in those of the parameters."""
        return self._shrunk(move * self.units) / self.units

    def _shrunk(self, vector: Array) -> Array:
        return vector - (self.shares * (self.directions @ vector)) @ self.directions

    def updated(self, gradient: Array, sizes: Array, taken: int, patience: float) -> "Correlations":
        """With a new batch's gradient. ``sizes`` are the step sizes; see `Clock` for the rest."""
        # Changes show both the noise and any swinging across a valley, but little of the drift.
        samples, n = (*self.samples, gradient - self.last_gradient), gradient.shape[0]
        if len(samples) < _BLOCK:
            return self._replace(last_gradient=gradient, samples=samples)
        rank = min(self.shares.shape[0], taken // 2)
        memory = min(taken, (_MEMORY + 2 * rank) * patience)
        spread, units, directions, deviations = map(on_host, self[:4])
        old = deviations[:, None] * ratio(directions * units, spread)
        new = on_host(namespace(gradient).stack(samples))
        # The spread has a shorter memory, or the start's steep slopes would outweigh the rest.
        weight = _BLOCK / min(taken, _MEMORY * patience)
        spread = np.sqrt((1 - weight) * spread**2 + weight * np.mean(new**2, axis=0))
        units = _units(spread, on_host(sizes))
        rows = np.vstack([old * spread * (memory - _BLOCK) ** 0.5, new]) / (units * memory**0.5)
        if not 0 < np.sum(rows**2) < math.inf:
            return self._replace(last_gradient=gradient, samples=())
        directions, deviations = _principal(rows, rank)
        # Independent entries would reach the edge of the Marchenko-Pastur law.
        is_real = deviations[0] > _BEYOND_CHANCE * (1 + math.sqrt(n / memory))
        # A weak direction may be left from the start, so it counts only as far as it still shows.
        shown = _MARGIN * np.sqrt(np.mean((new / units @ directions.T) ** 2, axis=0))
        present = np.where(deviations > 1, deviations, np.minimum(deviations, shown))
        shares = is_real * ratio(np.maximum(present - _MARGIN * deviations[-1], 0), present)
        padding = np.eye(self.shares.shape[0], len(shares))
        arrays = spread, units, padding @ directions, padding @ deviations, padding @ shares
        return Correlations(*[*(asarray_like(x, sizes, sizes.dtype) for x in arrays), gradient])


def _units(spread: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The spread, unless it is weak for the step size, as a saturated or rare entry's is.

    Such an entry must not be thrown far to make up for the others.
    """
    units = np.maximum(spread, ratio(_LEAST_UNIT * np.median(sizes * spread), sizes))
    return np.where(units > 0, units, 1.0)


def _principal(rows: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The leading right singular vectors and values, without those that are lost in rounding."""
    values, vectors = _kernels.eigh(rows @ rows.T)
    kept = np.flatnonzero(values > 1e-14 * values[-1])[::-1][:most]
    deviations = np.sqrt(values[kept])
    return (vectors[:, kept] / deviations).T @ rows, deviations
