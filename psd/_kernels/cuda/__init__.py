"""CUDA kernels for CuPy arrays, under the names and signatures of the CPU's.

They check no shapes: the entry points one level up do.
"""

from .launch import by_rows, column_sums, empty, matmul
from .passes import (
    activate,
    activation,
    add_noise,
    add_normal,
    col2im,
    cross_entropy,
    draw_classes,
    drop_noise,
    im2col,
    low_rank_term,
    pool,
    softplus_sums,
    unpool,
)
from .queues import replay
from .steps import concatenate, descend, diagonal_step, fading, largest_magnitude, precondition
from .thin import cholesky_qr, gram_svd, residual_norm, square_svd
