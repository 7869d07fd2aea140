import abc
import itertools
import math
import tracemalloc

import torch

import psd

from . import peers
from .floors import Work, newton_schulz_flops, sketch_flops
from .operators import SHAPES
from .racing import Race, matrix


def stepper(optimizer, weight, gradients):
    """A function that takes the next step through the public interface."""
    carried, upcoming = [weight, optimizer.init(weight)], itertools.cycle(gradients)

    def step():
        carried[:] = optimizer.step(carried[0], next(upcoming), carried[1])

    return step


class _Step(Race):
    params = (SHAPES[1:],)
    param_names = ("shape",)
    against = "Muon's iterations in PyTorch"

    @abc.abstractmethod
    def optimizer(self): ...

    def peer(self, weight):
        return peers.muon_iterations

    def contestants(self, shape):
        weight, *gradients = (matrix(shape, seed=seed, device=self.device) for seed in range(3))
        peer = self.peer(torch.from_dlpack(weight).clone())
        tensors = itertools.cycle([torch.from_dlpack(gradient) for gradient in gradients])
        return stepper(self.optimizer(), weight, gradients), lambda: peer(next(tensors))


class RmsSpectralStep(_Step):
    against, headline = "PyTorch", "an rmsspectral step"

    def work(self, shape):
        return Work(sketch_flops(shape, passes=3), 5 * math.prod(shape))

    def optimizer(self):
        return psd.optim.rmsspectral()

    def peer(self, weight):
        square = torch.zeros_like(weight)
        return lambda gradient: peers.rmsspectral_step(weight, gradient, square)


class AdamSpectralStep(_Step):
    """Our whole step, against the peer's five iterations alone."""

    headline = "an adamspectral step"

    def work(self, shape):
        return Work(sketch_flops(shape, passes=3), 7 * math.prod(shape))

    def optimizer(self):
        return psd.optim.adamspectral()


class MuonStep(_Step):
    """Our whole step, against the peer's five iterations alone."""

    headline = "a muon step"

    def work(self, shape):
        return Work(newton_schulz_flops(shape), 5 * math.prod(shape))

    def optimizer(self):
        return psd.optim.muon()


class ManySmallArrays(Race):
    """Forty matrices of 16 x 16, on which a step's time goes to Python."""

    against = "PyTorch's foreach"

    def names(self):
        return "an adam step", "40 arrays of 16 x 16"

    def contestants(self):
        weights, gradients = ([matrix((16, 16), seed=i + j) for j in range(40)] for i in (0, 40))
        tensors = [torch.tensor(weight) for weight in weights]
        for tensor, gradient in zip(tensors, gradients, strict=True):
            tensor.grad = torch.from_numpy(gradient)
        peer = torch.optim.Adam(tensors, foreach=True)
        return stepper(psd.optim.adam(), weights, [gradients]), peer.step


def track_scratch(name):
    """Peak memory of a step beyond what it returns, over the parameter's size."""
    weight, optimizer = matrix((2048, 2048)), getattr(psd.optim, name)()
    _, state = optimizer.step(weight, weight, optimizer.init(weight))
    tracemalloc.start()
    result = optimizer.step(weight, weight, state)
    returned, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del result
    return (peak - returned) / weight.nbytes


track_scratch.params = ["adam", "rmsspectral", "adamspectral"]
track_scratch.param_names = ["optimizer"]
track_scratch.unit = "parameters"
