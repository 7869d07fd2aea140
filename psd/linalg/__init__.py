"""Operators on matrices: exact, randomized and iterative."""

from ._exact import flat, polar, sharp
from ._lanczos import spectral_norm
from ._newton_schulz import newton_schulz
from ._randomized import approx_sharp, randomized_svd

__all__ = [
    "approx_sharp",
    "flat",
    "newton_schulz",
    "polar",
    "randomized_svd",
    "sharp",
    "spectral_norm",
]
