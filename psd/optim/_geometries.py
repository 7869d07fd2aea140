"""Geometries: each turns a gradient into the steepest direction in its norm.

A geometry sees a parameter as a vector, or as one ``out x rest`` matrix.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from .. import _checks, _kernels, _keys
from .._backend import Array, cast, namespace, require_same_place
from .._foreign import Bridge
from .._kernels import Direction
from ..linalg import _newton_schulz, _steps
from ..linalg._randomized import sketch_width

# The usual root mean square of an Adam step, over its step size.
ADAM_RMS = 0.2


class Geometry:
    """The base of the geometries. One that keeps a sketch overrides `sketch_shape`."""

    out_axis = 0

    def bridged(self, bridge: Bridge) -> "Geometry":
        """The geometry with a user's function taken across a bridge.

        :meta private:
        """
        return self

    def sketch_shape(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """The shape of the sketch, which starts as zeros, if this geometry keeps one."""
        return None

    def direction(
        self, x: Array, sketch: Array | None, step: int
    ) -> tuple[Direction, Array | None]:
        """The steepest direction for the gradient ``x``, and the next sketch."""
        raise NotImplementedError


@dataclass(frozen=True)
class Euclidean(Geometry):
    """The gradient itself."""

    def direction(self, x: Array, sketch: Array | None, step: int) -> tuple[Direction, None]:
        """The gradient."""
        return Direction(x), None


@dataclass(frozen=True)
class MaxNorm(Geometry):
    """`psd.flat` over all the entries of a parameter."""

    def direction(self, x: Array, sketch: Array | None, step: int) -> tuple[Direction, None]:
        """The signs, weighted by the sum of the magnitudes."""
        xp = namespace(x)
        return Direction(xp.sign(x), xp.sum(xp.abs(x))), None


@dataclass(frozen=True)
class Spectral(Geometry):
    """The sharp operator for matrices, and `psd.flat` for vectors.

    Parameters
    ----------
    rank : int or None
        None is `psd.sharp`. A number is `psd.approx_sharp`, with a sketch that starts from the
        last step's right singular vectors.
    seed : int
        With the step count, chooses the noise that refreshes the sketch.
    """

    rank: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        rank = None if self.rank is None else _checks.count("rank", self.rank)
        _checks.store(self, rank=rank, seed=_checks.count("seed", self.seed, minimum=0))

    def sketch_shape(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """None where the rank covers the matrix."""
        if len(shape) < 2 or self.rank is None or self.rank >= min(shape):
            return None
        return shape[1], sketch_width(shape, self.rank)

    def direction(
        self, x: Array, sketch: Array | None, step: int
    ) -> tuple[Direction, Array | None]:
        """The sharp direction, and the next sketch."""
        if x.ndim < 2:
            return MaxNorm().direction(x, None, step)
        if sketch is None or self.rank is None:
            return _steps.exact_direction(x), None
        key = _keys.derive(self.seed, step)
        return _steps.sketched_direction(x, sketch, self.rank, key, is_warm=step > 0)


@dataclass(frozen=True)
class NewtonSchulz(Geometry):
    """`psd.newton_schulz` times ``0.2 * sqrt(max(m, n))``: entries of about 0.2, as Adam's are.

    A vector counts as a matrix of one row.
    """

    steps: int = 5
    polynomial: str = "muon"

    def __post_init__(self) -> None:
        polynomial = _checks.choice("polynomial", self.polynomial, _newton_schulz.POLYNOMIALS)
        _checks.store(self, steps=_newton_schulz.checked_steps(self.steps), polynomial=polynomial)

    def direction(self, x: Array, sketch: Array | None, step: int) -> tuple[Direction, None]:
        """The approximate polar factor, with its shape factor."""
        quintics = _newton_schulz.quintics(self.polynomial, self.steps)
        factor = _newton_schulz.iterate(x if x.ndim == 2 else x[None, :], quintics)
        return Direction(
            factor if x.ndim == 2 else factor[0, :], ADAM_RMS * max(x.shape) ** 0.5
        ), None


@dataclass(frozen=True)
class FromFunction(Geometry):
    """A user's function from a vector or matrix to a direction of the same shape."""

    function: Callable[[Array], Array]

    def bridged(self, bridge: Bridge) -> Geometry:
        """The function still gets arrays of the parameters' library."""
        return FromFunction(bridge.take(self.function))

    def direction(self, x: Array, sketch: Array | None, step: int) -> tuple[Direction, None]:
        """The function's value, checked."""
        # A copy, so that a function that works in place cannot reach the caller's gradient.
        argument = namespace(x).asarray(x, copy=True)
        result = _checks.floats("the geometry's result", self.function(argument))
        require_same_place({"the gradient": x, "the geometry's result": result})
        if result.shape != x.shape:
            raise ValueError(f"geometry returned shape {result.shape} for shape {x.shape}")
        return Direction(cast(result, x.dtype)), None


@dataclass(frozen=True)
class AlongAxis(Geometry):
    """Another geometry, for parameters whose outputs run along ``out_axis``.

    It sees a parameter in the order of its memory: as ``(before, out, after)``, or as
    ``(before, out)`` if nothing follows that axis.
    """

    geometry: Geometry
    out_axis: int

    def bridged(self, bridge: Bridge) -> Geometry:
        """That of the other geometry."""
        return replace(self, geometry=self.geometry.bridged(bridge))

    def sketch_shape(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """That of the ``out x rest`` matrix."""
        if len(shape) > 1:
            shape = shape[1], shape[0] * math.prod(shape[2:])
        return self.geometry.sketch_shape(shape)

    def direction(
        self, x: Array, sketch: Array | None, step: int
    ) -> tuple[Direction, Array | None]:
        """The direction for the ``out x rest`` matrix, laid out as ``x`` is."""
        if x.ndim == 3:
            return self._from_middle(x, sketch, step)
        # Without a sketch, these treat rows and columns alike.
        if x.ndim == 1 or (sketch is None and isinstance(self.geometry, Spectral | NewtonSchulz)):
            return self.geometry.direction(x, sketch, step)
        matrix = _kernels.contiguous(x.T)
        found, sketch = self.geometry.direction(matrix, sketch, step)
        dense = x if found.dense is matrix else _kernels.contiguous(found.dense.T)
        return found._replace(dense=dense, left=found.right, right=found.left), sketch

    def _from_middle(
        self, x: Array, sketch: Array | None, step: int
    ) -> tuple[Direction, Array | None]:
        xp, (before, out, after) = namespace(x), x.shape
        matrix = xp.reshape(xp.moveaxis(x, 1, 0), (out, before * after))
        direction, sketch = self.geometry.direction(matrix, sketch, step)
        formed = xp.reshape(_kernels.form(direction), (out, before, after))
        return Direction(xp.moveaxis(formed, 0, 1)), sketch
