"""ZCA whitening: fitted on training data, and applied to any."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .. import _checks, _kernels
from .._backend import Array, cast, device_of, namespace, require_same_place
from ..linalg._symmetric import symmetric_spectrum

# Enough rows that a chunk's product outweighs adding it to the total.
_CHUNK_ROWS = 4096
# The covariance is diagonalised, which takes minutes at this size.
MAX_COLUMNS = 12_288


def _checked_rows(x: Any) -> Array:
    x = _checks.numeric("x", x)
    if x.ndim < 2 or 0 in x.shape:
        raise ValueError(f"x must hold rows or images, not have shape {x.shape}")
    return x


def _float_type(x: Array) -> Any:
    xp = namespace(x)
    return xp.float64 if x.dtype == xp.float64 else xp.float32


def _chunks(x: Array) -> Iterator[tuple[slice, Array]]:
    """Finite, flat rows of floats, a bounded number at a time."""
    for start in range(0, x.shape[0], _CHUNK_ROWS):
        rows = slice(start, min(start + _CHUNK_ROWS, x.shape[0]))
        chunk = cast(x[rows, ...], _float_type(x))
        _checks.require_finite("x", _kernels.largest_magnitude(chunk))
        yield rows, namespace(x).reshape(chunk, (chunk.shape[0], -1))


@dataclass(frozen=True, eq=False)
class ZCA:
    """The whitening that `fit_zca` returns.

    Attributes
    ----------
    mean : array with the shape of one training row
    matrix : array of shape (columns, columns)
        Symmetric.
    """

    mean: Array
    matrix: Array

    def apply(self, x: Any) -> Array:
        """Whiten rows: ``(x - mean) @ matrix``.

        Parameters
        ----------
        x : array of shape (rows, ...)
            Rows in the shape of the training rows, or flattened.

        Returns
        -------
        array
            Of the shape of ``x``; float64 if ``x`` is, and otherwise float32.
        """
        x = _checked_rows(x)
        require_same_place({"the whitening": self.matrix, "x": x})
        xp, row, columns = namespace(x), x.shape[1:], self.matrix.shape[0]
        # Flat rows and images stand for each other, but (C, H, W) must not pass for (H, W, C).
        is_flat = math.prod(row) == columns and 1 in (len(row), self.mean.ndim)
        if not is_flat and row != self.mean.shape:
            raise ValueError(f"x must have rows of shape {self.mean.shape}, not {row}")
        mean, matrix = (
            cast(a, _float_type(x)) for a in (xp.reshape(self.mean, (-1,)), self.matrix)
        )
        white = xp.empty((x.shape[0], columns), dtype=matrix.dtype, device=device_of(x))
        for rows, chunk in _chunks(x):
            white[rows, :] = (chunk - mean) @ matrix
        return xp.reshape(white, x.shape)


def fit_zca(x: Any, damping: float = 0.1) -> ZCA:
    """Fit ZCA whitening, the whitening that changes the rows least.

    With ``C`` the covariance of the rows, its matrix is ``(C + damping * v * I) ** -0.5``, where
    ``v`` is the mean variance of a column.

    Parameters
    ----------
    x : array of shape (rows, ...)
        Training data, of at most 12,288 entries a row. It is read in chunks.
    damping : float
        Keeps the faintest directions, which are mostly noise, from being blown up. With 0 the
        result has unit covariance, except that directions with no variance are dropped.

    Examples
    --------
    >>> x = np.random.default_rng(0).standard_normal((500, 2)) @ [[3, 1], [0, 1]] + 5
    >>> white = psd.datasets.fit_zca(x, damping=0).apply(x)
    >>> np.allclose(white.T @ white / 500, np.eye(2))
    True
    """
    x, damping = _checked_rows(x), _checks.number("damping", damping)
    xp, dtype, count = namespace(x), _float_type(x), x.shape[0]
    if (columns := math.prod(x.shape[1:])) > MAX_COLUMNS:
        raise ValueError(f"x may have at most {MAX_COLUMNS:,} entries a row, not {columns:,}")
    # Offsets from one row, so that a constant column gets its exact value as its mean.
    first = xp.reshape(cast(x[0, ...], dtype), (-1,))
    sums = (xp.sum(chunk - first, axis=0, dtype=xp.float64) for _, chunk in _chunks(x))
    mean = first + cast(sum(sums) / count, dtype)
    total = xp.zeros((columns, columns), dtype=xp.float64, device=device_of(x))
    for _, chunk in _chunks(x):
        # Centred first: a large mean would otherwise cancel the covariance's digits.
        centred = chunk - mean
        total += centred.T @ centred
    values, vectors = symmetric_spectrum("the covariance of x", cast(total / count, dtype))
    if (variance := float(xp.mean(values))) == 0:
        raise ValueError("x has no variance: all its rows are the same")
    values = values + damping * variance
    half = cast(vectors * xp.where(values > 0, values, math.inf) ** -0.25, dtype)
    return ZCA(xp.reshape(mean, x.shape[1:]), half @ half.T)
