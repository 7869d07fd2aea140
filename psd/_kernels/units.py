"""Passes over rows: binary units, and the noise that drives them.

A draw depends on its key, row and column alone, so every back end draws the same bits.
"""

import math

import numpy as np

from .._backend import Array, asarray_like, cast, namespace, zeros_like
from . import formulas
from .dispatch import empty_like, kernels_for

# In float32, a uniform number may round to 0.
LEAST_UNIFORM = 2.0**-31


def key_words(key: int) -> tuple[int, int]:
    """A key as two 32-bit words."""
    return key & 0xFFFFFFFF, key >> 32


def random_odds(like: Array, key: int, first_row: int = 0) -> Array:
    """`formulas.random_odd` for each entry."""
    # In NumPy, since not every library has arithmetic on unsigned integers.
    rows = np.arange(first_row, first_row + like.shape[0], dtype=np.uint32)
    columns = np.arange(like.shape[1], dtype=np.uint32)
    odds = formulas.random_odd(columns, *formulas.row_key(rows[:, None], *key_words(key)))
    return cast(asarray_like(odds.astype(np.int32), like), like.dtype)


def checked_field(field: Array, bias: Array) -> tuple[Array, Array]:
    """A field and its bias, as the kernels take them."""
    if bias.shape != field.shape[1:] or bias.dtype != field.dtype:
        raise ValueError(f"a {bias.dtype} bias {bias.shape} does not fit a field {field.shape}")
    return namespace(field).ascontiguousarray(field), bias.ravel()


def add_noise(matrix: Array, amplitude: float, key: int, first_row: int = 0) -> Array:
    """``matrix`` plus noise that is uniform between ``-amplitude`` and ``amplitude``."""
    if kernels := kernels_for(matrix):
        out = empty_like(matrix, matrix.shape)
        matrix = namespace(matrix).ascontiguousarray(matrix)
        kernels.add_noise(matrix, amplitude, (*key_words(key), first_row), out)
        return out
    return matrix + formulas.centred(random_odds(matrix, key, first_row), amplitude)


def add_normal(field: Array, bias: Array, gain: float, key: int, first_row: int = 0) -> Array:
    """``gain * (field + bias)`` plus standard normal noise, by Box and Muller's transform."""
    if kernels := kernels_for(field):
        out = empty_like(field, field.shape)
        kernels.add_normal(*checked_field(field, bias), gain, (*key_words(key), first_row), out)
        return out
    xp, (rows, columns), pairs = namespace(field), field.shape, (field.shape[1] + 1) // 2
    noise = add_noise(zeros_like(field, (rows, 2 * pairs)), 0.5, key, first_row)
    radii = xp.sqrt(-2 * xp.log(xp.maximum(noise[:, :pairs] + 0.5, LEAST_UNIFORM)))
    angles = 2 * math.pi * noise[:, pairs:]
    noise = xp.concat([radii * xp.cos(angles), radii * xp.sin(angles)], axis=1)
    return gain * (field + bias) + noise[:, :columns]


def activate(
    field: Array, bias: Array, gain: float, off: float, key: int | None = None, first_row: int = 0
) -> Array:
    """Units that are 1 with probability ``logistic(gain * (field + bias))``, and else ``off``.

    With a key the result is a draw, and without one the mean.
    """
    if kernels := kernels_for(field):
        out, noise = empty_like(field, field.shape), (*key_words(key or 0), first_row)
        kernels.activate(*checked_field(field, bias), gain, off, key is not None, noise, out)
        return out
    xp, logit = namespace(field), gain * (field + bias)
    # An exponential that overflows gives the right answer: the unit is off.
    with np.errstate(over="ignore"):
        if key is None:
            return off + (1.0 - off) * formulas.logistic(xp, logit)
        on = formulas.switches_on(xp, logit, random_odds(field, key, first_row))
    return xp.where(on, xp.ones_like(field), off)


def softplus_sums(field: Array, bias: Array, gain: float) -> Array:
    """Each row's sum of ``log(1 + exp(gain * (field + bias)))``, in float64."""
    xp = namespace(field)
    if kernels := kernels_for(field):
        out = xp.empty(field.shape[0], dtype=xp.float64)
        kernels.softplus_sums(*checked_field(field, bias), gain, out)
        return out
    linear, factor = formulas.softplus_parts(xp, gain * (field + bias))
    return xp.sum(linear + xp.log(factor), axis=1, dtype=xp.float64)
