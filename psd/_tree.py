"""Parameters as nested dicts, lists and tuples, and as one flat dict by dotted name."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from . import _checks
from ._backend import Array, cast, require_same_place

Tree: TypeAlias = Any
Leaves: TypeAlias = dict[str, Array]

# The name of a parameter that is the whole tree.
_ROOT = "params"


def _walk(tree: Tree, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    if not isinstance(tree, Mapping | list | tuple):
        yield ".".join(path) if path else _ROOT, tree
        return
    for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        yield from _walk(child, (*path, str(key)))


def flatten(argument: str, tree: Tree) -> Leaves:
    """The float arrays of a tree, by name."""
    leaves = {}
    for name, leaf in _walk(tree):
        if name in leaves:
            raise ValueError(f"{argument} has two entries named {name!r}")
        leaves[name] = _checks.floats(f"{argument}[{name!r}]", leaf)
    if not leaves:
        raise ValueError(f"{argument} holds no arrays")
    return leaves


def unflatten(like: Tree, leaves: Leaves, path: tuple[str, ...] = ()) -> Tree:
    """Put named arrays back into the structure of ``like``."""
    if isinstance(like, Mapping):
        return {key: unflatten(child, leaves, (*path, str(key))) for key, child in like.items()}
    if not isinstance(like, list | tuple):
        return leaves[".".join(path) if path else _ROOT]
    children = [unflatten(child, leaves, (*path, str(i))) for i, child in enumerate(like)]
    return getattr(like, "_make", type(like))(children)


def require_names(argument: str, given: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuse missing and unknown parameter names."""
    if given.keys() != wanted.keys():
        missing = [f"lacks {name!r}" for name in wanted if name not in given]
        unknown = [f"has an unknown entry {name!r}" for name in given if name not in wanted]
        raise ValueError(f"{argument} {' and '.join(missing + unknown)}")


def require_shapes(argument: str, leaves: Leaves, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Refuse other names or shapes than the given ones; nothing broadcasts."""
    require_names(argument, leaves, shapes)
    for name, shape in shapes.items():
        if leaves[name].shape != shape:
            raise ValueError(f"{argument}[{name!r}] has shape {leaves[name].shape}, not {shape}")


def flatten_gradients(grads: Tree, params: Leaves) -> Leaves:
    """Gradients by name, checked against their parameters and in their dtypes."""
    leaves = flatten("grads", grads)
    require_shapes("grads", leaves, {name: param.shape for name, param in params.items()})
    for name, param in params.items():
        require_same_place({f"params[{name!r}]": param, "its gradient": leaves[name]})
    return {name: cast(leaves[name], param.dtype) for name, param in params.items()}
