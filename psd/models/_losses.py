"""What a network minimises: its loss, the rows' weights and the penalty."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from .. import _checks, _kernels, _tree
from .._backend import Array, cast, device_of, holds_floats, namespace, require_same_place, reshaped
from .._tree import Leaves
from ._layers import Shape
from ._rows import chunks, finite_range
from ._sequential import is_pair

LossFunction: TypeAlias = Callable[[Array, Array], tuple[Array, Array]]
Penalty: TypeAlias = float | Callable[[Leaves], tuple[Any, Mapping[str, Array]]]

# How far a row's probabilities may sum from 1. It admits a table that is rounded to two digits.
_SUM_TOLERANCE = 0.05


class Loss:
    """A loss on outputs of shape (rows, width)."""

    def check(self, y: Array, width: int) -> None:
        """Refuse targets that this loss cannot take. One for each output, unless overridden."""
        if math.prod(y.shape[1:]) != width:
            raise ValueError(f"y must have shape (rows, {width}), not {y.shape}")
        finite_range("y", y)

    def terms_and_gradient(self, outputs: Array, y: Array) -> tuple[Array, Array]:
        """A matrix whose rows add up to the rows' losses, and their gradients for the outputs."""
        raise NotImplementedError

    def smoothed(self, y: Array, outputs: Array, share: float) -> Array:
        """Targets of which this share is spread evenly over the classes."""
        raise NotImplementedError

    def predict(self, outputs: Array) -> Array:
        """What the outputs say the targets are."""
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def of_interest(self, outputs: Array) -> Array:
        """1 for the outputs that make each row's prediction, and 0 for the others."""
        return namespace(outputs).ones_like(outputs)

    def scores(self, outputs: Array, y: Array) -> dict[str, Array]:
        """For the loss, and for classes the accuracy, a matrix whose rows add up to the rows'."""
        return {"loss": self.terms_and_gradient(outputs, y)[0]}


def _like_outputs(y: Array, outputs: Array) -> Array:
    return reshaped(cast(y, outputs.dtype), outputs.shape)


def _is_soft(y: Array) -> bool:
    return y.ndim == 2 and y.shape[1] > 1


def _require_probabilities(y: Array) -> None:
    if (low := finite_range("y", y)[0]) < 0:
        raise ValueError(f"y must hold probabilities, but holds {low:g}")
    xp = namespace(y)
    for chunk in chunks(y):
        low, high = finite_range("y", xp.sum(cast(chunk, xp.float64), axis=1))
        if abs((worst := low if 1 - low > high - 1 else high) - 1) > _SUM_TOLERANCE:
            raise ValueError(
                f"each row of y must hold probabilities that sum to 1, but one sums to {worst:g}; "
                'for labels that do not exclude each other, use loss="logistic"'
            )


class CrossEntropy(Loss):
    """Softmax cross-entropy, for class numbers or for each class's probability."""

    def check(self, y: Array, width: int) -> None:
        """For each row, a whole number below the number of outputs, or as many probabilities."""
        if y.shape[1:] == (width,) and width > 1:
            return _require_probabilities(y)
        if y.shape[1:] not in ((), (1,)):
            raise ValueError(
                f"y must hold one class number for each row, or {width} probabilities, "
                f"not have shape {y.shape}"
            )
        (low, high), xp = finite_range("y", y), namespace(y)
        if low < 0 or high >= width:
            raise ValueError(f"y must hold classes from 0 to {width - 1}, not {low:g} to {high:g}")
        if holds_floats(y) and any(xp.any(c != xp.floor(c)) for c in chunks(y)):
            raise ValueError("y must hold class numbers, but some are not whole")

    def _classes(self, y: Array) -> Array:
        if _is_soft(y):
            return namespace(y).argmax(cast(y, namespace(y).float64), axis=1)
        return cast(y[:, 0] if y.ndim == 2 else y, namespace(y).int64)

    def terms_and_gradient(self, outputs: Array, y: Array) -> tuple[Array, Array]:
        y = self.smoothed(y, outputs, 0.0) if _is_soft(y) else self._classes(y)
        losses, gradient = _kernels.cross_entropy(outputs, y)
        return losses[:, None], gradient

    def smoothed(self, y: Array, outputs: Array, share: float) -> Array:
        xp, width = namespace(y), outputs.shape[1]
        if not _is_soft(y):
            y = self._classes(y)[:, None] == xp.arange(width, dtype=xp.int64, device=device_of(y))
        y = cast(y, outputs.dtype)
        return y * ((1 - share) / xp.sum(y, axis=1, keepdims=True)) + share / width

    def predict(self, outputs: Array) -> Array:
        """The class with the largest output."""
        return _kernels.argmax(outputs)

    def of_interest(self, outputs: Array) -> Array:
        return self.smoothed(self.predict(outputs), outputs, 0.0)

    def scores(self, outputs: Array, y: Array) -> dict[str, Array]:
        hits = self.predict(outputs) == self._classes(y)
        return super().scores(outputs, y) | {"accuracy": hits[:, None]}


