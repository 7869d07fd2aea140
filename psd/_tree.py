"""Parameters as nested dicts, lists and tuples, and as one flat dict by dotted name."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from . import _checks
from ._backend import Array, branch_like, cast, detached, is_branch, require_same_place, same_place

Tree: TypeAlias = Any
Leaves: TypeAlias = dict[str, Array]

# The name of a parameter that is the whole tree.
_ROOT = "params"
_FLOATS = np.dtype(np.float32), np.dtype(np.float64)


def _collect(argument: str, branch: Tree, prefix: str, leaves: dict[str, Any]) -> None:
    for key, child in enumerate(branch) if isinstance(branch, (list, tuple)) else branch.items():
        name = prefix + str(key)
        if is_branch(type(child)):
            _collect(argument, child, name + ".", leaves)
        elif name in leaves:
            raise ValueError(f"{argument} has two entries named {name!r}")
        else:
            leaves[name] = child


def _refuse_module(argument: str, value: Any) -> None:
    if hasattr(value, "__next__") or hasattr(value, "named_parameters"):
        raise TypeError(
            f"{argument} must be an array, or a dict, list or tuple of them, not a "
            f"{type(value).__name__}; for a PyTorch module, use dict(module.named_parameters())"
        )


def named(argument: str, tree: Tree) -> dict[str, Any]:
    """The leaves of a tree as they are, by name."""
    if not is_branch(type(tree)):
        if not hasattr(tree, "shape"):
            _refuse_module(argument, tree)
        return {_ROOT: tree}
    leaves: dict[str, Any] = {}
    _collect(argument, tree, "", leaves)
    if not leaves:
        raise ValueError(f"{argument} holds no arrays")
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


def _rebuilt(like: Tree, leaves: Leaves, prefix: str) -> Tree:
    children = {}
    for key, child in enumerate(like) if isinstance(like, (list, tuple)) else like.items():
        name = prefix + str(key)
        is_leaf = not is_branch(type(child))
        children[key] = leaves[name] if is_leaf else _rebuilt(child, leaves, name + ".")
    return branch_like(like, children)


def unflatten(like: Tree, leaves: Leaves) -> Tree:
    """Put named arrays back into the structure of ``like``."""
    return _rebuilt(like, leaves, "") if is_branch(type(like)) else leaves[_ROOT]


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
