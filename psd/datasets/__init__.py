"""Readers of the usual image data sets. Nothing is downloaded."""

from ._cifar import load_cifar10
from ._dataset import Dataset, binarize
from ._digits import load_digits
from ._mnist import load_fashion_mnist, load_mnist
from ._silhouettes import load_silhouettes

__all__ = [
    "Dataset",
    "binarize",
    "load_cifar10",
    "load_digits",
    "load_fashion_mnist",
    "load_mnist",
    "load_silhouettes",
]
