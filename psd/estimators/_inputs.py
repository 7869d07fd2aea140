"""Data as scikit-learn's users give it, dense or sparse, and fits that fail without harm."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from ..models._rows import row_slices

Matrix: TypeAlias = Any  # a NumPy array or a CSR matrix


def working_dtype(x: Matrix) -> np.dtype:
    """The precision that scikit-learn trains in. Rows are converted a batch at a time."""
    return np.dtype(np.float32 if x.dtype == np.float32 else np.float64)


def dense(x: Matrix) -> np.ndarray:
    """A few rows as an array."""
    return x.toarray() if sparse.issparse(x) else x


def stored(x: Matrix) -> np.ndarray:
    """All the entries that may not be 0."""
    return x.data if sparse.issparse(x) else x


def pieces(x: Matrix, width: int = 1) -> Iterator[slice]:
    """Slices of rows of a bounded size, as they are stored or with ``width`` entries each."""
    return row_slices(x.shape[0], max(stored(x).size // x.shape[0], width))


def checked_weights(sample_weight: Any, rows: int) -> np.ndarray:
    """One weight for each row."""
    if sample_weight is None:
        return np.ones(rows)
    if np.isscalar(sample_weight):
        sample_weight = np.full(rows, sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight must have shape ({rows},), not {weights.shape}")
    if weights.min() < 0:
        raise ValueError(f"sample_weight must not be negative, but holds {weights.min():g}")
    if not weights.any():
        raise ValueError("sample_weight must hold at least one weight that is not zero")
    return weights


def is_auto(value: Any) -> bool:
    """Whether a parameter leaves the choice to us."""
    return isinstance(value, str) and value == "auto"


@contextlib.contextmanager
def undone_on_error(estimator: Any) -> Iterator[None]:
    """Keep the last fit if this one fails. Attributes must be replaced, never written into."""
    before = dict(vars(estimator))
    try:
        yield
    except BaseException:
        vars(estimator).clear()
        vars(estimator).update(before)
        raise
