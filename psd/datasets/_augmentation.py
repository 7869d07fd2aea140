"""Random changes to a batch of images, for ``psd.fit(augment=)``."""

from dataclasses import dataclass

import numpy as np

from .. import _checks
from .._backend import Array, asarray_like, namespace
from .._kinds import storable


@storable("flip_and_shift")
@dataclass(frozen=True)
class FlipAndShift:
    """Mirror each image left to right with probability 1/2, and shift it along both axes.

    Pixels that come in at an edge are the image's own, reflected. The images are a batch's first
    array, of shape (rows, height, width) or (rows, height, width, channels).

    Parameters
    ----------
    shift : int
        The largest shift, in pixels.
    flip : bool
        Give False where a mirror image means something else, as with digits.

    Examples
    --------
    >>> images = np.arange(4).reshape(1, 1, 4)
    >>> psd.datasets.FlipAndShift(1, flip=False)((images,), np.random.default_rng(2))
    (array([[[1, 0, 1, 2]]]),)
    """

    shift: int = 2
    flip: bool = True

    def __post_init__(self) -> None:
        shift = _checks.count("shift", self.shift, minimum=0)
        _checks.store(self, shift=shift, flip=_checks.flag("flip", self.flip))

    def __call__(self, batch: tuple[Array, ...], rng: np.random.Generator) -> tuple[Array, ...]:
        """A new batch.

        Parameters
        ----------
        batch : tuple of arrays of shape (rows, ...)
            All but the first pass unchanged.
        rng : numpy.random.Generator
        """
        if not isinstance(batch, tuple):
            raise TypeError(f"batch must be a tuple of arrays, not {type(batch).__name__}")
        if (images := batch[0]).ndim not in (3, 4):
            raise ValueError(
                "FlipAndShift takes images of shape (rows, height, width) or (rows, height, width, "
                f"channels), not {images.shape}"
            )
        xp, (rows, height, width) = namespace(images), images.shape[:3]
        ys, xs = self._shifted(height, rows, rng), self._shifted(width, rows, rng)
        if self.flip:
            xs = np.where(rng.random((rows, 1)) < 0.5, width - 1 - xs, xs)
        starts = (np.arange(rows)[:, None] * height + ys) * width
        sources = asarray_like(starts, images)[:, :, None] + asarray_like(xs, images)[:, None, :]
        pixels = xp.reshape(images, (rows * height * width, -1))
        moved = xp.take(pixels, xp.reshape(sources, (-1,)), axis=0)
        return xp.reshape(moved, images.shape), *batch[1:]

    def _shifted(self, size: int, rows: int, rng: np.random.Generator) -> np.ndarray:
        """For each image, the positions along one axis from which its new pixels come."""
        positions = np.pad(np.arange(size), self.shift, "reflect")
        return positions[rng.integers(2 * self.shift + 1, size=(rows, 1)) + np.arange(size)]
