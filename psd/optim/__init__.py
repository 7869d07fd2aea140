"""Optimizers as pure functions: ``opt.init(params)``, ``opt.step(params, grads, state)``."""

from ._geometries import Euclidean, Geometry, MaxNorm, Spectral
from ._history import Momentum, Preconditioner
from ._named import adagrad, adaspectral, rmsprop, rmsspectral, sgd, ssd
from ._optimizer import Optimizer, State
from ._partition import partition
from ._schedules import CosineDecay, ExponentialDecay, InverseTimeDecay, LinearDecay
from ._steepest import steepest

__all__ = [
    "CosineDecay",
    "Euclidean",
    "ExponentialDecay",
    "Geometry",
    "InverseTimeDecay",
    "LinearDecay",
    "MaxNorm",
    "Momentum",
    "Optimizer",
    "Preconditioner",
    "Spectral",
    "State",
    "adagrad",
    "adaspectral",
    "partition",
    "rmsprop",
    "rmsspectral",
    "sgd",
    "ssd",
    "steepest",
]
