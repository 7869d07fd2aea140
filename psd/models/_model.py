"""What `psd.fit` needs from a model, and the checks that all models share."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from .. import _checks, _kernels, _tree
from .._backend import Array, cast, holds_floats, is_numpy, namespace, require_same_place, to_numpy
from .._keys import Rng
from .._tree import Leaves
from ._shares import Share, Term, key_from_row

# Passes over a data set take this many entries at a time, so that none copies it whole.
_CHUNK_ENTRIES = 2**20
_SAMPLE_ROWS = 256


class Model:
    """A frozen description of a model. It holds no weights and updates nothing."""

    def param_shapes(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of every parameter."""
        raise NotImplementedError

    def _initial_params(self, rng: Rng, *data: Array) -> Leaves:
        """NumPy parameters from which to train on this data."""
        raise NotImplementedError

    def _checked_data(self, *data: Any) -> tuple[Array, ...]:
        """The arrays of a data set, not copied, or an error that says what is wrong."""
        raise NotImplementedError

    def _gradient(
        self, params: Leaves, batch: tuple[Array, ...], key: int, chains: Array | None
    ) -> tuple[Array | None, Leaves, Array | None]:
        """A batch's loss, if it comes cheaply, its gradients, and the chains for the next batch."""
        raise NotImplementedError

    def _term(self, params: Leaves, share: Share, key: int, chains: Array | None) -> Term:
        """A share of `_gradient`. The weights add up to 1, so a penalty counts once."""
        if not (own := share.of(share.rows)):
            return Term(0.0, None, {}, None)
        result = self._gradient(params, share.take(own), key_from_row(key, own.start), chains)
        return Term(len(own) / share.rows, *result)

    def _scores(self, params: Leaves, *data: Array) -> dict[str, float]:
        """``"loss"`` and any other means over a checked data set."""
        raise NotImplementedError

    def _checked_params(self, params: Any) -> Leaves:
        """Finite parameters of the right shapes, in one dtype and one place."""
        leaves = finite_leaves(params)
        _tree.require_shapes("params", leaves, self.param_shapes())
        if len({leaf.dtype for leaf in leaves.values()}) == 1:
            return leaves
        dtype = namespace(next(iter(leaves.values()))).result_type(*leaves.values())
        return {name: cast(leaf, dtype) for name, leaf in leaves.items()}


def finite_leaves(params: Any) -> Leaves:
    """Parameters by name, all finite and in one place."""
    leaves = _tree.flatten("params", params)
    _tree.require_one_place(leaves)
    for name, leaf in leaves.items():
        if not math.isfinite(peak := _kernels.largest_magnitude(leaf)):
            _checks.require_finite(f"params[{name!r}]", peak)
    return leaves


def row_slices(rows: int, entries_per_row: int) -> Iterator[slice]:
    """Consecutive slices that cover the rows, each of a bounded number of entries."""
    size = max(_CHUNK_ENTRIES // max(entries_per_row, 1), 1)
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


def chunks(x: Array) -> Iterable[Array]:
    """Views of consecutive rows, each of a bounded size."""
    if 0 < math.prod(x.shape) <= _CHUNK_ENTRIES:
        return (x,)
    return (x[rows, ...] for rows in row_slices(x.shape[0], math.prod(x.shape[1:])))


def host_sample(x: Array) -> Array:
    """Evenly spaced rows of a data set, enough for its scale, as NumPy float64."""
    return to_numpy(x[:: math.ceil(x.shape[0] / _SAMPLE_ROWS), ...]).astype(float)


def finite_range(name: str, x: Array) -> tuple[float, float]:
    """The least and greatest entry of a data set, which must be finite and have rows."""
    if x.shape[0] == 0:
        raise ValueError(f"{name} has no rows")
    xp = namespace(x)
    low, high = math.inf, -math.inf
    for chunk in chunks(x):
        if is_numpy(chunk):
            # The methods take half as long as the functions on a small batch.
            least, most = chunk.min(), chunk.max()
        else:
            numbers = cast(chunk, xp.uint8) if chunk.dtype == xp.bool else chunk
            least, most = xp.min(numbers), xp.max(numbers)
        low = min(low, _checks.require_finite(name, least))
        high = max(high, _checks.require_finite(name, most))
    return low, high


def require_finite_rows(name: str, x: Array) -> None:
    """As `finite_range`, without the range: one pass on all threads, and none for integers."""
    if x.shape[0] == 0:
        raise ValueError(f"{name} has no rows")
    if holds_floats(x):
        for chunk in chunks(x):
            _checks.require_finite(name, _kernels.largest_magnitude(chunk))


def reshaped(x: Array, shape: tuple[int, ...]) -> Array:
    """The same entries in another shape, and ``x`` itself if it has that one."""
    return x if x.shape == shape else namespace(x).reshape(x, shape)


def as_input(name: str, x: Array, like: Array, row_shape: tuple[int, ...]) -> Array:
    """Rows of data, in the dtype of the parameter ``like`` and the shape that a model takes."""
    require_same_place({"params": like, name: x})
    return reshaped(cast(x, like.dtype), (x.shape[0], *row_shape))
