"""The operators, and the optimizers' steps."""

import math

import torch
from torch.optim import AdamW

import psd
from psd.torch import Spectral

from .. import floors, peers
from ..optimizers import stepper
from . import matrix_peers
from .cases import Case, Survey

HUGE = Case((8192, 8192))
MATRICES = [
    Case((10, 10)),
    Case((127, 131)),
    Case((127, 131), tensors=True),
    Case((333, 777), "float64"),
    Case((333, 777), threads=1),
    Case((20, 5000)),
    Case((20_000, 50)),
    Case((1000, 3, 3)),
    Case((200, 16, 24)),
    Case((16, 128, 100)),
]
PARAMETERS = [
    Case((10, 10)),
    Case((127, 131), tensors=True),
    Case((333, 777), "float64"),
    Case((333, 777), threads=1),
    Case((64, 3, 3, 32)),
]

# Each operator's flops, and how often it must read or write the matrix.
OPERATORS = {
    "sharp": (floors.polar_flops, 2),
    "polar": (floors.polar_flops, 2),
    "newton_schulz": (floors.newton_schulz_flops, 2),
    "flat": (lambda shape: 0, 2),
    "approx_sharp": (lambda shape: floors.sketch_flops(shape, passes=5), 2),
    "randomized_svd": (lambda shape: floors.sketch_flops(shape, passes=6, rank=40), 1),
    "spectral_norm": (lambda shape: 0, 1),
}
# The same for each step, whose arrays are the weight, the gradient and the state.
STEPS = {
    "sgd": (lambda shape: 0, 5),
    "adagrad": (lambda shape: 0, 5),
    "rmsprop": (lambda shape: 0, 5),
    "adam": (lambda shape: 0, 7),
    "ssd": (floors.polar_flops, 3),
    "muon": (floors.newton_schulz_flops, 5),
    "adaspectral": (lambda shape: floors.sketch_flops(shape, passes=3), 5),
    "rmsspectral": (lambda shape: floors.sketch_flops(shape, passes=3), 5),
    "adamspectral": (lambda shape: floors.sketch_flops(shape, passes=3), 7),
}
_SETTINGS = {
    "kronspectral": {"rank": 0},
    "sgd": {"learning_rate": 1e-3, "momentum": 0.9},
    "ssd": {"learning_rate": 1e-3},
}


class Operators(Survey):
    params = (list(OPERATORS), MATRICES)
    against = "PyTorch, SciPy or NumPy"

    def work(self, function, case):
        flops, passes = OPERATORS[function]
        return floors.Work(flops(case.size), passes * math.prod(case.size), case.dtype)

    def contestants(self, function, case):
        x, tensor = self.normal(case.size)
        operator = getattr(psd.linalg, function)
        ranked = function in ("approx_sharp", "randomized_svd")
        arguments = (x, matrix_peers.rank_for(x)) if ranked else (x,)
        return lambda: operator(*arguments), *matrix_peers.OPERATORS[function](tensor)


class LargeOperators(Operators):
    params = (["flat", "approx_sharp", "randomized_svd", "spectral_norm"], [HUGE])


class Steps(Survey):
    params = (list(STEPS), PARAMETERS)

    def work(self, function, case):
        (flops, passes), (rows, *rest) = STEPS[function], case.size
        columns = math.prod(rest)
        return floors.Work(flops((rows, columns)), passes * rows * columns, case.dtype)

    def contestants(self, function, case):
        (weight, tensor), gradients = self.normal(case.size), self.normal(case.size)
        optimizer = getattr(psd.optim, function)(**_SETTINGS.get(function, {}))
        peers = matrix_peers.STEPS[function](tensor.clone(), gradients[1])
        return stepper(optimizer, weight, gradients[:1]), *peers


class LargeSteps(Steps):
    params = (["adam", "adamspectral"], [HUGE])

    def warm_up(self):
        """The peer's first step, and our first two, take their memory fresh from the system."""
        for step in *self.peers, self.ours, self.ours:
            step()


def _cycle(step):
    """Steps differ in cost, so a call takes one of each kind."""
    return lambda: [step() for _ in range(matrix_peers.KRONECKER_CYCLE)][-1]


class KroneckerSteps(Steps):
    """Twelve steps."""

    params = (["kronspectral"], [*PARAMETERS, Case((3000, 500))])

    def work(self, function, case):
        return None

    def contestants(self, function, case):
        return [*map(_cycle, super().contestants(function, case))]


class TorchSteps(Survey):
    """Twelve steps on a module. By default they stand in for those of Muon and AdamW."""

    params = (
        ["Spectral.step", "Spectral.step, Adam's rule"],
        [
            Case((10, 10, 10, 3)),
            Case((77, 131, 131, 7), threads=1),
            Case((200, 500, 1500, 500, 10)),
        ],
    )

    def module(self, sizes):
        torch.manual_seed(0)
        module = peers.mlp(sizes)
        for param in module.parameters():
            param.grad = torch.randn_like(param)
        return module

    def contestants(self, function, case):
        ours, theirs = self.module(case.size), [*self.module(case.size).parameters()]
        if function != "Spectral.step":
            steps = Spectral(ours.parameters(), rule=psd.optim.adam), AdamW(theirs, fused=True)
            return [_cycle(optimizer.step) for optimizer in steps]
        muon, adam = peers.Muon(theirs[:-2:2], 3e-3), AdamW([*theirs[1::2], theirs[-2]], fused=True)
        return _cycle(Spectral(ours).step), _cycle(lambda: (muon.step(), adam.step()))
