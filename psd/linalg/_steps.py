"""The operators as optimizers use them: unchecked, and as directions that are not yet formed."""

import math

from .. import _kernels
from .._backend import Array, namespace, on_host, zeros_like
from .._kernels import Direction
from ._common import normalized, tall
from ._exact import small_truncated_sharp
from ._polar import polar_and_nuclear_norm
from ._randomized import algorithm_5, power_step

# Up to this side, one thin SVD is the fastest exact method, and it never waits for a device.
_THIN_SIDE = 48
# Up to this size, or in float64, the CPU's one kernel for the whole operator is faster still.
_SMALL_ENTRIES = 2**13
# How much noise joins a warm sketch, relative to its columns.
_REFRESH = 0.01


def _takes_thin_svd(matrix: Array, cutoff: float) -> bool:
    shape = matrix.shape[-2:]
    is_tiny = math.prod(shape) <= _SMALL_ENTRIES or matrix.dtype == namespace(matrix).float64
    prefers_small = is_tiny and _kernels.has_small_kernel(matrix)
    return bool(cutoff) or (min(shape) <= _THIN_SIDE and not prefers_small)


def takes_stacks(matrix: Array, is_sketched: bool, cutoff: float) -> bool:
    """Whether the functions below also take a stack of matrices like this one."""
    if is_sketched or _takes_thin_svd(matrix, cutoff):
        # A CPU's threads share the rows of a thin factorisation, and a GPU's blocks share a stack.
        return bool(_kernels.cuda_kernels(matrix))
    return _kernels.has_small_kernel(matrix)


def exact_direction(matrix: Array, cutoff: float = 0.0) -> Direction:
    """`psd.sharp`. A matrix that is not finite gives a direction that is not."""
    (rows, columns), side = matrix.shape[-2:], min(matrix.shape[-2:])
    if _takes_thin_svd(matrix, cutoff):
        left, values, right = _kernels.thin_svd(tall(matrix))
        values, right = _kernels.drop_noise(values, right, matrix, cutoff)
        right = right * namespace(matrix).sum(values, axis=-1, keepdims=True)[..., None]
        factors = (left, right) if rows >= columns else (right, left)
        return Direction(matrix, 0.0, *factors, side)
    if not math.isfinite(_kernels.largest_magnitude(matrix)):
        return Direction(matrix)
    if _kernels.has_small_kernel(matrix):
        return Direction(small_truncated_sharp(matrix, side))
    matrix, unit = normalized(matrix)
    factor, norm = polar_and_nuclear_norm(matrix)
    return Direction(factor, float(norm) * unit)


def sketched_direction(
    matrix: Array, sketch: Array, rank: int, key: int, is_warm: bool, cutoff: float = 0.0
) -> tuple[Direction, Array]:
    """`psd.approx_sharp` from a given sketch, and the sketch for the next gradient."""
    matrix = _kernels.contiguous(matrix)
    # Only the host can see for free that an earlier gradient of low rank has zeroed columns.
    has_gaps = (
        on_host(matrix)
        and sketch[0, rank - 1] == 0
        and not namespace(sketch).any(sketch[:, rank - 1] != 0)
    )
    # Noise fills those columns, and reaches directions that are orthogonal to all the old ones.
    amplitude = _REFRESH * (3 / sketch.shape[-2]) ** 0.5
    if sketch.ndim == 2:
        sketch = _kernels.add_noise(sketch, amplitude, key)
    else:
        sketch = sketch + _kernels.add_noise(zeros_like(sketch, sketch.shape[1:]), amplitude, key)
    if not is_warm:
        sketch = _kernels.orthonormalize(power_step(matrix, sketch))
    return algorithm_5(matrix, sketch, rank, refinements=int(is_warm and has_gaps), cutoff=cutoff)
