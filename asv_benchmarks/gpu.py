"""``python -m asv_benchmarks.gpu``: the races with both sides on one GPU."""

import numpy as np
import torch

import psd

from . import networks, operators, optimizers, peers, racing
from .floors import Work, rbm_flops

SHAPES = [(500, 784), (1024, 1024), (4096, 4096), (8192, 8192)]


class OnGpu(racing.Race):
    device, turns, headline = "cuda", 3, None

    def setup(self, *params):
        torch.backends.cudnn.benchmark = True
        super().setup(*params)


class GpuApproxSharp(OnGpu, operators.ApproxSharp):
    params = (operators.ApproxSharp.params[0], SHAPES)


class GpuRmsSpectralStep(OnGpu, optimizers.RmsSpectralStep):
    params = (SHAPES,)


class GpuSharp(OnGpu, operators.Sharp):
    params = (operators.Sharp.params[0], [(1024, 1024), (3072, 768), (4096, 4096)])

    def contestants(self, *params):
        # Without SciPy's SVD, which has no GPU.
        return super().contestants(*params)[:2]


class GpuPcd25(OnGpu):
    """Twenty steps of SGD, 784 x 500, with 1000 chains. On a GPU any pixels cost the same."""

    def work(self):
        return Work(rbm_flops(784, 500, 20_000, products=53), 784 * 20_000)

    def contestants(self):
        rbm, sgd = psd.models.RBM(784, 500, 25, balance_modes=False), psd.optim.sgd(0.01)
        pixels = (np.random.default_rng(0).random((20_000, 784)) < 0.13).astype(np.float32)
        x, params = psd.to_device((pixels, rbm.init(rng=0)), self.device)
        rows = torch.from_dlpack(x)
        tensors = {name: torch.from_dlpack(param).clone() for name, param in params.items()}
        settings = {"optimizer": sgd, "epochs": 1, "batch_size": 1000, "progress": False}

        def peer():
            chains = rows[:1000]
            for batch in torch.randperm(len(rows), device=rows.device).split(1000):
                chains = peers.pcd_step(tensors, rows[batch], chains, sweeps=25, rate=0.01)

        return lambda: psd.fit(rbm, x, params=params, **settings), peer


class GpuCifarTo72Percent(OnGpu, networks.CifarTo72Percent):
    pass


if __name__ == "__main__":
    from .__main__ import main

    main(["gpu", "--full"])
