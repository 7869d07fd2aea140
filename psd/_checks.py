"""Checks of arguments. Each returns the value in a plain form, or raises an error that names it."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import array_api_compat
import numpy as np

from ._backend import Array, cast, detached, foreign_library, is_numpy, is_sparse, namespace

_FLOATS = np.dtype(np.float32), np.dtype(np.float64)


def _is_real(value: Any) -> bool:
    if isinstance(value, numbers.Real):
        return not isinstance(value, bool)
    is_scalar = getattr(value, "shape", None) == ()
    return is_scalar and namespace(value).isdtype(value.dtype, ("integral", "real floating"))


def number(name: str, value: Any, minimum: float = 0.0, below: float = math.inf) -> float:
    """A real number in ``[minimum, below)``, as a Python float, which never widens an array."""
    if type(value) is float and minimum <= value < below:
        return value
    if not _is_real(value):
        raise TypeError(f"{name} must be a real number, not {value!r}")
    if not minimum <= float(value) < below:
        limit = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{name} must be at least {minimum:g} and {limit}, not {value!r}")
    return float(value)


def integer(name: str, value: Any) -> int:
    """An integer of either sign."""
    if type(value) is int:
        return value
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return int(value)


def count(name: str, value: Any, minimum: int = 1) -> int:
    """An integer of at least ``minimum``."""
    if type(value) is int and value >= minimum:
        return value
    if integer(name, value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    """True or False, and nothing that merely converts to one."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    """One of the given strings."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")
    return value


def store(instance: Any, **fields: Any) -> None:
    """Set checked values on a frozen dataclass."""
    for name, value in fields.items():
        object.__setattr__(instance, name, value)


def array(name: str, value: Any) -> Array:
    """An array of any library, not copied. Lists and the like become NumPy arrays."""
    if type(value) is np.ndarray or foreign_library(value):
        return value
    if is_numpy(value) and hasattr(value, "mask"):
        raise TypeError(f"{name} is a masked array; fill or drop the masked entries first")
    if not is_numpy(value) and array_api_compat.is_array_api_obj(value):
        return value
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not an array: {error}") from None


def rows(name: str, value: Any) -> Array:
    """As `array`, but SciPy's sparse arrays stay sparse, in the format that gives rows quickly."""
    return value.tocsr() if is_sparse(value) else array(name, value)


def numeric(name: str, value: Any, allow_complex: bool = False) -> Array:
    """An array of booleans, integers or floats, in its own dtype."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    x = array(name, value)
    kinds = ("bool", "numeric") if allow_complex else ("bool", "integral", "real floating")
    if not namespace(x).isdtype(x.dtype, kinds):
        what = "numbers" if allow_complex else "real numbers"
        raise TypeError(f"{name} must hold {what}, not {type(value).__name__} of dtype {x.dtype}")
    return x


def floats(name: str, value: Any, allow_complex: bool = False) -> Array:
    """An array in single or double precision. Integers become float64, and halves float32.

    A tensor leaves PyTorch's graph, which would otherwise grow with every step.
    """
    if type(value) is np.ndarray and value.dtype in _FLOATS:
        return value
    x = detached(array(name, value))
    xp = namespace(x)
    if x.dtype == xp.float32 or x.dtype == xp.float64:
        return x
    numeric(name, value, allow_complex)
    if xp.isdtype(x.dtype, ("bool", "integral")):
        # This is float32 in JAX, unless its 64-bit mode is on.
        return cast(x, xp.result_type(xp.float64))
    bits = xp.finfo(x.dtype).bits
    if bits > 64:
        raise TypeError(f"{name} has dtype {x.dtype}; convert it to double precision")
    if xp.isdtype(x.dtype, "complex floating"):
        return cast(x, xp.complex128 if bits == 64 else xp.complex64)
    return cast(x, xp.float64 if bits == 64 else xp.float32)


def require_finite(name: str, magnitude: Any) -> float:
    """The largest magnitude in an array, refused if it is NaN or infinite."""
    if not math.isfinite(magnitude := float(magnitude)):
        raise ValueError(f"{name} must be finite, but holds NaN or infinity")
    return magnitude
