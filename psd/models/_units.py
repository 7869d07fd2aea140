"""The kinds of unit that an RBM's layers are made of."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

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
    to_numpy,
)
from .._kinds import storable
from .._tree import Leaves
from ._rows import as_input, chunks, finite_range, row_slices

# Of a Gaussian unit, over its column's. Without it, a column of few values has no best fit.
_LEAST_VARIANCE = 1e-6


class Units:
    """All that the RBM's code knows about a layer's states. Another kind overrides these methods.

    A unit with the total input ``x`` takes the state ``s`` with a probability in proportion to
    ``exp(x @ features(s))``. Here ``s`` is ``low`` or 1, and is its own feature. Rows of data
    become states by `_read`, and ``own`` are the parameters that only this kind of unit has.
    """

    low: ClassVar[float] = 0.0
    _fixed: ClassVar[tuple[str, ...]] = ()  # those of its own parameters that are never trained

    @property
    def width(self) -> float:
        """The distance between a unit's states."""
        return 1 - self.low

    @property
    def _span(self) -> int:
        """How many features a unit has."""
        return 1

    @property
    def _n_states(self) -> float:
        return 2

    def _shapes(self, count: int) -> dict[str, tuple[int, ...]]:
        """Of a visible layer's bias and its own parameters."""
        return {"visible_bias": (count,)}

    def _initial_params(self, count: int, x: Array | None, counts: Array | None) -> Leaves:
        """Those of `_shapes`, for independent units that fit rows with these counts."""
        shape, means = self._shapes(count)["visible_bias"], None
        if x is not None:
            sums = np.zeros(count * self._span)
            for rows in row_slices(x.shape[0], len(sums)):
                weights = cast(counts[rows, None], namespace(x).float32)
                states = self._read("x", x[rows, ...], weights, count, {})
                sums += to_numpy(self._sums(weights, states))[0]
            means = self._smoothed_means(sums, float(namespace(x).sum(counts)))
        bias = np.zeros(shape) if means is None else self._inputs_for(means)
        return {"visible_bias": bias.reshape(shape).astype(np.float32)}

    def _own_gradient(self, machine: Any, states: Array, weights: Array) -> Leaves:
        """The weighted sum of the rows' gradients for its own parameters, which is exact."""
        return {}

    def _constrained(self, params: Leaves, is_sparse: bool) -> Leaves:
        """The parameters to keep after a step."""
        return params

    def _tempered(self, params: Leaves, beta: float) -> Leaves:
        """The parameters whose energy is ``beta`` times as large."""
        return {name: beta * param for name, param in params.items()}

    def _read(self, name: str, x: Array, like: Array, count: int, own: Leaves) -> Array:
        """The states for rows of data."""
        return as_input(name, x, like, (count,))

    def _write(self, states: Array, own: Leaves) -> Array:
        """States or means, in the form of data."""
        return states

    def _log_base(self, states: Array, own: Leaves) -> Array | float:
        """What each row adds to its log weight with no input. Only densities have such a term."""
        return 0.0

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

    def _sums(self, weights: Array, states: Array) -> Array:
        """``weights.T @ features``."""
        return _kernels.matmul(weights.T, states, sparse="right")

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

    def _input_with_odds(self, odds: float) -> float:
        """The input at which a unit is so many times more likely 1 than not."""
        return math.log(odds) / self.width

    def _smoothed_means(self, sums: np.ndarray, rows: float) -> np.ndarray:
        """The means with two more rows, shared by all the states, so that every input is finite."""
        return (sums + self.low + 1) / (rows + 2)

    def _draw(self, means: Array, key: int) -> Array:
        """States with these float64 means. A value that is a state already stays as it is."""
        xp = namespace(means)
        is_on = _kernels.add_noise(means, self.width / 2, key) > (1 + self.low) / 2
        return xp.where(is_on, xp.ones_like(means), self.low)

    def _states(self, numbers: np.ndarray, count: int, like: Array) -> Array:
        """Of all the states of so many units, those with these numbers."""
        return asarray_like(np.where(_digits(numbers, 2, count), 1.0, self.low), like, like.dtype)

    def _pack(self, states: Array) -> np.ndarray:
        """Rows of states as short rows of floats, for MPI."""
        return np.packbits(to_numpy(states) > 0, 1).astype(np.float32)

    def _unpack(self, packed: np.ndarray, like: Array) -> Array:
        """The inverse of `_pack`, with the columns, dtype and device of ``like``."""
        bits = np.unpackbits(packed.astype(np.uint8), 1, like.shape[1])
        return asarray_like(np.where(bits, 1.0, self.low), like, like.dtype)

    def _checked(self, name: str, x: Any, count: int, is_data_set: bool = False) -> Array:
        """Rows for so many units, checked but not copied."""
        x = _checks.numeric(name, x)
        if x.ndim < 2 or (size := math.prod(x.shape[1:])) != count:
            is_one_hot = x.ndim > 1 and size == count * self._span
            advice = ": give class numbers, not one-hot rows" if is_one_hot else ""
            raise ValueError(f"{name} must have shape (rows, {count}), not {x.shape}{advice}")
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

    low = -1.0


