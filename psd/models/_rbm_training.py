"""An RBM's settings, and its side of the contract with `psd.fit`."""

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .. import _checks, _kernels, _keys
from .._backend import Array, asarray_like, cast, namespace, to_numpy
from .._keys import Rng
from .._tree import Leaves
from . import _balance, _partition, _rbm_defaults, _sparsity
from ._contrastive import contrast
from ._gaussian import Gaussian, require_same_units
from ._gibbs import Machine
from ._losses import relative_weights
from ._model import Model, with_shapes
from ._shares import Share, rows_in
from ._units import Binary, Spin, Units

_BY_NAME = {"binary": Binary(), "spin": Spin(), "gaussian": Gaussian()}


@dataclass(frozen=True)
class BaseRBM(Model):
    """`psd.models.RBM` describes the fields, and adds the methods for a trained model."""

    n_visible: int
    n_hidden: int
    gibbs_steps: int = 5
    persistent: bool = True
    units: str | Units = "binary"
    _: KW_ONLY
    n_chains: int | None = None
    balance_modes: bool = True
    l1: float = 0.0
    takes_views = True
    takes_labels = False

    def __post_init__(self) -> None:
        _checks.store(
            self,
            n_visible=_checks.count("n_visible", self.n_visible),
            n_hidden=_checks.count("n_hidden", self.n_hidden),
            gibbs_steps=_checks.count("gibbs_steps", self.gibbs_steps),
            persistent=_checks.flag("persistent", self.persistent),
            units=_checked_units(self.units),
            n_chains=None if self.n_chains is None else _checks.count("n_chains", self.n_chains),
            balance_modes=_checks.flag("balance_modes", self.balance_modes),
            l1=_checks.number("l1", self.l1),
        )

    @cached_property
    def visible_units(self) -> Units:
        """The kind of unit in the visible layer."""
        return _BY_NAME[self.units] if isinstance(self.units, str) else self.units

    @cached_property
    def hidden_units(self) -> Units:
        """The kind of unit in the hidden layer."""
        return Spin() if self.units == "spin" else Binary()

    def scores(
        self, params: Leaves, data: tuple[Array, ...], seconds: float = math.inf
    ) -> dict[str, float]:
        """``"loss"``, which is minus the mean of `log_prob`, and ``"reconstruction_error"``.

        Parameters
        ----------
        params : dict
        data : tuple of an array of shape (rows, n_visible), and perhaps its rows' weights
        seconds : float
            The loss is left out if it would take longer. Unless a layer is small, it is from a
            short annealing run, and good to about a nat.
        """
        machine, x, weights = self._machine(params), data[0], data[1:2]
        errors = machine.by_chunks("x", x, machine.squared_errors)
        scores = {"reconstruction_error": weighted_mean(errors, *weights)}
        if (log_z := _partition.log_partition_within(seconds, machine, x)) is None:
            return scores
        return {"loss": log_z - weighted_mean(self._log_weights(params, x, 0), *weights)} | scores

    def param_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = self.visible_units._shapes(self.n_visible)
        weight = self.n_hidden, *shapes["visible_bias"]
        return {"weight": weight} | shapes | {"hidden_bias": (self.n_hidden,)}

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return self.param_shapes()

    def check_params(self, params: Any) -> Leaves:
        return with_shapes(params, self._shapes)

    def check_data(self, data: tuple[Any, ...]) -> tuple[Array, ...]:
        if len(data) not in (1, 2):
            raise TypeError(f"an RBM takes one array of data and no labels, not {len(data)} arrays")
        x = self.visible_units._checked("x", data[0], self.n_visible, is_data_set=True)
        return weighted(x, *data[1:])

    def initial_params(self, data: tuple[Array, ...], key: Rng) -> Leaves:
        x, counts = (data[0], _counts(data)) if data else (None, None)
        params = self.visible_units._initial_params(self.n_visible, x, counts)
        generator, shapes = np.random.default_rng(_keys.key_of(key)), self.param_shapes()
        params["weight"] = 0.01 * generator.standard_normal(shapes["weight"], np.float32)
        params["hidden_bias"] = np.zeros(self.n_hidden)
        params = {name: params[name].astype(params["visible_bias"].dtype) for name in shapes}
        return self.visible_units._constrained(params, is_sparse=False)

    def default_batch_size(self, data: tuple[Array, ...]) -> int:
        return _rbm_defaults.batch_size(data[1] if len(data) > 1 else None)

    def default_steps(self, data: tuple[Array, ...], batch_size: int) -> int:
        return max(super().default_steps(data, batch_size), _rbm_defaults.FEWEST_STEPS)

    def default_optimizer(
        self, params: Leaves, data: tuple[Array, ...], steps: int, batch_size: int
    ) -> Any:
        if self.units == "gaussian":
            require_same_units(params, data[0], _counts(data))
        rows = data[0].shape[0] if len(data) == 1 else float(to_numpy(_counts(data)).sum())
        return _rbm_defaults.optimizer(self, rows, steps, batch_size)

    def batch_gradient(
        self, params: Leaves, batch: tuple[Array, ...], carry: Any, key: int
    ) -> tuple[None, Leaves, dict[str, Array]]:
        return _kernels.replayed(self._whole_gradient, params["weight"])(params, batch, carry, key)

    def _whole_gradient(self, params: Leaves, batch: tuple[Array, ...], *rest: Any) -> Any:
        # A subclass's own code might not bear a replay.
        return BaseRBM.split_gradient(self, params, whole(batch), *rest)

    def split_gradient(
        self, params: Leaves, share: Share, carry: Any, key: int
    ) -> tuple[None, Leaves, dict[str, Array]]:
        grads, next_carry = contrast(self, params, share, carry, key)
        if self.l1:
            grads["weight"], kept = _sparsity.penalised(
                params["weight"], grads["weight"], self.l1, carry
            )
            next_carry |= kept
        return None, grads, next_carry

    def after_step(self, params: Leaves, carry: Any) -> Leaves:
        if self.l1:
            params = params | {"weight": _sparsity.projected(params["weight"], carry["signs"])}
        return self.visible_units._constrained(params, is_sparse=self.l1 > 0)

    def finished(
        self, params: Leaves, batches: Iterator[tuple[Array, ...]], steps: int, key: int
    ) -> Leaves:
        # A run that has diverged is reported only after this.
        is_finite = all(math.isfinite(_kernels.largest_magnitude(p)) for p in params.values())
        if not (self.balance_modes and self.persistent and is_finite):
            return params
        bias = _balance.balanced(self._machine(params), batches, steps, key)
        return params | {"hidden_bias": bias}

    def _machine(self, params: Leaves, first_chain: int = 0) -> Machine:
        return Machine.of(self.visible_units, self.hidden_units, params, first_chain)

    def _log_weights(self, params: Leaves, x: Array, rng: Rng) -> Array:
        """Minus the free energy of one draw from each row, in float64."""
        machine, key = self._machine(params).in_float64(), _keys.key_of(rng)
        keys, draw = (_keys.derive(key, -1, i) for i in range(x.shape[0])), self.visible_units._draw
        return -machine.by_chunks("x", x, lambda v: machine.free_energy(draw(v, next(keys))))


