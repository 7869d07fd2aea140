"""Bias, logistic function and draw in one pass over the rows of a field.

``noise`` is a key's two words, and the number of the field's first row.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

from ..._backend import Array
from .. import formulas
from ..units import LEAST_UNIFORM
from . import simd
from .compiler import compiled, inline, subroutine
from .memory import full, lanes, load, store
from .team import job, team_for

_ENTRIES_PER_TASK = 4096
# An entry here costs several of a plain pass.
_COST = 4
# Whole vectors of factors up to 2 whose product fits float64, and in each lane float32.
_FACTORS_PER_LOG = 960


def over_rows(row: Callable[..., None]) -> Callable[..., None]:
    """Turn ``row(i, matrix, *args)`` into ``kernel(matrix, *args)``, which runs it for every row.

    As in a `job`, its second parameter may be ``workspace``.
    """
    run = subroutine(row)

    def plain(number: int, height: int, args: Any) -> None:
        for i in range(number * height, min(number * height + height, len(args[0]))):
            run(i, *args)

    def with_room(number: int, workspace: int, height: int, args: Any) -> None:
        for i in range(number * height, min(number * height + height, len(args[0]))):
            run(i, workspace, *args)

    task = with_room if "workspace" in inspect.signature(row).parameters else plain
    task.__module__, task.__name__ = row.__module__, row.__name__
    task.__qualname__ = f"rows_{row.__name__}"
    launch = job(task, compiled)

    def kernel(*args: Any) -> None:
        rows, columns = args[0].shape
        height = _ENTRIES_PER_TASK // columns + 1
        team = team_for(_COST * rows * columns if rows > height else 0)
        launch(team, (rows - 1) // height + 1, (height, args))

    return kernel


@inline
def row_stream(like: Any, i: int, noise: Any) -> Any:
    """The key of a row's random numbers, in every lane."""
    return formulas.row_key(simd.lane_numbers(like) * 0 + (noise[2] + i), noise[0], noise[1])


@inline
def odds_at(like: Any, column: int, stream: Any) -> Any:
    """The random numbers from this column on, as floats."""
    odds = formulas.random_odd(simd.lane_numbers(like) + column, stream[0], stream[1])
    return simd.as_floats(odds, like)


@over_rows
def add_noise(i: int, matrix: Array, amplitude: float, noise: Any, out: Array) -> None:
    """Add uniform noise."""
    columns, zero = matrix.shape[1], full(matrix, 0)
    stream = row_stream(zero, i, noise)
    for j in range(0, columns, lanes(matrix)):
        at, change = i * columns + j, formulas.centred(odds_at(zero, j, stream), amplitude)
        store(out, at, columns - j, load(matrix, at, columns - j) + change)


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
def normal_row(i: int, field: Array, bias: Array, gain: float, noise: Any, out: Array) -> None:
    """Each pair of random numbers gives a draw in each half of the row."""
    columns, pairs, zero = field.shape[1], (field.shape[1] + 1) // 2, full(field, 0)
    stream = row_stream(zero, i, noise)
    for j in range(0, pairs, lanes(field)):
        uniform = formulas.centred(odds_at(zero, j, stream), 0.5) + 0.5
        radius = simd.sqrt(-2.0 * simd.log(simd.where(uniform > 0.0, uniform, LEAST_UNIFORM)))
        cos, sin = _cos_sin(formulas.centred(odds_at(zero, pairs + j, stream), math.pi))
        for column, count, part in (j, pairs - j, cos), (pairs + j, columns - pairs - j, sin):
            at = i * columns + column
            mean = gain * (load(field, at, count) + load(bias, column, count))
            store(out, at, count, mean + radius * part)


@inline
def activate_row(
    i: int, field: Array, bias: Array, gain: float, off: float, draws: bool, noise: Any, out: Array
) -> None:
    """Draws or means of units that are 1 or ``off``."""
    columns, width, one = field.shape[1], lanes(field), full(field, 1)
    stream = row_stream(one, i, noise)
    # Backwards: in place, the next row's first load would wait for the store of a partial vector.
    for j in range((columns - 1) // width * width, -1, -width):
        at, count = i * columns + j, columns - j
        logit = gain * (load(field, at, count) + load(bias, j, count))
        if draws:
            units = simd.where(formulas.switches_on(simd, logit, odds_at(one, j, stream)), one, off)
        else:
            units = off + (1.0 - off) * formulas.logistic(simd, logit)
        store(out, at, count, units)


add_normal, activate = over_rows(normal_row), over_rows(activate_row)


@over_rows
def softplus_sums(i: int, field: Array, bias: Array, gain: float, out: Array) -> None:
    """One logarithm of a product stands for hundreds of logarithms."""
    columns, out[i] = field.shape[1], 0.0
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
