"""Visible units that hold measurements. Their states are standardised, to a noise of variance 1."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _kernels
from .._backend import Array, cast, namespace, require_same_place, to_numpy
from .._tree import Leaves
from ._columns import target_columns
from ._rows import as_input, chunks
from ._units import ManyValued, is_whole

# Of a Gaussian unit, over its column's. Without it, a column of few values has no best fit.
_LEAST_VARIANCE = 1e-6
# In standard deviations. No step size moves a bias so far.
_FURTHEST = 100


@dataclass(frozen=True)
class Gaussian(ManyValued):
    """An RBM's visible units that hold real numbers. ``units="gaussian"`` stands for them.

    They add the parameters ``center``, ``scale`` and ``log_variance``, one for each column. With
    ``s = scale * exp(log_variance / 2)`` and ``z = (v - center) / s``, the energy is
    ``sum(z**2 / 2 + log(s * sqrt(2 * pi))) - h @ W @ z - a @ z - b @ h``. ``center`` and ``scale``
    stay at the data's mean and standard deviation, so no trained parameter has the data's units.
    """

    _fixed = "center", "scale"
    _rules = None, _kernels.NORMAL
    _n_states, _idle_mean = math.inf, 0.0

    def _shapes(self, count: int) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(("visible_bias", "log_variance", *self._fixed), (count,))

    def _initial_params(self, count: int, x: Array | None, counts: Array) -> Leaves:
        center, scale, is_single = np.zeros(count), np.ones(count), True
        if x is not None:
            _, center, scale, *_ = target_columns(x, counts)
            # A constant column has no spread, but its size still tells its units.
            scale = np.where(scale > 0, scale, 1e-3 * np.where(center, abs(center), 1))
            is_single = np.can_cast(to_numpy(x[:1, ...]).dtype, np.float32)
        rows = np.array([0 * scale, 0 * scale, center, scale], np.float32 if is_single else float)
        return dict(zip(self._shapes(count), rows, strict=True))

    def _own_gradient(self, layer: Any, states: Array, hidden: Array, masses: Array) -> Leaves:
        # Z does not depend on the variances, so the chains have no part in this. The masses come
        # first, so that a row with none cannot overflow.
        terms = (masses * states) * (states - layer.given(hidden)) - masses
        return {"log_variance": _kernels.column_sums(terms) / 2}

    def _constrained(self, params: Leaves, is_sparse: bool) -> Leaves:
        logs = params["log_variance"]
        return params | {"log_variance": namespace(logs).maximum(logs, math.log(_LEAST_VARIANCE))}

    def _tempered(self, params: Leaves, beta: float) -> Leaves:
        if beta == 0:
            raise ValueError("beta must be above 0, since Gaussian units have no flat distribution")
        return params | {
            "weight": math.sqrt(beta) * params["weight"],
            "visible_bias": math.sqrt(beta) * params["visible_bias"],
            "hidden_bias": beta * params["hidden_bias"],
            "log_variance": params["log_variance"] - math.log(beta),
        }

    def _read(self, name: str, x: Array, bias: Array, own: Leaves) -> Array:
        require_same_place({"params": bias, name: x})
        # Rounding the data first would lose its digits below a large offset.
        center = cast(own["center"], x.dtype) if x.dtype == namespace(x).float64 else own["center"]
        return cast(as_input(name, x, center, bias.shape) - center, bias.dtype) / _deviations(own)

    def _write(self, states: Array, own: Leaves) -> Array:
        return own["center"] + _deviations(own) * states

    def _with_base(self, log_weights: Array, states: Array, own: Leaves) -> Array:
        xp = namespace(states)
        logs = xp.log(_deviations(own)) + math.log(2 * math.pi) / 2
        return log_weights - (xp.vecdot(states, states) / 2 + xp.sum(logs))

    def _in_data_units(self, differences: Array, own: Leaves) -> Array:
        # The squares of measurements may overflow float32.
        return differences * cast(_deviations(own), namespace(differences).float64)

    def _activate(
        self, field: Array, bias: Array, key: int | None, first_row: int = 0, beta: float = 1.0
    ) -> Array:
        if key is None:
            return beta * (field + bias)
        return _kernels.add_normal(field, bias, beta, key, first_row)

    def _log_sum(self, field: Array, bias: Array) -> Array:
        """Each state counts with its standard normal density."""
        xp = namespace(field)
        means = cast(field + bias, xp.float64)
        return xp.vecdot(means, means) / 2

    def _inputs_for(self, means: np.ndarray) -> np.ndarray:
        return means

    def _fault(self, name: str, x: Array, least: float, most: float, is_data_set: bool) -> str:
        has_two_values = is_data_set and least in (-1, 0) and most == 1 and is_whole(x)
        if has_two_values and (least == 0 or all(namespace(x).all(c != 0) for c in chunks(x))):
            return f"holds only {least:g} and 1, which have no density"
        return ""


def require_same_units(params: Leaves, x: Array, counts: Array) -> None:
    """Refuse to train from a ``center`` and a ``scale`` that were not made for data like this."""
    center, scale = (to_numpy(params[name]) for name in ("center", "scale"))
    _, mean, deviation, *_ = target_columns(x, counts)
    distances = np.hypot(mean - center, deviation) / scale
    if distances.max() > _FURTHEST:
        raise ValueError(
            f"column {distances.argmax()} of x lies {distances.max():.3g} times params['scale'] "
            "from params['center']: make the parameters with init(data=x), or let fit make them"
        )


def _deviations(own: Leaves) -> Array:
    return own["scale"] * namespace(own["scale"]).exp(own["log_variance"] / 2)
