"""Arrays' namespaces, devices and dtypes. The arrays choose the back end."""

import functools
import importlib
import sys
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


def is_sparse(value: Any) -> bool:
    """Whether this is one of SciPy's sparse arrays or matrices. They go with NumPy's arrays."""
    sparse = None if type(value) is np.ndarray else sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(value)


@functools.cache
def _library_of(kind: type) -> str | None:
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and issubclass(kind, torch.Tensor):
        return "torch"
    return "jax" if jax and issubclass(kind, jax.Array | jax.core.Tracer) else None


def foreign_library(value: Any) -> str | None:
    """The name "torch" or "jax" for one of their arrays, and None for anything else."""
    kind: type = type(value)
    return _library_of(kind)


@functools.cache
def _foreign_namespace(library: str) -> Namespace:
    return importlib.import_module("array_api_compat.torch" if library == "torch" else "jax.numpy")


def namespace(array: Array) -> Namespace:
    """The array API namespace of an array."""
    # NumPy follows the standard itself, and a step asks this dozens of times.
    if isinstance(array, _NUMPY_TYPES):
        return np
    if array_api_compat.is_cupy_array(array):
        return _cupy.namespace()
    if library := foreign_library(array):
        return _foreign_namespace(library)
    return np if is_sparse(array) else array_api_compat.array_namespace(array)


def device_of(array: Array) -> Any:
    """The device that holds an array; None for one of JAX's that is not tied to just one."""
    if is_numpy(array) or is_sparse(array):
        return "cpu"
    if (library := foreign_library(array)) == "jax":
        is_placed = not isinstance(array, sys.modules["jax"].core.Tracer) and array.committed
        return array.device if is_placed and len(array.devices()) == 1 else None
    return array.device if library else array_api_compat.device(array)


def on_host(array: Array) -> bool:
    """Whether reading a value is free, with no device to wait for."""
    if isinstance(array, _NUMPY_TYPES):
        return True
    return not (array_api_compat.is_cupy_array(array) or isinstance(array, _cupy.StandIn))


def asarray_like(values: Any, like: Array, dtype: Any = None) -> Array:
    """Put host values into the library and on the device of ``like``."""
    if isinstance(like, _NUMPY_TYPES):
        return np.asarray(values, dtype)
    return namespace(like).asarray(values, dtype=dtype, device=device_of(like))


def cast(array: Array, dtype: Any) -> Array:
    """Change the dtype, with no copy if it is right already."""
    if array.dtype == dtype:
        return array
    xp = namespace(array)
    return array.astype(dtype) if xp is np else xp.astype(array, dtype)


def reshaped(x: Array | None, shape: tuple[int, ...]) -> Array:
    """``reshape``, which costs next to nothing if the shape is right or there is no array."""
    return x if x is None or x.shape == shape else namespace(x).reshape(x, shape)


def zeros_like(array: Array, shape: tuple[int, ...]) -> Array:
    """Zeros of the given shape, with the dtype and device of ``array``."""
    return namespace(array).zeros(shape, dtype=array.dtype, device=device_of(array))


def identity_like(square: Array) -> Array:
    """The identity with the shape, dtype and device of ``square``."""
    return namespace(square).eye(square.shape[0], dtype=square.dtype, device=device_of(square))


def joined_rows(parts: list[Array]) -> Array:
    """The arrays along their first axis. A lone one is not copied."""
    return parts[0] if len(parts) == 1 else namespace(parts[0]).concat(parts)


def take_rows(array: Array, rows: Array) -> Array:
    """Copy the rows with the given numbers."""
    # NumPy's `take` is faster, but would first copy the whole of an array that is not contiguous.
    if type(array) is np.ndarray and array.flags.c_contiguous and array.flags.aligned:
        return array.take(rows, axis=0)
    xp = namespace(array)
    return array[rows] if xp is np else xp.take(array, rows, axis=0)


def same_place(one: Array, other: Array) -> bool:
    """Whether two arrays are of one library, and can meet on one device."""
    if type(one) is type(other) is np.ndarray:
        return True
    is_cupy = type(one) is type(other) and not on_host(one)
    if is_cupy or foreign_library(one) == "torch" == foreign_library(other):
        return one.device == other.device
    if namespace(one) is not namespace(other):
        return False
    here, there = device_of(one), device_of(other)
    return here is None or there is None or here == there


def require_same_place(arrays: dict[str, Array]) -> None:
    """Refuse a mix of array libraries or devices."""
    if len(arrays) < 2 or all(map(is_numpy, arrays.values())):
        return
    (first_name, first), *others = arrays.items()
    for name, array in others:
        if not same_place(first, array):
            raise TypeError(f"{first_name} is {_place(first)}, but {name} is {_place(array)}")


def _place(array: Array) -> str:
    library = foreign_library(array) or type(array).__module__.partition(".")[0]
    device = device_of(array)
    return f"a {library} array" + ("" if device is None else f" on {device}")


def detached(array: Array) -> Array:
    """The array as plain numbers in memory. Only PyTorch's tensors can be anything else."""
    if type(array) is np.ndarray or foreign_library(array) != "torch":
        return array
    if array.requires_grad:
        array = array.detach()
    # DLPack would drop the sign that a lazy view has yet to apply.
    if array.is_neg() or array.is_conj():
        array = array.resolve_conj().resolve_neg()
    return array if array.layout is sys.modules["torch"].strided else array.to_dense()


def holds_floats(array: Array) -> bool:
    """Whether the dtype is a real floating one. NumPy's `isdtype` takes microseconds."""
    if is_numpy(array):
        return array.dtype.kind == "f"
    return namespace(array).isdtype(array.dtype, "real floating")


def has_float64(array: Array) -> bool:
    """Whether the array's device has double precision. Apple's GPUs do not."""
    if foreign_library(array) != "torch":
        return True
    return "float64" in namespace(array).__array_namespace_info__().dtypes(device=array.device)


def is_narrow(array: Array) -> bool:
    """Whether an array of NumPy's, PyTorch's or JAX's holds floats of fewer than 32 bits."""
    return array.dtype.itemsize < 4 and holds_floats(array)


def exportable(array: Array) -> Array:
    """An array of PyTorch's or JAX's as DLPack can carry it: bfloat16 and less become float32."""
    if is_narrow(array := detached(array)) and array.dtype != namespace(array).float16:
        return cast(array, namespace(array).float32)
    return array


def to_numpy(array: Array) -> Array:
    """The values in host memory; a view, if they are there already."""
    if is_numpy(array):
        return array
    if (library := foreign_library(array)) is None:
        return np.from_dlpack(array) if on_host(array) else array.get()
    if library == "jax":
        # Unlike DLPack, this also gathers an array that is spread over devices.
        return np.asarray(exportable(array))
    return tensor_to_numpy(array)


def tensor_to_numpy(tensor: Array) -> Array:
    """`to_numpy` for one of PyTorch's."""
    # `Tensor.numpy` is several times faster than DLPack, but forbids resizing the tensor ever
    # after. So it serves those that are fixed already, as all our results are.
    try:
        if not tensor.untyped_storage().resizable():
            return tensor.numpy()
    except (RuntimeError, TypeError):
        pass  # It is in a graph, lazy, sparse, on another device, or of a dtype that NumPy lacks.
    if tensor.is_meta:
        raise ValueError("a tensor on the device meta has no values")
    return np.from_dlpack(exportable(tensor if tensor.is_cpu else tensor.cpu()))