class _ManyValued(Units):
    """Visible units with more than two states. Data holds states, and never stands for means."""

    def _draw(self, means: Array, key: int) -> Array:
        return means

    def _pack(self, states: Array) -> np.ndarray:
        return to_numpy(states).astype(float)

    def _unpack(self, packed: np.ndarray, like: Array) -> Array:
        return cast(asarray_like(packed, like), like.dtype)


@storable("potts")
@dataclass(frozen=True)
class Potts(_ManyValued):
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

    def __post_init__(self) -> None:
        _checks.store(self, q=_checks.count("q", self.q, minimum=2))

    @property
    def _span(self) -> int:
        return self.q

    @property
    def _n_states(self) -> float:
        return self.q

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

    def _read(self, name: str, x: Array, like: Array, count: int, own: Leaves) -> Array:
        require_same_place({"params": like, name: x})
        return reshaped(cast(x, namespace(x).int32), (x.shape[0], count))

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

    def _sums(self, weights: Array, states: Array) -> Array:
        return _kernels.scatter_sums(states, self.q, weights)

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

    def _smoothed_means(self, sums: np.ndarray, rows: float) -> np.ndarray:
        return (sums + 2 / self.q) / (rows + 2)

    def _states(self, numbers: np.ndarray, count: int, like: Array) -> Array:
        return asarray_like(_digits(numbers, self.q, count).astype(np.int32), like)

    def _fault(self, name: str, x: Array, least: float, most: float, is_data_set: bool) -> str:
        if least >= 0 and most < self.q and _is_whole(x):
            return ""
        return f"must hold whole numbers from 0 to {self.q - 1}, but spans [{least:g}, {most:g}]"


