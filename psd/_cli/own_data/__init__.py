"""A user's own ``.npy``, ``.npz`` or ``.csv`` file, as a data set."""

from ._loading import SUFFIXES, TABLES, load, suffix_of

__all__ = ["SUFFIXES", "TABLES", "load", "suffix_of"]
