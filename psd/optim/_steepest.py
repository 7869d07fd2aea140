"""Steepest descent: the one composition of momentum, preconditioner, geometry, length and decay."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from .. import _checks
from .._kinds import storable
from .._tree import Leaves
from ._geometries import (
    AlongAxis,
    Euclidean,
    FromFunction,
    MaxNorm,
    NewtonSchulz,
    Spectral,
    matrix_shape,
)
from ._history import Momentum, Preconditioner
from ._kronecker import Kronecker
from ._moves import METHODS, ByParts, Empty, Entries, Matrices, Whitened
from ._optimizer import Group, Optimizer
from ._schedules import LearningRate, checked_learning_rate
from ._stacks import stacked
from ._state import PEAKS, Shapes

# A smaller damping is subnormal in float32, and might not keep a divisor above 0.
_LEAST_DAMPING = 2.0**-126
# A subclass may override the public methods, so it does not count.
_GEOMETRIES = Euclidean, MaxNorm, Spectral, NewtonSchulz, FromFunction
_BUILT_IN = Momentum, Preconditioner, Kronecker, *_GEOMETRIES


def _is_part(value: Any, role: str) -> bool:
    methods = getattr(value, "init", None), getattr(value, METHODS[role], None)
    return all(map(callable, methods)) and not isinstance(value, type)


@storable("steepest")
@dataclass(frozen=True)
class Steepest(Optimizer):
    """The optimizer that `steepest` builds."""

    learning_rate: LearningRate
    geometry: Any
    momentum: Any = None
    preconditioner: Any = None
    rms: float | None = None
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        momentum = self.momentum
        if momentum is not None and not _is_part(momentum, "momentum"):
            momentum = Momentum(momentum)
        if self.preconditioner is not None and not _is_part(self.preconditioner, "preconditioner"):
            raise TypeError(
                "preconditioner must be a Preconditioner, or an object with the methods init and "
                f"wrap, not {self.preconditioner!r}"
            )
        is_absent = type(momentum) is Momentum and not (momentum.decay or momentum.normalize)
        _checks.store(
            self,
            learning_rate=checked_learning_rate(self.learning_rate),
            momentum=None if is_absent else momentum,
            rms=None if self.rms is None else _checks.number("rms", self.rms),
            weight_decay=_checks.number("weight_decay", self.weight_decay),
        )
        self._geometry  # noqa: B018 (it checks the argument)

    @cached_property
    def _out_axis(self) -> int:
        return self.geometry.out_axis if isinstance(self.geometry, AlongAxis) else 0

    @cached_property
    def _geometry(self) -> Any:
        given = self.geometry.geometry if isinstance(self.geometry, AlongAxis) else self.geometry
        if _is_part(given, "geometry"):
            return given
        if not callable(given) or isinstance(given, type):
            raise TypeError(
                "geometry must be a function, a Geometry instance, or an object with the methods "
                f"init and direction, not {given!r}"
            )
        return FromFunction(given)

    @cached_property
    def _parts(self) -> dict[str, Any]:
        parts = self.momentum, self.preconditioner, self._geometry
        return {role: x for role, x in zip(METHODS, parts, strict=True) if x is not None}

    @cached_property
    def _diagonal(self) -> Preconditioner | None:
        """The preconditioner, if it is the one that shares a pass with the momentum."""
        return self.preconditioner if type(self.preconditioner) is Preconditioner else None

    @cached_property
    def _is_fused(self) -> bool:
        # Kronecker's pass is the one that normalises a gradient, and it takes no other axis.
        is_kronecker = type(self.preconditioner) is Kronecker
        if is_kronecker != getattr(self.momentum, "normalize", False):
            return False
        if is_kronecker and self._out_axis:
            return False
        return all(type(part) in _BUILT_IN for part in self._parts.values())

    @cached_property
    def _is_normalized(self) -> bool:
        parts = self._parts.values()
        return self.rms is not None or any(getattr(x, "is_normalized", False) for x in parts)

    @cached_property
    def _is_elementwise(self) -> bool:
        """Whether each entry's step depends on that entry alone."""
        if not self._is_fused or type(self._geometry) is not Euclidean or self._is_normalized:
            return False
        part = self.preconditioner
        return part is None or (part.damping >= _LEAST_DAMPING and not part.relative_damping)

    def _slot_shapes(self, shape: tuple[int, ...]) -> Shapes | None:
        if not self._is_fused:
            return None
        # The kernels take the moments in the parameter's own shape.
        shapes = self.momentum._slot_shapes(shape) if self.momentum else {}
        if self._diagonal:
            shapes |= self._diagonal._slot_shapes(shape)
        elif self.preconditioner:
            shapes |= self.preconditioner._slot_shapes(matrix_shape(shape))
        if not self._is_elementwise:
            shapes |= self._geometry._slot_shapes(matrix_shape(shape, self._out_axis))
        if self._is_normalized:
            shapes[PEAKS] = (2,)
        return shapes

    def _groups(self, params: Leaves) -> list[Group]:
        fused = Matrices if self.preconditioner is self._diagonal else Whitened
        kind = Entries if self._is_elementwise else fused if self._is_fused else ByParts
        alike: dict[Any, list[str]] = {}
        for name, x in params.items():
            shape = None if kind in (Entries, Whitened) else x.shape
            key = Empty if 0 in x.shape else kind, type(x), x.dtype, shape
            alike.setdefault(key, []).append(name)
        groups = []
        for (kind, *_), names in alike.items():
            while names:
                group = kind(self, {name: params[name] for name in names})
                group.names, names = names[: group.capacity], names[group.capacity :]
                groups.append(group)
        return groups or [Group(self, {})]


