"""The passes of a network's activations, normalisations and loss.

Channels are on the last axis of ``x``, and a vector has one entry of the same dtype for each. Sums
over the rows end a pass, so that MPI ranks can add theirs before the next.
"""

import functools
import math

import numpy as np

from .._backend import Array, cast, device_of, is_sparse, namespace, reshaped
from . import formulas
from .dispatch import cpu_kernels, empty_like, kernels_for
from .products import column_sums, matmul
from .windows import contiguous_as

KINDS = {
    None: formulas.IDENTITY,
    "relu": formulas.RELU,
    "gelu": formulas.GELU,
    "silu": formulas.SILU,
    "logistic": formulas.LOGISTIC,
    "tanh": formulas.TANH,
}
# The passes over channels, which share one kernel.
FORWARD, BACKWARD, MOMENTS, ADD = range(4)
_SAMPLE_ROWS = 64


@functools.cache
def tail_series(is_single: bool) -> tuple[float, ...]:
    """For `formulas.activated`, highest power first. The array API has no ``erf``."""
    # Beyond the reach, the tail is below the rounding of 1.
    degree, reach = (7, 5.5) if is_single else (18, 8.5)

    def ratio(t: float) -> float:
        x = (1 / t - 1) / formulas.TAIL_SCALE
        return math.sqrt(math.pi / 2) * math.erfc(x / math.sqrt(2)) * math.exp(x * x / 2) / t

    domain = 1 / (1 + formulas.TAIL_SCALE * reach), 1
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(ratio), degree, domain)
    return tuple(fit.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist())


def _activated(
    x: Array, name: str | None, shift: Array, scale: Array, center: Array
) -> tuple[Array, Array]:
    xp = namespace(x)
    x = x if center is None else x - center
    x = x if scale is None else x * scale
    x = x if shift is None else x + shift
    return formulas.activated(xp, x, KINDS[name], tail_series(x.dtype == xp.float32))


def _channel_sums(x: Array) -> Array:
    return column_sums(reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1])))


def _weighted(x: Array, weights: Array | None) -> Array:
    return x if weights is None else x * reshaped(weights, (-1,) + (1,) * (x.ndim - 1))


def activation(
    x: Array, name: str | None, shift: Array = None, scale: Array = None, center: Array = None
) -> Array:
    """The activation of that name, if any, of ``(x - center) * scale + shift``."""
    if kernels := kernels_for(x):
        out = empty_like(x, x.shape)
        kernels.activation(x, KINDS[name], shift, scale, center, None, out)
        return out
    return _activated(x, name, shift, scale, center)[0]


def activation_backward(
    gradient: Array,
    x: Array,
    name: str | None,
    shift: Array = None,
    scale: Array = None,
    center: Array = None,
) -> tuple[Array, Array, Array]:
    """The gradients for the ``x`` of `activation`, and for the shift and scale if it had them."""
    if kernels := kernels_for(x):
        gradient, inner = contiguous_as(gradient, x.shape), empty_like(x, x.shape)
        arguments = x, KINDS[name], shift, scale, center, gradient, inner
        if cpu := cpu_kernels(x):
            return inner, *cpu.channel_pass(BACKWARD, *arguments)
        kernels.activation(*arguments)
    else:
        inner = gradient * _activated(x, name, shift, scale, center)[1]
    for_shift = None if shift is None else _channel_sums(inner)
    if scale is None:
        return inner, for_shift, None
    return inner * scale, for_shift, _channel_sums(inner * (x if center is None else x - center))


