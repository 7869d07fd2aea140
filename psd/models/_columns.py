"""The centre and the spread of each column of a table, measured without copying the table.

Both follow a change of a column's offset or scale, so a scaler in front changes nothing.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from .._backend import (
    Array,
    asarray_like,
    cast,
    holds_floats,
    is_sparse,
    namespace,
    take_rows,
    to_numpy,
)
from ..optim._standardized import inverse
from ._rows import row_slices

# The share of a column's entries that may be outliers. A column in which fewer entries than this
# differ from the median is rare.
_TAIL = 0.05
# Entries are drawn in to this many spreads from the median before the mean is taken.
_CLIP = 8.0
# No entry lies more spreads than this from the median, or its row would swamp the gradient.
_FURTHEST = 1000.0
# A relative difference this small is rounding.
_ROUNDING = 1e-13
_SAMPLE_ENTRIES, _FEWEST_ROWS = 2**18, 256


class Columns(NamedTuple):
    """Statistics of each column, as float64 arrays of shape (columns,).

    A constant column has a spread of 0. ``variance`` is that of the standardised column: about 1,
    but far less if the column is rare.
    """

    rows: float  # see `effective_rows`
    mean: np.ndarray
    spread: np.ndarray
    variance: np.ndarray
    reach: Any = 0.0  # of an input: its furthest entry's distance from the median
    repeated: float = 0.0  # the part of the variances' sum that only repeats other columns

    def merged(self, other: "Columns") -> "Columns":
        """The statistics of the rows of both."""
        rows = self.rows + other.rows
        share, gap = other.rows / rows, other.mean - self.mean
        between = share * (1 - share) * gap**2
        squares = (1 - share) * self.spread**2, share * other.spread**2
        square = squares[0] + squares[1] + between
        variance = squares[0] * self.variance + squares[1] * other.variance + between
        mean, reach = self.mean + share * gap, np.maximum(self.reach, other.reach)
        repeated = (1 - share) * self.repeated + share * other.repeated
        return Columns(rows, mean, np.sqrt(square), variance * inverse(square), reach, repeated)


def effective_rows(weights: np.ndarray) -> float:
    """The number of rows of equal weight that would give as good a mean."""
    return 1 / float(np.sum((weights / weights.sum()) ** 2))


def target_columns(y: Array, weights: Array | None = None) -> Columns:
    """Means and standard deviations, which are what a squared error sees."""
    shares, width = _shares(weights, y.shape[0]), math.prod(y.shape[1:])
    # Sums of differences from one row lose nothing to a large offset.
    origin = _on_host(y, np.argmax(shares, keepdims=True))[0]
    mean, square = np.zeros((2, width))
    for rows in row_slices(y.shape[0], width):
        gaps = to_numpy(y[rows, ...]).reshape(-1, width) - origin
        mean += _weighted_sum(shares[rows], gaps)
        square += _weighted_sum(shares[rows], gaps * gaps)
    spread = np.sqrt(np.maximum(square - mean**2, 0))
    return Columns(effective_rows(shares), origin + mean, spread, np.sign(spread))


def input_columns(x: Array, weights: Array | None = None) -> Columns:
    """Means and spreads that neither outliers nor rare values upset. ``x`` may be sparse.

    The spread is half the distance from the median that 95% of the entries stay within, leaving
    out those that equal the median. That is the standard deviation of a normal column, and half
    the gap of a column with two values, however rare one is. Dividing a rare column by its
    standard deviation would instead turn its few entries into outliers.
    """
    shares, width = _shares(weights, x.shape[0]), math.prod(x.shape[1:])
    rows, size = np.flatnonzero(shares), max(_SAMPLE_ENTRIES // width, _FEWEST_ROWS)
    if len(rows) > size:
        rows = np.sort(np.random.default_rng(0).choice(rows, size, replace=False))
    sample, own = _on_host(x, rows), shares[rows] / shares[rows].sum()

    # Columns that are nearly all 0 need no sorting, so a sparse sample stays sparse.
    median, spread = np.zeros((2, width))
    common = np.flatnonzero(_weighted_sum(own, sample != 0) > _TAIL / 2)
    values = sample[:, common].toarray() if is_sparse(sample) else sample[:, common]
    median[common], spread[common] = _median_and_spread(values, own)
    is_usual = spread[common] > 0
    # The sample may have missed an outlier, or all that a rare column has to say.
    reach = np.abs(_extremes(x, shares) - median).max(axis=0)
    reach[reach <= _ROUNDING * np.abs(median)] = 0
    spread = np.where(spread == 0, reach / 2, np.maximum(spread, reach / _FURTHEST))

    squares = sample.power(2) if is_sparse(sample) else sample**2
    mean, square = _weighted_sum(own, sample), _weighted_sum(own, squares)
    gaps = np.clip(values - median[common], -_CLIP * spread[common], _CLIP * spread[common])
    mean[common], square[common] = _weighted_sum(own, gaps), _weighted_sum(own, gaps * gaps)
    variance = np.maximum(square - mean**2, 0) * inverse(spread) ** 2
    repeated = _repeated(((gaps - mean[common]) * inverse(spread[common]))[:, is_usual], own)
    return Columns(effective_rows(shares), median + mean, spread, variance, reach, repeated)


def _repeated(z: np.ndarray, weights: np.ndarray) -> float:
    """The variance that the principal components of standardised rows have beyond chance.

    Independent columns reach ``(1 + sqrt(columns / rows))²`` (Marchenko and Pastur 1967).
    """
    z = z * np.sqrt(weights)[:, None]
    edge = (1 + math.sqrt(z.shape[1] / effective_rows(weights))) ** 2
    variances = np.linalg.eigvalsh(z.T @ z if z.shape[0] > z.shape[1] else z @ z.T)
    return float(np.maximum(variances - edge, 0).sum())


def _median_and_spread(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The spread of a rare column is left at 0."""
    median = _quantile(values, weights, 0.5)
    distances = np.abs(values - median)
    distances[distances <= _ROUNDING * np.abs(median)] = 0
    differing = _weighted_sum(weights, distances > 0)
    reach = _quantile(distances, weights, 1 - _TAIL * differing)
    return median, np.where(differing > _TAIL + 1e-9, reach / 2, 0)


