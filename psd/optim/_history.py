"""The parts that remember past gradients: momentum and the diagonal preconditioner."""

from collections.abc import Callable
from dataclasses import dataclass

from .. import _checks, _kernels
from .._backend import Array, namespace
from .._kernels import History, formulas
from .._kernels.kronecker import unit_length
from .._kernels.steps import Moments
from .._kinds import storable
from .._tree import Leaves
from ._parts import Part, checked
from ._state import UNIT, Shapes

_MOMENTS = "momentum", "square", UNIT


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
            x, _ = unit_length(x, _kernels.largest_magnitude(x))
        history = histories(self, None, x)(step)
        followed, _, moments, _ = _kernels.precondition(x, as_moments(slots), history)
        return followed, put_moments({}, moments)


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
        history = histories(None, self, x)(step)
        _, inverse, moments, peak = _kernels.precondition(gradient, moments, history)
        # Squares that overflow would give an inverse of 0, and hide the fault.
        inverse = _kernels.propagate_nan(inverse, peak)
        if self.relative_damping and not self.damping:
            xp, (_, square, unit) = namespace(x), moments
            rms = formulas.damped_rms(xp, square, history) * unit
            x = formulas.without_stale(xp, x, gradient, rms)
        return geometry(x * inverse) * inverse, put_moments({}, moments)


def histories(
    momentum: Momentum | None, preconditioner: Preconditioner | None, like: Array
) -> Callable[[int], History]:
    """From a step to the coefficients that the kernels take for both parts, in this dtype."""
    first, second = momentum or Momentum(0.0), preconditioner or Preconditioner(0.0)
    decay, gain = (1.0, 1.0) if second.decay is None else (second.decay, 1 - second.decay)
    # Beside gradients of norm 1, far larger numbers are negligible, and their squares subnormal.
    smallest = _kernels.smallest_normal(like) ** (0.4 if first.normalize else 1)
    constants = second.damping, second.relative_damping, 1.0, smallest

    def history(step: int) -> History:
        terms = step + 1 + first.nesterov
        scale = (1 - first.decay) / (1 - first.decay**terms) if first.average else 1.0
        blend = (scale * first.decay, scale) if first.nesterov else (scale, 0.0)
        correction = 1 / (1 - decay ** (step + 1)) if second.debias else 1.0
        return History._make((first.decay, *blend, decay, gain, correction, *constants))

    fixed = history(0)
    return history if first.average or second.debias else lambda step: fixed


def as_moments(slots: Leaves) -> Moments:
    """The moments among a parameter's slots."""
    return slots.get("momentum"), slots.get("square"), slots.get(UNIT)


def put_moments(slots: Leaves, moments: Moments) -> Leaves:
    """Put the moments that are kept into the slots, and return those."""
    for i, x in enumerate(moments):
        if x is not None:
            slots[_MOMENTS[i]] = x
    return slots
