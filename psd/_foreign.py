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
    tensor_to_numpy,
    to_numpy,
)
from ._tree import Leaves, leaves_of, map_arrays, map_leaves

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
    devices are copied to the host, except a tensor in a step.
    """

    def view(self, array: Array) -> Array:
        """One array, for the kernels."""
        raise NotImplementedError

    def _take(self, value: Any) -> Any:
        if foreign_library(value):
            return self.view(value)
        if callable(value) and not isinstance(value, type):
            return lambda argument: self.take(value(self.give(argument)))
        return value

    def take(self, tree: Any) -> Any:
        """For the kernels. A function among the leaves still sees its own library's arrays."""
        return map_leaves(self._take, tree)

    def give(self, tree: Any) -> Any:
        """The kernels' results in the caller's library, and on the caller's device."""
        raise NotImplementedError

    def are_sound(self, params: Leaves, grads: Leaves) -> bool:
        """True only if a step's arguments would pass its checks unchanged."""
        return False

    def call(self, function: Callable[..., Any], outline: Callable[..., Any], *args: Any) -> Any:
        """``function(*args)`` on the kernels' arrays.

        While JAX traces there are no values. Then ``outline`` is given zeros, to check what it
        can and to return arrays with the shapes and dtypes of the results.
        """
        return self.give(function(*self.take(args)))

    def restore(self, result: Array, like: Array) -> Array:
        """A result in half precision if ``like`` was."""
        return namespace(result).astype(result, like.dtype) if is_narrow(like) else result


class _Torch(Bridge):
    """Its functions are chosen once, and dicts need no walk: a small step takes 10 microseconds."""

    def __init__(self, device: Any, cupy: Any, stays: bool) -> None:
        torch = sys.modules["torch"]
        self.tensor, self.floats = torch.Tensor, (torch.float32, torch.float64)
        self.view: Any = tensor_to_numpy
        self.wrap: Any = torch.from_numpy
        if cupy:
            self.view, self.wrap = lambda x: cupy.from_dlpack(exportable(x)), torch.from_dlpack
        elif device and stays:
            self.view, self.wrap = exportable, lambda x: x
        elif device:
            self.wrap = lambda x: torch.from_numpy(x).to(device)

    def take(self, tree: Any) -> Any:
        if type(tree) is dict:
            view, tensor, taken = self.view, self.tensor, {}
            for key, x in tree.items():
                taken[key] = view(x) if type(x) is tensor else self.take(x)
            return taken
        return map_leaves(self._take, tree)

    def _give(self, value: Any) -> Any:
        if not _is_array(value):
            return value
        return self.wrap(np.asarray(value) if isinstance(value, np.generic) else value)

    def give(self, tree: Any) -> Any:
        if type(tree) is dict:
            given = {}
            for key, x in tree.items():
                given[key] = self.wrap(x) if type(x) is np.ndarray else self.give(x)
            return given
        return self.wrap(tree) if type(tree) is np.ndarray else map_leaves(self._give, tree)

    def are_sound(self, params: Leaves, grads: Leaves) -> bool:
        for name, x in params.items():
            gradient = grads.get(name)
            if not (isinstance(x, self.tensor) and isinstance(gradient, self.tensor)):
                return False
            is_alike = x.dtype is gradient.dtype and x.shape == gradient.shape
            if not (is_alike and x.dtype in self.floats and x.is_cpu and gradient.is_cpu):
                return False
        return len(params) == len(grads)


@functools.cache
def _cpu_tensors() -> _Torch:
    return _Torch(None, None, False)


def is_tracer(value: Any) -> bool:
    return isinstance(value, sys.modules["jax"].core.Tracer)


def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "JAX cannot differentiate psd's operators and steps, which run outside XLA. To hold the "
        "result constant, put the arguments through jax.lax.stop_gradient"
    )


class _Jax(Bridge):
    def __init__(self, like: Array) -> None:
        self.device, self.cupy = device_of(like), None
        if not is_tracer(like):
            device, *others = like.devices()
            if device.platform == "gpu" and not others:
                self.cupy = _cupy.on_gpu(device.local_hardware_id)

    def view(self, array: Array) -> Array:
        return self.cupy.from_dlpack(exportable(array)) if self.cupy else to_numpy(array)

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


def bridge_for(array: Any, stays: bool = False) -> Bridge | None:
    """The bridge for an array of PyTorch's or JAX's, and None for anything else.

    In a step, a tensor that no kernel serves ``stays`` on its device, for the portable definitions.
    """
    if (library := foreign_library(array)) != "torch":
        return _Jax(array) if library else None
    cupy = _cupy.on_gpu(array.device.index if array.is_cuda else None)
    return _Torch(array.device, cupy, stays) if cupy or not array.is_cpu else _cpu_tensors()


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
        if type(x) is np.ndarray or not (bridge := bridge_for(x)):
            return operator(x, *args, **kwargs)
        if type(bridge) is _Torch and x.dtype in bridge.floats:
            return bridge.give(operator(bridge.view(x), *args, **kwargs))

        def apply(array: Array) -> Any:
            return operator(array, *args, **kwargs)

        function = _bounded(apply, x) if is_narrow(x) else apply
        results = bridge.call(function, apply, _checks.floats("x", x, allow_complex=True))
        return map_leaves(lambda result: bridge.restore(result, x), results)

    return cast(Function, wrapped)


def bridge_among(*arguments: Any) -> Bridge | None:
    """The bridge for the arguments' arrays of PyTorch's or JAX's, if any. NumPy's may join them."""
    trees = []
    for x in arguments if "torch" in sys.modules or "jax" in sys.modules else ():
        # The usual arguments need no walk of a tree.
        kind = type(x)
        if kind not in _PLAIN and not (kind is dict and _PLAIN.issuperset(map(type, x.values()))):
            # A list that stands for one array may be long, and its first entry tells its library.
            trees.append(x[:1] if kind is list else x)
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
