"""The methods of networks and RBMs."""

import functools

from psd import models
from psd.models import CNN, MLP, RBM, AveragePool, Conv, Dense, Network, ReLU, ResNet, Tanh

from .. import peers
from ..floors import Work, counted_flops, rbm_flops
from . import model_peers
from .cases import Case, Survey


def _convolutions(side, depth, channels, size, stride=1, after=None):
    block = [Conv(channels, size, stride, size // 2), *(after or [ReLU()])]
    return Network((side, side, depth), [*block, *block, Dense(10)])


def _normalized(inputs, width, outputs, norm, activation):
    """A dense layer and then a residual one, each normalised."""
    block = [Dense(width), norm, activation]
    return Network(inputs, [*block, models.Residual(block), Dense(outputs)])


_BATCH_NORM, _LAYER_NORM = (models.BatchNorm(), models.SiLU()), (models.LayerNorm(), models.GELU())
# Each network and its batch size.
NETWORKS = {
    "MLP 10-10-3": (MLP([10, 10, 3]), 10),
    "MLP 77-131-7, logistic": (MLP([77, 131, 7], "logistic"), 33),
    "MLP 300-500-10": (MLP([300, 500, 10]), 256),
    "MLP 1024-1024-1024-10": (MLP([1024, 1024, 1024, 10]), 512),
    "MLP 50-100-10, 20,000 rows": (MLP([50, 100, 10]), 20_000),
    "tiny CNN": (CNN((8, 8, 1), [4], [10], kernel_size=3), 8),
    "1x1 filters": (_convolutions(16, 64, 64, size=1), 64),
    "3x3 filters": (_convolutions(16, 32, 64, size=3), 64),
    "3x3 filters, stride 2": (_convolutions(16, 32, 64, size=3, stride=2), 64),
    "7x7 filters, stride 2": (_convolutions(64, 3, 32, size=7, stride=2), 32),
    "3x3 filters, odd, tanh": (_convolutions(15, 13, 21, 3, after=(Tanh(), AveragePool())), 37),
    "3x3 filters, one image": (_convolutions(32, 16, 16, size=3), 1),
    "batch norm, SiLU, width 10": (_normalized(10, 10, 3, *_BATCH_NORM), 10),
    "batch norm, SiLU, width 333": (_normalized(131, 333, 7, *_BATCH_NORM), 500),
    "layer norm, GELU, width 10": (_normalized(10, 10, 3, *_LAYER_NORM), 10),
    "layer norm, GELU, width 333": (_normalized(131, 333, 7, *_LAYER_NORM), 500),
    "tiny ResNet": (ResNet((8, 8, 1), [8], 10, label_smoothing=0), 8),
    "ResNet 24-50-100": (ResNet((28, 28, 3), [24, 50, 100], 10, label_smoothing=0), 64),
}
NETWORK_CASES = [
    *(Case(name) for name in NETWORKS if name != "MLP 300-500-10"),
    Case("MLP 300-500-10", "float64"),
    Case("MLP 300-500-10", threads=1),
    Case("3x3 filters, stride 2", "float64"),
    Case("3x3 filters", threads=1),
]
# The sizes are the visible and the hidden units.
RBM_CASES = [
    Case((10, 10), rows=10),
    Case((131, 77), rows=33, threads=1),
    Case((400, 200), "float64", rows=200),
    Case((784, 500), rows=2000),
]
SWEEPS = 5
# Each method's products with the weights, our call, and the peer's.
RBM_METHODS = {
    "hidden_means": (1, RBM.hidden_means, model_peers.hidden_means),
    "free_energy": (1, RBM.free_energy, model_peers.free_energy),
    "reconstruction_error": (2, RBM.reconstruction_error, model_peers.reconstruction_error),
    "gibbs": (
        2 * SWEEPS,
        functools.partial(RBM.gibbs, steps=SWEEPS, rng=0),
        functools.partial(peers.gibbs, sweeps=SWEEPS),
    ),
    "gradient": (
        2 * SWEEPS + 3,
        functools.partial(RBM.gradient, rng=0),
        functools.partial(model_peers.gradient, sweeps=SWEEPS),
    ),
    "sample": (
        2 * SWEEPS,
        lambda rbm, params, v: rbm.sample(
            params, len(v), 0, method="gibbs", burn_in=SWEEPS - 1, thin=1, n_chains=len(v)
        ),
        lambda params, v: model_peers.sample(params, len(v), SWEEPS),
    ),
}


class Networks(Survey):
    params = (["loss_and_grad", "apply"], NETWORK_CASES)

    def work(self, function, case):
        return Work(counted_flops(*self.peers), self.entries, case.dtype)

    def examples(self, net, rows):
        """Our inputs and labels, and the peer's."""
        x = self.normal((rows, *net.input_shape))
        y = self.placed(self.generator.integers(net.layers[-1].units, size=rows))
        return zip(x, y, strict=True)

    def contestants(self, function, case):
        net, rows = NETWORKS[case.size]
        (params, tensors), (ours, theirs) = self.initial(net), self.examples(net, rows)
        self.entries = sum(tensor.numel() for tensor in (theirs[0], *tensors.values()))
        if function in ("apply", "predict"):
            ours, theirs = ours[:1], theirs[:1]
        method, peer = getattr(net, function), model_peers.NETWORK_METHODS[function]
        module = model_peers.module_like(net, tensors).train(function == "loss_and_grad")
        return lambda: method(params, *ours), lambda: peer(module, *theirs)


class Scoring(Networks):
    params = (["predict", "evaluate"], [Case("MLP 10-10-3"), Case("MLP 50-100-10, 20,000 rows")])


class InputGradient(Networks):
    params = (["input_gradient"], [Case("MLP 10-10-3"), Case("ResNet 24-50-100")])


class Rbms(Survey):
    params = (list(RBM_METHODS), RBM_CASES)

    def names(self, function, case):
        return super().names(f"RBM.{function}", case)

    def work(self, function, case):
        (visible, hidden), rows = case.size, case.rows
        flops = rbm_flops(visible, hidden, rows, products=RBM_METHODS[function][0])
        return Work(flops, visible * (hidden + rows), case.dtype)

    def contestants(self, function, case):
        (visible, hidden), (_, method, peer) = case.size, RBM_METHODS[function]
        rbm = RBM(visible, hidden, gibbs_steps=SWEEPS)
        params, tensors = self.initial(rbm)
        v, tensor = self.placed(self.generator.random((case.rows, visible)) < 0.5)
        return lambda: method(rbm, params, v), lambda: peer(tensors, tensor)


class ExactPartition(Survey):
    params = (["RBM.log_partition"], [Case((10, 10)), Case((333, 15))])

    def work(self, function, case):
        """Every state's field is written and read."""
        visible, hidden = case.size
        return Work(0, 2 * visible * 2**hidden, "float64")

    def contestants(self, function, case):
        rbm = RBM(*case.size)
        params, tensors = self.initial(rbm)
        return lambda: rbm.log_partition(params), lambda: model_peers.log_partition(tensors)
