"""Stepping a network as if its inputs and targets were standardised.

The change of coordinates is made in the first and last layers' parameters. So the data is not
copied, sparse rows stay sparse, and the parameters always apply to the data as it was given.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from .. import _checks
from .._backend import Array, asarray_like, namespace
from .._kinds import storable
from .._tree import Leaves

Numbers: TypeAlias = Any  # any sequence, kept as a tuple of floats
# The penalty pulls towards this. At 0, idle units' weights would become subnormal, which is slow.
_FLOOR = 1e-7


def _numbers(name: str, values: Any) -> Numbers:
    array = np.asarray(values, float)
    if array.ndim != 1 or not np.isfinite(array).all():
        raise ValueError(f"{name} must be a sequence of finite numbers")
    return tuple(array.tolist())


def inverse(values: Any) -> np.ndarray:
    """``1 / values``, and 0 for 0."""
    values = np.asarray(values, float)
    return np.divide(1, values, out=np.zeros_like(values), where=values != 0)


@storable("scaling")
@dataclass(frozen=True)
class Scaling:
    """The units of a network's inputs and outputs.

    Standardised parameters take ``(x - input_mean) / input_spread``, and their output is to be
    multiplied by ``output_spread`` and added to ``output_mean``. Raw ones do the same to ``x``.

    Parameters
    ----------
    first, last : str or None
        The prefixes of the two layers' ``"weight"`` and ``"bias"``, such as ``"0."``. None leaves
        that end of the network alone.
    input_mean, input_spread : sequences of length inputs, or 1 for all of them
        An input with a spread of 0 is constant, and its raw weights are 0. With an empty
        ``input_mean`` the layer need not be dense, nor have a bias.
    output_mean, output_spread : sequences of length outputs, or 1 for all of them
        An output with a spread of 0 is held at its mean.
    loss_units : sequence of length outputs, or 1
        The factor by which each output's loss exceeds that of a standardised one.
    """

    first: str | None = None
    input_mean: Numbers = field(default=(), repr=False)
    input_spread: Numbers = field(default=(), repr=False)
    last: str | None = None
    output_mean: Numbers = field(default=(), repr=False)
    output_spread: Numbers = field(default=(), repr=False)
    loss_units: Numbers = field(default=(1.0,), repr=False)

    def __post_init__(self) -> None:
        for name in "input_mean", "input_spread", "output_mean", "output_spread", "loss_units":
            _checks.store(self, **{name: _numbers(name, getattr(self, name))})


class Coordinates:
    """The conversions of a `Scaling`, for parameters with the dtype and device of ``like``."""

    def __init__(self, scaling: Scaling, like: Array) -> None:
        def vector(values: Any) -> Array:
            return asarray_like(np.asarray(values), like, like.dtype)

        self.xp, self.first, self.last = namespace(like), scaling.first, scaling.last
        self.mean = vector(scaling.input_mean) if scaling.input_mean else None
        self.spread, self.gain = vector(scaling.input_spread), vector(inverse(scaling.input_spread))
        self.offset, self.size = vector(scaling.output_mean), vector(scaling.output_spread)
        self.inverse_size = vector(inverse(scaling.output_spread))
        self.loss_unit = float(np.mean(scaling.loss_units)) or 1.0
        if self.last:
            # Each row of the last layer serves one output, so it takes that output's unit.
            self.last_gain = vector(scaling.output_spread * inverse(scaling.loss_units))

    def standardized(self, params: Leaves) -> Leaves:
        """From raw parameters."""
        params = dict(params)
        if self.last:
            weight, bias = _names(self.last)
            params[weight] = params[weight] * self.inverse_size[:, None]
            params[bias] = (params[bias] - self.offset) * self.inverse_size
        if self.first:
            weight, bias = _names(self.first)
            if self.mean is not None:
                params[bias] = params[bias] + self.xp.vecdot(params[weight], self.mean)
            params[weight] = params[weight] * self.spread
        return params

    def raw(self, params: Leaves) -> Leaves:
        """From standardised parameters."""
        params = dict(params)
        if self.first:
            weight, bias = _names(self.first)
            params[weight] = params[weight] * self.gain
            if self.mean is not None:
                params[bias] = params[bias] - self.xp.vecdot(params[weight], self.mean)
        if self.last:
            weight, bias = _names(self.last)
            params[weight] = params[weight] * self.size[:, None]
            params[bias] = params[bias] * self.size + self.offset
        return params

    def gradients(self, raw: Leaves) -> Leaves:
        """Those of the standardised loss for the standardised parameters, from the raw ones."""
        grads = dict(raw)
        if self.loss_unit != 1:
            grads = {name: gradient / self.loss_unit for name, gradient in raw.items()}
        if self.last:
            weight, bias = _names(self.last)
            grads[weight] = raw[weight] * self.last_gain[:, None]
            grads[bias] = raw[bias] * self.last_gain
        if self.first:
            weight, bias = _names(self.first)
            if self.mean is None:
                grads[weight] = grads[weight] * self.gain
            else:
                # In this order it makes only one new matrix.
                centred = grads[bias][:, None] * -self.mean
                centred += grads[weight]
                centred *= self.gain
                grads[weight] = centred
        return grads


def _names(prefix: str) -> tuple[str, str]:
    return prefix + "weight", prefix + "bias"


@storable("standardized")
@dataclass(frozen=True)
class Standardized:
    """An optimizer that steps a network as if its inputs and targets were standardised.

    It is `psd.fit`'s default for a network on a table. With ``W`` a weight in the standardised
    coordinates, ``G`` its gradient there, and ``t`` the step, the inner optimizer follows::

        noise = min(sqrt(2 * loss / sum(loss_units)), 1)
        G + (penalty + noise_penalty * noise * min(t / warmup, 1)) * W

    For a regression, ``noise`` is the root mean square of the standardised residuals. So the
    second penalty holds back a network on noisy data, and vanishes on data that it can fit
    exactly, as in the square-root lasso. Biases are not penalised.

    Parameters
    ----------
    optimizer : Optimizer
        One of psd's own. Its state is the whole state.
    scaling : Scaling
    penalty, noise_penalty : float
    warmup : int
        The steps over which the second penalty rises, while the residuals are not yet just noise.

    Examples
    --------
    >>> scaling = psd.optim.Scaling("0.", input_mean=[2000], input_spread=[10])
    >>> opt = psd.optim.Standardized(psd.optim.sgd(1.0), scaling)
    >>> net, years = psd.models.MLP([1, 1], loss="squared_error"), np.array([[1990], [2010]])
    >>> start = {"0.weight": np.zeros((1, 1)), "0.bias": np.zeros(1)}
    >>> run = psd.fit(net, years, np.array([3, 5]), params=start, optimizer=opt, steps=1)
    >>> net.predict(run.params, years).round(6)
    array([3., 5.])
    """

    optimizer: Any
    scaling: Scaling
    penalty: float = 0.0
    noise_penalty: float = 0.0
    warmup: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.scaling, Scaling):
            raise TypeError(f"scaling must be a Scaling, not {self.scaling!r}")
        _checks.store(
            self,
            penalty=_checks.number("penalty", self.penalty),
            noise_penalty=_checks.number("noise_penalty", self.noise_penalty),
            warmup=_checks.count("warmup", self.warmup, minimum=0),
        )

    def init(self, params: Leaves) -> Any:
        """The inner optimizer's state before the first step.

        Parameters
        ----------
        params : dict of arrays
        """
        return self.optimizer.init(params)

    def step(
        self, params: Leaves, grads: Leaves, state: Any, loss: Any = None, **extras: Any
    ) -> tuple[Leaves, Any]:
        """The new raw parameters, and the new state.

        Parameters
        ----------
        params, grads : dicts of arrays
            In raw coordinates, as the network takes and gives them.
        state : State
        loss : number or None
            The batch's. Without it there is no noise penalty.
        **extras
            For the inner optimizer.
        """
        step = self._around(lambda *args: self.optimizer.step(*args[:3], **args[3]), params)
        return step(params, grads, state, extras | {"loss": loss})

    def _around(self, inner: Callable[..., Any], params: Leaves) -> Callable[..., Any]:
        """The step as a loop calls it, given the inner optimizer's in that form."""
        for prefix in filter(None, (self.scaling.first, self.scaling.last)):
            if prefix + "weight" not in params:
                raise ValueError(
                    f"scaling names the layer {prefix!r}, but params has {list(params)}"
                )
        coordinates = Coordinates(self.scaling, next(iter(params.values())))

        # The inner step reports an overflow, with the parameter's name.
        @np.errstate(over="ignore", invalid="ignore")
        def step(params: Leaves, grads: Leaves, state: Any, extras: dict[str, Any]) -> Any:
            extras = dict(extras)
            params, grads = coordinates.standardized(params), coordinates.gradients(grads)
            strength = self._strength(extras.pop("loss", None), state, next(iter(params.values())))
            for name, param in params.items() if self.penalty or self.noise_penalty else ():
                # Behind a normalisation, the size of the weights has passed to its scale.
                if param.ndim > 1 or name.endswith(".scale"):
                    grads[name] = grads[name] + strength * (param - _FLOOR)
            moved, *rest = inner(params, grads, state, extras)
            return coordinates.raw(moved), *rest

        return step

    def _strength(self, loss: Any, state: Any, like: Array) -> Any:
        if loss is None or not self.noise_penalty:
            return self.penalty
        # The loss stays on its device, so that a GPU is not waited for.
        xp, share = namespace(like), min((int(state.step) + 1) / (self.warmup + 1), 1)
        square = xp.asarray(loss, dtype=like.dtype) * (2 / (sum(self.scaling.loss_units) or 1))
        noise = xp.sqrt(xp.minimum(xp.abs(square), xp.ones_like(square)))
        return self.penalty + self.noise_penalty * share * noise
