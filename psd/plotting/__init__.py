"""Pictures of training. Each function takes a matplotlib Axes, or makes one, and returns it."""

from ._curves import learning_curves
from ._grids import filters, samples
from ._spectrum import spectrum

__all__ = ["filters", "learning_curves", "samples", "spectrum"]
