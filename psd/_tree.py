"""Trees: arrays in nested dicts, lists, tuples and dataclasses, and by their dotted names."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from array_api_compat import is_array_api_obj

from . import _checks
from ._backend import Array, cast, detached, require_same_place, same_place

Tree: TypeAlias = Any
Leaves: TypeAlias = dict[str, Array]

# The name of a parameter that is the whole tree.
_ROOT = "params"
_FLOATS = np.dtype(np.float32), np.dtype(np.float64)


def _is_branch(kind: type) -> bool:
    is_record = dataclasses.is_dataclass(kind) and not issubclass(kind, Callable)  # type: ignore[arg-type]
    return is_record or issubclass(kind, list | tuple | Mapping)


# Whether a type's values hold other values. Asking `Mapping` each time would be slow.
is_branch: Callable[[type], bool] = functools.cache(_is_branch)


def children(branch: Tree) -> Iterable[tuple[Any, Any]]:
    """The key, index or field name of each child, with the child."""
    if isinstance(branch, list | tuple):
        return enumerate(branch)
    if isinstance(branch, dict | Mapping):
        return branch.items()
    return [(f.name, getattr(branch, f.name)) for f in dataclasses.fields(branch) if f.init]


def with_children(like: Tree, new: dict[Any, Any]) -> Tree:
    """A branch of the same type as ``like``, with other children."""
    if type(like) is dict:
        return new
    if isinstance(like, list | tuple):
        return getattr(like, "_make", type(like))(new.values())
    if not isinstance(like, Mapping):
        return dataclasses.replace(like, **new)
    # To JAX, an ordered or a frozen dict, such as Flax's, is another structure than a plain one.
    kind: Any = type(like) if isinstance(like, OrderedDict | Hashable) else dict
    return kind(new)


def map_named(function: Callable[[str, Any], Any], tree: Tree, prefix: str = "") -> Tree:
    """The tree with ``function(name, leaf)`` for each leaf. This is the one walk over trees."""
    if not is_branch(type(tree)):
        return function(_ROOT, tree)
    # A tuple or a dataclass in which nothing changes stays itself: not all can be built again.
    new, rebuilds = {}, isinstance(tree, dict | list)
    for key, old in children(tree):
        if is_branch(type(old)):
            new[key] = map_named(function, old, f"{prefix}{key}.")
        else:
            new[key] = function(f"{prefix}{key}", old)
        rebuilds = rebuilds or new[key] is not old
    return with_children(tree, new) if rebuilds else tree


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    """The tree with ``function(leaf)`` for each leaf."""
    return map_named(lambda _, leaf: function(leaf), tree)


def map_arrays(function: Callable[[Array], Any], tree: Tree) -> Tree:
    """The tree with ``function(array)`` for each array, and its other leaves as they are."""
    return map_named(lambda _, leaf: function(leaf) if is_array_api_obj(leaf) else leaf, tree)


def leaves_of(tree: Tree) -> list[tuple[str, Any]]:
    """The name and value of every leaf."""
    found: list[tuple[str, Any]] = []

    def collect(name: str, leaf: Any) -> Any:
        found.append((name, leaf))
        return leaf

    map_named(collect, tree)
    return found


def named(argument: str, tree: Tree) -> dict[str, Any]:
    """The leaves of a user's argument as they are, by name."""
    if type(tree) is not dict and (hasattr(tree, "__next__") or hasattr(tree, "named_parameters")):
        raise TypeError(
            f"{argument} must be an array, or a dict, list or tuple of them, not a "
            f"{type(tree).__name__}; for a PyTorch module, use dict(module.named_parameters())"
        )
    leaves = dict(pairs := leaves_of(tree))
    if not leaves:
        raise ValueError(f"{argument} holds no arrays")
    if len(leaves) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"{argument} has two entries named {max(names, key=names.count)!r}")
    return leaves


def as_floats(argument: str, leaves: dict[str, Any]) -> Leaves:
    """Named leaves as float arrays."""
    return {
        name: leaf
        if type(leaf) is np.ndarray and leaf.dtype in _FLOATS
        else _checks.floats(f"{argument}[{name!r}]", leaf)
        for name, leaf in leaves.items()
    }


def flatten(argument: str, tree: Tree) -> Leaves:
    """The float arrays of a tree, by name."""
    return as_floats(argument, named(argument, tree))


def unflatten(like: Tree, leaves: Leaves) -> Tree:
    """Put named arrays back into the structure of ``like``."""
    return map_named(lambda name, _: leaves[name], like)


def retyped(tree: Tree, like: Tree) -> Tree:
    """A loaded tree in the classes of ``like``, which no file holds, if their leaves correspond."""
    leaves = dict(leaves_of(tree))
    return unflatten(like, leaves) if leaves.keys() == dict(leaves_of(like)).keys() else tree


def require_names(argument: str, given: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuse missing and unknown parameter names."""
    if given.keys() != wanted.keys():
        missing = [f"lacks {name!r}" for name in wanted if name not in given]
        unknown = [f"has an unknown entry {name!r}" for name in given if name not in wanted]
        raise ValueError(f"{argument} {' and '.join(missing + unknown)}")


def require_one_place(params: Leaves) -> None:
    """Refuse parameters in a mix of array libraries or devices."""
    first, *others = params.values()
    for param in others:
        if not same_place(first, param):
            require_same_place({f"params[{name!r}]": x for name, x in params.items()})


def require_shapes(argument: str, leaves: Leaves, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Refuse other names or shapes than the given ones; nothing broadcasts."""
    require_names(argument, leaves, shapes)
    for name, shape in shapes.items():
        if leaves[name].shape != shape:
            raise ValueError(f"{argument}[{name!r}] has shape {leaves[name].shape}, not {shape}")


def _with_none_spread(grads: dict[str, Any], params: Leaves) -> dict[str, Any]:
    """A None in place of a branch stands for every parameter below it."""
    spread: dict[str, Any] = {}
    for name, gradient in grads.items():
        below = [other for other in params if gradient is None and other.startswith(name + ".")]
        spread |= dict.fromkeys(below) if below and name not in params else {name: gradient}
    return spread


def _checked_gradient(name: str, gradient: Any, param: Array) -> Array:
    is_alike = type(gradient) is type(param) and gradient.dtype == param.dtype
    if is_alike and gradient.shape == param.shape and same_place(param, gradient):
        return detached(gradient)
    gradient = _checks.floats(f"grads[{name!r}]", gradient)
    require_shapes("grads", {name: gradient}, {name: param.shape})
    require_same_place({f"params[{name!r}]": param, "its gradient": gradient})
    return cast(gradient, param.dtype)


def flatten_gradients(grads: Tree, params: Leaves, allow_none: bool = False) -> Leaves:
    """Gradients by name, checked against their parameters and in their dtypes.

    With ``allow_none``, those that are None are left out.
    """
    given = named("grads", grads)
    if allow_none and given.keys() != params.keys():
        given = _with_none_spread(given, params)
    require_names("grads", given, params)
    return {
        name: _checked_gradient(name, given[name], param)
        for name, param in params.items()
        if given[name] is not None or not allow_none
    }
