"""The passes that exist once per back end.

Each entry point owns its checks, shapes and allocation. It calls a compiled kernel where there is
one, and otherwise runs its portable definition, which is also the tests' oracle.
"""

from .allocation import aligned_empty
from .cholesky import has_quick_cholesky, inverse_cholesky
from .compiling import at_first_miss, compile_seconds
from .convolution import convolve, convolve_backward
from .formulas import History, reciprocal, tainted
from .layers import cross_entropy, gate, through_sigmoid
from .products import Factor, column_sums, combine, contiguous, factor, gram, matmul, there_and_back
from .spectrum import above_noise, drop_noise, levelling_factor
from .stacks import iterated, largest_singular_values, levelled, runs_whole
from .steps import Direction, Moments, descend, diagonal_step, form, largest_magnitude, precondition
from .thin import orthonormalize, residual_norm, thin_svd
from .units import activate, add_noise, softplus_sums, weighted_signs
from .windows import Axis, Window, col2im, im2col, pool, unpool
