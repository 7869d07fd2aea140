"""RBMs with Potts and Gaussian units, and the samplers."""

import functools

import numpy as np
import torch
from torch.nn import functional

from psd.models import RBM, Potts

from .. import peers
from .cases import Case, Survey
from .model_peers import hidden_log_weights, sample
from .models import SWEEPS


class _PottsPeer:
    """``by_rows`` adds up rows of the weights, where the other way multiplies one-hot rows."""

    def __init__(self, params, by_rows):
        self.params, self.by_rows, self.weight = params, by_rows, params["weight"].flatten(1)
        self.sites, self.q = params["visible_bias"].shape
        self.offsets = torch.arange(self.sites, device=self.weight.device) * self.q

    def read(self, classes):
        return classes

    write = read

    def features(self, classes):
        zeros = self.weight.new_zeros(len(classes), self.sites * self.q)
        return zeros.scatter_(1, classes + self.offsets, 1.0)

    def hidden_fields(self):
        """A function from visible states to the hidden units' inputs."""
        bias = self.params["hidden_bias"]
        if not self.by_rows:
            return lambda classes: torch.addmm(bias, self.features(classes), self.weight.T)
        table = self.weight.T.contiguous()
        return lambda v: functional.embedding_bag(v + self.offsets, table, mode="sum").add_(bias)

    def visible_field(self, hidden):
        return torch.addmm(self.params["visible_bias"].flatten(), hidden, self.weight)

    def draw(self, field):
        # Several times faster on the CPU than softmax and torch.multinomial.
        sums = field.exp_().unflatten(1, (self.sites, self.q)).cumsum_(dim=2)
        points = torch.rand_like(sums[..., -1:]).mul_(sums[..., -1:])
        return torch.searchsorted(sums, points)[..., 0]


class _GaussianPeer:
    def __init__(self, params):
        self.params, self.weight = params, params["weight"]

    def deviations(self):
        return self.params["scale"] * (self.params["log_variance"] / 2).exp()

    def read(self, x):
        return (x - self.params["center"]).div_(self.deviations())

    def write(self, states):
        return torch.addcmul(self.params["center"], states, self.deviations())

    def features(self, states):
        return states

    def hidden_fields(self):
        return lambda states: torch.addmm(self.params["hidden_bias"], states, self.weight.T)

    def visible_field(self, hidden):
        return torch.addmm(self.params["visible_bias"], hidden, self.weight)

    def draw(self, field):
        return field.add_(torch.randn_like(field))


def _swept(peer, hidden_field, states):
    for _ in range(SWEEPS):
        states = peer.draw(peer.visible_field(peers.draw(hidden_field(states))))
    return states


def gibbs(peer, x):
    return peer.write(_swept(peer, peer.hidden_fields(), peer.read(x)))


def gradient(peer, x):
    data, hidden_field = peer.read(x), peer.hidden_fields()
    states = torch.cat([data, _swept(peer, hidden_field, data)])
    hidden, visible, grads = hidden_field(states).sigmoid_(), peer.features(states), []
    if isinstance(peer, _GaussianPeer):
        residuals = peer.visible_field(hidden[: len(x)]).sub_(data)
        grads.append(residuals.mul_(data).mean(dim=0).add_(1).div_(2))
    shares = torch.full_like(hidden[:, 0], 1 / len(x))
    shares[: len(x)] *= -1
    hidden.mul_(shares[:, None])
    return hidden.T @ visible, shares @ visible, hidden.sum(dim=0), *grads


_METHODS = {
    "gibbs": (functools.partial(RBM.gibbs, steps=SWEEPS, rng=0), gibbs),
    "gradient": (functools.partial(RBM.gradient, rng=0), gradient),
}


class PottsUnits(Survey):
    """The sizes are the sites, their classes and the hidden units."""

    params = (
        list(_METHODS),
        [
            Case((10, 4, 10), rows=10),
            Case((31, 21, 77), rows=100, threads=1),
            Case((131, 5, 60), "float64", rows=200),
            Case((300, 21, 200), rows=500),
        ],
    )

    def names(self, function, case):
        return super().names(f"RBM.{function}, Potts units", case)

    def contestants(self, function, case):
        (sites, q, hidden), (method, theirs) = case.size, _METHODS[function]
        rbm = RBM(sites, hidden, SWEEPS, units=Potts(q))
        params, tensors = self.initial(rbm)
        x, tensor = self.placed(self.generator.integers(q, size=(case.rows, sites)))
        ways = (
            functools.partial(theirs, _PottsPeer(tensors, way), tensor) for way in (False, True)
        )
        return lambda: method(rbm, params, x), *ways


class GaussianUnits(Survey):
    params = (
        list(_METHODS),
        [Case((10, 10), rows=10), Case((131, 77), rows=100, threads=1), Case((600, 300), rows=500)],
    )

    def names(self, function, case):
        return super().names(f"RBM.{function}, Gaussian units", case)

    def contestants(self, function, case):
        rbm, (method, theirs) = RBM(*case.size, SWEEPS, units="gaussian"), _METHODS[function]
        (params, tensors), (x, tensor) = self.initial(rbm), self.normal((case.rows, case.size[0]))
        peer = _GaussianPeer(tensors)
        return lambda: method(rbm, params, x), lambda: theirs(peer, tensor)


def exact_samples(params, count):
    states, log_weights = hidden_log_weights(params)
    hidden = states[torch.multinomial(log_weights.softmax(dim=0), count, replacement=True)]
    return peers.draw(torch.addmm(params["visible_bias"], hidden.float(), params["weight"]))


def conditional_samples(params, count, given, observed, sweeps):
    """The held units only add to the hidden biases, so the chains leave them out."""
    weight, free = params["weight"], (~observed).nonzero()[:, 0]
    rest = {
        "weight": weight.index_select(1, free),
        "visible_bias": params["visible_bias"][free],
        "hidden_bias": torch.addmv(params["hidden_bias"], weight, given * observed),
    }
    return given.repeat(count, 1).index_copy_(1, free, sample(rest, count, sweeps))


class ExactSamples(Survey):
    params = (["RBM.sample, exact"], [Case((10, 10), rows=100), Case((333, 15), rows=5000)])

    def contestants(self, function, case):
        params, tensors = self.initial(rbm := RBM(*case.size))
        return (
            lambda: rbm.sample(params, case.rows, 0, method="exact"),
            lambda: exact_samples(tensors, case.rows),
        )


class ConditionalSamples(Survey):
    """Twenty sweeps, with half of the units held."""

    params = (
        ["RBM.sample, given some units"],
        [Case((10, 10), rows=10), Case((784, 200), rows=500)],
    )

    def contestants(self, function, case):
        (params, tensors), size = self.initial(rbm := RBM(*case.size)), case.size[0]
        given, tensor = self.placed(self.generator.random(size) < 0.5)
        observed = np.arange(size) % 2 == 0
        mask = torch.from_numpy(observed)
        options = {"method": "gibbs", "burn_in": 19, "thin": 1}
        return (
            lambda: rbm.sample(params, case.rows, 0, given=given, observed=observed, **options),
            lambda: conditional_samples(tensors, case.rows, tensor, mask, 20),
        )
