"""Newton's method and its approximations: steps that see all the parameters as one vector."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from .. import _checks, _kernels
from .._backend import Array, cast, identity_like, namespace, require_same_place
from .._kinds import storable
from .._tree import Leaves
from ..linalg._symmetric import symmetric_spectrum
from ._named import sgd
from ._optimizer import Group, Optimizer, Peaks, Request
from ._packing import Packing
from ._schedules import LearningRate
from ._steepest import Steepest

# A step diagonalises the Hessian: seconds at this size, and eight times more for each doubling.
MAX_NEWTON_SIZE = 4096
_TREATMENTS = ("error", "absolute")


def _restricted(hessian: Array, free: Array) -> Array:
    """The free entries' Hessian. The others get a curvature of its size, and are decoupled."""
    xp, inner = namespace(hessian), hessian * free * free[:, None]
    size = _kernels.largest_magnitude(inner)
    return inner + identity_like(inner) * (1 - free) * xp.where(size > 0, size, 1.0)


def _checked_operator(name: str, value: Any, gradient: Array, ndims: tuple[int, ...]) -> Array:
    operator, shapes = _checks.floats(name, value), [gradient.shape * ndim for ndim in ndims]
    require_same_place({"params": gradient, name: operator})
    if operator.shape not in shapes:
        raise ValueError(
            f"{name} must have shape {' or '.join(map(str, shapes))}, for all the parameters "
            f"flattened in order, not {operator.shape}"
        )
    return operator


@dataclass(frozen=True, eq=False)
class _OnOneVector(Optimizer):
    """Gradient descent along a direction that is computed from all the gradients together."""

    descent: Any
    _keyword: ClassVar[str]  # of the extra that a step takes

    def __post_init__(self) -> None:
        if not isinstance(self.descent, Steepest):
            raise TypeError(f"descent must come from sgd, not {self.descent!r}")

    def _direction(self, x: Array, gradient: Array, free: Array | None, request: Request) -> Array:
        """What takes the gradient's place.

        If some parameters have no gradient, ``free`` is 0 at their entries and 1 at the others.
        """
        raise NotImplementedError

    def _groups(self, params: Leaves) -> list[Group]:
        return [_Joint(self, params)]


class _Joint(Group):
    """All the parameters of a rule that sees them as one vector."""

    def __init__(self, optimizer: _OnOneVector, params: Leaves) -> None:
        super().__init__(optimizer.descent, params)
        self.direction, self.keywords = optimizer._direction, frozenset({optimizer._keyword})
        self.descents = self.rule._groups(params)

    def advance(
        self, params: Leaves, grads: Leaves, slots: Any, step: int, peaks: Peaks, request: Request
    ) -> None:
        own = {name: params[name] for name in self.names}
        if not (grads := {name: grads[name] for name in own if name in grads}):
            return
        packing = Packing(own)
        x, gradient, free = packing.pack(own), packing.pack(grads), packing.free_entries(grads)
        # Mixing would spread a fault, and the wrong parameter would get the blame.
        if all(math.isfinite(_kernels.largest_magnitude(v)) for v in (x, gradient)):
            with np.errstate(all="ignore"):
                directions = packing.unpack(self.direction(x, gradient, free, request))
            grads = {name: directions[name] for name in grads}
        for group in self.descents:
            group.advance(params, grads, slots, step, peaks, request)


@storable("newton")
@dataclass(frozen=True)
class Newton(_OnOneVector):
    """The optimizer that `newton` builds."""

    _keyword = "hessian"
    damping: float
    indefinite: str

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.choice("indefinite", self.indefinite, _TREATMENTS)
        _checks.store(self, damping=_checks.number("damping", self.damping))

    def _groups(self, params: Leaves) -> list[Group]:
        """Refuses too many parameters, before anyone has built their Hessian."""
        if (size := sum(math.prod(param.shape) for param in params.values())) > MAX_NEWTON_SIZE:
            raise ValueError(
                f"newton takes at most {MAX_NEWTON_SIZE:,} parameters in all, not {size:,}: "
                "a step costs the cube of their number. Try preconditioned, with a diagonal"
            )
        return super()._groups(params)

    def _direction(self, x: Array, gradient: Array, free: Array | None, request: Request) -> Array:
        """The gradient, divided by the curvature along each eigenvector."""
        if (given := request.extras.get("hessian")) is None:
            raise TypeError("newton's step needs hessian=; in fit, return it from extras=")
        hessian, xp = _checked_operator("hessian", given, gradient, (2,)), namespace(x)
        hessian = hessian if free is None else _restricted(hessian, cast(free, hessian.dtype))
        values, vectors = symmetric_spectrum("hessian", hessian)
        values = (xp.abs(values) if self.indefinite == "absolute" else values) + self.damping
        if self.indefinite == "error" and (least := float(values[0])) <= 0:
            raise ValueError(
                f"hessian is {'singular' if least == 0 else 'not positive definite'}: with the "
                f"damping, its least eigenvalue is {least:.3g}. "
                'Raise damping=, or use indefinite="absolute"'
            )
        return vectors @ (
            cast(gradient, xp.float64) @ vectors / xp.where(values > 0, values, math.inf)
        )