class LogisticLoss(Loss):
    """``log(1 + exp(-y h))`` for each output, with labels 0 and 1 or -1 and 1, or probabilities."""

    def check(self, y: Array, width: int) -> None:
        """Targets in [0, 1], or all -1 and 1."""
        super().check(y, width)
        (low, high), xp = finite_range("y", y), namespace(y)
        if high > 1 or (low < 0 and any(xp.any(xp.abs(c) != 1) for c in chunks(y))):
            raise ValueError(
                f"y must lie in [0, 1] or be all -1 and 1, not span {low:g} to {high:g}"
            )

    def terms_and_gradient(self, outputs: Array, y: Array) -> tuple[Array, Array]:
        xp, y = namespace(outputs), self.smoothed(y, outputs, 0.0)
        # By the odds of the less likely label, which stay accurate where a probability rounds to 1.
        odds, is_positive = xp.exp(-xp.abs(outputs)), outputs > 0
        slope, rest = xp.where(is_positive, 1 - y, -y), odds / (1 + odds)
        return slope * outputs + xp.log1p(odds), slope + xp.where(is_positive, -rest, rest)

    def smoothed(self, y: Array, outputs: Array, share: float) -> Array:
        y = _like_outputs(y, outputs)
        y = namespace(y).where(y < 0, 0.0, y)
        return (1 - share) * y + share / 2 if share else y

    def predict(self, outputs: Array) -> Array:
        """1 where the output is positive, and 0 elsewhere."""
        return super().predict(cast(outputs > 0, namespace(outputs).int64))

    def scores(self, outputs: Array, y: Array) -> dict[str, Array]:
        xp, hits = namespace(outputs), (outputs > 0) == (_like_outputs(y, outputs) > 0.5)
        accuracy = xp.mean(cast(hits, xp.float64), axis=1, keepdims=True)
        return super().scores(outputs, y) | {"accuracy": accuracy}


class SquaredError(Loss):
    """Half the squared distance between a row's outputs and its targets."""

    def terms_and_gradient(self, outputs: Array, y: Array) -> tuple[Array, Array]:
        # Rounding the targets to float32 would hide errors that are small beside their offset.
        wide = outputs if y.dtype == outputs.dtype else cast(outputs, namespace(y).float64)
        difference = cast(wide - _like_outputs(y, wide), outputs.dtype)
        return difference * difference / 2, difference


class PoissonLoss(Loss):
    """Half the Poisson deviance, ``y log(y / m) - y + m``, for the mean ``m = exp(output)``."""

    def check(self, y: Array, width: int) -> None:
        """Counts or rates, which are not negative."""
        super().check(y, width)
        if (low := finite_range("y", y)[0]) < 0:
            raise ValueError(f"y must not be negative under the Poisson loss, but holds {low:g}")

    def terms_and_gradient(self, outputs: Array, y: Array) -> tuple[Array, Array]:
        xp = namespace(outputs)
        # For large counts the terms nearly cancel, and float32 would keep only their rounding.
        log_means = cast(outputs, xp.float64)
        y = _like_outputs(y, log_means)
        excess = xp.exp(log_means) - y
        terms = excess + y * (xp.log(xp.where(y > 0, y, 1.0)) - log_means)
        return cast(terms, outputs.dtype), cast(excess, outputs.dtype)

    def predict(self, outputs: Array) -> Array:
        """The mean."""
        return super().predict(namespace(outputs).exp(outputs))


