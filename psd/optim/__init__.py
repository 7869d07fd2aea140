"""Optimizers as pure functions: ``opt.init(params)``, ``opt.step(params, grads, state)``."""

from ._automatic import Automatic
from ._geometries import Euclidean, Geometry, MaxNorm, NewtonSchulz, Spectral
from ._history import Momentum, Preconditioner
from ._kronecker import Kronecker
from ._named import (
    adagrad,
    adam,
    adamspectral,
    adaspectral,
    kronspectral,
    muon,
    rmsprop,
    rmsspectral,
    sgd,
    ssd,
)
from ._newton import newton, preconditioned
from ._optimizer import Optimizer
from ._partition import partition
from ._schedules import CosineDecay, ExponentialDecay, InverseTimeDecay, LinearDecay
from ._standardized import Scaling, Standardized
from ._state import State
from ._steepest import steepest

__all__ = [
    "Automatic",
    "CosineDecay",
    "Euclidean",
    "ExponentialDecay",
    "Geometry",
    "InverseTimeDecay",
    "Kronecker",
    "LinearDecay",
    "MaxNorm",
    "Momentum",
    "NewtonSchulz",
    "Optimizer",
    "Preconditioner",
    "Scaling",
    "Spectral",
    "Standardized",
    "State",
    "adagrad",
    "adam",
    "adamspectral",
    "adaspectral",
    "kronspectral",
    "muon",
    "newton",
    "partition",
    "preconditioned",
    "rmsprop",
    "rmsspectral",
    "sgd",
    "ssd",
    "steepest",
]
