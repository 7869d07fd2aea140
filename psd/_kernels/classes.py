"""Passes over rows of sites, each of which holds one of ``q`` classes.

A row of class numbers is int32. A row of floats has ``q`` consecutive entries for each site.
"""

from .._backend import Array, cast, device_of, namespace, reshaped
from .products import matmul
from .units import _random_odds


def _exponentials(field: Array, bias: Array, q: int, gain: float) -> tuple[Array, Array]:
    """``exp(logits - peaks)``, of shape (rows, sites, q), and each site's peak."""
    xp = namespace(field)
    logits = reshaped(gain * (field + bias), (field.shape[0], field.shape[1] // q, q))
    peaks = xp.max(logits, axis=2)
    return xp.exp(logits - peaks[..., None]), peaks


def softmax(field: Array, bias: Array, q: int, gain: float) -> Array:
    """Each class's probability at its site, for the logits ``gain * (field + bias)``."""
    terms = _exponentials(field, bias, q, gain)[0]
    return reshaped(terms / namespace(field).sum(terms, axis=2, keepdims=True), field.shape)


def draw_classes(
    field: Array, bias: Array, q: int, gain: float, key: int, first_row: int = 0
) -> Array:
    """A class number for each site, with the probabilities of `softmax`."""
    xp = namespace(field)
    totals = xp.cumulative_sum(_exponentials(field, bias, q, gain)[0], axis=2)
    levels = _random_odds(totals[..., -1], key, first_row) * 2.0**-31 * totals[..., -1]
    return xp.sum(cast(totals < levels[..., None], xp.int32), axis=2, dtype=xp.int32)


def log_softmax_sums(field: Array, bias: Array, q: int) -> Array:
    """Each row's sum over the sites of ``log(sum(exp(field + bias)))``, in float64."""
    xp, (terms, peaks) = namespace(field), _exponentials(field, bias, q, 1.0)
    return xp.sum(peaks + xp.log(xp.sum(terms, axis=2)), axis=1, dtype=xp.float64)


def one_hot(classes: Array, q: int, like: Array) -> Array:
    """Rows with the dtype of ``like``, which are 1 at each site's class and 0 elsewhere."""
    xp, (rows, sites) = namespace(like), classes.shape
    numbers = xp.arange(q, dtype=xp.int32, device=device_of(classes))
    return reshaped(cast(classes[..., None] == numbers, like.dtype), (rows, sites * q))


def gather_sums(classes: Array, q: int, matrix: Array) -> Array:
    """``one_hot(classes) @ matrix``."""
    return matmul(one_hot(classes, q, matrix), matrix, "left")


def scatter_sums(classes: Array, q: int, weights: Array) -> Array:
    """``weights.T @ one_hot(classes)``."""
    return matmul(weights.T, one_hot(classes, q, weights), "right")
