"""Moving arrays between the host and a GPU."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import array_api_compat

from . import _checks, _cupy
from ._backend import Array, on_host, to_numpy

DEVICES = ("cpu", "cuda")


def map_arrays(move: Callable[[Array], Array], tree: Any) -> Any:
    """A part in which nothing moves is returned itself, so settings are never rebuilt."""
    if array_api_compat.is_array_api_obj(tree):
        return move(tree)
    if isinstance(tree, Mapping):
        children = dict(tree)
    elif isinstance(tree, list | tuple):
        children = dict(enumerate(tree))
    elif dataclasses.is_dataclass(tree) and not callable(tree):
        children = {f.name: getattr(tree, f.name) for f in dataclasses.fields(tree) if f.init}
    else:
        return tree
    moved = {key: map_arrays(move, child) for key, child in children.items()}
    if all(moved[key] is child for key, child in children.items()):
        return tree
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))(moved.values())
    return moved if isinstance(tree, Mapping) else dataclasses.replace(tree, **moved)


def to_device(arrays: Any, device: str) -> Any:
    """Put arrays on the current GPU, as CuPy's, or in host memory, as NumPy's.

    Parameters
    ----------
    arrays : array, or nested dicts, lists and tuples of arrays
        Also an optimizer's state, a run's state or a whole `Run`. Other values pass unchanged,
        and an array that is in place already is not copied.
    device : {"cpu", "cuda"}

    Raises
    ------
    ImportError, RuntimeError
        For "cuda" without CuPy, or without a GPU.

    Examples
    --------
    >>> psd.to_device({"weight": np.ones(2)}, "cpu")
    {'weight': array([1., 1.])}
    """
    if _checks.choice("device", device, DEVICES) == "cpu":
        return map_arrays(to_numpy, arrays)
    cupy = _cupy.require_gpu()

    def upload(array: Array) -> Array:
        array = _checks.numeric("an array for the GPU", array, allow_complex=True)
        return cupy.asarray(to_numpy(array) if on_host(array) else array)

    return map_arrays(upload, arrays)
