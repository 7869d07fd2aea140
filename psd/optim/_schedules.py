"""Step sizes: numbers, schedules, and dicts of those by parameter name."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from .. import _checks, _kernels
from .._kinds import storable

Schedule: TypeAlias = Callable[[int], float]
LearningRate: TypeAlias = float | Schedule | Mapping[str, float | Schedule]


def checked_learning_rate(value: Any, name: str = "learning_rate") -> LearningRate:
    """A learning rate in a plain form."""
    if isinstance(value, Mapping) and name == "learning_rate":
        rates: dict[str, Any] = {}
        for key, rate in value.items():
            rates[str(key)] = checked_learning_rate(rate, f"{name}[{key!r}]")
        return rates
    is_schedule = callable(value) and not isinstance(value, type)
    return value if is_schedule else _checks.number(name, value)


def rate_of(learning_rate: Any, name: str) -> Any:
    """The number or schedule of one parameter."""
    if not isinstance(learning_rate, dict):
        return learning_rate
    if name not in learning_rate:
        raise ValueError(f"learning_rate has no entry for {name!r}")
    return learning_rate[name]


def rate_at(learning_rate: LearningRate, name: str, step: int) -> float:
    """The step size of one parameter at one step."""
    rate = rate_of(learning_rate, name)
    return _kernels.called_afresh(_scheduled, rate, step) if callable(rate) else rate


def _scheduled(schedule: Schedule, step: int) -> float:
    return _checks.number(f"learning_rate({step})", schedule(step))


class _Warmed:
    """A schedule whose first steps are scaled down."""

    warmup: int

    def _full(self, step: int) -> float:
        raise NotImplementedError

    def __call__(self, step: int) -> float:
        """The step size at a step.

        Parameters
        ----------
        step : int
            Counted from 0.
        """
        return self._full(step) * min((step + 1) / (self.warmup + 1), 1.0)


@dataclass(frozen=True)
class _Annealing(_Warmed):
    peak: float
    steps: int
    hold: float = 0.0
    warmup: int = 0
    final: float = 0.0

    def __post_init__(self) -> None:
        _checks.store(
            self,
            peak=_checks.number("peak", self.peak),
            steps=_checks.count("steps", self.steps),
            hold=_checks.number("hold", self.hold, below=1),
            warmup=_checks.count("warmup", self.warmup, minimum=0),
            final=_checks.number("final", self.final),
        )

    def _shape(self, remaining: float) -> float:
        return remaining

    def _full(self, step: int) -> float:
        remaining = min(max((1 - step / self.steps) / (1 - self.hold), 0.0), 1.0)
        return self.final + (self.peak - self.final) * self._shape(remaining)


@storable("linear_decay")
@dataclass(frozen=True)
class LinearDecay(_Annealing):
    """Stay at ``peak`` for the share ``hold`` of ``steps``, then fall in a line to ``final``.

    Parameters
    ----------
    peak : float
        The largest step size.
    steps : int
        The step at which the fall ends.
    hold : float in [0, 1)
        The share of ``steps`` before the fall starts.
    warmup : int
        This many first steps are scaled down, by a factor that rises in a line.
    final : float
        The step size from ``steps`` on.

    Examples
    --------
    >>> schedule = psd.optim.LinearDecay(0.1, steps=4, hold=0.5)
    >>> [schedule(step) for step in range(6)]
    [0.1, 0.1, 0.1, 0.05, 0.0, 0.0]
    """


@storable("cosine_decay")
@dataclass(frozen=True)
class CosineDecay(_Annealing):
    """As `LinearDecay`, but falling along half a cosine wave.

    Parameters
    ----------
    peak : float
        The largest step size.
    steps : int
        The step at which the fall ends.
    hold : float in [0, 1)
        The share of ``steps`` before the fall starts.
    warmup : int
        This many first steps are scaled down, by a factor that rises in a line.
    final : float
        The step size from ``steps`` on.

    Examples
    --------
    >>> schedule = psd.optim.CosineDecay(1.0, steps=3)
    >>> [round(schedule(step), 2) for step in range(4)]
    [1.0, 0.75, 0.25, 0.0]
    """

    def _shape(self, remaining: float) -> float:
        return math.sin(math.pi / 2 * remaining) ** 2


@storable("exponential_decay")
@dataclass(frozen=True)
class ExponentialDecay(_Warmed):
    """Start at ``peak`` and halve every ``half_life`` steps.

    Parameters
    ----------
    peak : float
        The first step size, if there is no warm-up.
    half_life : int
        The step at which it has halved.
    warmup : int
        This many first steps are scaled down, by a factor that rises in a line.

    Examples
    --------
    >>> psd.optim.ExponentialDecay(0.8, half_life=10)(20)
    0.2
    """

    peak: float
    half_life: int
    warmup: int = 0

    def __post_init__(self) -> None:
        _checks.store(
            self,
            peak=_checks.number("peak", self.peak),
            half_life=_checks.count("half_life", self.half_life),
            warmup=_checks.count("warmup", self.warmup, minimum=0),
        )

    def _full(self, step: int) -> float:
        return self.peak * 0.5 ** (step / self.half_life)


@storable("inverse_time_decay")
@dataclass(frozen=True)
class InverseTimeDecay(ExponentialDecay):
    """``peak / (1 + step / half_life)``, the classical schedule of stochastic approximation.

    Parameters
    ----------
    peak : float
        The first step size, if there is no warm-up.
    half_life : int
        The step at which it has halved.
    warmup : int
        This many first steps are scaled down, by a factor that rises in a line.

    Examples
    --------
    >>> psd.optim.InverseTimeDecay(0.8, half_life=10)(30)
    0.2
    """

    def _full(self, step: int) -> float:
        return self.peak / (1 + step / self.half_life)
