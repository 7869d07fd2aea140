"""Annealing between a mixture of independent units and an RBM, and the search for its modes.

The mixture has a component for each cluster of some likely rows. So every mode is entered from a
component that resembles it, and no chain has to cross from one mode to another on the way.
"""

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .. import _kernels, _keys
from .._backend import Array, asarray_like, cast, device_of, namespace, take_rows, to_numpy
from ._gibbs import Layer, Machine
from ._progress import Bar

_NOISE_CHAINS_PER_LAYER = 100
_NOISE_SWEEPS, _MEAN_FIELD_SWEEPS = 100, 10
# So many states start along the weights, and the heaviest of their modes are kept.
_SEARCHES, _MOST_CENTRES = 4000, 200
_SIMILAR, _SATURATING = 20, 100
_CLUSTERING_ROWS, _CLUSTERING_ROUNDS = 2000, 5
_MOST_ENTRIES = 2**24
COMPONENTS = 32
# So many modes count as heavy, unless they are so many nats lighter than the first.
_MOST_MODES, _NEGLIGIBLE = 8, 10
# With so many copies of its centre among the rows, a mode gets a sharp component of its own.
COPIES = 20
# Part of the chains is spread evenly over the components, in case their weights are misjudged.
_EVEN_AT_FIRST, _EVEN_LATER = 0.5, 0.1


class Chains(NamedTuple):
    """The states of chains on a `Path`."""

    visible: Array
    hidden: Array
    components: Array


def pick(rows: Array, numbers: np.ndarray) -> Array:
    """The rows with these numbers, which are on the host."""
    return take_rows(rows, asarray_like(numbers, rows))


