"""An iteration of a user's own training loop in PyTorch or JAX, as the manual writes it."""

import importlib.util

import numpy as np
import torch

import psd

from . import peers
from .networks import MLP
from .racing import matrix

_ROWS = 100


def _batch():
    return matrix((_ROWS, MLP[0])), np.random.default_rng(0).integers(MLP[-1], size=_ROWS)


def _torch_iteration(name):
    module, batch = peers.mlp(MLP), [torch.from_numpy(array) for array in _batch()]
    params = dict(module.named_parameters())
    # With so small a step the gradients stay as they start, and never become subnormal.
    if name == "torch.optim.Adam, fused":
        step = torch.optim.Adam(module.parameters(), 1e-6, fused=True).step
    else:
        optimizer = getattr(psd.optim, name)(1e-6)
        state = optimizer.init(params)

        def step():
            nonlocal state
            moved, state = optimizer.step(params, {k: p.grad for k, p in params.items()}, state)
            module.load_state_dict(moved)

    return lambda: (peers.backpropagate(module, *batch), step())


def _jax_iteration(compiled):
    import jax

    (x, y), optimizer = jax.device_put(_batch()), psd.optim.adamspectral(1e-6)
    params = jax.device_put(psd.models.MLP(MLP).init(rng=0))
    carried = [params, optimizer.init(params)]

    @jax.jit
    @jax.grad
    def gradient(p):
        logits = jax.nn.relu(x @ p["0.weight"].T + p["0.bias"]) @ p["1.weight"].T + p["1.bias"]
        return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(y, MLP[-1])).sum() / _ROWS

    def train(params, state):
        return optimizer.step(params, gradient(params), state)

    train = jax.jit(train) if compiled == "everything" else train

    def iterate():
        carried[:] = jax.block_until_ready(train(*carried))

    return iterate


class TorchLoop:
    params, param_names = (["adamspectral", "adam", "torch.optim.Adam, fused"],), ("optimizer",)

    def setup(self, optimizer):
        self.iterate = _torch_iteration(optimizer)
        self.iterate()

    def time_iteration(self, optimizer):
        self.iterate()


class JaxLoop:
    params, param_names = (["the gradient", "everything"],), ("compiled",)

    def setup(self, compiled):
        if not importlib.util.find_spec("jax"):
            raise NotImplementedError("needs JAX")
        self.iterate = _jax_iteration(compiled)
        # The state's step count becomes an array in the first call, so the second compiles anew.
        self.iterate()
        self.iterate()

    def time_iteration(self, compiled):
        self.iterate()
