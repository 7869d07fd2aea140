"""Pictures of training. Each function takes a matplotlib Axes, or makes one, and returns it."""

from ._graphs import learning_curves, spectrum
from ._grids import filters, samples

__all__ = ["filters", "learning_curves", "samples", "spectrum"]
