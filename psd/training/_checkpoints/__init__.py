"""A run in a file: the format, `save` and `load`, and going on from it."""

from ._archive import CheckpointError
from ._checkpoint import Checkpoint
from ._storage import load, save

__all__ = ["Checkpoint", "CheckpointError", "load", "save"]
