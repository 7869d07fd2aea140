"""Preconditioned spectral descent: training by steepest descent in the spectral norm."""

from . import linalg, models, optim
from .linalg import approx_sharp, flat, polar, sharp
from .training import DivergenceError, Run, fit

__version__ = "0.1.0"

__all__ = [
    "DivergenceError",
    "Run",
    "approx_sharp",
    "fit",
    "flat",
    "linalg",
    "models",
    "optim",
    "polar",
    "sharp",
]
