"""PyTorch's and JAX's arrays, as arrays that the kernels serve, and the way back.

Neither library is imported: whoever holds one of its arrays has done that.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from . import _checks, _cupy
from ._backend import (
    Array,
    device_of,
    exportable,
    foreign_library,
    is_narrow,
    namespace,
    require_same_place,
    to_numpy,
)
from ._tree import leaves_of, map_arrays, map_leaves

Function = TypeVar("Function", bound=Callable[..., Any])

_PLAIN = frozenset({np.ndarray, int, float, bool, str, type(None)})


def _split(tree: Any, is_wanted: Callable[[Any], Any]) -> tuple[list[Any], Callable[..., Any]]:
    """Some leaves, and a function that puts others in their places. JAX's own would sort dicts."""
    leaves = [leaf for _, leaf in leaves_of(tree) if is_wanted(leaf)]

    def rebuild(others: Sequence[Any]) -> Any:
        rest = iter(others)
        return map_leaves(lambda leaf: next(rest) if is_wanted(leaf) else leaf, tree)

    return leaves, rebuild


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape")


class Bridge:
    """Carries arrays like a given one to the kernels, and their results back.

    On the CPU the kernels get NumPy's views, and on an NVIDIA GPU CuPy's. The arrays of other
    devices are copied to the host, except in a step: see `bridge_for_steps`.
    """

    def __init__(self, like: Array) -> None:
        self.device, self.cupy = device_of(like), _cupy.on_gpu(self._gpu_number(like))

    def _gpu_number(self, array: Array) -> int | None:
        raise NotImplementedError

    def take_one(self, value: Any) -> Any:
        """For the kernels. A function still sees its own library's arrays."""
        if foreign_library(value):
            return self.cupy.from_dlpack(exportable(value)) if self.cupy else to_numpy(value)
        if callable(value) and not isinstance(value, type):
            return lambda argument: self.take(value(self.give(argument)))
        return value

    def take(self, tree: Any) -> Any:
        """`take_one` for each leaf."""
        return map_leaves(self.take_one, tree)

    def read(self, array: Array) -> Array:
        """`take_one` for an array that nothing will write to, or be given back."""
        return self.take_one(array)

    def give(self, tree: Any) -> Any:
        """The kernels' results in the caller's library, and on the caller's device."""
        raise NotImplementedError

    def call(self, function: Callable[..., Any], outline: Callable[..., Any], *args: Any) -> Any:
        """``function(*args)`` on the kernels' arrays.

        While JAX traces there are no values. Then ``outline`` is given zeros, to check what it
        can and to return arrays with the shapes and dtypes of the results.
        """
        return self.give(function(*self.take(args)))

    def restore(self, result: Array, like: Array) -> Array:
        """A result in half precision if ``like`` was."""
        return namespace(result).astype(result, like.dtype) if is_narrow(like) else result


class _Capsule:
    """A tensor for NumPy to read, in a third of the time that its own ``__dlpack__`` takes."""

    def __init__(self, tensor: Array) -> None:
        self.tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return sys.modules["torch"].to_dlpack(self.tensor)


class _Torch(Bridge):
    def __init__(self, like: Array) -> None:
        super().__init__(like)
        self._is_cpu = like.is_cpu

    def _gpu_number(self, array: Array) -> int | None:
        return array.device.index if array.is_cuda else None

    def read(self, array: Array) -> Array:
        if not self._is_cpu or array.is_neg():
            return self.take_one(array)
        try:
            return np.from_dlpack(_Capsule(array))
        except (BufferError, RuntimeError):
            return self.take_one(array)

    def _give(self, value: Any) -> Any:
        if not _is_array(value):
            return value
        if self.cupy:
            return sys.modules["torch"].from_dlpack(value)
        tensor = sys.modules["torch"].from_numpy(np.asarray(value))
        return tensor if self._is_cpu else tensor.to(self.device)

    def give(self, tree: Any) -> Any:
        return map_leaves(self._give, tree)


class _OnItsDevice(_Torch):
    """Leaves tensors where they are, for the portable definitions."""

    def take_one(self, value: Any) -> Any:
        return exportable(value) if foreign_library(value) else value

    def _give(self, value: Any) -> Any:
        return value


def is_tracer(value: Any) -> bool:
    return isinstance(value, sys.modules["jax"].core.Tracer)


def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "JAX cannot differentiate psd's operators and steps, which run outside XLA. To hold the "
        "result constant, put the arguments through jax.lax.stop_gradient"
    )


