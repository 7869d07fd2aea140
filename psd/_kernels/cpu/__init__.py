"""Numba kernels for NumPy arrays. They check nothing: the entry points one level up do."""

from .matvec import residual_norm, there_and_back
from .products import contiguous, multiply, pack
from .steps import descend, diagonal_step, largest_magnitude, precondition
from .thin import cholesky_qr, gram_svd
from .units import activate, add_noise, softplus_sums
