"""The usual image data sets, alignments of sequences, and ways to prepare them."""

from ._alignments import Alignment, load_fasta, sequence_weights
from ._augmentation import FlipAndShift
from ._dataset import Dataset, binarize
from ._loaders import load_cifar10, load_digits, load_fashion_mnist, load_mnist, load_silhouettes
from ._whitening import ZCA, fit_zca

__all__ = [
    "ZCA",
    "Alignment",
    "Dataset",
    "FlipAndShift",
    "binarize",
    "fit_zca",
    "load_cifar10",
    "load_digits",
    "load_fashion_mnist",
    "load_fasta",
    "load_mnist",
    "load_silhouettes",
    "sequence_weights",
]
