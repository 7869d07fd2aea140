"""Numba kernels for NumPy arrays. They check nothing: the entry points one level up do."""

import numpy as np

from .binary import binary_cost, binary_product
from .checks import are_finite, extremes
from .classes import draw_classes, gather_sums, log_softmax_sums, one_hot, softmax
from .convolution import convolve
from .convolution_backward import dense_backward, sparse_backward
from .descent import descend
from .factorizations import cholesky_qr, gram_range, gram_svd
from .gibbs import small_layer, sweep
from .inverse_root import inverse_root_times, tridiagonal_form
from .kronecker import whiten
from .layers import (
    activation,
    argmax,
    channel_pass,
    cross_entropy,
    dense_for,
    standardize,
    standardize_backward,
)
from .lists import are_plain
from .matvec import residual_norm, ritz_values, row_products
from .neighbours import count_neighbours
from .products import contiguous, dense_product, pack
from .sparse import sparse_cost, sparse_product
from .stacks import (
    newton_schulz,
    plan_stack,
    spectral_norm,
    svd,
    truncated_sharp,
    weighted_signs,
)
from .steps import diagonal_step, largest_magnitude, largest_magnitudes, precondition
from .team import team_for
from .units import activate, add_noise, add_normal, softplus_sums
from .windows import im2col, pool, unpool
from .winograd import winograd, winograd_backward

# glibc returns freed blocks to the system, and a step then spends a third of its time on page
# faults, until it has seen a block this large freed. The block's pages are never touched.
np.empty(31 << 20, np.uint8)


def _try_a_kernel() -> None:
    """Raise now, while the portable definitions can still take over, if Numba works differently."""
    values = np.array([1, -3, 2], np.float32)
    values.flags.writeable = False
    if (found := largest_magnitudes([values, values[:1]]).tolist()) != [3, 1]:
        raise RuntimeError(f"the largest magnitudes in {values} and its first entry gave {found}")


_try_a_kernel()
