"""Changes to the data that only an estimator may make, since it chooses its own objective."""

from typing import Any

import numpy as np
from scipy import sparse

from .. import optim
from .._tree import Leaves
from ..models._columns import Columns
from ..optim._standardized import Coordinates, inverse

# In spreads from the mean.
_OUTLYING = 100


def distinct_rows(x: Any, y: np.ndarray, weights: Any = None) -> tuple[np.ndarray, ...]:
    """A small table's rows, sorted, and each once with its total weight.

    Training magnifies rounding. This gives a repeated row and a weighted one the same bits.
    """
    x = x.toarray() if sparse.issparse(x) else x
    _, kept, places = np.unique(np.c_[x, y], return_index=True, return_inverse=True, axis=0)
    return x[kept], y[kept], np.bincount(places.ravel(), weights).astype(float)


def outlier_weights(x: Any, columns: Columns) -> np.ndarray | None:
    """Less than 1 for rows with a wild entry, whose gradients would swamp all the others."""
    far = np.flatnonzero(columns.reach > _OUTLYING * columns.spread)
    if not len(far):
        return None
    distances = np.full(x.shape[0], float(_OUTLYING))
    for column in far:
        values = x[:, [column]].toarray()[:, 0] if sparse.issparse(x) else x[:, column]
        own = np.abs(values - columns.mean[column]) / columns.spread[column]
        np.maximum(distances, own, out=distances)
    return (_OUTLYING / distances) ** 2


def rebalanced(params: Leaves, before: Columns, now: Columns) -> Leaves:
    """Give the first hidden units the size, on standardised data, that they had ``before``.

    A stream in order starts in a narrow range. Its units would grow with the range, and each step
    of the next layer with them. That layer makes up for the change, so ReLUs predict as they did.
    """
    if "1.weight" not in params:
        return params
    weight, bias = params["0.weight"], params["0.bias"]
    old, new = (
        np.hypot(np.linalg.norm(weight * columns.spread, axis=1), weight @ columns.mean + bias)
        for columns in (before, now)
    )
    factor = np.where(old > 0, old * inverse(new), 1).astype(weight.dtype)
    changed = weight * factor[:, None], bias * factor, params["1.weight"] / factor
    return params | dict(zip(("0.weight", "0.bias", "1.weight"), changed, strict=True))


class TargetScaling:
    """Standardises a regressor's targets, so that each counts alike whatever its unit.

    With ``columns=None`` it changes nothing.
    """

    def __init__(self, columns: Columns | None, last: str, dtype: np.dtype) -> None:
        self.columns, self.loss_unit, scaling = columns, 1.0, optim.Scaling()
        if columns is not None:
            # scikit-learn reports the mean over the targets, and a network's loss is their sum.
            self.loss_unit = float(np.mean(columns.spread**2)) / len(columns.spread)
            scaling = optim.Scaling(
                last=last, output_mean=columns.mean, output_spread=columns.spread
            )
        self.coordinates = Coordinates(scaling, np.empty(0, dtype))

    def targets(self, y: np.ndarray) -> np.ndarray:
        """Standardised targets, of shape (rows, outputs)."""
        return y if self.columns is None else (y - self.columns.mean) * inverse(self.columns.spread)

    def statistics(self, raw: Columns | None) -> Columns | None:
        """Those of the standardised targets."""
        if raw is None or self.columns is None:
            return raw
        return raw._replace(mean=np.zeros_like(raw.mean), spread=np.sign(raw.spread))
