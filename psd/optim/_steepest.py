"""Steepest descent: the one composition of momentum, preconditioner, geometry, length and decay."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from .. import _checks, _kernels
from .._backend import Array, namespace, on_host, zeros_like
from .._foreign import Bridge
from .._kernels import Moments
from .._tree import Leaves
from ._geometries import AlongAxis, Euclidean, FromFunction, Geometry, MaxNorm
from ._history import Momentum, Preconditioner, history_at
from ._optimizer import Optimizer, Rule
from ._schedules import LearningRate, checked_learning_rate, rate_at
from ._state import gradients_seen


def geometry_shape(shape: tuple[int, ...], out_axis: int = 0) -> tuple[int, ...]:
    """The shape in which a geometry sees a parameter."""
    if len(shape) < 2:
        return (math.prod(shape),)
    if out_axis == 0:
        return shape[0], math.prod(shape[1:])
    if not -len(shape) <= out_axis < len(shape):
        raise ValueError(f"out_axis={out_axis} is no axis of a parameter of shape {tuple(shape)}")
    before, after = math.prod(shape[:out_axis]), math.prod(shape[out_axis:][1:])
    return (before, shape[out_axis]) if after == 1 else (before, shape[out_axis], after)


def _reshaped(array: Array, shape: tuple[int, ...]) -> Array:
    if array is None or array.shape == shape:
        return array
    return namespace(array).reshape(array, shape)


@dataclass(frozen=True)
class Steepest(Optimizer):
    """The optimizer that `steepest` builds."""

    learning_rate: LearningRate
    geometry: Geometry
    momentum: Momentum | None
    preconditioner: Preconditioner | None
    rms: float | None
    weight_decay: float

    def names(self) -> Collection[str]:
        """The keys of a dict of learning rates."""
        return self.learning_rate if isinstance(self.learning_rate, Mapping) else ()

    def rules(self, params: Leaves) -> dict[str, Rule]:
        """The same rule for every parameter."""
        for name in params if self.names() else ():
            rate_at(self.learning_rate, name, 0)
        return dict.fromkeys(params, self)

    def slot_shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """The shapes of what a parameter remembers."""
        shapes = {"momentum": shape} if self.momentum else {}
        if self.preconditioner:
            shapes["square"] = shape
        sketch = self.geometry.sketch_shape(geometry_shape(shape, self.geometry.out_axis))
        return shapes if sketch is None else shapes | {"sketch": sketch}

    def bridged(self, bridge: Bridge) -> Rule:
        """With a geometry function that still gets the parameters' own kind of array."""
        geometry = self.geometry.bridged(bridge)
        return self if geometry is self.geometry else replace(self, geometry=geometry)

    def start(self, param: Array) -> Leaves:
        """Zeros: no gradient has been seen."""
        return {
            slot: zeros_like(param, shape) for slot, shape in self.slot_shapes(param.shape).items()
        }

    def move(
        self,
        name: str,
        param: Array,
        gradient: Array,
        slots: Leaves,
        step: int,
        **extras: Any,
    ) -> tuple[Array, Leaves, Array]:
        """One step of one parameter."""
        if extras and (unknown := extras.keys() - {"learning_rate"}):
            raise TypeError(f"this optimizer's step takes no {sorted(unknown)}")
        rates = checked_learning_rate(extras["learning_rate"]) if extras else self.learning_rate
        rate = rate_at(rates, name, step)
        keep, seen = 1 - rate * self.weight_decay, gradients_seen(slots, step)
        history = history_at(self.momentum, self.preconditioner, seen)
        moments, sketch = Moments(slots.get("momentum"), slots.get("square")), slots.get("sketch")
        is_one_pass = self.rms is None and not history.relative_damping
        if (isinstance(self.geometry, Euclidean) and is_one_pass) or 0 in param.shape:
            moved, moments, peak = _kernels.diagonal_step(
                param, gradient, moments, history, keep, rate
            )
        else:
            scaled, scale, moments, entering = _kernels.precondition(gradient, moments, history)
            if on_host(param) and not math.isfinite(entering):
                # A user's geometry might hide the fault, or never return from an SVD.
                return param, slots, entering
            shape = geometry_shape(param.shape, self.geometry.out_axis)
            direction, sketch = self.geometry.direction(_reshaped(scaled, shape), sketch, seen)
            moved, peak = _kernels.descend(
                _reshaped(param, shape), direction, _reshaped(scale, shape), keep, rate, self.rms
            )
            moved, peak = _reshaped(moved, param.shape), _kernels.tainted(peak, entering)
        new = {"momentum": moments.momentum, "square": moments.square, "sketch": sketch}
        return moved, {slot: new.get(slot, old) for slot, old in slots.items()}, peak


def has_stopped(rules: Mapping[str, Rule], first: int, last: int) -> bool:
    """Whether every parameter's step size is 0 at both of these steps."""
    return all(
        isinstance(rule, Steepest) and rate_at(rule.learning_rate, name, step) == 0
        for name, rule in rules.items()
        for step in (first, last)
    )


def steepest(
    learning_rate: LearningRate,
    geometry: Geometry | Callable[[Array], Array],
    *,
    momentum: Momentum | float | None = None,
    preconditioner: Preconditioner | None = None,
    rms: float | None = None,
    weight_decay: float = 0.0,
    out_axis: int = 0,
) -> Optimizer:
    """Steepest descent in any geometry. Every named optimizer is a call of this function.

    With ``M`` from the momentum and ``P`` from the preconditioner, a step is::

        D = geometry(M / P) / P
        W ← (1 - learning_rate * weight_decay) * W - learning_rate * D

    Parameters
    ----------
    learning_rate : float, schedule, or dict of those by parameter name
        A schedule is a function of the step count, from 0.
    geometry : function or Geometry
        From a gradient to the steepest direction. It gets a vector for a parameter of fewer than
        two axes, and otherwise an ``out x rest`` matrix.
    momentum : Momentum, float or None
        A number is the decay of a heavy ball.
    preconditioner : Preconditioner or None
    rms : float or None
        If given, ``D`` is scaled to this root mean square.
    weight_decay : float
    out_axis : int
        The axis that holds a parameter's outputs, if it has two or more: -1 for Flax's kernels,
        which are ``(in, out)`` and ``(kh, kw, in, out)``. The step is the one that the parameter
        would take with that axis moved to the front.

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
    if not isinstance(geometry, Geometry):
        if not callable(geometry) or isinstance(geometry, type):
            raise TypeError(f"geometry must be a function or a Geometry instance, not {geometry!r}")
        geometry = FromFunction(geometry)
    if _checks.integer("out_axis", out_axis) and not isinstance(geometry, Euclidean | MaxNorm):
        geometry = AlongAxis(geometry, int(out_axis))
    if momentum is not None and not isinstance(momentum, Momentum):
        momentum = Momentum(momentum)
    if preconditioner is not None and not isinstance(preconditioner, Preconditioner):
        raise TypeError(f"preconditioner must be a Preconditioner, not {preconditioner!r}")
    return Steepest(
        checked_learning_rate(learning_rate),
        geometry,
        momentum if momentum and momentum.decay else None,
        preconditioner,
        None if rms is None else _checks.number("rms", rms),
        _checks.number("weight_decay", weight_decay),
    )