@dataclass(frozen=True)
class UsersLoss(Loss):
    """A user's function, which takes outputs with rows of ``shape``."""

    function: LossFunction
    shape: Shape

    def check(self, y: Array, width: int) -> None:
        """Any targets will do. NaN might mark a missing one."""

    def terms_and_gradient(self, outputs: Array, y: Array) -> tuple[Array, Array]:
        rows = outputs.shape[0]
        shape = rows, *self.shape
        # Beside outputs of shape (rows, 1), a flat y would be broadcast to (rows, rows).
        y = y[:, None] if y.ndim == 1 and self.shape == (1,) else y
        if not is_pair(result := self.function(reshaped(outputs, shape), y)):
            raise TypeError("loss must return (losses, gradient)")
        terms = _checks.floats("the losses that loss returned", result[0])
        gradient = _checks.floats("the gradient that loss returned", result[1])
        if terms.shape not in ((rows,), (rows, 1), shape) or gradient.shape != shape:
            raise ValueError(
                f"loss must return each row's loss, of shape ({rows},), and its gradient, of "
                f"shape {shape}, but returned shapes {terms.shape} and {gradient.shape}"
            )
        terms, gradient = (reshaped(cast(x, outputs.dtype), (rows, -1)) for x in (terms, gradient))
        return terms, gradient


LOSSES = {
    "cross_entropy": CrossEntropy(),
    "logistic": LogisticLoss(),
    "squared_error": SquaredError(),
    "poisson": PoissonLoss(),
}


def penalty_of(
    penalty: Penalty, params: Leaves, state_names: tuple[str, ...]
) -> tuple[Array, Leaves]:
    """The value of a penalty, and its gradients for the parameters that it concerns."""
    first = next(iter(params.values()))
    xp = namespace(first)
    if not callable(penalty):
        names = [name for name, p in params.items() if p.ndim > 1]
        grads = {k: penalty * params[k] for k in names if k not in state_names}
        return sum(xp.sum(params[name] * grads[name]) for name in grads) / 2, grads
    result = penalty(dict(params))
    if not is_pair(result) or not isinstance(result[1], Mapping):
        raise TypeError("penalty must return (value, grads), with a dict")
    value, own = xp.asarray(result[0], dtype=first.dtype), result[1]
    if value.shape != ():
        raise ValueError(f"penalty's value must be one number, not of shape {value.shape}")
    named = {name: param for name, param in params.items() if name in own}
    try:
        return value[()], _tree.flatten_gradients(own, named) if own else {}
    except (TypeError, ValueError) as error:
        raise type(error)(f"penalty: {error}") from None


def relative_weights(weights: Any, like: Array) -> Array:
    """One weight for each row of ``like``, in float64 and with a mean of 1."""
    weights = _checks.numeric("sample_weight", weights)
    require_same_place({"the data": like, "sample_weight": weights})
    if weights.shape != like.shape[:1]:
        raise ValueError(f"sample_weight must have shape {like.shape[:1]}, not {weights.shape}")
    low, high = finite_range("sample_weight", weights)
    if low < 0 or high == 0:
        fault = f"holds {low:g}" if low < 0 else "is all zeros"
        raise ValueError(f"sample_weight must be at least 0 and have a positive sum, but {fault}")
    xp = namespace(weights)
    # Dividing by the largest first keeps the sum from overflowing.
    weights = cast(weights, xp.float64) / high
    return weights / xp.mean(weights)


def weighted(values: Array, weights: Array) -> Array:
    """Each row times its weight. A weight of 0 also removes a row that has overflowed."""
    weights = cast(weights, values.dtype)[:, None]
    return namespace(values).where(weights > 0, values, 0.0) * weights
