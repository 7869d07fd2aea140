"""scikit-learn's perceptron and its objective, from psd's layers.

`psd.models.Network` takes neither sparse rows nor weights for them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

from .._tree import Leaves
from ..models import Dense, Layer
from ..models._layers import ACTIVATIONS
from ._inputs import Matrix, pieces
from ._scaling import Scaling

HIDDEN_ACTIVATIONS = (*ACTIVATIONS, "identity")


class Link(NamedTuple):
    """An output activation and its loss, whose gradient is always ``mean(z) - y``."""

    mean: Callable[[np.ndarray], np.ndarray]
    losses: Callable[[np.ndarray, np.ndarray], np.ndarray]  # to be summed over the outputs


def log_softmax(z: np.ndarray) -> np.ndarray:
    """Of each row. On a small batch, SciPy's spends most of its time on dispatch."""
    z = z - z.max(axis=1, keepdims=True)
    return z - np.log(np.exp(z).sum(axis=1, keepdims=True))


# By `out_activation_`. scikit-learn reports the squared error's mean over the outputs, but follows
# the gradient of its sum.
LINKS = {
    "identity": Link(lambda z: z, lambda z, y: (z - y) ** 2 / (2 * z.shape[1])),
    "logistic": Link(special.expit, lambda z, y: np.logaddexp(0, np.where(y, -z, z))),
    "softmax": Link(lambda z: np.exp(log_softmax(z)), lambda z, y: -log_softmax(z) * y),
    "exp": Link(np.exp, lambda z, y: special.xlogy(y, y) - y * z - y + np.exp(z)),
}


class _SparseDense(Dense):
    """A first layer whose rows stay sparse."""

    def forward(self, params: Leaves, x: Matrix, key: int | None) -> tuple[np.ndarray, Any]:
        return x @ params["weight"].T + params["bias"], x

    def backward(
        self, params: Leaves, saved: Any, gradient: np.ndarray, wants_input: bool
    ) -> tuple[None, Leaves]:
        weight = np.ascontiguousarray((saved.T @ gradient).T)
        return None, {"weight": weight, "bias": gradient.sum(axis=0)}


def as_layers(coefs: Sequence[np.ndarray], intercepts: Sequence[np.ndarray]) -> list[Leaves]:
    """Views of scikit-learn's arrays, whose weights are (in, out)."""
    return [{"weight": w.T, "bias": b} for w, b in zip(coefs, intercepts, strict=True)]


def _forward(layers: list[Leaves], activation: str, x: Matrix) -> tuple[np.ndarray, list[Any]]:
    x = x.astype(layers[0]["weight"].dtype, copy=False)
    tape: list[tuple[Layer, Leaves, Any]] = []
    for params in layers:
        stages: list[tuple[Layer, Leaves]] = []
        if tape and activation != "identity":
            stages.append((ACTIVATIONS[activation](), {}))
        kind = _SparseDense if sparse.issparse(x) else Dense
        stages.append((kind(params["bias"].size), params))
        for layer, own in stages:
            x, saved = layer.forward(own, x, None)
            tape.append((layer, own, saved))
    return x, tape


def _backward(tape: list[Any], gradient: np.ndarray) -> list[Leaves]:
    grads = []
    while tape:
        layer, own, saved = tape.pop()
        gradient, found = layer.backward(own, saved, gradient, bool(tape))
        grads.append(found)
    return [found for found in reversed(grads) if found]


def logits(layers: list[Leaves], activation: str, x: Matrix) -> np.ndarray:
    """The last layer's output before its activation, in the wider of the two precisions."""
    dtype = np.result_type(x.dtype, layers[0]["weight"].dtype)
    layers = [{name: p.astype(dtype, copy=False) for name, p in own.items()} for own in layers]
    widest = max(own["bias"].size for own in layers)
    return np.concatenate([_forward(layers, activation, x[rows])[0] for rows in pieces(x, widest)])


@dataclass(frozen=True)
class Objective:
    """The weighted mean loss of some rows, plus ``alpha / 2 |W|²`` over their total weight."""

    x: Matrix
    y: np.ndarray
    weights: np.ndarray
    activation: str
    link: str
    alpha: float
    scaling: Scaling | None = None

    def raw(self, layers: list[Leaves]) -> list[Leaves]:
        """The layers that apply to the data as it was given."""
        return self.scaling.to_raw(layers) if self.scaling else layers

    def __call__(self, layers: list[Leaves], rows: Any) -> tuple[float, list[Leaves]]:
        """The value, in the data's units, and the gradients, in those of the scaling."""
        z, tape = _forward(self.raw(layers), self.activation, self.x[rows])
        link, y, weights = LINKS[self.link], self.y[rows], self.weights[rows]
        total = float(weights.sum())
        shares, unit = weights / total, self.scaling.loss_unit if self.scaling else 1.0
        loss = np.einsum("i,ij->", shares, link.losses(z, y))
        grads = _backward(tape, ((link.mean(z) - y) * (shares / unit)[:, None]).astype(z.dtype))
        if self.scaling:
            self.scaling.pull_back(grads)
        return float(loss) + unit * _penalize(layers, grads, self.alpha / total), grads


def _penalize(layers: list[Leaves], grads: list[Leaves], strength: float) -> float:
    """Add the penalty's gradients in place, and return its value."""
    squares = 0.0
    for own, found in zip(layers, grads, strict=True) if strength else ():
        # `vdot` would wake BLAS's threads, which spin through the next kernel.
        squares += float(np.einsum("ij,ij->", own["weight"], own["weight"]))
        found["weight"] += strength * own["weight"]
    return strength / 2 * squares
