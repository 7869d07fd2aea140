"""Preconditioned spectral descent: training by steepest descent in the spectral norm."""

from . import datasets, linalg, models, optim
from ._device import to_device
from .linalg import approx_sharp, flat, newton_schulz, polar, sharp
from .training import DivergenceError, Run, check_grad, fit, sweep

__version__ = "0.1.0"

__all__ = [
    "DivergenceError",
    "Run",
    "approx_sharp",
    "check_grad",
    "datasets",
    "fit",
    "flat",
    "linalg",
    "models",
    "newton_schulz",
    "optim",
    "polar",
    "sharp",
    "sweep",
    "to_device",
]
