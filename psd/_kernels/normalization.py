"""Batch normalisation's passes, with the activation that follows it.

Channels are on the last axis of ``x``, and each vector has one entry for each. Sums are float64,
and end a pass, so that MPI ranks can add theirs before the next.
"""

import functools
import math

import numpy as np

from .._backend import Array, cast, namespace, reshaped, zeros_like
from . import formulas
from .dispatch import as_flat, cpu_kernels, cuda_kernels, empty_like
from .products import column_sums
from .windows import contiguous_as

_KINDS = {
    None: formulas.IDENTITY,
    "relu": formulas.RELU,
    "gelu": formulas.GELU,
    "silu": formulas.SILU,
}
_SAMPLE_ROWS = 64
# The passes, which share one kernel.
MOMENTS, FORWARD, BACKWARD, COMBINE = range(4)


@functools.cache
def _tail_series(bits: int) -> tuple[float, ...]:
    """For `formulas.activated`, highest power first. The array API has no ``erf``."""
    # Beyond the reach, the tail is below the rounding of 1.
    degree, reach = (7, 5.5) if bits == 32 else (18, 8.5)

    def ratio(t: float) -> float:
        x = (1 / t - 1) / formulas.TAIL_SCALE
        return math.sqrt(math.pi / 2) * math.erfc(x / math.sqrt(2)) * math.exp(x * x / 2) / t

    domain = 1 / (1 + formulas.TAIL_SCALE * reach), 1
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(ratio), degree, domain)
    return tuple(fit.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist())


def _formula(x: Array, name: str | None) -> tuple[int, tuple[float, ...]]:
    return _KINDS[name], _tail_series(32 if x.dtype == namespace(x).float32 else 64)


def _about(x: Array, mean: Array, factor: Array, offset: Array) -> tuple[Array, Array, Array]:
    """The vectors in the dtype of ``x``. What rounding takes from the mean goes to the offset."""
    if not mean.shape == factor.shape == offset.shape == x.shape[-1:]:
        raise ValueError(f"expected vectors of shape {x.shape[-1:]}, not {mean.shape}")
    center = cast(mean, x.dtype)
    return center, cast(factor, x.dtype), cast(offset + (center - mean) * factor, x.dtype)


def _sums(weights: Array, deviations: Array) -> Array:
    xp, shape = namespace(weights), (-1, weights.shape[-1])
    terms = (cast(xp.reshape(each, shape), xp.float64) for each in (weights, weights * deviations))
    return xp.stack([column_sums(each) for each in terms])


def _checked(weights: Array | None, x: Array) -> Array | None:
    return None if weights is None else contiguous_as(cast(weights, x.dtype), x.shape[:1])


def _weighted(x: Array, weights: Array | None) -> Array:
    return x if weights is None else x * reshaped(weights, (-1,) + (1,) * (x.ndim - 1))


def moments(x: Array, weights: Array | None = None) -> tuple[Array, Array]:
    """Each channel's mean and variance, in float64. Those of a constant channel are exact.

    ``weights`` has one entry for each row. If all are 0, the results are finite but mean nothing.
    """
    xp, pixels = namespace(x), math.prod(x.shape[1:-1])
    typical, count = x, x.shape[0] * pixels
    if weights is not None:
        typical = xp.take(x, xp.argmax(weights, keepdims=True), axis=0)
        total = xp.sum(cast(weights, xp.float64))
        count = xp.where(total > 0, total * pixels, 1.0)
    # Squares are taken about a rough mean, so that an offset cannot swamp them.
    rows = xp.reshape(typical, (-1, x.shape[-1]))
    first, sample = rows[0, :], rows[:: rows.shape[0] // _SAMPLE_ROWS | 1, :]
    center = first + column_sums(sample - first) / sample.shape[0]
    if cpu := cpu_kernels(x):
        sums = cpu.channel_pass(MOMENTS, x, (center,), _formula(x, None), _checked(weights, x))
    else:
        deviations = x - center
        sums = _sums(_weighted(deviations, weights), deviations)
    excess = sums[0, :] / count
    return center + excess, xp.abs(sums[1, :] / count - excess * excess)


def normalize(x: Array, mean: Array, scale: Array, shift: Array, name: str | None) -> Array:
    """``(x - mean) * scale + shift``, and then the activation of that name, if any."""
    center, scale, shift = vectors = _about(x, mean, scale, shift)
    if cpu := cpu_kernels(x):
        out = empty_like(x, x.shape)
        cpu.channel_pass(FORWARD, x, vectors, _formula(x, name), out=out)
        return out
    if cuda := cuda_kernels(x):
        cuda.normalize(x, vectors, _KINDS[name], None, out := empty_like(x, x.shape))
        return out
    return formulas.activated(namespace(x), (x - center) * scale + shift, *_formula(x, name))[0]


def normalize_backward(
    x: Array, mean: Array, scale: Array, shift: Array, name: str | None, gradient: Array
) -> tuple[Array, Array]:
    """The gradient before the activation, and the sums of it and of it times ``x - mean``."""
    center, scale, shift = vectors = _about(x, mean, scale, shift)
    if cpu := cpu_kernels(x):
        inner, (flat,) = empty_like(x, x.shape), as_flat(x, gradient)
        sums = cpu.channel_pass(BACKWARD, x, vectors, _formula(x, name), None, flat, inner)
    elif cuda := cuda_kernels(x):
        inner = empty_like(x, x.shape)
        cuda.normalize(x, vectors, _KINDS[name], contiguous_as(gradient, x.shape), inner)
        sums = _sums(inner, x - center)
    else:
        deviations = x - center
        _, slope = formulas.activated(namespace(x), deviations * scale + shift, *_formula(x, name))
        inner = gradient * slope
        sums = _sums(inner, deviations)
    sums[1, :] += (center - mean) * sums[0, :]
    return inner, sums


def centered_sum(
    inner: Array, a: Array, x: Array, mean: Array, b: Array, c: Array, weights: Array | None = None
) -> Array:
    """``a * inner + weights * (b * (x - mean) + c)``, with a weight for each row, or 1.

    It may overwrite ``inner``.
    """
    (center, b, c), a = _about(x, mean, b, c), cast(a, x.dtype)
    if cpu := cpu_kernels(x):
        out, weights = contiguous_as(cast(inner, x.dtype), x.shape), _checked(weights, x)
        cpu.channel_pass(COMBINE, x, (center, b, c, a), _formula(x, None), weights, out=out)
        return out
    return a * inner + _weighted(b * (x - center) + c, weights)


def activation(x: Array, name: str) -> Array:
    """The activation of that name: "relu", "gelu" or "silu"."""
    zero = zeros_like(x, (1,))
    return normalize(x[..., None], zero, zero + 1, zero, name)[..., 0]


def activation_backward(x: Array, name: str, gradient: Array) -> Array:
    """The gradient for the input of `activation`."""
    zero = zeros_like(x, (1,))
    inner, _ = normalize_backward(x[..., None], zero, zero + 1, zero, name, gradient[..., None])
    return inner[..., 0]