@storable("preconditioned")
@dataclass(frozen=True, eq=False)
class Preconditioned(_OnOneVector):
    """The optimizer that `preconditioned` builds."""

    _keyword = "preconditioner"
    preconditioner: Array | Callable[[Array], Array] | None

    def _direction(self, x: Array, gradient: Array, free: Array | None, request: Request) -> Array:
        """``Q`` times the gradient."""
        q, xp = request.extras.get("preconditioner"), namespace(x)
        if q is None:
            q = request.bridge.take(self.preconditioner) if request.bridge else self.preconditioner
        if q is None:
            raise TypeError("this step needs preconditioner=; in fit, return it from extras=")
        q = _checked_operator("preconditioner", q(x) if callable(q) else q, gradient, (1, 2))
        size = _checks.require_finite("preconditioner", _kernels.largest_magnitude(q))
        direction = q * gradient if q.ndim == 1 else q @ gradient
        # A full test of definiteness would cost more than the step; this is what it guards.
        rounding = float(xp.finfo(q.dtype).eps) * size * xp.sum(xp.abs(gradient)) ** 2
        if xp.min(q) < 0 if q.ndim == 1 else xp.sum(gradient * direction) < -rounding:
            raise ValueError("preconditioner must be positive semidefinite, or steps go uphill")
        return direction


def newton(
    learning_rate: LearningRate = 1.0, damping: float = 0.0, indefinite: str = "error"
) -> Optimizer:
    """Newton's method: ``x ← x - learning_rate * inverse(H + damping * I) @ gradient``.

    Each step takes ``hessian=``, a symmetric matrix over all the parameters, each flattened by rows
    and joined in order. They may have 4,096 entries in all. Within a `partition`, it is over the
    parameters of this optimizer's group. A parameter whose gradient is None keeps its rows and
    columns, and the step is Newton's for the others.

    Parameters
    ----------
    learning_rate : float, schedule, or dict of those by parameter name
    damping : float
        Added to every eigenvalue.
    indefinite : {"error", "absolute"}
        What to do if the damped Hessian is singular to rounding, or has a negative eigenvalue:
        raise a ValueError, or use the eigenvalues' magnitudes. The second goes downhill from a
        saddle, and without damping does not move where there is no curvature.

    Examples
    --------
    >>> a, x = np.array([[2.0, 1.0], [1.0, 3.0]]), np.zeros(2)
    >>> opt = psd.optim.newton()
    >>> opt.step(x, a @ (x - [1, 2]), opt.init(x), hessian=a)[0]
    array([1., 2.])
    """
    return Newton(sgd(learning_rate), damping, indefinite)


def preconditioned(learning_rate: LearningRate, preconditioner: Any = None) -> Optimizer:
    """Descent with your own preconditioner: ``x ← x - learning_rate * Q(x) @ gradient``.

    ``x`` is all the parameters, flattened and joined as for `newton`. ``Q`` should approximate the
    inverse of the Hessian.

    Parameters
    ----------
    learning_rate : float, schedule, or dict of those by parameter name
    preconditioner : array of shape (n, n) or (n,), function, or None
        ``Q``, its diagonal, or a function from ``x`` to either. ``preconditioner=`` in a step
        replaces it for that step, and is needed if this is None.

    Examples
    --------
    >>> curvatures, x = np.array([100.0, 1.0]), np.ones(2)
    >>> opt = psd.optim.preconditioned(0.5, 1 / curvatures)
    >>> opt.step(x, curvatures * x, opt.init(x))[0]
    array([0.5, 0.5])
    """
    if preconditioner is not None and not callable(preconditioner):
        # A copy, so that the optimizer stays frozen.
        matrix = _checks.floats("preconditioner", preconditioner)
        preconditioner = namespace(matrix).asarray(matrix, copy=True)
    return Preconditioned(sgd(learning_rate), preconditioner)
