"""The coordinates that the spectral solver steps in: those of standardised inputs and targets.

The change is made in the first and last layers' weights. So the data is not copied, and its zeros
stay zeros.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .._tree import Leaves
from ._inputs import Matrix, pieces, stored, working_dtype

# In spreads from the mean. Each pass draws such entries in by a factor of their rarity.
_OUTLYING, _MOST_PASSES = 8, 8


class Columns(NamedTuple):
    """Weighted statistics of each column, which can take in more rows."""

    total: float = 0.0
    mean: Any = 0.0
    squares: Any = 0.0  # the sum of the squared distances from the mean
    nonzero: Any = 0.0  # the weight of the entries that are not 0

    def including(self, x: Matrix, weights: np.ndarray, is_robust: bool = False) -> "Columns":
        """With these rows too, and if it ``is_robust`` without their outliers."""
        parts = (rows for rows in pieces(x) if weights[rows].any())
        summary = _without_outliers if is_robust else _columns_of
        found = (summary(x[rows], weights[rows]) for rows in parts)
        return functools.reduce(Columns._merged, found, self)

    def _merged(self, other: "Columns") -> "Columns":
        total, gap = self.total + other.total, other.mean - self.mean
        share = other.total / total
        squares = self.squares + other.squares + gap * gap * self.total * share
        return Columns(total, self.mean + gap * share, squares, self.nonzero + other.nonzero)

    def _deviation(self) -> np.ndarray:
        return np.sqrt(self.squares / np.where(self.nonzero > 0, self.nonzero, 1))

    def varies(self) -> np.ndarray:
        """Whether each column has held more than one value, beyond rounding."""
        return self._deviation() > 1e-7 * np.abs(self.mean)

    def spread(self) -> np.ndarray:
        """The standard deviation, but for a column of mostly zeros the size of the other entries.

        The deviation of a rare word or a rim pixel is tiny, and dividing by it would magnify noise.
        """
        spread, varies = self._deviation(), self.varies()
        usual = np.median(spread[varies]) if varies.any() else 1.0
        return np.where(varies, spread, np.maximum(np.abs(self.mean), usual))


def _columns_of(x: Matrix, weights: np.ndarray) -> Columns:
    total, nonzero = weights.sum(), weights @ (x != 0)
    x = x.astype(float)
    mean = weights @ x / total
    if not sparse.issparse(x):
        x -= mean
        return Columns(total, mean, weights @ np.square(x, out=x), nonzero)
    x.sum_duplicates()
    x.eliminate_zeros()
    x.data = (x.data - mean[x.indices]) ** 2
    return Columns(total, mean, weights @ x + np.maximum(total - nonzero, 0) * mean**2, nonzero)


def _without_outliers(x: Matrix, weights: np.ndarray) -> Columns:
    """One stray 9999 would otherwise flatten the rest of its feature."""
    columns = whole = _columns_of(x, weights)
    for _ in range(_MOST_PASSES):
        mean, reach = columns.mean, _OUTLYING * columns.spread()
        place = x.indices if sparse.issparse(x) else slice(None)
        low, high = ((mean + sign * reach).astype(working_dtype(x))[place] for sign in (-1, 1))
        is_far = (stored(x) < low) | (stored(x) > high)
        if not is_far.any():
            break
        x = x.astype(float)
        np.copyto(stored(x), mean[place], where=is_far)
        columns = _columns_of(x, weights)
    # In a feature that is otherwise constant, they are all that it has to say.
    varies = columns.varies()
    return Columns(whole.total, *map(np.where, [varies] * 3, columns[1:], whole[1:]))


def _dot(weight: np.ndarray, vector: np.ndarray) -> np.ndarray:
    # BLAS's threads would spin through the next kernel.
    return np.einsum("ij,j->i", weight, vector)


@dataclass(frozen=True)
class Scaling:
    """Layers for ``(x - shift) * gain`` whose output is to be ``output * spread + offset``."""

    shift: np.ndarray
    gain: np.ndarray
    offset: np.ndarray
    spread: np.ndarray
    loss_unit: float

    @classmethod
    def of(cls, inputs: Columns, targets: Columns, link: str, dtype: np.dtype) -> "Scaling":
        """The scaling that suits this data."""
        offset, spread, unit = np.zeros(1), np.ones(1), 1.0
        if link == "identity":
            offset, spread = targets.mean, targets.spread()
            unit = float(np.mean(spread**2))
        elif link == "exp":
            means = np.where(targets.mean > 0, targets.mean, 1.0)
            offset, unit = np.log(means), float(means.mean())
        shift, gain, offset, spread = (
            vector.astype(dtype) for vector in (inputs.mean, 1 / inputs.spread(), offset, spread)
        )
        return cls(shift, gain, offset, spread, unit)

    def to_raw(self, layers: list[Leaves]) -> list[Leaves]:
        """The same function, of the data as it was given."""
        first, last = (layers := [dict(own) for own in layers])[0], layers[-1]
        first["weight"] = first["weight"] * self.gain
        first["bias"] = first["bias"] - _dot(first["weight"], self.shift)
        last["weight"] = last["weight"] * self.spread[:, None]
        last["bias"] = last["bias"] * self.spread + self.offset
        return layers

    def from_raw(self, layers: list[Leaves]) -> list[Leaves]:
        """The inverse of `to_raw`."""
        first, last = (layers := [dict(own) for own in layers])[0], layers[-1]
        last["weight"] = last["weight"] / self.spread[:, None]
        last["bias"] = (last["bias"] - self.offset) / self.spread
        first["bias"] = first["bias"] + _dot(first["weight"], self.shift)
        first["weight"] = first["weight"] / self.gain
        return layers

    def pull_back(self, grads: list[Leaves]) -> None:
        """Turn the gradients of raw layers, in place, into those of standardised ones."""
        first, last = grads[0], grads[-1]
        last["weight"] *= self.spread[:, None]
        last["bias"] *= self.spread
        first["weight"] -= first["bias"][:, None] * self.shift
        first["weight"] *= self.gain


def without_guesses(
    layers: list[Leaves], before: tuple[Columns, Columns], after: tuple[Columns, Columns], link: str
) -> list[Leaves]:
    """Raw layers, resized for the inputs and targets that have just begun to vary in a stream.

    Until then their units were a guess, which may be out by any factor.
    """
    inputs, targets = (new.varies() & ~old.varies() for old, new in zip(before, after, strict=True))
    if not (before[0].total and (inputs.any() or targets.any())):
        return layers
    old, new = (Scaling.of(*own, link, layers[0]["weight"].dtype) for own in (before, after))
    gain, spread = np.where(inputs, new.gain, old.gain), np.where(targets, new.spread, old.spread)
    return replace(old, gain=gain, spread=spread).to_raw(old.from_raw(layers))
