"""What an RBM needs of its units, and those that have two states."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from .. import _checks, _kernels
from .._backend import Array, asarray_like, cast, holds_floats, namespace, to_numpy
from .._tree import Leaves
from ._rows import as_input, chunks, finite_range, row_slices


class Units:
    """All that the RBM's code knows about a layer's states. Another kind overrides these methods.

    A unit with the total input ``x`` takes the state ``s`` with a probability in proportion to
    ``exp(x @ features(s))``. Here ``s`` is ``low`` or 1, and is its own feature. Rows of data
    become states by `_read`, and ``own`` are the parameters that only this kind of unit has.
    """

    low: ClassVar[float] = 0.0
    _n_states: ClassVar[float] = 2
    _span: ClassVar[int] = 1  # how many features a unit has
    _idle_mean: ClassVar[float] = 0.5  # of a feature, with no input
    _fixed: ClassVar[tuple[str, ...]] = ()  # those of its own parameters that are never trained
    # How the kernels for small layers find its means and its draws, if they can.
    _rules: ClassVar[tuple[int | None, int | None]] = _kernels.MEANS, _kernels.DRAWS

    @property
    def width(self) -> float:
        """The distance between a unit's states."""
        return 1 - self.low

    def _shapes(self, count: int) -> dict[str, tuple[int, ...]]:
        """Of a visible layer's bias and its own parameters."""
        return {"visible_bias": (count,)}

    def _initial_params(self, count: int, x: Array | None, counts: Array) -> Leaves:
        """Those of `_shapes`, for independent units that fit rows with these counts."""
        bias = np.zeros(self._shapes(count)["visible_bias"], np.float32)
        if x is not None:
            like, sums = asarray_like(bias.ravel(), x), np.zeros(bias.size)
            for rows in row_slices(x.shape[0], bias.size, x):
                features = self._features(self._read("x", x[rows, ...], like, {}), like)
                sums += to_numpy(_kernels.matmul(cast(counts[None, rows], like.dtype), features))[0]
            means = self._smoothed_means(sums, float(namespace(x).sum(counts)))
            bias += self._inputs_for(means).reshape(bias.shape)
        return {"visible_bias": bias}

    def _own_gradient(self, layer: Any, states: Array, hidden: Array, masses: Array) -> Leaves:
        """That of its own parameters, from rows, their hidden means and their negative masses."""
        return {}

    def _constrained(self, params: Leaves, is_sparse: bool) -> Leaves:
        """The parameters to keep after a step."""
        return params

    def _tempered(self, params: Leaves, beta: float) -> Leaves:
        """The parameters whose energy is ``beta`` times as large."""
        return {name: beta * param for name, param in params.items()}

    def _read(self, name: str, x: Array, bias: Array, own: Leaves) -> Array:
        """The states for rows of data."""
        return as_input(name, x, bias, bias.shape)

    def _write(self, states: Array, own: Leaves) -> Array:
        """States or means, in the form of data."""
        return states

    def _with_base(self, log_weights: Array, states: Array, own: Leaves) -> Array:
        """Add what each row's log weight has with no input. Only densities have such a term."""
        return log_weights

    def _in_data_units(self, differences: Array, own: Leaves) -> Array:
        """Differences of features, as large as they are in the data."""
        return differences

    def _features(self, states: Array, like: Array) -> Array:
        """Dense rows of floats. Means are such rows already."""
        return states

    def _nearest(self, means: Array) -> Array:
        """What can stand among states for these means."""
        return means

    def _factor(self, matrix: Array) -> _kernels.Factor:
        """A matrix that is ready for many calls of `_times`."""
        return _kernels.factor(matrix)

    def _times(self, states: Array, matrix: Array | _kernels.Factor) -> Array:
        """``features @ matrix``, for states or means."""
        return _kernels.matmul(states, matrix, "left")

    def _activate(
        self, field: Array, bias: Array, key: int | None, first_row: int = 0, beta: float = 1.0
    ) -> Array:
        """A draw for the inputs ``beta * (field + bias)``, or without a key the mean features."""
        return _kernels.activate(field, bias, beta * self.width, self.low, key, first_row)

    def _log_sum(self, field: Array, bias: Array) -> Array:
        """``log sum exp((field + bias) @ features)`` over a layer's states, by row, in float64."""
        sums = _kernels.softplus_sums(field, bias, self.width)
        if self.low == 0:
            return sums
        xp = namespace(field)
        inputs = xp.sum(field, axis=1, dtype=xp.float64) + xp.sum(bias, dtype=xp.float64)
        return sums + self.low * inputs

    def _inputs_for(self, means: np.ndarray) -> np.ndarray:
        """The inputs that give independent units these means."""
        return np.log((means - self.low) / (1 - means)) / self.width

    def _smoothed_means(self, sums: np.ndarray, rows: float) -> np.ndarray:
        """With two more rows at the mean for no input, so that every input is finite."""
        return (sums + 2 * self._idle_mean) / (rows + 2)

    def _draw(self, means: Array, key: int) -> Array:
        """States with these float64 means. A value that is a state already stays as it is."""
        xp = namespace(means)
        is_on = _kernels.add_noise(means, self.width / 2, key) > (1 + self.low) / 2
        return xp.where(is_on, xp.ones_like(means), self.low)

    def _states(self, numbers: np.ndarray, count: int, like: Array) -> Array:
        """Of all the states of so many units, those with these numbers."""
        packed = numbers.astype("<u4").view(np.uint8).reshape(-1, 4)
        return self._from_bits(np.unpackbits(packed, 1, count, bitorder="little"), like)

    def _pack(self, states: Array) -> np.ndarray:
        """Rows of states as short rows of floats, for MPI."""
        return np.packbits(to_numpy(states) > 0, 1).astype(np.float32)

    def _unpack(self, packed: np.ndarray, like: Array) -> Array:
        """The inverse of `_pack`, with the columns, dtype and device of ``like``."""
        return self._from_bits(np.unpackbits(packed.astype(np.uint8), 1, like.shape[1]), like)

    def _from_bits(self, bits: np.ndarray, like: Array) -> Array:
        return asarray_like(self.width * bits + self.low if self.low else bits, like, like.dtype)

    def _checked(self, name: str, x: Any, count: int, is_data_set: bool = False) -> Array:
        """Rows for so many units, checked but not copied."""
        x = _checks.numeric(name, x)
        if (shape := x.shape)[1:] != (count,) and (x.ndim < 2 or math.prod(shape[1:]) != count):
            is_one_hot = x.ndim > 1 and math.prod(shape[1:]) == count * self._span
            advice = ": give class numbers, not one-hot rows" if is_one_hot else ""
            raise ValueError(f"{name} must have shape (rows, {count}), not {shape}{advice}")
        least, most = finite_range(name, x)
        if wanted := self._fault(name, x, least, most, is_data_set):
            raise ValueError(f"{name} {wanted}: {_advice(x, least, most)}")
        return x

    def _fault(self, name: str, x: Array, least: float, most: float, is_data_set: bool) -> str:
        """What is wrong with finite values that are neither states nor means of these units."""
        if least < self.low or most > 1:
            return f"must lie in [{self.low:g}, 1], not [{least:g}, {most:g}]"
        if self.low < least == 0 < most:
            return f"runs from 0 to {most:g}, but spins are -1 and 1, as in 2 * {name} - 1"
        return ""


