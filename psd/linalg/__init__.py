"""Operators on matrices: exact, randomized and iterative."""

from ._exact import flat, polar, sharp
from ._lanczos import spectral_norm
from ._randomized import approx_sharp, randomized_svd

__all__ = ["approx_sharp", "flat", "polar", "randomized_svd", "sharp", "spectral_norm"]
