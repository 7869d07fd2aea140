"""The rules that remember past gradients: momentum and the diagonal preconditioner."""

from dataclasses import dataclass

from .. import _checks
from .._kernels import History

_NO_MOMENTUM = History()[:3]


@dataclass(frozen=True)
class Momentum:
    """Follow ``M ← decay * M + G`` in place of the gradient ``G``.

    Parameters
    ----------
    decay : float in [0, 1)
    nesterov : bool
        Follow ``decay * M + G``. As in ``torch.optim``, the parameters are the look-ahead point.
    average : bool
        Divide by the sum of the weights, so that a steady gradient gives itself, as in Adam.
    """

    decay: float
    nesterov: bool = False
    average: bool = False

    def __post_init__(self) -> None:
        _checks.store(
            self,
            decay=_checks.number("momentum", self.decay, below=1),
            nesterov=_checks.flag("nesterov", self.nesterov),
            average=_checks.flag("average", self.average),
        )

    def coefficients(self, step: int) -> tuple[float, float, float]:
        """How ``M`` decays, and how it and the gradient enter the step.

        :meta private:
        """
        terms = step + 1 + self.nesterov
        scale = (1 - self.decay) / (1 - self.decay**terms) if self.average else 1.0
        blend = (scale * self.decay, scale) if self.nesterov else (scale, 0.0)
        return self.decay, *blend


@dataclass(frozen=True)
class Preconditioner:
    """Divide by ``P = sqrt(damping + sqrt(V))`` before the geometry and again after it.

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

    def coefficients(self, step: int) -> tuple[float, float, float, float, float]:
        """How the gradient enters ``V``, and how ``V`` enters ``P``.

        :meta private:
        """
        decay, gain = (1.0, 1.0) if self.decay is None else (self.decay, 1 - self.decay)
        correction = 1 / (1 - decay ** (step + 1)) if self.debias else 1.0
        return decay, gain, correction, self.damping, self.relative_damping


def history_at(
    momentum: Momentum | None, preconditioner: Preconditioner | None, step: int
) -> History:
    """Both rules as the coefficients that the fused passes take."""
    first = momentum.coefficients(step) if momentum else _NO_MOMENTUM
    return History(*first, *(preconditioner.coefficients(step) if preconditioner else ()))