@dataclass(frozen=True)
class Gaussian(_ManyValued):
    """An RBM's visible units that hold real numbers. ``units="gaussian"`` stands for them.

    They add the parameters ``center``, ``scale`` and ``log_variance``, one for each column. With
    ``s = scale * exp(log_variance / 2)`` and ``z = (v - center) / s``, the energy is
    ``sum(z**2 / 2 + log(s * sqrt(2 * pi))) - h @ W @ z - a @ z - b @ h``. ``center`` and ``scale``
    stay at the data's mean and standard deviation, so no trained parameter has the data's units.
    """

    _fixed = "center", "scale"

    @property
    def _n_states(self) -> float:
        return math.inf

    def _shapes(self, count: int) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(("visible_bias", "log_variance", *self._fixed), (count,))

    def _initial_params(self, count: int, x: Array | None, counts: Array | None) -> Leaves:
        center, scale, dtype = np.zeros(count), np.ones(count), np.dtype(np.float32)
        if x is not None:
            (center, scale), own = _moments(x, to_numpy(counts)), to_numpy(x[:1, ...]).dtype
            # A constant column has no spread, but its size still tells its units.
            scale = np.where(scale > 0, scale, 1e-3 * np.where(center, abs(center), 1))
            dtype = np.dtype(np.float32 if np.can_cast(own, np.float32) else float)
        params = {"visible_bias": 0 * scale, "log_variance": 0 * scale}
        return {
            k: p.astype(dtype) for k, p in (params | {"center": center, "scale": scale}).items()
        }

    def _own_gradient(self, machine: Any, states: Array, weights: Array) -> Leaves:
        # Z does not depend on the variances, so the chains have no part in this.
        residuals = states - machine.visible.given(machine.hidden.given(states))
        return {"log_variance": self._sums(weights[:, None], 1 - states * residuals)[0, :] / 2}

    def _constrained(self, params: Leaves, is_sparse: bool) -> Leaves:
        logs = params["log_variance"]
        return params | {"log_variance": namespace(logs).maximum(logs, math.log(_LEAST_VARIANCE))}

    def _tempered(self, params: Leaves, beta: float) -> Leaves:
        if beta == 0:
            raise ValueError("beta must be above 0, since Gaussian units have no flat distribution")
        return params | {
            "weight": math.sqrt(beta) * params["weight"],
            "visible_bias": math.sqrt(beta) * params["visible_bias"],
            "hidden_bias": beta * params["hidden_bias"],
            "log_variance": params["log_variance"] - math.log(beta),
        }

    def _read(self, name: str, x: Array, like: Array, count: int, own: Leaves) -> Array:
        require_same_place({"params": like, name: x})
        # Rounding the data first would lose its digits below a large offset.
        dtype = x.dtype if x.dtype == namespace(x).float64 else like.dtype
        offsets = reshaped(cast(x, dtype), (x.shape[0], count)) - cast(own["center"], dtype)
        return cast(offsets, like.dtype) / _deviations(own)

    def _write(self, states: Array, own: Leaves) -> Array:
        return own["center"] + _deviations(own) * states

    def _log_base(self, states: Array, own: Leaves) -> Array:
        xp = namespace(states)
        logs = xp.log(_deviations(own)) + math.log(2 * math.pi) / 2
        return -cast(xp.vecdot(states, states) / 2 + xp.sum(logs), xp.float64)

    def _activate(
        self, field: Array, bias: Array, key: int | None, first_row: int = 0, beta: float = 1.0
    ) -> Array:
        means = field + bias if beta == 1 else beta * (field + bias)
        return means if key is None else _kernels.add_normal(means, key, first_row)

    def _log_sum(self, field: Array, bias: Array) -> Array:
        """Each state counts with its standard normal density."""
        xp = namespace(field)
        means = cast(field + bias, xp.float64)
        return xp.vecdot(means, means) / 2

    def _inputs_for(self, means: np.ndarray) -> np.ndarray:
        return means

    def _smoothed_means(self, sums: np.ndarray, rows: float) -> np.ndarray:
        return sums / rows

    def _fault(self, name: str, x: Array, least: float, most: float, is_data_set: bool) -> str:
        has_two_values = is_data_set and least in (-1, 0) and most == 1 and _is_whole(x)
        if has_two_values and (least == 0 or all(namespace(x).all(c != 0) for c in chunks(x))):
            return f"holds only {least:g} and 1, which have no density"
        return ""


BY_NAME = {"binary": Binary(), "spin": Spin(), "gaussian": Gaussian()}


def checked_units(units: Any) -> str | Units:
    """The name of these units if they have one, so that equal models compare equal."""
    if isinstance(units, Units):
        return next((name for name, known in BY_NAME.items() if units == known), units)
    if not isinstance(units, str) or units not in BY_NAME:
        names = ", ".join(map(repr, BY_NAME))
        raise ValueError(f"units must be one of {names} or psd.models.Potts(q), not {units!r}")
    return units


def _advice(x: Array, least: float, most: float) -> str:
    """Which units suit data that others have refused."""
    if least >= -1 and most <= 1:
        if least >= 0:
            return 'use units="binary"'
        return 'use units="spin"' + ("" if _is_whole(x) else ', or for measurements "gaussian"')
    advice = 'for measurements, use units="gaussian"'
    if least >= 0 and _is_whole(x):
        advice = f"for class numbers, use units=psd.models.Potts({int(most) + 1}); {advice}"
    if least >= 0 and most <= 255:
        advice += "; for 8-bit pixels and binary units, scale it first: divide by 255"
    return advice


def _is_whole(x: Array) -> bool:
    xp = namespace(x)
    return not holds_floats(x) or all(xp.all(chunk == xp.round(chunk)) for chunk in chunks(x))


def _digits(numbers: np.ndarray, base: int, count: int) -> np.ndarray:
    return numbers[:, None] // base ** np.arange(count) % base


def _deviations(own: Leaves) -> Array:
    return own["scale"] * namespace(own["scale"]).exp(own["log_variance"] / 2)


def _moments(x: Array, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's weighted mean and standard deviation, which is exactly 0 for a constant."""
    shares, size = counts / counts.sum(), math.prod(x.shape[1:])

    def mean_power(origin: np.ndarray, power: int) -> np.ndarray:
        total = np.zeros(size)
        for rows in row_slices(x.shape[0], size):
            total += shares[rows] @ (to_numpy(x[rows, ...]).reshape(-1, size) - origin) ** power
        return total

    heaviest = to_numpy(x[int(counts.argmax()), ...]).reshape(size).astype(float)
    mean = heaviest + mean_power(heaviest, 1)
    return mean, np.sqrt(mean_power(mean, 2))
