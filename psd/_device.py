"""Moving arrays between the host and a GPU."""

import dataclasses
from collections.abc import Callable
from typing import Any

import array_api_compat

from . import _checks, _cupy
from ._backend import Array, map_leaves, on_host, to_numpy

DEVICES = ("cpu", "cuda")


def map_arrays(move: Callable[[Array], Array], tree: Any) -> Any:
    """`map_leaves` for the arrays alone, and also for those in records such as a `Run`."""

    def visit(leaf: Any) -> Any:
        if array_api_compat.is_array_api_obj(leaf):
            return move(leaf)
        if not dataclasses.is_dataclass(leaf) or callable(leaf):
            return leaf
        fields = {f.name: getattr(leaf, f.name) for f in dataclasses.fields(leaf) if f.init}
        moved = map_leaves(visit, fields)
        return leaf if moved is fields else dataclasses.replace(leaf, **moved)

    return map_leaves(visit, tree)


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
