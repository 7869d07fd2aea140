"""Array namespaces, devices and dtypes. The arrays choose the back end."""

from typing import Any, TypeAlias

import array_api_compat
import numpy as np

from . import _cupy

Array: TypeAlias = Any
Namespace: TypeAlias = Any

_NUMPY_TYPES = np.ndarray, np.generic


def is_numpy(array: Array) -> bool:
    """Whether this is a NumPy array or scalar."""
    return isinstance(array, _NUMPY_TYPES)


def namespace(array: Array) -> Namespace:
    """The array API namespace of an array."""
    # NumPy follows the standard itself, and a step asks this dozens of times.
    if is_numpy(array):
        return np
    return array_api_compat.array_namespace(array) if on_host(array) else _cupy.namespace()


def device_of(array: Array) -> Any:
    """The device that holds an array."""
    return "cpu" if is_numpy(array) else array_api_compat.device(array)


def on_host(array: Array) -> bool:
    """Whether reading a value is free, with no device to wait for."""
    return is_numpy(array) or not array_api_compat.is_cupy_array(array)


def asarray_like(values: Any, like: Array, dtype: Any = None) -> Array:
    """Put host values into the library and on the device of ``like``."""
    return namespace(like).asarray(values, dtype=dtype, device=device_of(like))


def cast(array: Array, dtype: Any) -> Array:
    """Change the dtype, with no copy if it is right already."""
    return array if array.dtype == dtype else namespace(array).astype(array, dtype)


def zeros_like(array: Array, shape: tuple[int, ...]) -> Array:
    """Zeros of the given shape, with the dtype and device of ``array``."""
    return namespace(array).zeros(shape, dtype=array.dtype, device=device_of(array))


def identity_like(square: Array) -> Array:
    """The identity with the shape, dtype and device of ``square``."""
    return namespace(square).eye(square.shape[0], dtype=square.dtype, device=device_of(square))


def take_rows(array: Array, rows: Array) -> Array:
    """Copy the rows with the given numbers."""
    # NumPy's `take` would first copy the whole of an array that is not contiguous.
    return array[rows] if is_numpy(array) else namespace(array).take(array, rows, axis=0)


def require_same_place(arrays: dict[str, Array]) -> None:
    """Refuse a mix of array libraries or devices."""
    if all(map(is_numpy, arrays.values())):
        return
    (first_name, first), *others = arrays.items()
    for name, array in others:
        if namespace(array) is not namespace(first) or device_of(array) != device_of(first):
            raise TypeError(f"{first_name} is {_place(first)}, but {name} is {_place(array)}")


def _place(array: Array) -> str:
    return f"a {type(array).__module__.partition('.')[0]} array on {device_of(array)}"


def to_numpy(array: Array) -> Array:
    """The values in host memory."""
    if is_numpy(array):
        return array
    return np.from_dlpack(array) if on_host(array) else array.get()
