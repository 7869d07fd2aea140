"""Models as frozen descriptions, with hand-written gradients."""

from ._model import Model
from ._partition import Estimate
from ._rbm import RBM

__all__ = ["RBM", "Estimate", "Model"]
