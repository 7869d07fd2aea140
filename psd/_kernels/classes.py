"""Passes over rows of sites, each of which holds one of ``q`` classes.

A row of class numbers is int32. A row of floats has ``q`` consecutive entries for each site.
"""

from typing import Any

import numpy as np

from .._backend import Array, cast, device_of, namespace, reshaped
from . import formulas
from .dispatch import cpu_kernels, cuda_kernels, empty_like
from .products import matmul
from .units import checked_field, key_words, random_odds

# The CPU's kernels keep a vector for each class in their workspace.
MOST_CLASSES = 1024


def _cpu(floats: Array, q: int) -> Any:
    return cpu_kernels(floats) if q <= MOST_CLASSES else None


def _exponentials(field: Array, bias: Array, q: int, gain: float) -> tuple[Array, Array]:
    """``exp(logits - peaks)``, of shape (rows, sites, q), and each site's peak."""
    xp = namespace(field)
    logits = reshaped(gain * (field + bias), (field.shape[0], field.shape[1] // q, q))
    peaks = xp.max(logits, axis=2)
    return xp.exp(logits - peaks[..., None]), peaks


def softmax(field: Array, bias: Array, q: int, gain: float) -> Array:
    """Each class's probability at its site, for the logits ``gain * (field + bias)``."""
    if cpu := _cpu(field, q):
        out = empty_like(field, field.shape)
        cpu.softmax(*checked_field(field, bias), q, gain, out.ravel())
        return out
    terms = _exponentials(field, bias, q, gain)[0]
    return reshaped(terms / namespace(field).sum(terms, axis=2, keepdims=True), field.shape)


def draw_classes(
    field: Array, bias: Array, q: int, gain: float, key: int, first_row: int = 0
) -> Array:
    """A class number for each site, with the probabilities of `softmax`."""
    xp = namespace(field)
    if kernels := _cpu(field, q) or cuda_kernels(field):
        out = xp.empty((field.shape[0], field.shape[1] // q), dtype=xp.int32)
        noise = *key_words(key), first_row
        kernels.draw_classes(*checked_field(field, bias), q, gain, noise, out)
        return out
    totals = xp.cumulative_sum(_exponentials(field, bias, q, gain)[0], axis=2)
    levels = formulas.part_of(random_odds(totals[..., -1], key, first_row), totals[..., -1])
    return xp.sum(cast(totals < levels[..., None], xp.int32), axis=2, dtype=xp.int32)


def log_softmax_sums(field: Array, bias: Array, q: int) -> Array:
    """Each row's sum over the sites of ``log(sum(exp(field + bias)))``, in float64."""
    if cpu := _cpu(field, q):
        out = np.empty(len(field))
        cpu.log_softmax_sums(*checked_field(field, bias), q, out)
        return out
    xp, (terms, peaks) = namespace(field), _exponentials(field, bias, q, 1.0)
    return xp.sum(peaks + xp.log(xp.sum(terms, axis=2)), axis=1, dtype=xp.float64)


def one_hot(classes: Array, q: int, like: Array) -> Array:
    """Rows with the dtype of ``like``, which are 1 at each site's class and 0 elsewhere."""
    xp, shape = namespace(like), (classes.shape[0], classes.shape[1] * q)
    if 0 not in shape and (cpu := _cpu(like, q)):
        out = empty_like(like, shape)
        cpu.one_hot(out, np.ascontiguousarray(classes), q)
        return out
    numbers = xp.arange(q, dtype=xp.int32, device=device_of(classes))
    return reshaped(cast(classes[..., None] == numbers, like.dtype), shape)


def gather_sums(classes: Array, q: int, matrix: Array) -> Array:
    """``one_hot(classes) @ matrix``."""
    if classes.shape[1] * q == matrix.shape[0] and (cpu := _cpu(matrix, q)):
        out = empty_like(matrix, (len(classes), matrix.shape[1]))
        cpu.gather_sums(np.ascontiguousarray(classes), q, cpu.contiguous(matrix), out)
        return out
    return matmul(one_hot(classes, q, matrix), matrix)
