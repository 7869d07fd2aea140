"""Numba kernels for NumPy arrays. They check nothing: the entry points one level up do."""

import numpy as np

from .cholesky import invert_cholesky
from .convolution import convolve
from .dense_backward import dense_backward
from .descent import descend
from .layers import cross_entropy, gate, through_sigmoid
from .matvec import residual_norm, there_and_back
from .products import contiguous, multiply, pack
from .simd import VECTOR_BYTES
from .sketching import is_thin, thin_product
from .sparse import is_sparse, sparse_product
from .sparse_backward import sparse_backward
from .stacks import iterate, level, norms
from .steps import diagonal_step, largest_magnitude, precondition
from .thin import cholesky_qr, gram_svd
from .units import activate, add_noise, softplus_sums, weighted_signs
from .windows import col2im, im2col, pool, unpool

# glibc returns freed blocks to the system, and a step then spends a third of its time on page
# faults, until it has seen a block this large freed. The block's pages are never touched.
np.empty(31 << 20, np.uint8)
