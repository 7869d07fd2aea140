"""`adam` and `sgd` follow torch.optim on a problem whose gradient depends on the path."""

import numpy as np
import pytest

from psd import optim
from tests.helpers import assert_close

torch = pytest.importorskip("torch")

# Ours, and the name and options of PyTorch's.
PAIRS = {
    "sgd": (optim.sgd(0.05), "SGD", {"lr": 0.05}),
    "weight_decay": (optim.sgd(0.05, weight_decay=0.3), "SGD", {"lr": 0.05, "weight_decay": 0.3}),
    "heavy_ball": (optim.sgd(0.05, 0.9), "SGD", {"lr": 0.05, "momentum": 0.9}),
    "nesterov": (
        optim.sgd(0.05, 0.9, True),
        "SGD",
        {"lr": 0.05, "momentum": 0.9, "nesterov": True},
    ),
    "adam_defaults": (optim.adam(), "Adam", {}),
    "adam": (
        optim.adam(0.1, 0.5, 0.8, 0.01),
        "Adam",
        {"lr": 0.1, "betas": (0.5, 0.8), "eps": 0.01},
    ),
    "no_momentum": (optim.adam(0.01, 0.0), "Adam", {"lr": 0.01, "betas": (0.0, 0.999)}),
    "adamw": (optim.adam(0.05, weight_decay=0.3), "AdamW", {"lr": 0.05, "weight_decay": 0.3}),
}


@pytest.mark.parametrize("name", PAIRS)
def test_forty_steps(dtype, rng, name):
    ours, kind, options = PAIRS[name]
    params = [rng.standard_normal(shape).astype(dtype) for shape in [(5,), (7, 9), (3, 2, 2, 4)]]
    tensors = [torch.tensor(p) for p in params]
    theirs, state = getattr(torch.optim, kind)(tensors, **options), ours.init(params)
    for _ in range(40):
        noise = [rng.standard_normal(p.shape).astype(dtype) for p in params]
        grads = [np.tanh(p) + n for p, n in zip(params, noise, strict=True)]
        params, state = ours.step(params, grads, state)
        for tensor, n in zip(tensors, noise, strict=True):
            tensor.grad = tensor.tanh() + torch.tensor(n)
        theirs.step()
        for param, tensor in zip(params, tensors, strict=True):
            assert_close(param, tensor.numpy(), 100 * np.finfo(dtype).eps)
