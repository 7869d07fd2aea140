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


def _is_small(matrix: Array) -> bool:
    rows, columns = matrix.shape[-2:]
    return _kernels.has_small_kernel(matrix) and (
        rows * columns <= _SMALL_ENTRIES
        or (matrix.itemsize == 8 and min(rows, columns) <= _THIN_SIDE)
    )


def takes_stacks(matrix: Array, is_sketched: bool, cutoff: float) -> bool:
    """Whether the functions below also take a stack of matrices like this one."""
    if _kernels.cuda_kernels(matrix):
        return is_sketched or bool(cutoff) or min(matrix.shape) <= _THIN_SIDE
    # A CPU's threads share the rows of a larger factorisation.
    return not (is_sketched or cutoff) and _is_small(matrix)


def exact_direction(matrix: Array, cutoff: float = 0.0) -> Direction:
    """`psd.sharp`. A matrix that is not finite gives a direction that is not."""
    rows, columns = matrix.shape[-2:]
    if not cutoff and _is_small(matrix):
        return Direction(small_truncated_sharp(matrix, columns))
    if cutoff or min(rows, columns) <= _THIN_SIDE:
        left, values, right = _kernels.thin_svd(tall(matrix))
        values, right = _kernels.drop_noise(values, right, matrix, cutoff)
        right = right * namespace(matrix).sum(values, axis=-1, keepdims=True)[..., None]
        factors = (left, right) if rows >= columns else (right, left)
        return Direction(matrix, 0.0, *factors, min(rows, columns))
    if not math.isfinite(_kernels.largest_magnitude(matrix)):
        return Direction(matrix)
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
