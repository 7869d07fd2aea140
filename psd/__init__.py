"""Preconditioned spectral descent: training by steepest descent in the spectral norm."""

import importlib
from types import ModuleType

from . import datasets, linalg, models, optim, presets, theory
from ._device import to_device
from .linalg import approx_sharp, flat, newton_schulz, polar, sharp
from .training import (
    CheckpointError,
    ConvergenceWarning,
    DivergenceError,
    Run,
    check_grad,
    fit,
    load,
    save,
    sweep,
)

__version__ = "0.3.0"

__all__ = [
    "CheckpointError",
    "ConvergenceWarning",
    "DivergenceError",
    "Run",
    "approx_sharp",
    "check_grad",
    "datasets",
    "fit",
    "flat",
    "linalg",
    "load",
    "models",
    "newton_schulz",
    "optim",
    "polar",
    "presets",
    "save",
    "sharp",
    "sweep",
    "theory",
    "to_device",
]


def __getattr__(name: str) -> ModuleType:
    # These need extras, and take longer to import than all the rest.
    if name in ("estimators", "optax", "plotting", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
