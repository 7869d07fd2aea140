"""Preconditioned spectral descent: training by steepest descent in the spectral norm."""

from . import datasets, linalg, models, optim
from .linalg import approx_sharp, flat, polar, sharp
from .training import DivergenceError, Run, fit

__version__ = "0.1.0"

__all__ = [
    "DivergenceError",
    "Run",
    "approx_sharp",
    "datasets",
    "fit",
    "flat",
    "linalg",
    "models",
    "optim",
    "polar",
    "sharp",
]