def dense(x: Array, weight: Array, bias: Array, name: str | None) -> tuple[Array, Array]:
    """The `activation` of ``x @ weight.T + bias`` and, if it has a name, that without the bias.

    ``x`` may be one of SciPy's sparse matrices.
    """
    is_alike = (cpu := cpu_kernels(x)) and x.dtype == weight.dtype == bias.dtype
    if is_alike and (kernel := cpu.dense_for(x.shape, weight.shape, bias.shape, x.itemsize, name)):
        out = np.empty((len(x), len(bias)), x.dtype)
        sums = np.empty(out.shape, x.dtype) if name else out
        kernel(np.ascontiguousarray(x), np.ascontiguousarray(weight), bias.ravel(), sums, out)
        return out, sums
    sums = x @ weight.T if is_sparse(x) else matmul(x, weight.T, "left")
    return activation(sums, name, bias), sums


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
    rows = reshaped(typical, (typical.shape[0] * pixels, x.shape[-1]))
    first, sample = rows[0, :], rows[:: rows.shape[0] // _SAMPLE_ROWS | 1, :]
    center = first + column_sums(sample - first) / sample.shape[0]
    if cpu := cpu_kernels(x):
        sums = cpu.channel_pass(MOMENTS, x, formulas.IDENTITY, None, None, center, weights, x)
    else:
        terms = cast(_weighted(deviations := x - center, weights), xp.float64)
        sums = _channel_sums(terms), _channel_sums(terms * deviations)
    excess, square = (cast(each, xp.float64) / count for each in sums)
    return center + excess, xp.abs(square - excess * excess)


def add_affine(
    total: Array, x: Array, shift: Array, scale: Array, center: Array, weights: Array | None
) -> Array:
    """``total + weights * ((x - center) * scale + shift)``, with a weight for each row, or 1.

    It may overwrite ``total``.
    """
    if cpu := cpu_kernels(x):
        total = contiguous_as(total, x.shape)
        cpu.channel_pass(ADD, x, formulas.IDENTITY, shift, scale, center, weights, total)
        return total
    return total + _weighted(activation(x, None, shift, scale, center), weights)


def _means(x: Array) -> Array:
    return namespace(x).mean(x, axis=-1, keepdims=True)


def standardize(x: Array, epsilon: float) -> tuple[Array, Array]:
    """``(x - mean) * gain`` along the last axis, and the gains ``(variance + epsilon) ** -0.5``."""
    if cpu := cpu_kernels(x):
        out, gains = empty_like(x, x.shape), empty_like(x, (*x.shape[:-1], 1))
        cpu.standardize(contiguous_as(x, x.shape), epsilon, gains, out)
        return out, gains
    deviations = x - _means(x)
    # This takes out the rounding of a large mean.
    deviations -= _means(deviations)
    gains = (_means(deviations * deviations) + epsilon) ** -0.5
    return deviations * gains, gains


def standardize_backward(gradient: Array, z: Array, gains: Array) -> Array:
    """The gradient for the input of `standardize`, from its results. It may overwrite the first."""
    if cpu := cpu_kernels(z):
        cpu.standardize_backward(gradient := contiguous_as(gradient, z.shape), z, gains)
        return gradient
    return gains * (gradient - _means(gradient) - z * _means(gradient * z))


def argmax(x: Array) -> Array:
    """The first place of each row's largest entry, if the row has no NaN."""
    # NumPy's own takes longer for each short row than a small network does.
    if cpu := cpu_kernels(x):
        cpu.argmax(np.ascontiguousarray(x), out := np.empty(len(x), np.int64))
        return out
    return namespace(x).argmax(x, axis=1)


def cross_entropy(logits: Array, y: Array) -> tuple[Array, Array]:
    """Each row's softmax loss and its gradient, for int64 classes in range or for probabilities.

    Each row of the gradient sums to 0. ``p - 1`` would round to 0 once a row is learned, and
    normalised steps would then follow the other entries at full length, to a ruined model.
    """
    if y.ndim == 1 and (kernels := kernels_for(logits)):
        losses, out = empty_like(logits, logits.shape[:1]), empty_like(logits, logits.shape)
        arrays = contiguous_as(logits, out.shape), contiguous_as(y, losses.shape)
        kernels.cross_entropy(*arrays, losses, out)
        return losses, out
    xp = namespace(logits)
    if y.ndim == 1:
        numbers = xp.arange(logits.shape[1], dtype=xp.int64, device=device_of(logits))
        y = cast(y[:, None] == numbers, logits.dtype)
    shifted = logits - xp.max(logits, axis=1, keepdims=True)
    odds = xp.exp(shifted)
    totals = xp.sum(odds, axis=1, keepdims=True)
    gradient = odds / totals - y
    gradient -= y * xp.sum(gradient, axis=1, keepdims=True)
    return xp.sum(y * (xp.log(totals) - shifted), axis=1), gradient
