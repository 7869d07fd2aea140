"""The models work on NumPy's and CuPy's arrays. PyTorch's and JAX's reach them as views."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

import numpy as np

from .._backend import Array, foreign_library, is_branch, require_same_place
from .._device import map_arrays
from .._foreign import Bridge, bridge_for, is_tracer

Method = TypeVar("Method", bound=Callable[..., Any])


def _foreign_arrays(trees: Iterable[Any]) -> list[Array]:
    arrays = []
    for tree in trees:
        if type(tree) is np.ndarray:
            continue
        if foreign_library(tree):
            arrays.append(tree)
        elif isinstance(tree, tuple) or _is_list_of_layers(tree):
            arrays += _foreign_arrays(tree)
        elif is_branch(type(tree)) and not isinstance(tree, list):
            arrays += _foreign_arrays(tree.values())
    return arrays


def _is_list_of_layers(tree: Any) -> bool:
    """Any other list stands for one array, and may be long."""
    return isinstance(tree, list) and bool(tree) and isinstance(tree[0], Mapping)


def bridge_among(*arguments: Any) -> Bridge | None:
    """The bridge for the arguments' arrays of PyTorch's or JAX's, if any. NumPy's may join them."""
    if not (arrays := _foreign_arrays(arguments)):
        return None
    if any(foreign_library(x) == "jax" and is_tracer(x) for x in arrays):
        raise TypeError(
            "psd's models run outside XLA, so JAX cannot trace them: call them outside jit, grad "
            "and vmap. A network's loss_and_grad gives its gradients"
        )
    for array in arrays:
        require_same_place({"one argument": arrays[0], "another": array})
    return bridge_for(arrays[0])


def taken(bridge: Bridge, tree: Any) -> Any:
    """`Bridge.take` for the arrays alone, in any structure that users may give."""
    return map_arrays(bridge.take, tree)


def given(bridge: Bridge, tree: Any) -> Any:
    """`Bridge.give`, likewise."""
    return map_arrays(bridge.give, tree)


def across_bridge(method: Method) -> Method:
    """The method, with results in the library of its arguments."""

    @functools.wraps(method)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (bridge := bridge_among(*args, *kwargs.values())):
            return method(self, *args, **kwargs)
        return bridge.give(method(self, *taken(bridge, args), **taken(bridge, kwargs)))

    return cast(Method, wrapped)
