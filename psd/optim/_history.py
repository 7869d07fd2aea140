"""The parts that remember past gradients: momentum and the diagonal preconditioner."""

from collections.abc import Callable
from dataclasses import dataclass

from .. import _checks, _kernels
from .._backend import Array, namespace, reshaped
from .._kernels import History, Moments, formulas
from .._kinds import storable
from .._tree import Leaves
from ._parts import Part, checked
from ._state import UNIT, Shapes

_NO_MOMENTUM, _NO_PRECONDITIONER = History()[:3], History()[3:8]


def unit_length(matrix: Array, peak: Array) -> tuple[Array, Array, Array]:
    """The `margins` of ``matrix / unit``, the unit, and the weight that gives that a norm of 1.

    The norm itself might overflow. A matrix that is zero or subnormal stays shorter.
    """
    xp, unit = namespace(matrix), peak + 16 * _kernels.smallest_normal(matrix)
    margins = _kernels.margins(matrix, unit)
    return margins, unit, (xp.sum(margins) / 2 + (1 - peak / unit)) ** -0.5


@storable("momentum")
@dataclass(frozen=True)
class Momentum(Part):
    """Follow ``M ← decay * M + G`` in place of the gradient ``G``.

    Parameters
    ----------
    decay : float in [0, 1)
    nesterov : bool
        Follow ``decay * M + G``. As in ``torch.optim``, the parameters are the look-ahead point.
    average : bool
        Divide by the sum of the weights, so that a steady gradient gives itself, as in Adam.
    normalize : bool
        Divide each gradient by its Frobenius norm first, so that a few large ones do not fill the
        momentum.
    """

    decay: float
    nesterov: bool = False
    average: bool = False
    normalize: bool = False

    @property
    def is_normalized(self) -> bool:
        """Whether the result's length ignores the gradient's."""
        return self.normalize

    def __post_init__(self) -> None:
        _checks.store(
            self,
            decay=_checks.number("momentum", self.decay, below=1),
            nesterov=_checks.flag("nesterov", self.nesterov),
            average=_checks.flag("average", self.average),
            normalize=_checks.flag("normalize", self.normalize),
        )

    def _slot_shapes(self, shape: tuple[int, ...]) -> Shapes:
        return {"momentum": shape}

    def _coefficients(self, step: int) -> tuple[float, float, float]:
        """How ``M`` decays, and how it and the gradient enter the step."""
        terms = step + 1 + self.nesterov
        scale = (1 - self.decay) / (1 - self.decay**terms) if self.average else 1.0
        blend = (scale * self.decay, scale) if self.nesterov else (scale, 0.0)
        return self.decay, *blend

    @checked
    def update(self, x: Array, slots: Leaves, step: int) -> tuple[Array, Leaves]:
        """Enter a gradient into the momentum.

        Parameters
        ----------
        x : array of shape (n,) or (m, n)
            The gradient.
        slots : dict of arrays
            From `init` or the last call.
        step : int
            How many gradients came before this one.

        Returns
        -------
        array, dict of arrays
            What to follow in place of the gradient, and the new slots.
        """
        if self.normalize:
            matrix = reshaped(x, (1, *x.shape)[-2:])
            _, unit, weight = unit_length(matrix, _kernels.largest_magnitude(x))
            x = weight * (x / unit)
        history = history_at(self, None, step, x)
        followed, _, moments, _ = _kernels.precondition(x, as_moments(slots), history)
        return followed, as_slots(moments)


