"""Bias, logistic function and draw in one pass over the rows of a field."""

import math
from collections.abc import Callable
from typing import Any

from ..._backend import Array
from .. import formulas
from ..units import LEAST_UNIFORM
from . import simd
from .compiler import compiled, inline
from .memory import full, lanes, load, store
from .team import job, team_for

_ENTRIES_PER_TASK = 4096
# An entry here costs several of a plain pass.
_COST = 4
# Whole vectors of factors up to 2 whose product fits float64, and in each lane float32.
_FACTORS_PER_LOG = 960


def over_rows(task: Callable[..., None]) -> Callable[..., None]:
    """Turn ``task(number, height, matrix, *args)`` into ``kernel(matrix, *args)``.

    Each task takes the `rows_of` its number.
    """
    launch = job(task, compiled)

    def kernel(matrix: Array, *args: Any) -> None:
        height = _ENTRIES_PER_TASK // matrix.shape[1] + 1
        count = (len(matrix) - 1) // height + 1
        launch(team_for(_COST * matrix.size if count > 1 else 0), count, (height, matrix, *args))

    return kernel


@inline
def rows_of(task: int, height: int, matrix: Array) -> range:
    """A task's rows."""
    return range(task * height, min(task * height + height, len(matrix)))


@inline
def row_stream(like: Any, row: int, key_low: int, key_high: int) -> Any:
    """The key of a row's random numbers, in every lane."""
    return formulas.row_key(simd.lane_numbers(like) * 0 + row, key_low, key_high)


@inline
def odds_at(like: Any, column: int, stream: Any) -> Any:
    """The random numbers from this column on, as floats."""
    odds = formulas.random_odd(simd.lane_numbers(like) + column, stream[0], stream[1])
    return simd.as_floats(odds, like)


@over_rows
def add_noise(
    task: int,
    height: int,
    matrix: Array,
    amplitude: float,
    key_low: int,
    key_high: int,
    first_row: int,
) -> None:
    columns, zero = matrix.shape[1], full(matrix, 0)
    for i in rows_of(task, height, matrix):
        stream = row_stream(zero, first_row + i, key_low, key_high)
        for j in range(0, columns, lanes(matrix)):
            at, noise = i * columns + j, formulas.centred(odds_at(zero, j, stream), amplitude)
            store(matrix, at, columns - j, load(matrix, at, columns - j) + noise)


@inline
def _cos_sin(angle: Any) -> tuple[Any, Any]:
    """Between -π and π: Taylor's series for half the angle, and then the doubling formulas."""
    square = 0.25 * angle * angle
    cos = sin = 0.0 * angle + 1.0
    for n in range(20, 0, -2):
        cos = 1.0 - (1 / (n * (n - 1))) * square * cos
        sin = 1.0 - (1 / (n * (n + 1))) * square * sin
    return 2.0 * cos * cos - 1.0, angle * sin * cos


@inline
def normal_row(i: int, field: Array, bias: Array, gain: float, stream: Any, out: Array) -> None:
    """One row of `add_normal`."""
    columns, pairs, zero = field.shape[1], (field.shape[1] + 1) // 2, full(field, 0)
    for j in range(0, pairs, lanes(field)):
        uniform = formulas.centred(odds_at(zero, j, stream), 0.5) + 0.5
        radius = simd.sqrt(-2.0 * simd.log(simd.where(uniform > 0.0, uniform, LEAST_UNIFORM)))
        cos, sin = _cos_sin(formulas.centred(odds_at(zero, pairs + j, stream), math.pi))
        for column, count, noise in (j, pairs - j, cos), (pairs + j, columns - pairs - j, sin):
            at = i * columns + column
            mean = gain * (load(field, at, count) + load(bias, column, count))
            store(out, at, count, mean + radius * noise)


@over_rows
def add_normal(
    task: int,
    height: int,
    field: Array,
    bias: Array,
    gain: float,
    key_low: int,
    key_high: int,
    first_row: int,
    out: Array,
) -> None:
    for i in rows_of(task, height, field):
        stream = row_stream(full(field, 0), first_row + i, key_low, key_high)
        normal_row(i, field, bias, gain, stream, out)


@inline
def activate_row(i: int, field: Array, bias: Array, rule: Any, stream: Any, out: Array) -> None:
    """``rule`` is the gain, the state that is not 1, and whether to draw."""
    (gain, off, draws), columns, one = rule, field.shape[1], full(field, 1)
    # Backwards: in place, the next row's first load would wait for the store of a partial vector.
    for j in range((columns - 1) // lanes(field) * lanes(field), -1, -lanes(field)):
        at, count = i * columns + j, columns - j
        logit = gain * (load(field, at, count) + load(bias, j, count))
        if draws:
            units = simd.where(formulas.switches_on(simd, logit, odds_at(one, j, stream)), one, off)
        else:
            units = off + (1.0 - off) * formulas.logistic(simd, logit)
        store(out, at, count, units)


@over_rows
def activate(
    task: int,
    height: int,
    field: Array,
    bias: Array,
    gain: float,
    off: float,
    draws: bool,
    key_low: int,
    key_high: int,
    first_row: int,
    out: Array,
) -> None:
    for i in rows_of(task, height, field):
        stream = row_stream(full(field, 1), first_row + i, key_low, key_high)
        activate_row(i, field, bias, (gain, off, draws), stream, out)


@over_rows
def softplus_sums(
    task: int, height: int, field: Array, bias: Array, gain: float, out: Array
) -> None:
    columns = field.shape[1]
    for i in rows_of(task, height, field):
        out[i] = 0.0
        # One logarithm of a product stands for hundreds of logarithms.
        for first in range(0, columns, _FACTORS_PER_LOG):
            total, product = full(field, 0), full(field, 1)
            for j in range(first, min(first + _FACTORS_PER_LOG, columns), lanes(field)):
                count = columns - j
                logit = gain * (load(field, i * columns + j, count) + load(bias, j, count))
                linear, factor = formulas.softplus_parts(simd, logit)
                total += linear
                product *= simd.where(simd.first_lanes(factor, count), factor, 1.0)
            logarithm = math.log(simd.prod(simd.convert(product, out)))
            out[i] += simd.sum(simd.convert(total, out)) + logarithm
