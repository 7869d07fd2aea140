"""Arithmetic on a few singular values. It costs a CPU nothing, but a GPU many launches."""

import math

from .._backend import Array, cast, is_numpy, namespace
from .dispatch import cuda_kernels, empty_like
from .products import mix

_EPS64 = 2.0**-52
# The ε of Algorithm 5, in roundings of the largest singular value.
_STABILIZER = 16


def _eps(array: Array) -> float:
    return float(namespace(array).finfo(array.dtype).eps)


def noise_levels(matrix: Array, cutoff: float = 0.0) -> tuple[float, float]:
    """Of singular values: relative to the Frobenius norm, and to the spectral norm."""
    return 2 * _eps(matrix), _EPS64 * max(matrix.shape[-2:]) + cutoff


def above_noise(values: Array, matrix: Array, cutoff: float = 0.0) -> Array:
    """Which of a matrix's singular values, falling along the last axis, are more than rounding.

    Rounding the entries moves them by up to ``eps * ‖X‖_F``, and a float64 solver adds its own
    error. NumPy's cut-off charges the solver's factor to float32 too, and so drops real values.
    A ``cutoff`` is further noise, relative to the largest value.
    """
    xp, (of_entries, of_solver) = namespace(values), noise_levels(matrix, cutoff)
    if values.ndim == 1 and is_numpy(values) and values.size:
        return values > math.hypot(*(of_entries * values).tolist()) + of_solver * values[0]
    largest = values[..., :1]
    ratios = values / xp.where(largest > 0, largest, 1.0)
    frobenius = xp.sqrt(xp.sum(ratios * ratios, axis=-1, keepdims=True))
    return ratios > of_entries * frobenius + of_solver


def drop_noise(
    values: Array, vectors: Array, matrix: Array, cutoff: float = 0.0
) -> tuple[Array, Array]:
    """Singular values and their columns of ``vectors``, with zeros where not `above_noise`."""
    if cuda := cuda_kernels(vectors):
        outputs = empty_like(values, values.shape), empty_like(vectors, vectors.shape)
        cuda.drop_noise(values, vectors, *noise_levels(matrix, cutoff), *outputs)
        return outputs
    kept = above_noise(values, matrix, cutoff)
    if is_numpy(kept) and kept[-1]:
        return values, vectors
    kept = cast(kept, matrix.dtype)
    return values * kept, vectors * kept


def low_rank_term(
    left: Array, image: Array, values: Array, residual_norm: Array, rank: int
) -> tuple[Array, Array]:
    """``w`` and ``L`` that make ``w X + L V.T`` Algorithm 5's result, given ``U`` and ``X V``.

    All have the sketch's width, of which the first ``rank`` columns count.
    """
    xp, stabilizer = namespace(left), _STABILIZER * _eps(left)
    if cuda := cuda_kernels(left):
        outputs = empty_like(left, left.shape[:-2]), empty_like(left, left.shape)
        cuda.low_rank_term(left, image, values, residual_norm, stabilizer, rank, *outputs)
        return outputs
    total = xp.sum(values[:rank])
    # If the next singular value is rounding noise, then so is the residual, and it is dropped.
    weight = total * xp.sign(values[rank]) / (residual_norm + stabilizer * values[0])
    if is_numpy(left):
        return weight, mix(float(total), left, -float(weight), image)
    return weight, total * left - weight * image
