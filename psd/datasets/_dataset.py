"""The form that every loader returns, and how it is split and binarized."""

from typing import Any, NamedTuple

import numpy as np

from .. import _checks, _keys
from .._backend import Array, asarray_like, cast, namespace
from .._keys import Rng


class Dataset(NamedTuple):
    """Labelled images, in a training part and a held-out part.

    Attributes
    ----------
    x_train, x_test : array of shape (N, H, W, C)
        Upright images in [0, 1], float32 and C-contiguous.
    y_train, y_test : array of shape (N,)
        Class numbers from 0, int64.
    """

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


def hold_out_fifth(x: np.ndarray, y: np.ndarray) -> Dataset:
    """Hold out every fifth row of each class, or every fifth in the order of a float ``y``.

    The split needs no random numbers, so it never changes.
    """
    order, places = np.argsort(y, kind="stable"), np.arange(len(y))
    # The held-out value is the middle one of five, so that both parts have the same mean.
    starts = 3 if y.dtype.kind == "f" else np.searchsorted(y[order], y[order])
    is_held = np.zeros(len(y), bool)
    is_held[order[(places - starts) % 5 == 4]] = True
    return Dataset(x[~is_held], y[~is_held], x[is_held], y[is_held])


def binarize(x: Any, rng: Rng = 0) -> Array:
    """Draw each pixel once: 1 with the probability of its grey value, and otherwise 0.

    Parameters
    ----------
    x : array of any shape
        Grey values in [0, 1].
    rng : int, numpy.random.Generator or None
        The default gives the same draw at every call.

    Returns
    -------
    array
        Of the shape of ``x``; float64 if ``x`` is, and otherwise float32.

    Examples
    --------
    >>> psd.datasets.binarize(np.tile([0, 0.25, 1], (100_000, 1))).mean(axis=0).round(2)
    array([0.  , 0.25, 1.  ])
    """
    x, generator = _checks.numeric("x", x), np.random.default_rng(_keys.key_of(rng))
    xp = namespace(x)
    x = cast(x, xp.float64 if x.dtype == xp.float64 else xp.float32)
    if not (xp.all(x >= 0) and xp.all(x <= 1)):
        low, high = float(xp.min(x)), float(xp.max(x))
        raise ValueError(f"x must lie in [0, 1], not [{low:g}, {high:g}]")
    return cast(asarray_like(generator.random(x.shape, np.float32), x) < x, x.dtype)
