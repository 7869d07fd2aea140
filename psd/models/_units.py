"""The kinds of unit that an RBM's layers are made of."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from .. import _checks, _kernels
from .._backend import Array, asarray_like, namespace, to_numpy
from ._rows import finite_range


class Units:
    """All that the RBM's code knows about a layer's states. Another kind overrides these methods.

    A unit with the total input ``x`` takes the state ``s`` with a probability in proportion to
    ``exp(x * s)``. Here ``s`` is ``low`` or 1.
    """

    low: ClassVar[float]

    @property
    def width(self) -> float:
        """The distance between a unit's states."""
        return 1 - self.low

    def _activate(
        self, field: Array, bias: Array, key: int | None, first_row: int = 0, beta: float = 1.0
    ) -> Array:
        """A draw for the inputs ``beta * (field + bias)``, or without a key the means."""
        return _kernels.activate(field, bias, beta * self.width, self.low, key, first_row)

    def _log_sum(self, field: Array, bias: Array) -> Array:
        """``log sum exp((field + bias) @ state)`` over a layer's states, by row, in float64."""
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

    def _smoothed_means(self, sums: np.ndarray, rows: int) -> np.ndarray:
        """The means with one more row of each state, which keeps a constant's input finite."""
        return (sums + self.low + 1) / (rows + 2)

    def _draw(self, means: Array, key: int) -> Array:
        """States with these float64 means. A value that is a state already stays as it is."""
        xp = namespace(means)
        is_on = _kernels.add_noise(means, self.width / 2, key) > (1 + self.low) / 2
        return xp.where(is_on, xp.ones_like(means), self.low)

    def _all_states(self, size: int, like: Array) -> Array:
        """Every state of so many units, as rows."""
        bits = np.arange(2**size)[:, None] >> np.arange(size) & 1
        return asarray_like(np.where(bits, 1.0, self.low), like, like.dtype)

    def _pack(self, states: Array) -> np.ndarray:
        """Rows of states as rows of bytes, for MPI."""
        return np.packbits(to_numpy(states) > 0, 1)

    def _unpack(self, packed: np.ndarray, like: Array) -> Array:
        """The inverse of `_pack`, with the columns, dtype and device of ``like``."""
        bits = np.unpackbits(packed.astype(np.uint8), 1, like.shape[1])
        return asarray_like(np.where(bits, 1.0, self.low), like, like.dtype)

    def _check(self, name: str, states: Array) -> None:
        """Refuse values that are neither states nor means of these units."""
        least, most = finite_range(name, states)
        if least < -1 or most > 1:
            advice = "scale it first; for 8-bit pixels and binary units, divide by 255"
        elif least < self.low:
            advice = 'for units of -1 and 1, use units="spin"'
        elif self.low < least == 0 < most:
            raise ValueError(
                f"{name} runs from 0 to {most:g}, but spins are -1 and 1: "
                f'use units="binary", or give 2 * {name} - 1'
            )
        else:
            return
        raise ValueError(
            f"{name} must lie in [{self.low:g}, 1], not [{least:g}, {most:g}]: {advice}"
        )


@dataclass(frozen=True)
class Binary(Units):
    """An RBM's units with the states 0 and 1. ``units="binary"`` stands for ``Binary()``."""

    low = 0.0


@dataclass(frozen=True)
class Spin(Units):
    """An RBM's units with the states -1 and 1. ``units="spin"`` stands for ``Spin()``."""

    low = -1.0


BY_NAME = {"binary": Binary(), "spin": Spin()}


def checked_units(units: Any) -> str | Units:
    """The name of these units if they have one, so that equal models compare equal."""
    if not isinstance(units, Units):
        return _checks.choice("units", units, BY_NAME)
    return next((name for name, known in BY_NAME.items() if units == known), units)
