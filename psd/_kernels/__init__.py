"""The passes that exist once per back end.

Each entry point owns its checks, shapes and allocation. It calls a compiled kernel where there is
one, and otherwise runs its portable definition, which is also the tests' oracle.
"""

from .allocation import aligned_empty
from .chains import Guides, accepted, neighbour_weights, proposal_inputs, shortenings
from .checks import are_finite_floats, extremes
from .classes import draw_classes, gather_sums, log_softmax_sums, one_hot, softmax
from .convolution import convolve, convolve_backward
from .dispatch import called_afresh, compile_seconds, cpu_kernels, cuda_kernels, replayed
from .factorizations import (
    eigh,
    gram_eigh,
    inverse_root_times,
    orthonormalize,
    qr,
    residual_norm,
    svd,
    thin_svd,
    tridiagonal_form,
)
from .formulas import History, propagate_nan, reciprocal
from .gibbs import DRAWS, FIELD, MEANS, NORMAL, small_layer, small_sweeps
from .lanczos import ritz_values
from .layers import (
    activation,
    activation_backward,
    add_affine,
    argmax,
    cross_entropy,
    dense,
    moments,
    standardize,
    standardize_backward,
)
from .neighbours import count_neighbours
from .products import (
    Factor,
    column_sums,
    combine,
    contiguous,
    factor,
    gram,
    matmul,
    mix,
)
from .spectrum import above_noise, drop_noise, low_rank_term
from .stacks import (
    has_small_kernel,
    small_newton_schulz,
    small_spectral_norm,
    small_svd,
    small_truncated_sharp,
    weighted_signs,
)
from .steps import (
    MAX_STACK,
    Direction,
    concatenate,
    descend,
    diagonal_step,
    fading,
    form,
    largest_magnitude,
    largest_magnitudes,
    precondition,
    smallest_normal,
    zero_if_negligible,
)
from .threads import borrowed, openmp_of
from .units import activate, add_noise, add_normal, softplus_sums
from .windows import Axis, Window, col2im, im2col, pool, unpool
