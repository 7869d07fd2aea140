"""The restricted Boltzmann machine."""

import math
import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from .. import _checks, _keys
from .._backend import Array, cast, namespace, to_numpy, zeros_like
from .._foreign import across_bridge
from .._keys import Rng
from .._kinds import storable
from .._tree import Leaves
from . import _partition, _rbm_defaults
from ._contrastive import chains_in, contrast
from ._gibbs import Layer, Machine
from ._model import Model
from ._partition import Budget, Estimate, annealed_log_partition, exact_log_partition, exact_terms
from ._rows import as_input, chunks, row_slices
from ._sampling import annealed_chains, exact_samples
from ._shares import Share, rows_in
from ._units import BY_NAME, Units, checked_units

_METHODS = "auto", "exact", "anneal"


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
        The k of CD-k and PCD-k: the sweeps in each training step.
    persistent : bool
        Whether the chains go on from step to step (PCD) or restart at each batch (CD).
    units : {"binary", "spin"}, Binary or Spin
        0 and 1, or -1 and 1, in both layers.
    n_chains : int or None
        How many chains; by default as many as the first batch has rows.
    balance_modes : bool
        Whether, in `psd.fit`, persistent chains also jump between modes, so that each mode gets its
        true weight. With False they are those of plain PCD-k.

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
    units: str | Units = "binary"
    _: KW_ONLY
    n_chains: int | None = None
    balance_modes: bool = True
    takes_views = True

    def __post_init__(self) -> None:
        _checks.store(
            self,
            n_visible=_checks.count("n_visible", self.n_visible),
            n_hidden=_checks.count("n_hidden", self.n_hidden),
            gibbs_steps=_checks.count("gibbs_steps", self.gibbs_steps),
            persistent=_checks.flag("persistent", self.persistent),
            units=checked_units(self.units),
            n_chains=None if self.n_chains is None else _checks.count("n_chains", self.n_chains),
            balance_modes=_checks.flag("balance_modes", self.balance_modes),
        )

    @property
    def visible_units(self) -> Units:
        """The kind of unit in the visible layer."""
        return BY_NAME[self.units] if isinstance(self.units, str) else self.units

    @property
    def hidden_units(self) -> Units:
        """The kind of unit in the hidden layer."""
        return self.visible_units

    @across_bridge
    def init(self, rng: Rng = 0, data: Any = None) -> Leaves:
        """Small random weights in float32.

        Parameters
        ----------
        rng : int, numpy.random.Generator or None
        data : array of shape (rows, n_visible), or None
            If it is given, the visible biases match its means.
        """
        return self.initial_params(() if data is None else self.check_data((data,)), rng)

    @across_bridge
    def energy(self, params: Leaves, v: Any, h: Any) -> Array:
        """The energy of each pair of rows, of shape (rows,).

        Parameters
        ----------
        params : dict
        v : array of shape (rows, n_visible)
        h : array of shape (rows, n_hidden)
        """
        params, v, h = self.check_params(params), self._visible("v", v), self._hidden("h", h)
        if v.shape[0] != h.shape[0]:
            raise ValueError(f"v has {v.shape[0]} rows, but h has {h.shape[0]}")
        weight, xp = params["weight"], namespace(params["weight"])
        v = as_input("v", v, weight, (self.n_visible,))
        h = as_input("h", h, weight, (self.n_hidden,))
        return -xp.vecdot(v @ weight.T + params["hidden_bias"], h) - v @ params["visible_bias"]

    @across_bridge
    def free_energy(self, params: Leaves, v: Any) -> Array:
        """``-log sum_h exp(-energy(v, h))`` for each row, of shape (rows,).

        Parameters
        ----------
        params : dict
        v : array of shape (rows, n_visible)
        """
        machine, v = self._machine(self.check_params(params)), self._visible("v", v)
        return _by_chunks(machine, "v", v, lambda v: cast(-machine.log_weight(v), v.dtype))

    @across_bridge
    def hidden_means(self, params: Leaves, v: Any) -> Array:
        """``E[h | v]``, of shape (rows, n_hidden): for binary units, the probabilities of being 1.

        Parameters
        ----------
        params : dict
        v : array of shape (rows, n_visible)
        """
        machine = self._machine(self.check_params(params))
        return _by_chunks(machine, "v", self._visible("v", v), machine.hidden.given)

    @across_bridge
    def visible_means(self, params: Leaves, h: Any) -> Array:
        """``E[v | h]``, of shape (rows, n_visible).

        Parameters
        ----------
        params : dict
        h : array of shape (rows, n_hidden)
        """
        machine = self._machine(self.check_params(params))
        return _by_chunks(machine.swapped(), "h", self._hidden("h", h), machine.visible.given)

    @across_bridge
    def reconstruction_error(self, params: Leaves, v: Any) -> float:
        """The mean over rows of the squared distance from ``v`` to ``E[v | E[h | v]]``.

        Parameters
        ----------
        params : dict
        v : array of shape (rows, n_visible)
        """
        return _reconstruction_error(
            self._machine(self.check_params(params)), self._visible("v", v)
        )

    @across_bridge
    def gibbs(
        self, params: Leaves, v: Any, steps: int = 1, rng: Rng = None, *, beta: float = 1.0
    ) -> Array:
        """Run one Gibbs chain from each row, and return the last visible states.

        Parameters
        ----------
        params : dict
        v : array of shape (rows, n_visible)
        steps : int
            Each draws ``h`` given ``v``, then ``v`` given ``h``.
        rng : int, numpy.random.Generator or None
        beta : float
            The inverse temperature: a state's weight is ``exp(-beta * energy)``.
        """
        machine = self._machine(self._at(beta, params)).prepared()
        v = as_input("v", self._visible("v", v), machine.visible.bias, (self.n_visible,))
        return machine.sweep(v, _keys.key_of(rng), 0, _checks.count("steps", steps))

    @across_bridge
    def sample(
        self,
        params: Leaves,
        n_samples: int,
        rng: Rng = None,
        *,
        start: Any = None,
        method: str = "auto",
        burn_in: int = 1000,
        thin: int = 10,
        n_chains: int | None = None,
        beta: float = 1.0,
    ) -> Array:
        """Draw visible states from the model, with each mode in its true proportion.

        Parameters
        ----------
        params : dict
        n_samples : int
        rng : int, numpy.random.Generator or None
        start : array of shape (rows, n_visible), or None
            Likely states, such as data. They show annealing where the modes are, and plain Gibbs
            chains start from them in turn.
        method : {"auto", "exact", "anneal", "gibbs"}
            "auto" is exact where a layer is small enough for that to take seconds, and otherwise
            anneals. Annealing gives a `RuntimeWarning` if its chains have not converged. Plain
            Gibbs chains are fastest, but they stay in the modes that they first fall into.
        burn_in : int
            Sweeps to discard. Annealing takes up to about eight times as many.
        thin : int
            Sweeps from one sample of a chain to its next.
        n_chains : int or None
            By default one for each sample, up to 1000. Row ``i`` is from chain ``i % n_chains``,
            unless the draws are exact, and so independent.
        beta : float
            The inverse temperature: a state's weight is ``exp(-beta * energy)``.

        Returns
        -------
        array of shape (n_samples, n_visible)
        """
        params, n_samples = self._at(beta, params), _checks.count("n_samples", n_samples)
        burn_in, thin = _checks.count("burn_in", burn_in, minimum=0), _checks.count("thin", thin)
        n_chains = min(n_samples, 1000 if n_chains is None else _checks.count("n_chains", n_chains))
        method = _checks.choice("method", method, (*_METHODS, "gibbs"))
        start = None if start is None else self._visible("start", start)
        machine, key = self._machine(params).prepared(), _keys.key_of(rng)
        bias, generator = machine.visible.bias, np.random.default_rng(key)
        # First, so that a request that no memory could hold costs no work.
        draws = zeros_like(bias, (n_samples, self.n_visible))
        if method == "exact" or (method == "auto" and self._exact_terms <= _partition.QUICK_TERMS):
            states, are_hidden = exact_samples(machine, n_samples, generator)
            for rows in row_slices(n_samples, 4 * self.n_visible):
                part, own_key = cast(states[rows, :], bias.dtype), _keys.derive(key, rows.start)
                draws[rows, :] = machine.visible.given(part, own_key) if are_hidden else part
            return draws
        if method != "gibbs":
            visible = annealed_chains(machine, start, n_chains, burn_in, generator)
        elif start is None:
            visible = machine.visible.activate(zeros_like(bias, (n_chains, self.n_visible)), key)
        else:
            visible = as_input("start", rows_in(start, range(n_chains)), bias, bias.shape)
        done = 0
        for row in range(0, n_samples, n_chains):
            last = (burn_in if method == "gibbs" else 0) + (row // n_chains + 1) * thin
            visible, done = machine.sweep(visible, key, done, last), last
            count = min(n_chains, n_samples - row)
            draws[row : row + count, :] = visible[:count, :]
        return draws

    @across_bridge
    def gradient(
        self, params: Leaves, v: Any, chains: Any = None, rng: Rng = None
    ) -> tuple[Leaves, Array | None]:
        """Estimate the gradient of the mean negative log-likelihood, by plain CD-k or PCD-k.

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
        params, v = self.check_params(params), self._visible("v", v)
        chains = None if chains is None else self._hidden("chains", chains)
        _, grads, carry = self.batch_gradient(params, (v,), chains, _keys.key_of(rng))
        return grads, chains_in(carry)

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
            States that the model finds likely. They show annealing where the modes are.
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
            still more than ``tolerance`` apart, there is a `RuntimeWarning`, and ``value`` is the
            higher direction's, which gives the worse likelihood.
        """
        params, key = self.check_params(params), _keys.key_of(rng)
        data = None if data is None else self._visible("data", data)
        budget = Budget(
            _checks.number("tolerance", tolerance, minimum=1e-3),
            _checks.count("n_chains", n_chains, minimum=8),
            _checks.count("max_temperatures", max_temperatures, minimum=100),
            _checks.flag("far_modes", far_modes),
            None if progress is None else _checks.flag("progress", progress),
        )
        method = _checks.choice("method", method, _METHODS)
        if method == "exact" or (method == "auto" and self._exact_terms <= _partition.MOST_TERMS):
            return exact_log_partition(self._machine(params), budget.progress)
        found = annealed_log_partition(self._machine(params), data, key, budget)
        if found.upper - found.lower > budget.tolerance:
            warnings.warn(
                f"the bounds on log Z are {found.lower:.2f} and {found.upper:.2f}, further apart "
                f"than tolerance={budget.tolerance:g}. Raise max_temperatures or n_chains",
                RuntimeWarning,
                stacklevel=3,
            )
        return found

    @across_bridge
    def log_prob(self, params: Leaves, x: Any, rng: Rng = 0, **options: Any) -> Array:
        """``log p`` of each row in nats, in float64 and of shape (rows,).

        Parameters
        ----------
        params : dict
        x : array of shape (rows, n_visible)
            Only states have a probability, so a grey value stands for one draw.
        rng : int, numpy.random.Generator or None
        **options
            Those of `log_partition`, whose ``data`` is ``x`` unless it is given.
        """
        params, x = self.check_params(params), self._visible("x", x)
        log_weights = self._log_weights(params, x, rng)
        return log_weights - self.log_partition(params, rng=rng, **{"data": x} | options).value

    @across_bridge
    def log_likelihood(self, params: Leaves, x: Any, rng: Rng = 0, **options: Any) -> Estimate:
        """The mean of `log_prob`, with its bounds.

        Parameters
        ----------
        params : dict
        x : array of shape (rows, n_visible)
        rng : int, numpy.random.Generator or None
        **options
            As for `log_prob`.
        """
        params, x = self.check_params(params), self._visible("x", x)
        mean = float(namespace(x).mean(self._log_weights(params, x, rng)))
        value, lower, upper = self.log_partition(params, rng=rng, **{"data": x} | options)
        return Estimate(mean - value, mean - upper, mean - lower)

    def scores(
        self, params: Leaves, data: tuple[Array, ...], seconds: float = math.inf
    ) -> dict[str, float]:
        """``"loss"``, which is minus the mean of `log_prob`, and ``"reconstruction_error"``.

        Parameters
        ----------
        params : dict
        data : tuple of one array of shape (rows, n_visible)
        seconds : float
            The loss is left out if it would take longer. Unless a layer is small, it is from a
            short annealing run, and good to about a nat.
        """
        machine, (x,) = self._machine(params), data
        scores = {"reconstruction_error": _reconstruction_error(machine, x)}
        log_z = _partition.log_partition_within(seconds, machine, x)
        if log_z is None:
            return scores
        return {"loss": log_z - float(namespace(x).mean(self._log_weights(params, x, 0)))} | scores

    def param_shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            "weight": (self.n_hidden, self.n_visible),
            "visible_bias": (self.n_visible,),
            "hidden_bias": (self.n_hidden,),
        }

    def check_data(self, data: tuple[Any, ...]) -> tuple[Array, ...]:
        if len(data) != 1:
            raise TypeError(f"an RBM takes one array of data and no labels, not {len(data)} arrays")
        return (self._visible("x", data[0]),)

    def initial_params(self, data: tuple[Array, ...], key: Rng) -> Leaves:
        params = {name: np.zeros(shape, np.float32) for name, shape in self.param_shapes().items()}
        generator = np.random.default_rng(_keys.key_of(key))
        params["weight"] = 0.01 * generator.standard_normal(params["weight"].shape, np.float32)
        for x in data:
            xp, sums = namespace(x), np.zeros(self.n_visible)
            for chunk in chunks(x):
                sums += to_numpy(xp.sum(cast(chunk, xp.float32), axis=0)).ravel()
            means = self.visible_units._smoothed_means(sums, x.shape[0])
            params["visible_bias"][:] = self.visible_units._inputs_for(means)
        return params

    def default_batch_size(self, data: tuple[Array, ...]) -> int:
        return _rbm_defaults.BATCH_SIZE

    def default_steps(self, data: tuple[Array, ...], batch_size: int) -> int:
        return _rbm_defaults.steps(data[0].shape[0], batch_size)

    def default_optimizer(
        self, params: Leaves, data: tuple[Array, ...], steps: int, batch_size: int
    ) -> Any:
        return _rbm_defaults.optimizer(self, data[0].shape[0], steps, batch_size)

    def batch_gradient(
        self, params: Leaves, batch: tuple[Array, ...], carry: Any, key: int
    ) -> tuple[None, Leaves, dict[str, Array]]:
        whole = Share(0, 1, batch[0].shape[0], lambda span: (rows_in(batch[0], span),), list)
        return None, *contrast(self, params, whole, carry, key)

    def split_gradient(
        self, params: Leaves, share: Share, carry: Any, key: int
    ) -> tuple[None, Leaves, dict[str, Array]]:
        return None, *contrast(self, params, share, carry, key)

    @property
    def _exact_terms(self) -> float:
        return exact_terms(self.n_visible, self.n_hidden)

    def _machine(self, params: Leaves, first_chain: int = 0) -> Machine:
        weight, visible, hidden = params["weight"], self.visible_units, self.hidden_units
        return Machine(
            Layer(visible, weight, params["visible_bias"], hidden.low == 0, first_chain),
            Layer(hidden, weight.T, params["hidden_bias"], visible.low == 0, first_chain),
        )

    def _at(self, beta: float, params: Leaves) -> Leaves:
        """Checked parameters that give the distribution at this inverse temperature."""
        params, beta = self.check_params(params), _checks.number("beta", beta)
        return params if beta == 1 else {name: beta * p for name, p in params.items()}

    def _log_weights(self, params: Leaves, x: Array, rng: Rng) -> Array:
        """Minus the free energy of one draw from each row, in float64."""
        machine, key = self._machine(params).in_float64(), _keys.key_of(rng)
        keys = (_keys.derive(key, -1, number) for number in range(x.shape[0]))
        return _by_chunks(
            machine, "x", x, lambda v: machine.log_weight(self.visible_units._draw(v, next(keys)))
        )

    def _visible(self, name: str, states: Any) -> Array:
        return _checked_states(name, states, self.visible_units, self.n_visible)

    def _hidden(self, name: str, states: Any) -> Array:
        return _checked_states(name, states, self.hidden_units, self.n_hidden)


def _checked_states(name: str, states: Any, units: Units, size: int) -> Array:
    """Rows of one layer's units, checked but not copied."""
    states = _checks.numeric(name, states)
    if states.ndim < 2 or math.prod(states.shape[1:]) != size:
        raise ValueError(f"{name} must have shape (rows, {size}), not {states.shape}")
    units._check(name, states)
    return states


def _by_chunks(machine: Machine, name: str, v: Array, function: Callable[[Array], Array]) -> Array:
    """Apply a function of visible rows to a data set of any size and dtype."""
    bias = machine.visible.bias
    slices = row_slices(v.shape[0], max(machine.hidden.weight.shape))
    results = [function(as_input(name, v[rows, ...], bias, bias.shape)) for rows in slices]
    return results[0] if len(results) == 1 else namespace(bias).concat(results)


def _reconstruction_error(machine: Machine, x: Array) -> float:
    xp = namespace(x)

    def squared_errors(v: Array) -> Array:
        difference = machine.visible.given(machine.hidden.given(v)) - v
        return cast(xp.vecdot(difference, difference), xp.float64)

    return float(xp.mean(_by_chunks(machine, "x", x, squared_errors)))
