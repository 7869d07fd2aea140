"""Geometries: each turns a gradient into the steepest direction in its norm."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from .. import _checks, _kernels, _keys
from .._backend import Array, cast, namespace, require_same_place, reshaped
from .._kernels import Direction
from .._kinds import storable
from .._tree import Leaves
from ..linalg import _newton_schulz, _steps
from ..linalg._randomized import sketch_width
from ._parts import Part, checked
from ._state import Shapes

# The usual root mean square of an Adam step, over its step size.
ADAM_RMS = 0.2


class Geometry(Part):
    """The base of the geometries. Yours overrides `direction`, and `init` if it has a state.

    Attributes
    ----------
    is_normalized : bool
        Whether the direction's length ignores the gradient's. If so, `steepest` lets the step
        fade when the gradient does.
    """

    is_normalized: ClassVar[bool] = False

    def _factored(self, x: Array, slots: Leaves, step: int) -> tuple[Direction, Leaves]:
        """`direction`, unchecked, and in factors that the step's last pass multiplies out."""
        raise NotImplementedError(f"{type(self).__name__} must define direction")

    def _takes_stacks(self, matrix: Array) -> bool:
        """Whether `_factored` also takes a stack of matrices like this one, with stacked slots."""
        return False

    @checked
    def direction(self, x: Array, slots: Leaves, step: int) -> tuple[Array, Leaves]:
        """The steepest direction for a gradient.

        Parameters
        ----------
        x : array of shape (n,) or (m, n)
            The gradient, after any momentum and preconditioner.
        slots : dict of arrays
            From `init` or the last call.
        step : int
            How many gradients came before this one.

        Returns
        -------
        array, dict of arrays
            The direction, with the shape of ``x``, and the new slots.
        """
        x = _kernels.zero_if_negligible(x, _kernels.largest_magnitude(x))
        direction, slots = self._factored(x, slots, step)
        return _kernels.form(direction), slots


@storable("euclidean")
@dataclass(frozen=True)
class Euclidean(Geometry):
    """The gradient itself: ``D = G``."""

    def _factored(self, x: Array, slots: Leaves, step: int) -> tuple[Direction, Leaves]:
        return Direction(x), {}


@storable("max_norm")
@dataclass(frozen=True)
class MaxNorm(Geometry):
    """`psd.flat` over all the entries of a parameter: ``D = sum(abs(G)) * sign(G)``."""

    def _factored(self, x: Array, slots: Leaves, step: int) -> tuple[Direction, Leaves]:
        return _flat(x), {}


def _flat(x: Array) -> Direction:
    xp = namespace(x)
    return Direction(xp.sign(x), xp.sum(xp.abs(x)))


@storable("spectral")
@dataclass(frozen=True)
class Spectral(Geometry):
    """The sharp operator for matrices, and `psd.flat` for vectors.

    For ``G = U diag(s) V.T``, the exact direction is ``D = sum(s) * U V.T``.

    Parameters
    ----------
    rank : int or None
        None is `psd.sharp`. A number is `psd.approx_sharp`, with a sketch that starts from the
        last step's right singular vectors. The slot ``"sketch"`` holds those.
    seed : int
        With the step count, chooses the noise that refreshes the sketch.
    cutoff : float in [0, 1)
        Singular values below this multiple of the largest count as 0, as rounding noise always
        does. It serves a preconditioner that magnifies that noise.
    """

    rank: int | None = None
    seed: int = 0
    cutoff: float = 0.0

    def __post_init__(self) -> None:
        rank = None if self.rank is None else _checks.count("rank", self.rank)
        seed = _checks.count("seed", self.seed, minimum=0)
        cutoff = _checks.number("cutoff", self.cutoff, below=1)
        _checks.store(self, rank=rank, seed=seed, cutoff=cutoff)

    def _slot_shapes(self, shape: tuple[int, ...]) -> Shapes:
        if len(shape) < 2 or self.rank is None or self.rank >= min(shape):
            return {}
        return {"sketch": (shape[1], sketch_width(shape, self.rank))}

    def _takes_stacks(self, matrix: Array) -> bool:
        is_sketched = bool(self._slot_shapes(matrix.shape))
        return _steps.takes_stacks(matrix, is_sketched, self.cutoff)

    def _factored(self, x: Array, slots: Leaves, step: int) -> tuple[Direction, Leaves]:
        if x.ndim < 2:
            return _flat(x), {}
        if self.rank is None or "sketch" not in slots:
            return _steps.exact_direction(x, self.cutoff), {}
        key = _keys.derive(self.seed, step)
        direction, sketch = _steps.sketched_direction(
            x, slots["sketch"], self.rank, key, step > 0, self.cutoff
        )
        return direction, {"sketch": sketch}


