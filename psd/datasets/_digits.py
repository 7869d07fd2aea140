"""The small digits that come with scikit-learn."""

import numpy as np

from ._dataset import Dataset, as_images
from .._extras import import_extra


def load_digits() -> Dataset:
    """Read scikit-learn's digits (Alpaydin and Kaynak): 1,442 and 355 images of 8 x 8 x 1.

    Every fifth image of each class is held out. The split uses no random numbers, so it is the
    same with every version of NumPy.

    Returns
    -------
    Dataset

    Raises
    ------
    ModuleNotFoundError
        Without scikit-learn, which the ``demo`` extra installs.

    Examples
    --------
    >>> x_train, y_train, x_test, y_test = psd.datasets.load_digits()
    >>> x_train.shape, y_test.shape
    ((1442, 8, 8, 1), (355,))
    """
    digits = import_extra("sklearn.datasets", "loading the digits").load_digits()
    x, y = as_images(digits.images[..., None], 16), digits.target.astype(np.int64)
    held_out = np.zeros(len(y), bool)
    for digit in range(10):
        held_out[np.flatnonzero(y == digit)[4::5]] = True
    return Dataset(x[~held_out], y[~held_out], x[held_out], y[held_out])
