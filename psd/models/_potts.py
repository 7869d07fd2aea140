"""Visible units that hold class numbers. Their states are int32, and their features one-hot."""

from dataclasses import dataclass

import numpy as np

from .. import _checks, _kernels
from .._backend import (
    Array,
    asarray_like,
    cast,
    holds_floats,
    namespace,
    require_same_place,
    reshaped,
)
from .._kinds import storable
from .._tree import Leaves
from ._units import ManyValued, is_whole


@storable("potts")
@dataclass(frozen=True)
class Potts(ManyValued):
    """An RBM's visible units that each hold a class number, such as the amino acid at a site.

    In the energy a unit is one-hot, so ``weight`` has the shape (n_hidden, n_visible, q) and
    ``visible_bias`` (n_visible, q). A number added to all classes of a site changes nothing that a
    bias cannot undo, so `psd.fit` keeps those sums at 0, unless there is an L1 penalty.

    Parameters
    ----------
    q : int
        The classes are 0 to ``q - 1``.
    """

    q: int
    _rules = None, None

    def __post_init__(self) -> None:
        q = _checks.count("q", self.q, minimum=2)
        _checks.store(self, q=q, _span=q, _n_states=q, _idle_mean=1 / q)

    def _shapes(self, count: int) -> dict[str, tuple[int, ...]]:
        return {"visible_bias": (count, self.q)}

    def _constrained(self, params: Leaves, is_sparse: bool) -> Leaves:
        weight, bias, xp = params["weight"], params["visible_bias"], namespace(params["weight"])
        params = params | {"visible_bias": bias - xp.mean(bias, axis=1, keepdims=True)}
        if is_sparse:
            # The penalty itself chooses among the equivalent weights, and a shift would undo zeros.
            return params
        shifts = weight @ xp.full_like(bias[0, :], 1 / self.q)
        hidden_bias = params["hidden_bias"] + xp.sum(shifts, axis=1)
        return params | {"weight": weight - shifts[..., None], "hidden_bias": hidden_bias}

    def _read(self, name: str, x: Array, bias: Array, own: Leaves) -> Array:
        require_same_place({"params": bias, name: x})
        return reshaped(cast(x, namespace(x).int32), (x.shape[0], bias.shape[0] // self.q))

    def _write(self, states: Array, own: Leaves) -> Array:
        if not holds_floats(states):
            return states
        return reshaped(states, (states.shape[0], states.shape[1] // self.q, self.q))

    def _features(self, states: Array, like: Array) -> Array:
        return states if holds_floats(states) else _kernels.one_hot(states, self.q, like)

    def _nearest(self, means: Array) -> Array:
        xp = namespace(means)
        return cast(xp.argmax(self._write(means, {}), axis=2), xp.int32)

    def _factor(self, matrix: Array) -> _kernels.Factor:
        return _kernels.Factor(_kernels.contiguous(matrix), None)

    def _times(self, states: Array, matrix: Array | _kernels.Factor) -> Array:
        if holds_floats(states):
            return _kernels.matmul(states, matrix)
        return _kernels.gather_sums(states, self.q, getattr(matrix, "matrix", matrix))

    def _activate(
        self, field: Array, bias: Array, key: int | None, first_row: int = 0, beta: float = 1.0
    ) -> Array:
        if key is None:
            return _kernels.softmax(field, bias, self.q, beta)
        return _kernels.draw_classes(field, bias, self.q, beta, key, first_row)

    def _log_sum(self, field: Array, bias: Array) -> Array:
        return _kernels.log_softmax_sums(field, bias, self.q)

    def _inputs_for(self, means: np.ndarray) -> np.ndarray:
        logs = np.log(means).reshape(*means.shape[:-1], -1, self.q)
        return (logs - logs.mean(axis=-1, keepdims=True)).reshape(means.shape)

    def _states(self, numbers: np.ndarray, count: int, like: Array) -> Array:
        digits = numbers[:, None] // self.q ** np.arange(count) % self.q
        return asarray_like(digits.astype(np.int32), like)

    def _fault(self, name: str, x: Array, least: float, most: float, is_data_set: bool) -> str:
        if least >= 0 and most < self.q and is_whole(x):
            return ""
        fault = f"must hold whole numbers from 0 to {self.q - 1}, but spans [{least:g}, {most:g}]"
        if (least, most) == (1, self.q):
            return f"{fault} (subtract 1 from classes that start at 1)"
        return fault + (" (missing values need a class of their own)" if least == -1 else "")
