"""CUDA kernels for CuPy arrays, under the names and signatures of the CPU's.

They check no shapes: the entry points one level up do. Matrix products are cuBLAS's.
"""

from cupy import empty

from .spectrum import drop_noise, levelling_factor
from .steps import descend, diagonal_step, inverse_length, largest_magnitude, precondition
from .thin import cholesky_qr, gram_svd, residual_norm, square_svd
from .units import activate, add_noise, gate, softplus_sums
from .windows import col2im, im2col, pool, unpool
