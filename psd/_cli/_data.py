"""The data of a comparison: a known data set, or the user's file."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .. import datasets
from ..datasets._dataset import every_fifth, hold_out
from . import own_data


def _bars() -> datasets.Dataset:
    """8 x 8 images of random rows (class 0) or columns (class 1), with 3% of the pixels flipped."""
    generator, y = np.random.default_rng(0), np.arange(2000) % 2
    rows = np.broadcast_to(generator.random((len(y), 8, 1)) < 0.3, (len(y), 8, 8))
    x = np.where(y[:, None, None], rows.mT, rows) ^ (generator.random(rows.shape) < 0.03)
    return hold_out(x[..., None].astype(np.float32), y, every_fifth(y))


# The name in titles, and the loader.
DATA_SETS: dict[str, tuple[str, Callable[..., datasets.Dataset]]] = {
    "digits": ("the 8x8 digits", lambda folder: datasets.load_digits()),
    "bars": ("generated 8x8 bars", lambda folder: _bars()),
    "mnist": ("MNIST", datasets.load_mnist),
    "fashion-mnist": ("Fashion-MNIST", datasets.load_fashion_mnist),
    "cifar10": ("CIFAR-10", datasets.load_cifar10),
    "silhouettes": ("Caltech-101 Silhouettes", datasets.load_silhouettes),
}
WITHOUT_FILES = ("digits", "bars")


class Data(NamedTuple):
    """Rows to train on and to score."""

    name: str
    rows: datasets.Dataset
    classes: int  # 1 if there are no labels
    model: str  # unless the user names one
    note: str = ""


def packages_for(arguments: argparse.Namespace) -> list[str]:
    """The optional packages without which the data cannot be had."""
    if arguments.data not in DATA_SETS:
        return ["pandas"] if own_data.suffix_of(arguments.data) in own_data.TABLES else []
    if arguments.data in WITHOUT_FILES:
        return ["sklearn"] if arguments.data == "digits" else []
    # A cache that the user has filled is read without pooch.
    return [] if arguments.folder is not None or os.environ.get("PSD_CACHE") else ["pooch"]


def load_data(arguments: argparse.Namespace) -> Data:
    """With ``--validation``, training rows take the place of the test rows."""
    if arguments.data not in DATA_SETS:
        rows, note = own_data.load(arguments)
        # A file's name need not be valid Unicode.
        name = Path(arguments.data).name.encode(errors="backslashreplace").decode()
        return Data(name, rows, _classes(rows), "mlp" if _classes(rows) > 1 else "rbm", note)
    name, load = DATA_SETS[arguments.data]
    whole = load(arguments.folder)
    rows = validation_split(whole) if arguments.validation else whole
    return Data(name, rows, _classes(whole), usual_model(arguments.data))


def usual_model(name: str) -> str:
    """For one of the known data sets."""
    return "cnn" if name == "cifar10" else "rbm"


def _classes(rows: datasets.Dataset) -> int:
    return int(max(rows.y_train.max(), rows.y_test.max())) + 1


def validation_split(dataset: datasets.Dataset) -> datasets.Dataset:
    """Every fifth training row, in place of the test set: a file may be sorted by class."""
    return hold_out(dataset.x_train, dataset.y_train, np.arange(len(dataset.x_train)) % 5 == 4)