class _Jax(Bridge):
    def _gpu_number(self, array: Array) -> int | None:
        if is_tracer(array):
            return None
        device, *others = array.devices()
        return device.local_hardware_id if device.platform == "gpu" and not others else None

    def give(self, tree: Any) -> Any:
        jax, (arrays, rebuild) = sys.modules["jax"], _split(tree, _is_array)
        if self.cupy:
            return rebuild([jax.numpy.from_dlpack(self.cupy.asarray(x, order="C")) for x in arrays])
        # One call for all is twice as fast. It adopts the memory of those that are aligned.
        return rebuild(jax.device_put(arrays, self.device, may_alias=True))

    def call(self, function: Callable[..., Any], outline: Callable[..., Any], *args: Any) -> Any:
        tracers, with_values = _split(args, is_tracer)
        if not tracers:
            return super().call(function, outline, *args)
        # A callback runs on the host, wherever the rest of the program does.
        jax, self.device, self.cupy = sys.modules["jax"], None, None
        zeros = [np.broadcast_to(np.zeros((), x.dtype), x.shape) for x in tracers]
        outlines, with_results = _split(outline(*self.take(with_values(zeros))), _is_array)
        kinds = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outlines]

        def on_host(*values: Array) -> list[Array]:
            return _split(function(*self.take(with_values(values))), _is_array)[0]

        traced = jax.custom_jvp(
            lambda *values: jax.pure_callback(on_host, kinds, *values, vmap_method="sequential")
        )
        traced.defjvp(_refuse_derivative)
        return with_results(traced(*tracers))

    def restore(self, result: Array, like: Array) -> Array:
        """Also spread over several devices if ``like`` was."""
        result = super().restore(result, like)
        if is_tracer(like) or len(like.devices()) == 1 or result.shape != like.shape:
            return result
        return sys.modules["jax"].device_put(result, like.sharding)


def bridge_for(array: Any) -> Bridge | None:
    """The bridge for an array of PyTorch's or JAX's, and None for anything else."""
    library = foreign_library(array)
    return None if library is None else (_Torch if library == "torch" else _Jax)(array)


def bridge_for_steps(array: Any) -> Bridge | None:
    """As `bridge_for`, but a tensor that no kernel serves is not copied to the host."""
    bridge = bridge_for(array)
    is_unserved = isinstance(bridge, _Torch) and not (bridge.cupy or array.is_cpu)
    return _OnItsDevice(array) if is_unserved else bridge


def largest_value(array: Array) -> float:
    """The largest number that a float array can hold."""
    return float(namespace(array).finfo(array.dtype).max)


def _bounded(operator: Callable[[Array], Any], like: Array) -> Callable[[Array], Any]:
    """The operator, refusing results that would be infinite in the dtype of ``like``."""
    dtype, limit = like.dtype, largest_value(like)

    def check(result: Array) -> Array:
        if (abs(result) > limit).any():
            raise ValueError(f"the result for this x is too large for {dtype}")
        return result

    return lambda x: map_leaves(check, operator(x))


def any_library(operator: Function) -> Function:
    """Let a function of an array ``x`` take and return PyTorch's and JAX's too."""

    @functools.wraps(operator)
    def wrapped(x: Any, *args: Any, **kwargs: Any) -> Any:
        if type(x) is np.ndarray or not (library := foreign_library(x)):
            return operator(x, *args, **kwargs)
        if library == "torch" and x.is_cpu and x.dtype.is_floating_point and x.itemsize >= 4:
            # The usual tensor needs so little of the bridge that it would cost more than the work.
            results = operator(to_numpy(x), *args, **kwargs)
            if type(results) is np.ndarray:
                return sys.modules["torch"].from_numpy(results)
            return _Torch(x).give(results)
        bridge = (_Torch if library == "torch" else _Jax)(x)

        def apply(array: Array) -> Any:
            return operator(array, *args, **kwargs)

        function = _bounded(apply, x) if is_narrow(x) else apply
        results = bridge.call(function, apply, _checks.floats("x", x, allow_complex=True))
        return map_leaves(lambda result: bridge.restore(result, x), results)

    return cast(Function, wrapped)


def _is_plain(value: Any) -> bool:
    """True for the usual arguments that hold no other library's array, with no walk of a tree."""
    kind = type(value)
    return kind in _PLAIN or (kind is dict and _PLAIN.issuperset(map(type, value.values())))


def bridge_among(*arguments: Any) -> Bridge | None:
    """The bridge for the arguments' arrays of PyTorch's or JAX's, if any. NumPy's may join them."""
    if "torch" not in sys.modules and "jax" not in sys.modules:
        return None
    # A list that stands for one array may be long, and its first entry tells its library.
    trees = [x[:1] if type(x) is list else x for x in arguments if not _is_plain(x)]
    if not trees or not (arrays := [leaf for _, leaf in leaves_of(trees) if foreign_library(leaf)]):
        return None
    if any(foreign_library(x) == "jax" and is_tracer(x) for x in arrays):
        raise TypeError(
            "psd's models run outside XLA, so JAX cannot trace them: call them outside jit, grad "
            "and vmap. A network's loss_and_grad gives its gradients"
        )
    for array in arrays:
        require_same_place({"one argument": arrays[0], "another": array})
    return bridge_for(arrays[0])


def across_bridge(method: Function) -> Function:
    """Let a model's method take PyTorch's and JAX's arrays as views, and return that library's."""

    @functools.wraps(method)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (bridge := bridge_among(*args, *kwargs.values())):
            return method(self, *args, **kwargs)
        args, kwargs = map_arrays(bridge.take, (args, kwargs))
        return bridge.give(method(self, *args, **kwargs))

    return cast(Function, wrapped)
