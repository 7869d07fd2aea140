"""A matrix's rows and columns, measured and scaled in one pass each."""

from typing import Any

import numpy as np

from ..._backend import Array
from .. import formulas
from ..formulas import History
from . import simd
from .memory import full, item, lanes, load, store
from .products import ceil_div, share
from .steps import CHUNK, flat
from .team import parallel


def _tasks(matrix: Array) -> int:
    """By the shape alone, so that sums do not depend on the number of threads."""
    return min(ceil_div(matrix.size, CHUNK), ceil_div(len(matrix), 16))


@parallel
def _margins(task: int, matrix: Array, unit: float, sums: Array, parts: Array) -> None:
    rows, columns = matrix.shape
    top, bottom = share(task, len(parts), rows, 1)
    for i in range(top, bottom):
        total = full(matrix, 0)
        for j in range(0, columns, lanes(matrix)):
            entries, at = (
                load(matrix, i * columns + j, columns - j) * (1 / unit),
                task * columns + j,
            )
            total += entries * entries
            store(parts, at, columns - j, load(parts, at, columns - j) + entries * entries)
        sums[i] = simd.sum(total)


def margins(matrix: Array, unit: float) -> Array:
    """The rows' sums of squares, and then the columns'."""
    sums = np.empty(sum(matrix.shape), matrix.dtype)
    parts = np.zeros((_tasks(matrix), matrix.shape[1]), matrix.dtype)
    _margins(len(parts), matrix.size, matrix, unit, sums, parts)
    np.add.reduce(parts, out=sums[len(matrix) :])
    return sums


@parallel
def _equilibrate(
    task: int, tasks: int, matrix: Array, unit: float, weight: float, history: History, arrays: Any
) -> None:
    (rows, columns), (factors, later, old, new, out, scale) = matrix.shape, arrays
    top, bottom = share(task, tasks, rows, 1)
    for i in range(top, bottom):
        for j in range(0, columns, lanes(matrix)):
            at, count = i * columns + j, columns - j
            blend = load(matrix, at, count) * (1 / unit) * weight
            if old.size:
                momentum, blend = formulas.push_momentum(simd, blend, load(old, at, count), history)
                store(new, at, count, momentum)
            store(out, at, count, blend * item(factors, i) * load(factors, rows + j, count))
            if later.size:
                store(scale, at, count, item(later, i) * load(later, rows + j, count))


def equilibrate(
    matrix: Array, unit: float, weight: float, history: History, *arrays: Array | None
) -> None:
    """From both kinds of factors and the old momentum, fill the new one, the result and a scale."""
    tasks = _tasks(matrix)
    _equilibrate(tasks, matrix.size, tasks, matrix, unit, weight, history, flat(matrix, *arrays))