def _rows_that_fit(layer: Layer, wanted: int) -> int:
    return min(wanted, _MOST_ENTRIES // layer.size + 100)


def some_rows(name: str, x: Array, layer: Layer, rng: np.random.Generator) -> Array:
    """The states of enough rows of a data set to show its clusters."""
    count = _rows_that_fit(layer, min(x.shape[0], _CLUSTERING_ROWS))
    return layer.read(name, pick(x, rng.choice(x.shape[0], count, replace=False)))


def draw_evenly(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Numbers in random order, each within 1 of as often as its weight asks for."""
    totals = np.cumsum(weights)
    levels = (np.arange(count) + rng.random()) / count * totals[-1]
    return rng.permutation(np.searchsorted(totals[:-1], levels, side="right"))


def _clusters(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Each row's cluster by k-means++, seeded with the first row. No cluster is empty."""
    centres, distances = [points[0]], np.full(len(points), np.inf)
    while len(centres) < count:
        distances = np.minimum(distances, ((points - centres[-1]) ** 2).sum(axis=1))
        centres.append(points[draw_evenly(distances, 1, rng)[0]])
    means = np.stack(centres)
    for _ in range(_CLUSTERING_ROUNDS):
        closeness = _kernels.matmul(points, means.T) - (means**2).sum(axis=1) / 2
        labels = np.unique(closeness.argmax(axis=1), return_inverse=True)[1]
        means = np.stack([points[labels == k].mean(axis=0) for k in range(labels.max() + 1)])
    return labels


@dataclass(frozen=True)
class Path:
    """The distributions ``q(k, v, h) ** alpha * exp(-beta * energy(v, h))``.

    ``q`` is the mixture, and ``k`` its component. Positions on the path run from 0 to 1, with
    ``beta = 1 - (1 - position) ** 2``, because chains are slowest near the model. With ``alpha =
    (1 - position) ** 3`` the mixture lets go of them before they freeze, or they would seldom reach
    states that are unlike every component.
    """

    machine: Machine
    inputs: tuple[Array, Array]  # of each component's visible and hidden units
    shares: np.ndarray  # of the components
    labels: np.ndarray  # the component of each row that the mixture was fitted to

    @classmethod
    def around(cls, machine: Machine, rows: Array, count: int, rng: np.random.Generator) -> "Path":
        """From a mixture of at most ``count`` components that is fitted to visible states."""
        rows = machine.visible.features(rows)
        states = to_numpy(rows), to_numpy(machine.hidden.given(rows))
        labels = _clusters(np.concatenate(states, axis=1), count, rng)
        sizes, inputs = np.bincount(labels), []
        for layer, x in zip(machine, states, strict=True):
            sums = np.stack([x[labels == k].sum(axis=0, dtype=float) for k in range(len(sizes))])
            # One more row, like the mean of all, keeps a small cluster from ruling out any state.
            overall = layer.units._smoothed_means(sums.sum(axis=0), len(labels))
            means = (sums + overall) / (sizes[:, None] + 1)
            inputs.append(asarray_like(layer.units._inputs_for(means), rows, rows.dtype))
        return cls(machine, (inputs[0], inputs[1]), _evened(sizes, _EVEN_AT_FIRST), labels)

    def reweighted(self, components: np.ndarray, excesses: np.ndarray) -> "Path":
        """With shares more like the model's.

        ``components`` are the chains' at position 0, and ``excesses`` their estimates of log Z,
        less the median of their run. Only what stands out from the noise changes a share.
        """
        counts = np.maximum(np.bincount(components, minlength=len(self.shares)), 1)
        means = np.bincount(components, excesses, len(self.shares)) / counts
        variances = np.mean((excesses - means[components]) ** 2) / counts
        changes = means * np.maximum(1 - 4 * variances / (means**2 + 1e-12), 0)
        weights = self.shares * np.exp(changes - changes.max())
        return replace(self, shares=_evened(weights, _EVEN_LATER))

    @property
    def log_components(self) -> float:
        """What log Z is less than the path's rise: at the model, every ``k`` counts once."""
        return math.log(len(self.shares))

    def at_mixture(self, count: int, rng: np.random.Generator) -> Chains:
        """Draws from the mixture."""
        components = asarray_like(draw_evenly(self.shares, count, rng), self.inputs[0])
        visible, hidden = (
            layer.without_bias().activate(take_rows(inputs, components), _keys.key_of(rng))
            for layer, inputs in zip(self.machine, self.inputs, strict=True)
        )
        return Chains(visible, hidden, components)

    def at_model(self, visible: Array, rng: np.random.Generator) -> Chains:
        """Chains that start from draws of the model."""
        components = asarray_like(rng.integers(len(self.shares), size=visible.shape[0]), visible)
        return Chains(visible, self.machine.hidden.given(visible, _keys.key_of(rng)), components)

    def anneal(
        self, chains: Chains, positions: np.ndarray, key: int, bar: Bar
    ) -> tuple[np.ndarray, Chains]:
        """Move chains along the path. Return their log importance weights and their last states."""
        (visible, hidden), (v, h, k), xp = self.machine, chains, namespace(chains.hidden)
        # A last column holds the model's bias, so one product serves the mixture and the model.
        pairs = list(zip(self.machine, self.inputs, strict=True))
        for_v, for_h = (
            layer.units._factor(xp.concat([inputs.T, layer.bias[:, None]], axis=1))
            for layer, inputs in pairs
        )
        log_sums = sum(layer.without_bias().log_sum(inputs) for layer, inputs in pairs)
        offsets = asarray_like(np.log(self.shares), v) - log_sums
        numbers = xp.arange(len(self.shares), device=device_of(v))
        powers = [(1 - rest**2, rest**3) for rest in (1 - positions).tolist()]
        field, total = hidden.field(v), 0.0
        for step, ((old_beta, old_alpha), (beta, alpha)) in enumerate(itertools.pairwise(powers)):
            terms = cast(visible.times(v, for_v) + hidden.times(h, for_h), xp.float64)
            log_q, log_p = terms[:, :-1] + offsets, terms[:, -1] + xp.vecdot(field, h)
            own_log_q = xp.sum(xp.where(k[:, None] == numbers, log_q, 0.0), axis=1)
            total += (beta - old_beta) * log_p + (alpha - old_alpha) * own_log_q
            if beta > 0:
                logits = with_gumbel_noise(alpha * log_q, _keys.derive(key, step, 0))
                k = xp.argmax(logits, axis=1)
                field = visible.field(h) + take_rows(alpha / beta * self.inputs[0], k)
                v = visible.activate(field, _keys.derive(key, step, 1), beta)
                field = hidden.field(v)
                pulled = field + take_rows(alpha / beta * self.inputs[1], k)
                h = hidden.activate(pulled, _keys.derive(key, step, 2), beta)
            bar.update()
        return to_numpy(total), Chains(v, h, k)


def _evened(weights: np.ndarray, part: float) -> np.ndarray:
    return (1 - part) * weights / weights.sum() + part / len(weights)


def with_gumbel_noise(logits: Array, key: int) -> Array:
    """A row's largest entry is then in each column with the probability ``softmax(logits)``."""
    xp = namespace(logits)
    uniform = _kernels.add_noise(xp.zeros_like(logits) + 0.5, 0.5, key)
    return logits - xp.log(-xp.log(uniform))


def _noise(layer: Layer, key: int) -> Array:
    """States whose densities run from all off to all on."""
    layer = layer.without_bias()
    levels = np.linspace(-2, 2, _NOISE_CHAINS_PER_LAYER)[:, None] ** 3
    return layer.activate(asarray_like(levels, layer.bias, layer.bias.dtype) + layer.bias, key)


def _along_weights(machine: Machine, rng: np.random.Generator) -> Array:
    """Visible means that each follow the weights of a few similar hidden units.

    A mode that is too narrow for noise to find is held up by such a group. Every unit leads one,
    with each sign: at first alone, and then with more and more of the units that are most like it.
    """
    (visible, hidden), xp = machine, namespace(machine.visible.weight)
    weight, turns = visible.weight, np.arange(min(_rows_that_fit(x, _SEARCHES) for x in machine))
    rounds, leaders = turns // hidden.size, rng.permutation(hidden.size)[turns % hidden.size]
    lengths = xp.sqrt(xp.vecdot(weight, weight)) + 1e-30
    overlaps = to_numpy(hidden.field(pick(weight, leaders)) / lengths)
    is_similar = abs(overlaps) >= np.sort(abs(overlaps))[:, -min(_SIMILAR, hidden.size), None]
    chances = rounds // 2 / (rounds[-1] + 1)
    joins = is_similar & (rng.random(overlaps.shape, np.float32) < chances[:, None])
    joins[turns, leaders] = True
    signs = np.sign(overlaps) * joins
    signs[rounds % 2 == 1] *= -1
    field = visible.field(asarray_like(signs, weight, weight.dtype))
    field *= _SATURATING / (xp.max(abs(field), axis=1, keepdims=True) + 1e-30)
    return visible.without_bias().activate(field)


def _heaviest_first(machine: Machine, states: Array) -> tuple[Array, np.ndarray]:
    """The distinct centres of the states' modes, and their mean-field bounds."""
    xp, (visible, hidden) = namespace(states), machine
    for _ in range(_MEAN_FIELD_SWEEPS):
        field = visible.field(means := hidden.given(states))
        states = visible.activate(field)
    entropies = visible.log_sum(field) - cast(xp.vecdot(field + visible.bias, states), xp.float64)
    # The log weight is convex, so at the means it is below its average over independent units.
    bounds = to_numpy(machine.log_weight(states) + entropies)
    order = np.argsort(-bounds)
    patterns = np.packbits(to_numpy(means) > (1 + hidden.units.low) / 2, axis=1)[order]
    order = order[np.sort(np.unique(patterns, axis=0, return_index=True)[1])[:_MOST_CENTRES]]
    return pick(visible.units._nearest(states), order), bounds[order]


class Modes(NamedTuple):
    """What a search has found."""

    states: Array  # draws in the modes, but not in their true proportions
    heavy: Array  # the heaviest modes' centres, the heaviest first
    floor: float  # log Z is certainly above it


def search_modes(machine: Machine, rng: np.random.Generator) -> Modes:
    """The modes that noise in either layer, or the weights, lead into."""
    (visible, hidden), xp = machine, namespace(machine.visible.bias)
    means = visible.given(_noise(hidden, _keys.key_of(rng)))
    narrow, _ = _heaviest_first(machine, _along_weights(machine, rng))
    starts = [_noise(visible, _keys.key_of(rng)), visible.units._nearest(means), narrow]
    states = machine.sweep(xp.concat(starts), _keys.key_of(rng), 0, _NOISE_SWEEPS)
    # A chain may leave a narrow mode much sooner than it would come back.
    centres, bounds = _heaviest_first(machine, xp.concat([states, narrow]))
    labels = Path.around(machine, centres, COMPONENTS, rng).labels
    firsts = np.sort(np.unique(labels, return_index=True)[1])[:_MOST_MODES]
    heavy = firsts[bounds[firsts] >= bounds[0] - _NEGLIGIBLE]
    return Modes(states, pick(centres, heavy), float(bounds[0]))