def _checked_units(units: Any) -> str | Units:
    """The name of these units if they have one, so that equal models compare equal."""
    if isinstance(units, Units):
        return next((name for name, known in _BY_NAME.items() if units == known), units)
    if not isinstance(units, str) or units not in _BY_NAME:
        names = ", ".join(map(repr, _BY_NAME))
        raise ValueError(f"units must be one of {names} or psd.models.Potts(q), not {units!r}")
    return units


def whole(batch: tuple[Array, ...]) -> Share:
    """The one share of a batch without MPI."""

    def take(span: range) -> tuple[Array, ...]:
        return tuple(rows_in(array, span) for array in batch)

    return Share(0, 1, batch[0].shape[0], take, lambda values, like: values)


def weighted(x: Array, weights: Any = None) -> tuple[Array, ...]:
    """The rows and, if they have weights, those with a mean of 1 and those as counts of rows.

    Counts are the weights themselves, but scaled up if none is as large as 1.
    """
    if weights is None:
        return (x,)
    xp, relative = namespace(x), relative_weights(weights, x)
    largest = xp.max(cast(_checks.numeric("sample_weight", weights), xp.float64))
    return x, relative, relative * (max(float(largest), 1.0) / xp.max(relative))


def _counts(data: tuple[Array, ...]) -> Array:
    """How many rows each row stands for."""
    return data[-1] if len(data) > 1 else asarray_like(np.ones(data[0].shape[0], "f"), data[0])


def weighted_mean(values: Array, weights: Array = None) -> float:
    """Of weights with a mean of 1. A weight of 0 also removes a value that has overflowed."""
    xp = namespace(values)
    if weights is not None:
        values = xp.where(weights > 0, values, 0.0) * weights
    return float(_kernels.column_sums(values[:, None])[0]) / values.shape[0]
