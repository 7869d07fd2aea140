"""The restricted Boltzmann machine."""

import warnings
from dataclasses import dataclass
from typing import Any

from .. import _checks, _keys
from .._backend import Array, cast, namespace
from .._foreign import across_bridge
from .._keys import Rng
from .._kinds import storable
from .._tree import Leaves
from . import _partition, _sampling
from ._conditional import conditional_samples
from ._contrastive import chains_in, contrast
from ._gibbs import Machine
from ._partition import Budget, Estimate, annealed_log_partition, exact_log_partition, exact_terms
from ._rbm_training import BaseRBM, weighted, weighted_mean, whole

_METHODS = "auto", "exact", "anneal"


@storable("rbm")
@dataclass(frozen=True)
class RBM(BaseRBM):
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
    units : {"binary", "spin", "gaussian"}, or Binary, Spin, Gaussian or Potts
        The visible units hold 0 and 1, -1 and 1, real numbers, or class numbers. Hidden units are
        spins beside spins, and otherwise binary. `Gaussian` and `Potts` give their parameters.
    n_chains : int or None
        How many chains; by default as many as the first batch has rows.
    balance_modes : bool
        Whether, in `psd.fit`, persistent chains also jump between modes, and the default
        optimizer's last step gives the modes the data's weights. With False it is plain PCD-k.
    l1 : float
        In `psd.fit`, this times the sum of the weights' magnitudes is added to the mean negative
        log-likelihood. Weights that do not earn that are exactly 0, under any optimizer.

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

    @across_bridge
    def init(self, rng: Rng = 0, data: Any = None) -> Leaves:
        """Small random weights in float32, or for Gaussian units in the precision of the data.

        Parameters
        ----------
        rng : int, numpy.random.Generator or None
        data : array of shape (rows, n_visible), or None
            If it is given, the visible biases match its means. Gaussian units take their ``center``
            and ``scale`` from it, and without it expect standardised data.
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
        visible, hidden = self._machine(params)
        v, h = visible.read("v", v), hidden.read("h", h)
        terms = namespace(h).vecdot(hidden.field(v) + hidden.bias, h)
        terms += visible.times(v, visible.bias[:, None])[:, 0]
        return -visible.units._with_base(terms, v, visible.params)

    @across_bridge
    def free_energy(self, params: Leaves, v: Any) -> Array:
        """``-log sum_h exp(-energy(v, h))`` for each row, of shape (rows,).

        Parameters
        ----------
        params : dict
        v : array of shape (rows, n_visible)
        """
        machine, v = self._checked(params, v)
        return cast(machine.by_chunks("v", v, machine.free_energy), machine.visible.bias.dtype)

    @across_bridge
    def hidden_means(self, params: Leaves, v: Any) -> Array:
        """``E[h | v]``, of shape (rows, n_hidden): for binary units, the probabilities of being 1.

        Parameters
        ----------
        params : dict
        v : array of shape (rows, n_visible)
        """
        machine, v = self._checked(params, v)
        return machine.by_chunks("v", v, machine.hidden.given)

    @across_bridge
    def visible_means(self, params: Leaves, h: Any) -> Array:
        """``E[v | h]``, of shape (rows, n_visible), or for Potts units (rows, n_visible, q).

        Parameters
        ----------
        params : dict
        h : array of shape (rows, n_hidden)
        """
        machine = self._machine(self.check_params(params))
        means = machine.swapped().by_chunks("h", self._hidden("h", h), machine.visible.given)
        return machine.visible.write(means)

    @across_bridge
    def reconstruction_error(self, params: Leaves, v: Any) -> float:
        """The mean over rows of the squared distance from ``v`` to ``E[v | E[h | v]]``.

        Parameters
        ----------
        params : dict
        v : array of shape (rows, n_visible)
        """
        machine, v = self._checked(params, v)
        return weighted_mean(machine.by_chunks("v", v, machine.squared_errors))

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
        machine = self._machine(self._at(beta, params))
        v, steps = machine.visible.read("v", self._visible("v", v)), _checks.count("steps", steps)
        return machine.visible.write(machine.sweep(v, _keys.key_of(rng), 0, steps))

    @across_bridge
    def sample(
        self,
        params: Leaves,
        n_samples: int,
        rng: Rng = None,
        *,
        given: Any = None,
        observed: Any = None,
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
        given, observed : arrays of shape (n_visible,) or (n_samples, n_visible), or None
            The units at which the mask ``observed`` is True are held at the values of ``given``,
            and the others are drawn given those. The rest of ``given`` is ignored, and may be NaN.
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
        machine = self._machine(self._at(beta, params))
        count, key = _checks.count("n_samples", n_samples), _keys.key_of(rng)
        options = _sampling.Options(
            None if start is None else self._visible("start", start),
            _checks.choice("method", method, (*_METHODS, "gibbs")),
            _checks.count("burn_in", burn_in, minimum=0),
            _checks.count("thin", thin),
            1000 if n_chains is None else _checks.count("n_chains", n_chains),
        )
        if given is not None or observed is not None:
            return conditional_samples(machine, given, observed, count, key, options)
        return machine.visible.write(_sampling.samples(machine, count, key, options))

    @across_bridge
    def gradient(
        self,
        params: Leaves,
        v: Any,
        chains: Any = None,
        rng: Rng = None,
        *,
        sample_weight: Any = None,
    ) -> tuple[Leaves, Array | None]:
        """Estimate the gradient of the mean negative log-likelihood, by plain CD-k or PCD-k.

        Parameters
        ----------
        params : dict
        v : array of shape (rows, n_visible)
        chains : array of shape (n_chains, n_hidden), or None
            The chains' hidden states, from the last call. With None they start from ``v``.
        rng : int, numpy.random.Generator or None
        sample_weight : array of shape (rows,), or None
            How much each row counts in the mean.

        Returns
        -------
        grads : dict
            With None for the ``center`` and ``scale`` of Gaussian units, which are not trained.
        chains : array, or None if the model is not persistent
        """
        params, v = self.check_params(params), self._visible("v", v)
        chains = None if chains is None else self._hidden("chains", chains)
        batch = weighted(v, sample_weight)
        grads, carry = contrast(self, params, whole(batch), chains, _keys.key_of(rng))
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
        machine, key = self._machine(self.check_params(params)), _keys.key_of(rng)
        data = None if data is None else self._visible("data", data)
        budget = Budget(
            _checks.number("tolerance", tolerance, minimum=1e-3),
            _checks.count("n_chains", n_chains, minimum=8),
            _checks.count("max_temperatures", max_temperatures, minimum=100),
            _checks.flag("far_modes", far_modes),
            None if progress is None else _checks.flag("progress", progress),
        )
        method = _checks.choice("method", method, _METHODS)
        is_small = exact_terms(machine) <= _partition.MOST_TERMS
        if method == "exact" or (method == "auto" and is_small):
            return exact_log_partition(machine, budget.progress)
        found = annealed_log_partition(machine, data, key, budget)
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
            Only states have a probability, so a grey value stands for one draw. With Gaussian
            units the result is a density, in the units of ``x``.
        rng : int, numpy.random.Generator or None
        **options
            Those of `log_partition`, whose ``data`` is ``x`` unless it is given.
        """
        params, x = self.check_params(params), self._visible("x", x)
        log_weights = self._log_weights(params, x, rng)
        return log_weights - self.log_partition(params, rng=rng, **{"data": x} | options).value

    @across_bridge
    def log_likelihood(
        self, params: Leaves, x: Any, rng: Rng = 0, *, sample_weight: Any = None, **options: Any
    ) -> Estimate:
        """The mean of `log_prob`, with its bounds.

        Parameters
        ----------
        params : dict
        x : array of shape (rows, n_visible)
        rng : int, numpy.random.Generator or None
        sample_weight : array of shape (rows,), or None
            How much each row counts in the mean.
        **options
            As for `log_prob`.
        """
        params, x = self.check_params(params), self._visible("x", x)
        mean = weighted_mean(self._log_weights(params, x, rng), *weighted(x, sample_weight)[1:2])
        value, lower, upper = self.log_partition(params, rng=rng, **{"data": x} | options)
        return Estimate(mean - value, mean - upper, mean - lower)

    def _checked(self, params: Leaves, v: Any) -> tuple[Machine, Array]:
        machine = Machine.of(self.visible_units, self.hidden_units, self.check_params(params))
        return machine, self.visible_units._checked("v", v, self.n_visible)

    def _at(self, beta: float, params: Leaves) -> Leaves:
        """Checked parameters that give the distribution at this inverse temperature."""
        params, beta = self.check_params(params), _checks.number("beta", beta)
        return params if beta == 1 else self.visible_units._tempered(params, beta)

    def _visible(self, name: str, states: Any) -> Array:
        return self.visible_units._checked(name, states, self.n_visible)

    def _hidden(self, name: str, states: Any) -> Array:
        return self.hidden_units._checked(name, states, self.n_hidden)
