"""Pictures of runs and weights. Each function draws on a matplotlib Axes, and returns it."""

from ._graphs import learning_curves, spectrum
from ._grids import filters, samples
from ._units import logo, profile

__all__ = ["filters", "learning_curves", "logo", "profile", "samples", "spectrum"]
