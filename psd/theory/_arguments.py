"""Checks that the bounds share."""

import math
from typing import Any

from .. import _checks, _kernels
from .._backend import Array, require_same_place


def finite(name: str, value: Any) -> Array:
    """A float array with entries, all finite."""
    x = _checks.floats(name, value)
    if 0 in x.shape:
        raise ValueError(f"{name} is empty, of shape {x.shape}")
    _checks.require_finite(name, _kernels.largest_magnitude(x))
    return x


def alike(**values: Any) -> list[Array]:
    """Finite float arrays of one shape, in one place. Nothing broadcasts."""
    arrays = {name: finite(name, value) for name, value in values.items()}
    require_same_place(arrays)
    (first_name, first), *others = arrays.items()
    for name, x in others:
        if x.shape != first.shape:
            raise ValueError(f"{name} has shape {x.shape}, but {first_name} has {first.shape}")
    return list(arrays.values())


def real(name: str, value: Any) -> float:
    """A finite number of either sign."""
    return _checks.require_finite(name, _checks.number(name, value, minimum=-math.inf))


def positive(name: str, value: Any, below: float = math.inf) -> float:
    """A number above 0."""
    if (number := _checks.number(name, value, below=below)) == 0:
        raise ValueError(f"{name} must be above 0")
    return number