@storable("preconditioner")
@dataclass(frozen=True)
class Preconditioner(Part):
    """Divide by ``P = sqrt(damping + sqrt(V))`` before the geometry and again after it.

    The slot ``"square"`` holds ``V``. Without damping, gradients of any size count, so it holds
    ``V / unit²``, where the slot ``"unit"`` follows the largest recent gradient.

    Parameters
    ----------
    decay : float in [0, 1), or None
        ``V ← decay * V + (1 - decay) * G * G``, as in RMSprop. With None, ``V ← V + G * G``, as
        in ADAgrad.
    damping : float
        Where ``P`` is 0, the step is 0.
    debias : bool
        Correct ``V`` for having started at 0, as in Adam.
    relative_damping : float
        Add this multiple of its mean to ``P``. Unlike ``damping`` it suits gradients of any size.
        That mean vanishes where most rows seldom have a gradient. So without ``damping``,
        ``2 * sqrt(unit) * idle**10`` joins it, where ``idle`` is the share of zeros in ``G``.
        And where ``G`` is 0, momentum below ``0.06 * sqrt(V)`` is stale and counts as 0.
    """

    decay: float | None
    damping: float = 1e-3
    debias: bool = False
    relative_damping: float = 0.0

    def __post_init__(self) -> None:
        _checks.store(
            self,
            decay=None if self.decay is None else _checks.number("decay", self.decay, below=1),
            damping=_checks.number("damping", self.damping),
            debias=_checks.flag("debias", self.debias),
            relative_damping=_checks.number("relative_damping", self.relative_damping),
        )
        if self.debias and self.decay is None:
            raise ValueError("debias needs a decay: a plain sum of squares has no bias")

    def _slot_shapes(self, shape: tuple[int, ...]) -> Shapes:
        return {"square": shape} if self.damping else {"square": shape, UNIT: (1,)}

    def _coefficients(self, step: int) -> tuple[float, float, float, float, float]:
        """How the gradient enters ``V``, and how ``V`` enters ``P``."""
        decay, gain = (1.0, 1.0) if self.decay is None else (self.decay, 1 - self.decay)
        correction = 1 / (1 - decay ** (step + 1)) if self.debias else 1.0
        return decay, gain, correction, self.damping, self.relative_damping

    def _with_unit(self, slots: Leaves) -> Leaves:
        """A checkpoint of version 1 has no unit, but the squares of the gradients themselves."""
        if self.damping or UNIT in slots:
            return slots
        square, xp = slots["square"], namespace(slots["square"])
        largest = _kernels.largest_magnitude(square) + _kernels.smallest_normal(square)
        return slots | {"square": square / largest, UNIT: xp.reshape(xp.sqrt(largest), (1,))}

    @checked
    def wrap(
        self, x: Array, slots: Leaves, step: int, gradient: Array, geometry: Callable[..., Array]
    ) -> tuple[Array, Leaves]:
        """Enter a gradient into ``V``, and take the geometry's direction between two divisions.

        Parameters
        ----------
        x : array of shape (n,) or (m, n)
            The momentum, or the gradient if there is none.
        slots : dict of arrays
            From `init` or the last call.
        step : int
            How many gradients came before this one.
        gradient : array of the shape of ``x``
        geometry : function
            From an array of that shape to its steepest direction.

        Returns
        -------
        array, dict of arrays
            ``geometry(x / P) / P``, and the new slots.
        """
        moments = as_moments(self._with_unit(slots))
        history = history_at(None, self, step, x)
        _, inverse, moments, peak = _kernels.precondition(gradient, moments, history)
        # Squares that overflow would give an inverse of 0, and hide the fault.
        inverse = _kernels.propagate_nan(inverse, peak)
        if self.relative_damping and not self.damping:
            xp = namespace(x)
            rms = formulas.damped_rms(xp, moments.square, history) * moments.unit
            x = formulas.without_stale(xp, x, gradient, rms)
        return geometry(x * inverse) * inverse, as_slots(moments)


def history_at(
    momentum: Momentum | None, preconditioner: Preconditioner | None, step: int, like: Array
) -> History:
    """Both parts as the coefficients that the kernels take, for arrays of this dtype."""
    first = momentum._coefficients(step) if momentum else _NO_MOMENTUM
    second = preconditioner._coefficients(step) if preconditioner else _NO_PRECONDITIONER
    smallest = _kernels.smallest_normal(like)
    # Beside gradients of norm 1, far larger numbers are negligible, and their squares subnormal.
    return History(
        *first, *second, 1.0, smallest**0.4 if momentum and momentum.normalize else smallest
    )


def as_moments(slots: Leaves) -> Moments:
    """The moments among a parameter's slots."""
    return Moments(slots.get("momentum"), slots.get("square"), slots.get(UNIT))


def as_slots(moments: Moments) -> Leaves:
    """The moments that are kept, by name."""
    slots = {} if moments.momentum is None else {"momentum": moments.momentum}
    if moments.square is not None:
        slots["square"] = moments.square
    if moments.unit is not None:
        slots[UNIT] = moments.unit
    return slots