def steepest(
    learning_rate: LearningRate,
    geometry: Any,
    *,
    momentum: Any = None,
    preconditioner: Any = None,
    rms: float | None = None,
    weight_decay: float = 0.0,
    out_axis: int = 0,
    stack_axes: int = 0,
) -> Optimizer:
    """Steepest descent in any geometry. Every named optimizer is a call of this function.

    With ``M`` from the momentum and ``P`` from the preconditioner, a step is::

        D = geometry(M / P) / P
        W ← (1 - learning_rate * weight_decay) * W - learning_rate * D

    A step is normalised if ``rms`` is given, or with `NewtonSchulz` or `Kronecker`. Stale momentum
    would keep such a step at full length after the gradient ``G`` has vanished, so it fades::

        recent ← 0.9 * recent + 0.1 * max(abs(G))
        reference ← max(recent, 0.999 * reference - 10 * max(abs(G)))
        D ← D * min(1, 2 * recent / reference)

    The reference follows the gradient down, and the step stays whole, unless the gradient suddenly
    drops below a hundredth of it.

    Each part may be your own: an object with ``init`` and the method named below, which take and
    return what the built-in parts' do. A part sees a parameter of fewer than two axes as a
    vector, and any other as an ``out x rest`` matrix.

    Parameters
    ----------
    learning_rate : float, schedule, or dict of those by parameter name
        A schedule is a function of the step count, from 0.
    geometry : function, Geometry, or a part with ``direction``
        From a gradient to the steepest direction.
    momentum : float, Momentum, a part with ``update``, or None
        A number is the decay of a heavy ball.
    preconditioner : Preconditioner, Kronecker, a part with ``wrap``, or None
    rms : float or None
        If given, ``D`` is scaled to this root mean square.
    weight_decay : float
    out_axis : int
        The axis that holds a parameter's outputs, if it has two or more: -1 for Flax's kernels,
        which are ``(in, out)`` and ``(kh, kw, in, out)``. The step is the one that the parameter
        would take with that axis moved to the front.
    stack_axes : int
        This many leading axes count separate layers, experts or heads, each of which takes the
        step that it would take alone. With 1, a parameter ``(layers, out, in)`` is a stack of
        matrices and ``(layers, out)`` a stack of vectors. ``out_axis`` counts a member's own axes.

    Examples
    --------
    RMSspectral, rebuilt:

    >>> from psd.optim import Preconditioner, rmsspectral, steepest
    >>> def geometry(x):
    ...     return psd.approx_sharp(x, rank=30) if x.ndim == 2 else psd.flat(x)
    >>> ours = steepest(5e-4, geometry, preconditioner=Preconditioner(decay=0.95, damping=1e-3))
    >>> params = [np.zeros((3, 4)), np.zeros(3)]
    >>> grads = [np.arange(12.0).reshape(3, 4), np.arange(3.0)]
    >>> results = [opt.step(params, grads, opt.init(params))[0] for opt in (ours, rmsspectral())]
    >>> all(map(np.allclose, *results))
    True
    """
    rule = Steepest(learning_rate, geometry, momentum, preconditioner, rms, weight_decay)
    is_entrywise = isinstance(geometry, Euclidean | MaxNorm) and preconditioner is rule._diagonal
    ignores_axes = rule._is_fused and is_entrywise
    if _checks.integer("out_axis", out_axis) != 0 and not ignores_axes:
        rule = replace(rule, geometry=AlongAxis(geometry, out_axis))
    return stacked(rule, stack_axes)