def _quantile(values: np.ndarray, weights: np.ndarray, level: Any) -> np.ndarray:
    """Of each column, at its own level. NumPy's weighted one loops over the columns in Python."""
    order, columns = np.argsort(values.T), np.arange(values.shape[1])
    # The margin keeps rounding from deciding a tie, such as the median of an even number of rows.
    totals = np.cumsum(weights[order], axis=1).T + 1e-9
    places = np.sum(totals < level, axis=0)
    return values[order[columns, places], columns]


def _extremes(x: Array, shares: np.ndarray) -> np.ndarray:
    """Each column's least and greatest entry in the rows that have weight: (2, columns)."""
    if is_sparse(x):
        x = x if shares.all() else x[shares > 0]
        return np.stack([x.min(axis=0).toarray().ravel(), x.max(axis=0).toarray().ravel()])
    xp, width = namespace(x), math.prod(x.shape[1:])
    least, most = np.full(width, np.inf), np.full(width, -np.inf)
    for rows in row_slices(x.shape[0], width):
        chunk, kept = x[rows, ...], np.flatnonzero(shares[rows])
        if len(kept):
            chunk = (
                chunk if len(kept) == chunk.shape[0] else take_rows(chunk, asarray_like(kept, x))
            )
            chunk = chunk if holds_floats(chunk) else cast(chunk, xp.float64)
            least = np.minimum(least, to_numpy(xp.min(chunk, axis=0)).ravel())
            most = np.maximum(most, to_numpy(xp.max(chunk, axis=0)).ravel())
    return np.stack([least, most])


def _shares(weights: Array | None, rows: int) -> np.ndarray:
    shares = np.ones(rows) if weights is None else to_numpy(weights).astype(float)
    return shares / shares.sum()


def _on_host(x: Array, rows: np.ndarray) -> Any:
    """Some rows, flat and in float64."""
    if is_sparse(x):
        return x[rows].astype(float)
    return to_numpy(take_rows(x, asarray_like(rows, x))).reshape(len(rows), -1).astype(float)


def _weighted_sum(weights: np.ndarray, rows: Any) -> np.ndarray:
    # BLAS's threads would go on spinning through the first steps.
    return rows.T @ weights if is_sparse(rows) else np.einsum("i,ij->j", weights, rows)