@dataclass(frozen=True)
class Binary(Units):
    """An RBM's units with the states 0 and 1. ``units="binary"`` stands for ``Binary()``."""


@dataclass(frozen=True)
class Spin(Units):
    """An RBM's units with the states -1 and 1. ``units="spin"`` stands for ``Spin()``."""

    low, _idle_mean = -1.0, 0.0


class ManyValued(Units):
    """Visible units with more than two states. Data holds states, and never stands for means."""

    def _draw(self, means: Array, key: int) -> Array:
        return means

    def _pack(self, states: Array) -> np.ndarray:
        return to_numpy(states).astype(float)

    def _unpack(self, packed: np.ndarray, like: Array) -> Array:
        return cast(asarray_like(packed, like), like.dtype)


def _advice(x: Array, least: float, most: float) -> str:
    """Which units suit data that others have refused."""
    if least >= -1 and most <= 1:
        if least >= 0:
            return 'use units="binary"'
        return 'use units="spin"' + ("" if is_whole(x) else ', or for measurements "gaussian"')
    advice = 'for measurements, use units="gaussian"'
    if least < 0 or not is_whole(x):
        return advice
    pixels = "; for 8-bit pixels and binary units, scale it: divide by 255" if most <= 255 else ""
    return f"for class numbers, use units=psd.models.Potts({int(most) + 1}); {advice}{pixels}"


def is_whole(x: Array) -> bool:
    """Whether a data set holds only whole numbers."""
    xp = namespace(x)
    return not holds_floats(x) or all(xp.all(chunk == xp.round(chunk)) for chunk in chunks(x))
