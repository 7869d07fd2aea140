"""The usual image data sets: read from your copy, or downloaded, verified and cached."""

from ._augmentation import FlipAndShift
from ._dataset import Dataset, binarize
from ._loaders import load_cifar10, load_digits, load_fashion_mnist, load_mnist, load_silhouettes
from ._whitening import ZCA, fit_zca

__all__ = [
    "ZCA",
    "Dataset",
    "FlipAndShift",
    "binarize",
    "fit_zca",
    "load_cifar10",
    "load_digits",
    "load_fashion_mnist",
    "load_mnist",
    "load_silhouettes",
]
