"""Moving arrays between the host and a GPU."""

from typing import Any

from . import _checks, _cupy
from ._backend import Array, on_host, to_numpy
from ._tree import map_arrays

DEVICES = ("cpu", "cuda")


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
