"""The passes of a network's activations and loss."""

from .._backend import Array, cast, device_of, namespace
from . import formulas
from .dispatch import as_flat, cpu_kernels, empty_flat, empty_like, kernels_for
from .windows import contiguous_as


def gate(values: Array, gates: Array) -> Array:
    """``values`` where ``gates`` is positive, and 0 elsewhere: a ReLU, and its backward pass."""
    if kernels := kernels_for(values):
        out = empty_flat(values)
        kernels.gate(*as_flat(values, values, gates), out)
        return out.reshape(values.shape)
    return formulas.gated(namespace(values), values, gates)


def sigmoid_backward(gradient: Array, output: Array, low: float) -> Array:
    """The backward pass of the logistic function, whose ``low`` limit is 0, or of tanh."""
    if cpu := cpu_kernels(gradient):
        out = empty_flat(gradient)
        cpu.sigmoid_backward(*as_flat(gradient, gradient, output), low, out)
        return out.reshape(gradient.shape)
    return gradient * formulas.sigmoid_slope(output, low)


def cross_entropy(logits: Array, classes: Array) -> tuple[Array, Array]:
    """Each row's softmax loss, and its gradient. ``classes`` are int64, in range.

    The label's entry is minus the sum of the others. ``p - 1`` would round to 0 once a row is
    learned, and normalised steps would then follow the rest at full length, to a ruined model.
    """
    if kernels := kernels_for(logits):
        losses, out = empty_like(logits, logits.shape[:1]), empty_like(logits, logits.shape)
        arrays = contiguous_as(logits, out.shape), contiguous_as(classes, losses.shape)
        kernels.cross_entropy(*arrays, losses, out)
        return losses, out
    xp = namespace(logits)
    numbers = xp.arange(logits.shape[1], dtype=xp.int64, device=device_of(logits))
    targets = cast(classes[:, None] == numbers, logits.dtype)
    shifted = logits - xp.max(logits, axis=1, keepdims=True)
    weights = xp.exp(shifted)
    totals = xp.sum(weights, axis=1, keepdims=True)
    others = weights / totals * (1 - targets)
    gradient = others - targets * xp.sum(others, axis=1, keepdims=True)
    return xp.sum((xp.log(totals) - shifted) * targets, axis=1), gradient
