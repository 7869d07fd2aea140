"""A run in a file: the format, `save` and `load`, and going on from it."""

from ._checkpoint import Checkpoint, opened
from ._files import CheckpointError
from ._resuming import resumed
from ._storage import load, save

__all__ = ["Checkpoint", "CheckpointError", "load", "opened", "resumed", "save"]
