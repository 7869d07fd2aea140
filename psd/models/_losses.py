"""Losses: the targets that they take, their values and gradients, and their predictions."""

import math

from .. import _kernels
from .._backend import Array, cast, holds_floats, namespace, reshaped
from ._layers import logistic
from ._rows import chunks, finite_range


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

    def predict(self, outputs: Array) -> Array:
        """What the outputs say the targets are."""
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def hits(self, outputs: Array, y: Array) -> Array | None:
        """Which predictions are right, where that has a meaning."""
        return None


def _like_outputs(y: Array, outputs: Array) -> Array:
    return reshaped(cast(y, outputs.dtype), outputs.shape)


class CrossEntropy(Loss):
    """Softmax cross-entropy, for class numbers."""

    def check(self, y: Array, width: int) -> None:
        """One whole number for each row, below the number of outputs."""
        if y.shape[1:] not in ((), (1,)):
            raise ValueError(f"y must hold one class number for each row, not have shape {y.shape}")
        (low, high), xp = finite_range("y", y), namespace(y)
        if low < 0 or high >= width:
            raise ValueError(f"y must hold classes from 0 to {width - 1}, not {low:g} to {high:g}")
        if holds_floats(y) and any(xp.any(c != xp.floor(c)) for c in chunks(y)):
            raise ValueError("y must hold class numbers, but some are not whole")

    def _classes(self, y: Array) -> Array:
        return cast(y[:, 0] if y.ndim == 2 else y, namespace(y).int64)

    def terms_and_gradient(self, outputs: Array, y: Array) -> tuple[Array, Array]:
        losses, gradient = _kernels.cross_entropy(outputs, self._classes(y))
        return losses[:, None], gradient

    def predict(self, outputs: Array) -> Array:
        """The class with the largest output."""
        return namespace(outputs).argmax(outputs, axis=1)

    def hits(self, outputs: Array, y: Array) -> Array:
        return (self.predict(outputs) == self._classes(y))[:, None]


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
        xp, y = namespace(outputs), _like_outputs(y, outputs)
        y = xp.where(y < 0, 0.0, y)
        terms = xp.where(outputs > 0, 1 - y, -y) * outputs + xp.log1p(xp.exp(-xp.abs(outputs)))
        return terms, logistic(outputs) - y

    def predict(self, outputs: Array) -> Array:
        """1 where the output is positive, and 0 elsewhere."""
        return super().predict(cast(outputs > 0, namespace(outputs).int64))

    def hits(self, outputs: Array, y: Array) -> Array:
        return (outputs > 0) == (_like_outputs(y, outputs) > 0.5)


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


LOSSES = {
    "cross_entropy": CrossEntropy(),
    "logistic": LogisticLoss(),
    "squared_error": SquaredError(),
    "poisson": PoissonLoss(),
}
