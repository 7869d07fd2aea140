"""Passes that measure and scale a matrix's rows and columns.

A vector of ``m + n`` numbers holds one for each row, and then one for each column.
"""

from .._backend import Array, namespace
from . import formulas
from .dispatch import cpu_kernels, empty_like
from .formulas import History
from .products import column_sums, contiguous


def margins(matrix: Array, unit: Array) -> Array:
    """The sums of the squares of ``matrix / unit``, over each row and over each column."""
    if cpu := cpu_kernels(matrix):
        return cpu.margins(contiguous(matrix), float(unit))
    xp, squares = namespace(matrix), (matrix / unit) ** 2
    return xp.concat([xp.sum(squares, axis=1), column_sums(squares)])


def outer(factors: Array, rows: int) -> Array:
    """The matrix of each row's factor times each column's."""
    return factors[:rows, None] * factors[None, rows:]


def equilibrate(
    matrix: Array,
    unit: Array,
    weight: Array,
    factors: Array,
    later: Array | None = None,
    momentum: Array | None = None,
    history: History = History(),  # noqa: B008
    in_place: bool = False,
) -> tuple[Array, Array | None, Array | None]:
    """``weight * (matrix / unit) * outer(factors)``, ``outer(later)`` and the new momentum.

    If there is a momentum, ``weight * (matrix / unit)`` first enters it, and the blend is scaled.
    """
    rows, shape = matrix.shape[0], matrix.shape
    if cpu := cpu_kernels(matrix):
        expected = [(factors, (sum(shape),)), (later, (sum(shape),)), (momentum, shape)]
        if any(x is not None and (x.shape, x.dtype) != (s, matrix.dtype) for x, s in expected):
            raise ValueError(f"expected factors and momentum for shape {shape} and {matrix.dtype}")
        old = None if momentum is None else contiguous(momentum)
        out, scale = empty_like(matrix, shape), None if later is None else empty_like(matrix, shape)
        new = old if in_place or old is None else empty_like(matrix, shape)
        numbers = float(unit), float(weight), history
        cpu.equilibrate(contiguous(matrix), *numbers, factors, later, old, new, out, scale)
        return out, scale, new
    blend = weight * (matrix / unit)
    if momentum is not None:
        momentum, blend = formulas.push_momentum(namespace(matrix), blend, momentum, history)
    return blend * outer(factors, rows), None if later is None else outer(later, rows), momentum