@storable("newton_schulz")
@dataclass(frozen=True)
class NewtonSchulz(Geometry):
    """``D = 0.2 * sqrt(max(m, n)) * newton_schulz(G)``, whose entries are about 0.2, as Adam's are.

    A vector counts as a matrix of one row.

    Parameters
    ----------
    steps : int
    polynomial : {"muon", "minimax"}
        As for `psd.newton_schulz`.
    """

    is_normalized = True
    steps: int = 5
    polynomial: str = "muon"

    def __post_init__(self) -> None:
        polynomial = _checks.choice("polynomial", self.polynomial, _newton_schulz.POLYNOMIALS)
        _checks.store(self, steps=_newton_schulz.checked_steps(self.steps), polynomial=polynomial)

    def _takes_stacks(self, matrix: Array) -> bool:
        return _kernels.has_small_kernel(matrix) or bool(_kernels.cuda_kernels(matrix))

    def _factored(self, x: Array, slots: Leaves, step: int) -> tuple[Direction, Leaves]:
        quintics = _newton_schulz.quintics(self.polynomial, self.steps)
        factor = _newton_schulz.iterate(x if x.ndim > 1 else x[None, :], quintics)
        factor = factor if x.ndim > 1 else factor[0, :]
        return Direction(factor, ADAM_RMS * max(x.shape[-2:]) ** 0.5), {}


@dataclass(frozen=True)
class FromFunction(Geometry):
    """A user's function from a vector or matrix to a direction of the same shape."""

    function: Callable[[Array], Array]

    def _factored(self, x: Array, slots: Leaves, step: int) -> tuple[Direction, Leaves]:
        # A copy, so that a function that works in place cannot reach the caller's gradient.
        result = self.function(namespace(x).asarray(x, copy=True))
        return Direction(checked_result("geometry", result, x)), {}


def checked_result(part: str, result: Any, x: Array) -> Array:
    """What a user's part returned for ``x``, in the dtype of ``x``."""
    result = _checks.floats(f"the {part}'s result", result)
    require_same_place({"the gradient": x, f"the {part}'s result": result})
    if result.shape != x.shape:
        raise ValueError(f"{part} returned shape {result.shape} for shape {x.shape}")
    return cast(result, x.dtype)


@storable("along_axis")
@dataclass(frozen=True)
class AlongAxis:
    """A geometry, for parameters whose outputs run along another axis than the first."""

    geometry: Any
    out_axis: int

    def __post_init__(self) -> None:
        _checks.store(self, out_axis=_checks.integer("out_axis", self.out_axis))


def matrix_shape(shape: tuple[int, ...], out_axis: int = 0) -> tuple[int, ...]:
    """The shape in which the parts see a parameter: a vector, or an ``out x rest`` matrix."""
    if len(shape) < 2:
        return (math.prod(shape),)
    if not -len(shape) <= out_axis < len(shape):
        raise ValueError(f"out_axis={out_axis} is no axis of a parameter of shape {tuple(shape)}")
    return shape[out_axis], math.prod(shape[:out_axis]) * math.prod(shape[out_axis:][1:])


def as_matrix(x: Array, out_axis: int = 0) -> Array:
    """``x`` in its `matrix_shape`."""
    if x.ndim == 2 and not out_axis:
        return x
    shape = matrix_shape(x.shape, out_axis)
    if out_axis and x.ndim > 1:
        x = namespace(x).moveaxis(x, out_axis, 0)
    return reshaped(x, shape)


def from_matrix(matrix: Array, shape: tuple[int, ...], out_axis: int) -> Array:
    """The inverse of `as_matrix`, for an array that had this shape."""
    if not out_axis or len(shape) < 2:
        return reshaped(matrix, shape)
    outputs_first = shape[out_axis], *shape[:out_axis], *shape[out_axis:][1:]
    return namespace(matrix).moveaxis(reshaped(matrix, outputs_first), 0, out_axis)


def factored_along(
    geometry: Geometry, out_axis: int, x: Array, slots: Leaves, step: int
) -> tuple[Direction, Leaves]:
    """A built-in geometry's direction for ``x``, with its entries in the same order."""
    matrix = as_matrix(x, out_axis)
    if x.ndim < 2 or out_axis % x.ndim == 0:
        return geometry._factored(matrix, slots, step)
    if out_axis % x.ndim < x.ndim - 1:
        direction, slots = geometry._factored(matrix, slots, step)
        return Direction(from_matrix(_kernels.form(direction), x.shape, out_axis)), slots
    # With the outputs last, the matrix is stored transposed. Only a sketch or a user's function
    # tells its rows from its columns, and needs a copy.
    stored = matrix.T
    if "sketch" not in slots and not isinstance(geometry, FromFunction):
        return geometry._factored(stored, slots, step)
    matrix = _kernels.contiguous(matrix)
    found, slots = geometry._factored(matrix, slots, step)
    dense = stored if found.dense is matrix else _kernels.contiguous(found.dense.T)
    return found._replace(dense=dense, left=found.right, right=found.left), slots
