"""Trees: arrays in nested dicts, lists, tuples, dataclasses and JAX's pytrees, and by name."""

import dataclasses
import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from array_api_compat import is_array_api_obj

from . import _checks
from ._backend import Array, cast, detached, foreign_library, require_same_place, same_place

Tree: TypeAlias = Any
Leaves: TypeAlias = dict[str, Array]

# The name of a parameter that is the whole tree.
_ROOT = "params"
_FLOATS = np.dtype(np.float32), np.dtype(np.float64)


def _pytree_level(node: Any) -> tuple[list[Any], Any]:
    """JAX's paths and children, one level down, and its way to put them together again."""
    jax = sys.modules["jax"]
    return jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)


def _sort_of(value: Any) -> str | None:
    if isinstance(value, list | tuple):
        return "sequence"
    if isinstance(value, Mapping):
        return "mapping"
    jax = sys.modules.get("jax")
    if jax and value is not None and not jax.tree_util.all_leaves([value]):
        return "pytree"
    is_record = dataclasses.is_dataclass(value) and not callable(value)
    return "dataclass" if is_record else None


# By type, since asking `Mapping` each time would be slow. A leaf's sort is None.
_SORTS: dict[type, str | None] = {}


def _sort(value: Any) -> str | None:
    if (kind := type(value)) not in _SORTS:
        _SORTS[kind] = _sort_of(value)
    return _SORTS[kind]


def children(branch: Tree) -> Iterable[tuple[Any, Any]]:
    """The key, index or field name of each child, with the child."""
    match _sort(branch):
        case "mapping":
            return branch.items()
        case "sequence":
            return enumerate(branch)
        case "pytree":
            keystr = functools.partial(sys.modules["jax"].tree_util.keystr, simple=True)
            return [(keystr(path), child) for path, child in _pytree_level(branch)[0]]
    return [(f.name, getattr(branch, f.name)) for f in dataclasses.fields(branch) if f.init]


def _with_children(like: Tree, new: dict[Any, Any]) -> Tree:
    if type(like) is dict:
        return new
    match _sort(like):
        case "sequence":
            return getattr(like, "_make", type(like))(new.values())
        case "dataclass":
            return dataclasses.replace(like, **new)
        case "pytree":
            return _pytree_level(like)[1].unflatten(new.values())
    # To JAX, an ordered or a frozen dict, such as Flax's, is another structure than a plain one.
    kind: Any = type(like) if isinstance(like, OrderedDict | Hashable) else dict
    return kind(new)


def map_named(function: Callable[[str, Any], Any], tree: Tree, prefix: str = "") -> Tree:
    """The tree with ``function(name, leaf)`` for each leaf. This is the one walk over trees."""
    if not _sort(tree):
        return function(_ROOT, tree)
    # A tuple or a dataclass in which nothing changes stays itself: not all can be built again.
    new, rebuilds = {}, isinstance(tree, dict | list)
    for key, old in children(tree):
        if type(old) is not np.ndarray and _sort(old):
            new[key] = map_named(function, old, f"{prefix}{key}.")
        else:
            new[key] = function(f"{prefix}{key}", old)
        rebuilds = rebuilds or new[key] is not old
    return _with_children(tree, new) if rebuilds else tree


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


@functools.lru_cache(maxsize=32)
def _indices(count: int) -> list[str]:
    return [*map(str, range(count))]


def _is_flat(tree: dict[Any, Any]) -> bool:
    """Whether it holds NumPy's arrays by name, as the usual tree does, and so needs no walk."""
    for name, x in tree.items():
        if type(x) is not np.ndarray or type(name) is not str:
            return False
    return bool(tree)


def _is_plain_list(tree: Tree) -> bool:
    return type(tree) is list and {*map(type, tree)} == {np.ndarray}


def named(argument: str, tree: Tree, keeps_none: bool = False) -> dict[str, Any]:
    """The leaves of a user's argument as they are, by name. As in JAX, None is an empty place."""
    if type(tree) is dict and _is_flat(tree):
        return tree.copy()
    if type(tree) is np.ndarray or foreign_library(tree):
        return {_ROOT: tree}
    if _is_plain_list(tree):
        return dict(zip(_indices(len(tree)), tree, strict=True))
    if hasattr(tree, "__next__") or hasattr(tree, "named_parameters"):
        raise TypeError(
            f"{argument} must be an array, or a dict, list or tuple of them, not a "
            f"{type(tree).__name__}; for a PyTorch module, use dict(module.named_parameters())"
        )
    pairs = [pair for pair in leaves_of(tree) if keeps_none or pair[1] is not None]
    leaves = dict(pairs)
    if not leaves:
        raise ValueError(f"{argument} holds no arrays")
    if len(leaves) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"{argument} has two entries named {max(names, key=names.count)!r}")
    return leaves


def as_floats(argument: str, leaves: dict[str, Any]) -> Leaves:
    """Named leaves as float arrays. If they all are, it is the same dict."""
    floats = leaves
    for name, leaf in leaves.items():
        if type(leaf) is not np.ndarray or leaf.dtype not in _FLOATS:
            floats = leaves.copy() if floats is leaves else floats
            floats[name] = _checks.floats(f"{argument}[{name!r}]", leaf)
    return floats


def flatten(argument: str, tree: Tree) -> Leaves:
    """The float arrays of a tree, by name."""
    return as_floats(argument, named(argument, tree))


def unflatten(like: Tree, leaves: Leaves) -> Tree:
    """Put named arrays back into the structure of ``like``."""
    if type(like) is np.ndarray:
        return leaves[_ROOT]
    if type(like) is dict and like.keys() == leaves.keys():
        return {name: leaves[name] for name in like}
    if _is_plain_list(like):
        return [leaves[name] for name in _indices(len(like))]
    return map_named(lambda name, old: leaves.get(name) if old is None else leaves[name], like)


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


def _with_none_spread(grads: dict[str, Any], like: Tree) -> dict[str, Any]:
    """A None in place of a branch stands for every parameter below it."""
    places = dict(leaves_of(like))
    spread: dict[str, Any] = {}
    for name, gradient in grads.items():
        below = [other for other in places if gradient is None and other.startswith(name + ".")]
        spread |= dict.fromkeys(below) if below and name not in places else {name: gradient}
    # The gradient of an empty place is None too.
    return {
        name: x for name, x in spread.items() if x is not None or places.get(name, 0) is not None
    }


def flatten_gradients(grads: Tree, params: Leaves, like: Tree = None) -> Leaves:
    """Gradients by name, checked against their parameters and in their dtypes.

    With the parameters' tree ``like``, a gradient may be None, and is then left out.
    """
    given, checked = named("grads", grads, keeps_none=True), {}
    if given.keys() != params.keys():
        given = given if like is None else _with_none_spread(given, like)
        require_names("grads", given, params)
    for name, param in params.items():
        x = given[name]
        is_alike = type(x) is type(param) and x.shape == param.shape and x.dtype == param.dtype
        if is_alike and (type(x) is np.ndarray or same_place(param, x)):
            checked[name] = x if type(x) is np.ndarray else detached(x)
        elif x is not None or like is None:
            x = _checks.floats(f"grads[{name!r}]", x)
            require_shapes("grads", {name: x}, {name: param.shape})
            require_same_place({f"params[{name!r}]": param, "its gradient": x})
            checked[name] = cast(x, param.dtype)
    return checked
