"""The form that every loader returns, and conversions to it."""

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


def as_images(pixels: np.ndarray, white: int, out: np.ndarray | None = None) -> np.ndarray:
    """Pixels from 0 to ``white``, with any strides, scaled in one pass and one allocation."""
    return np.divide(pixels, white, out=out, dtype=np.float32, order="C")


def as_labels(source: object, labels: np.ndarray, classes: range) -> np.ndarray:
    """Class numbers from 0. ``source`` is named if a label is not among ``classes``."""
    if (strays := labels[~np.isin(labels, classes)]).size:
        raise ValueError(
            f"{source} holds the label {strays[0]}, "
            f"but this data set's run from {classes[0]} to {classes[-1]}"
        )
    return labels.astype(np.int64) - classes[0]


def every_fifth(labels: np.ndarray) -> np.ndarray:
    """A mask of every fifth row of each class. It needs no random numbers, so it never changes."""
    order = np.argsort(labels, kind="stable")
    places = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    mask = np.zeros(len(labels), bool)
    mask[order[places % 5 == 4]] = True
    return mask


def hold_out(x: np.ndarray, y: np.ndarray, mask: np.ndarray) -> Dataset:
    """The rows of ``mask`` as the held-out part, and the others for training."""
    return Dataset(x[~mask], y[~mask], x[mask], y[mask])


def binarize(x: Any, rng: Rng = 0) -> Array:
    """Draw each pixel once: 1 with the probability of its grey value, and otherwise 0.

    Parameters
    ----------
    x : array of values in [0, 1]
    rng : int, numpy.random.Generator or None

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
