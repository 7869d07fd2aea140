"""The restricted Boltzmann machine."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from .. import _checks, _kernels, _keys
from .._backend import Array, asarray_like, cast, namespace, to_numpy, zeros_like
from .._foreign import across_bridge
from .._keys import Rng
from .._kinds import storable
from .._tree import Leaves
from . import _rbm_defaults
from ._annealing import Budget, annealed_log_partition
from ._contrastive import contrast, start_chains
from ._gibbs import Machine, independent_bias, machine
from ._model import Model
from ._partition import Estimate, exact_log_partition, is_quick_to_sum
from ._rows import as_input, finite_range, row_slices
from ._shares import Share, rows_in

_OFF = {"binary": 0.0, "spin": -1.0}


@storable("rbm")
@dataclass(frozen=True)
class RBM(Model):
    """A restricted Boltzmann machine, with energy ``-h @ W @ v - a @ v - b @ h``.

    Its parameters are ``weight`` (``W``, hidden x visible), ``visible_bias`` (``a``) and
    ``hidden_bias`` (``b``). States are rows; a row may also be an image of as many pixels. Values
    between a unit's two states, such as grey pixels, stand for its mean.

    Parameters
    ----------
    n_visible, n_hidden : int
    gibbs_steps : int
        The k of CD-k and PCD-k.
    persistent : bool
        Whether the chains go on from step to step (PCD) or restart at each batch (CD).
    units : {"binary", "spin"}
        0 and 1, or -1 and 1, in both layers.
    n_chains : int or None
        How many chains; by default as many as the first batch has rows.

    Examples
    --------
    >>> rbm = psd.models.RBM(2, 2)
    >>> params = {"weight": np.array([[1, 0.5], [-1, 2]]),
    ...           "visible_bias": np.array([0.1, -0.2]), "hidden_bias": np.array([0.3, 0])}
    >>> round(rbm.log_partition(params).value, 6)
    4.054058
    >>> rbm.sample(params, 5, rng=0).shape
    (5, 2)
    """

    n_visible: int
    n_hidden: int
    gibbs_steps: int = 5
    persistent: bool = True
    units: str = "binary"
    _: KW_ONLY
    n_chains: int | None = None
    takes_views = True

    def __post_init__(self) -> None:
        _checks.store(
            self,
            n_visible=_checks.count("n_visible", self.n_visible),
            n_hidden=_checks.count("n_hidden", self.n_hidden),
            gibbs_steps=_checks.count("gibbs_steps", self.gibbs_steps),
            persistent=_checks.flag("persistent", self.persistent),
            units=_checks.choice("units", self.units, _OFF),
            n_chains=None if self.n_chains is None else _checks.count("n_chains", self.n_chains),
        )

    def param_shapes(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of every parameter."""
        return {
            "weight": (self.n_hidden, self.n_visible),
            "visible_bias": (self.n_visible,),
            "hidden_bias": (self.n_hidden,),
        }

    @across_bridge
    def init(self, rng: Rng = 0, data: Any = None) -> Leaves:
        """Small random weights in float32. With ``data``, the visible biases match its means."""
        data = () if data is None else self.check_data((data,))
        return self.initial_params(data, rng)

    @across_bridge
    def energy(self, params: Leaves, v: Any, h: Any) -> Array:
        """The energy of each pair of rows of ``v`` and ``h``."""
        params = self.check_params(params)
        weight, xp = params["weight"], namespace(params["weight"])
        v, h = self._states("v", v, self.n_visible), self._states("h", h, self.n_hidden)
        if v.shape[0] != h.shape[0]:
            raise ValueError(f"v has {v.shape[0]} rows, but h has {h.shape[0]}")
        v, h = (
            as_input("v", v, weight, (self.n_visible,)),
            as_input("h", h, weight, (self.n_hidden,)),
        )
        return -xp.vecdot(v @ weight.T + params["hidden_bias"], h) - v @ params["visible_bias"]

    @across_bridge
    def free_energy(self, params: Leaves, v: Any) -> Array:
        """``-log sum_h exp(-energy(v, h))`` for each row of ``v``."""
        bound = self._bind(params)
        dtype = bound.visible.bias.dtype
        return _by_chunks(
            bound, "v", self._states("v", v), lambda v: cast(-bound.log_weight(v), dtype)
        )

    @across_bridge
    def hidden_means(self, params: Leaves, v: Any) -> Array:
        """``E[h | v]`` for each row: for binary units, the probabilities of being 1."""
        bound = self._bind(params)
        return _by_chunks(bound, "v", self._states("v", v), bound.hidden.given)

    @across_bridge
    def visible_means(self, params: Leaves, h: Any) -> Array:
        """``E[v | h]`` for each row."""
        bound = self._bind(params).swapped()
        return _by_chunks(bound, "h", self._states("h", h, self.n_hidden), bound.hidden.given)

    @across_bridge
    def reconstruction_error(self, params: Leaves, v: Any) -> float:
        """The mean over rows of the squared distance from ``v`` to ``E[v | E[h | v]]``."""
        return self.scores(self.check_params(params), (self._states("v", v),))["loss"]

    @across_bridge
    def gibbs(
        self, params: Leaves, v: Any, steps: int = 1, rng: Rng = None, *, beta: float = 1.0
    ) -> Array:
        """Run one chain from each row of ``v``, and return the last visible states.

        A step draws ``h`` given ``v``, then ``v`` given ``h``, at the inverse temperature ``beta``.
        """
        bound, steps = self._bind(params, beta).prepared(), _checks.count("steps", steps)
        v = as_input("v", self._states("v", v), bound.visible.bias, (self.n_visible,))
        return bound.sweep(v, _keys.key_of(rng), 0, steps)

    @across_bridge
    def sample(
        self,
        params: Leaves,
        n_samples: int,
        rng: Rng = None,
        *,
        burn_in: int = 1000,
        thin: int = 10,
        n_chains: int | None = None,
        beta: float = 1.0,
    ) -> Array:
        """Draw visible states by Gibbs sampling.

        Parameters
        ----------
        params : dict
        n_samples : int
        rng : int, numpy.random.Generator or None
        burn_in : int
            Sweeps to discard. Chains start from the visible biases alone.
        thin : int
            Sweeps from one sample of a chain to its next.
        n_chains : int or None
            By default one for each sample, up to 1000. Row ``i`` is from chain ``i % n_chains``.
        beta : float
            The inverse temperature: a state's weight is ``exp(-beta * energy)``.

        Returns
        -------
        array of shape (n_samples, n_visible)
        """
        bound, n_samples = (
            self._bind(params, beta).prepared(),
            _checks.count("n_samples", n_samples),
        )
        burn_in, thin = _checks.count("burn_in", burn_in, minimum=0), _checks.count("thin", thin)
        n_chains = min(n_samples, 1000 if n_chains is None else _checks.count("n_chains", n_chains))
        key, bias = _keys.key_of(rng), bound.visible.bias
        start = bound.visible.activate(zeros_like(bias, (n_chains, self.n_visible)), key)
        # First, so that a request that no memory could hold costs no sweep.
        draws = zeros_like(bias, (n_samples, self.n_visible))
        visible = bound.sweep(start, key, 0, burn_in)
        for row in range(0, n_samples, n_chains):
            first, count = burn_in + row // n_chains * thin, min(n_chains, n_samples - row)
            visible = bound.sweep(visible, key, first, first + thin)
            draws[row : row + count, :] = visible[:count, :]
        return draws

    @across_bridge
    def gradient(
        self, params: Leaves, v: Any, chains: Any = None, rng: Rng = None
    ) -> tuple[Leaves, Array | None]:
        """Estimate the gradient of the mean negative log-likelihood, by CD-k or PCD-k.

        Parameters
        ----------
        params : dict
        v : array of shape (rows, n_visible)
        chains : array of shape (n_chains, n_hidden), or None
            The chains' hidden states, from the last call. With None they start from ``v``.
        rng : int, numpy.random.Generator or None

        Returns
        -------
        grads : dict
        chains : array, or None if the model is not persistent
        """
        params, v = self.check_params(params), self._states("v", v)
        if chains is not None:
            chains = self._states("chains", chains, self.n_hidden)
        return self.batch_gradient(params, (v,), chains, _keys.key_of(rng))[1:]

    @across_bridge
    def log_partition(
        self,
        params: Leaves,
        data: Any = None,
        rng: Rng = 0,
        *,
        method: str = "auto",
        tolerance: float = 1.0,
        n_chains: int = 40,
        max_temperatures: int = 50_000,
        far_modes: bool = True,
        progress: bool | None = None,
    ) -> Estimate:
        """``log Z``: exact if a layer is small, and otherwise bounded by annealing both ways.

        Parameters
        ----------
        params : dict
        data : array of shape (rows, n_visible), or None
            States that the model finds likely. They set where annealing starts, and show the
            reverse runs where the modes are. Give them if you have them.
        rng : int, numpy.random.Generator or None
        method : {"auto", "exact", "anneal"}
            The exact sum needs a layer of at most 25 units, and "auto" uses it where it has at
            most 2^36 terms: 25 units against 2,048.
        tolerance : float
            Anneal for longer while the bounds are further apart than this many nats.
        n_chains : int
            In each direction; at least 8.
        max_temperatures : int
            The budget: the longest run has this many temperatures.
        far_modes : bool
            Whether to search for heavy modes that look like no data. Published figures do not, so
            False compares with them, but it may flatter the model.
        progress : bool or None
            Whether to show a progress bar. By default, only in a terminal or a notebook.

        Returns
        -------
        Estimate
            ``lower`` and ``upper`` span both directions and three standard errors. If they are
            still more than ``tolerance`` apart, ``value`` is the higher direction's, which gives
            the worse likelihood. No method can see a mode that no chain finds.
        """
        params, key = self.check_params(params), _keys.key_of(rng)
        data = None if data is None else self._states("data", data)
        budget = Budget(
            _checks.number("tolerance", tolerance, minimum=1e-3),
            _checks.count("n_chains", n_chains, minimum=8),
            _checks.count("max_temperatures", max_temperatures, minimum=100),
            _checks.flag("far_modes", far_modes),
            None if progress is None else _checks.flag("progress", progress),
        )
        is_small = is_quick_to_sum(self.n_visible, self.n_hidden)
        method = _checks.choice("method", method, ("auto", "exact", "anneal"))
        if method == "exact" or (method == "auto" and is_small):
            value = exact_log_partition(self._bind_float64(params), budget.progress)
            return Estimate(value, value, value)
        return annealed_log_partition(self._bind(params), data, key, budget)

    @across_bridge
    def log_likelihood(self, params: Leaves, x: Any, rng: Rng = 0, **options: Any) -> Estimate:
        """The mean of ``log p`` over the rows of ``x``, in nats.

        The options are those of `log_partition`, whose ``data`` is ``x`` unless it is given.
        Only states have a probability, so a grey value stands for one draw, by ``rng``.
        """
        bound, x = self._bind_float64(self.check_params(params)), self._states("x", x)
        keys = map(functools.partial(_keys.derive, _keys.key_of(rng), -1), itertools.count())
        weights = _by_chunks(bound, "x", x, lambda v: bound.log_weight(self._drawn(v, next(keys))))
        mean = float(namespace(x).mean(weights))
        value, lower, upper = self.log_partition(params, rng=rng, **{"data": x} | options)
        return Estimate(mean - value, mean - upper, mean - lower)

    @property
    def _off(self) -> float:
        return _OFF[self.units]

    def _drawn(self, means: Array, key: int) -> Array:
        """States with these float64 means. A value that is a state already stays as it is."""
        xp, off = namespace(means), self._off
        is_on = _kernels.add_noise(means, (1 - off) / 2, key) > (1 + off) / 2
        return xp.where(is_on, xp.ones_like(means), off)

    def _bind(self, params: Leaves, beta: float = 1.0) -> Machine:
        return machine(self.check_params(params), self._off, _checks.number("beta", beta))

    def _bind_float64(self, params: Leaves) -> Machine:
        float64 = namespace(params["weight"]).float64
        return machine({name: cast(p, float64) for name, p in params.items()}, self._off)

    def _states(self, name: str, states: Any, size: int | None = None) -> Array:
        """Rows of one layer's units, checked but not copied."""
        states, size = _checks.numeric(name, states), size or self.n_visible
        if states.ndim < 2 or math.prod(states.shape[1:]) != size:
            raise ValueError(f"{name} must have shape (rows, {size}), not {states.shape}")
        (low, high), off = finite_range(name, states), self._off
        if low < off or high > 1:
            advice = (
                'for units of -1 and 1, use units="spin"'
                if low >= -1 and high <= 1
                else ("scale it first; for 8-bit pixels and binary units, divide by 255")
            )
            raise ValueError(f"{name} must lie in [{off:g}, 1], not [{low:g}, {high:g}]: {advice}")
        return states

    def check_data(self, data: tuple[Any, ...]) -> tuple[Array, ...]:
        """See `Model.check_data`."""
        if len(data) != 1:
            raise TypeError(f"an RBM takes one array of data and no labels, not {len(data)} arrays")
        return (self._states("x", data[0]),)

    def initial_params(self, data: tuple[Array, ...], key: Rng) -> Leaves:
        """See `Model.initial_params`."""
        params = {name: np.zeros(shape, np.float32) for name, shape in self.param_shapes().items()}
        generator = np.random.default_rng(_keys.key_of(key))
        params["weight"] = 0.01 * generator.standard_normal(params["weight"].shape, np.float32)
        for x in data:
            params["visible_bias"][:] = independent_bias(x, self._off)
        return params

    def default_batch_size(self, data: tuple[Array, ...]) -> int:
        """See `Model.default_batch_size`."""
        return _rbm_defaults.batch_size(self, data)

    def default_steps(self, data: tuple[Array, ...], batch_size: int) -> int:
        """See `Model.default_steps`."""
        return _rbm_defaults.steps(self, data, batch_size)

    def default_optimizer(
        self, params: Leaves, data: tuple[Array, ...], steps: int, batch_size: int
    ) -> Any:
        """See `Model.default_optimizer`."""
        return _rbm_defaults.optimizer(self, params, data, steps, batch_size)

    def batch_gradient(
        self, params: Leaves, batch: tuple[Array, ...], carry: Array | None, key: int
    ) -> tuple[None, Leaves, Array | None]:
        """See `Model.batch_gradient`. The carry is the chains' hidden states."""
        whole = Share(0, 1, batch[0].shape[0], lambda span: (rows_in(batch[0], span),), list)
        grads, chains = self._contrast(params, whole, carry, key)
        return None, grads, chains if self.persistent else None

    def split_gradient(
        self, params: Leaves, share: Share, carry: Array | None, key: int
    ) -> tuple[None, Leaves, Array | None]:
        """See `Model.split_gradient`. Every rank ends with all the chains."""
        grads, chains = self._contrast(params, share, carry, key)
        count = self._count_chains(carry, share.rows) if self.persistent else 0
        # The chains travel eight units to an entry, with zeros in the other ranks' rows.
        packed, own = np.zeros((count, math.ceil(self.n_hidden / 8)), np.float32), share.of(count)
        if own:
            packed[own.start : own.stop] = np.packbits(to_numpy(chains) > 0, 1)
        packed, *sums = share.sum([packed, *grads.values()], [packed, *grads.values()])
        bits = np.unpackbits(packed.astype(np.uint8), 1, self.n_hidden)
        states = asarray_like(np.where(bits, 1.0, self._off), chains, chains.dtype)
        return None, dict(zip(grads, sums, strict=True)), states if self.persistent else None

    def _count_chains(self, chains: Array | None, rows: int) -> int:
        return (self.n_chains or rows) if chains is None else chains.shape[0]

    def _contrast(
        self, params: Leaves, share: Share, chains: Array | None, key: int
    ) -> tuple[Leaves, Array]:
        """Rows and chains are split apart from each other, and a share may lack either."""
        weight, count = params["weight"], self._count_chains(chains, share.rows)
        rows, own = share.of(share.rows), share.of(count)

        def visible(span: range) -> Array:
            return as_input("x", share.take(span)[0], weight, (self.n_visible,))

        bound, data = machine(params, self._off, first_row=own.start), visible(rows)
        if chains is None or self.gibbs_steps > 1:
            bound = bound.prepared()
        if chains is None:
            chains = start_chains(bound, data if own == rows else visible(own), key)
        else:
            chains = as_input("chains", rows_in(chains, own), weight, (self.n_hidden,))
        return contrast(bound, data, chains, self.gibbs_steps, key, (share.rows, count))

    def scores(self, params: Leaves, data: tuple[Array, ...]) -> dict[str, float]:
        """See `Model.scores`."""
        bound, xp = machine(params, self._off), namespace(data[0])

        def squared_errors(v: Array) -> Array:
            difference = bound.visible.given(bound.hidden.given(v)) - v
            return cast(xp.vecdot(difference, difference), xp.float64)

        return {"loss": float(xp.mean(_by_chunks(bound, "x", data[0], squared_errors)))}


def _by_chunks(bound: Machine, name: str, v: Array, function: Callable[[Array], Array]) -> Array:
    """Apply a function of visible rows to a data set of any size and dtype."""
    bias = bound.visible.bias
    slices = row_slices(v.shape[0], max(bound.hidden.weight.shape))
    results = [function(as_input(name, v[rows, ...], bias, bias.shape)) for rows in slices]
    return results[0] if len(results) == 1 else namespace(bias).concat(results)
