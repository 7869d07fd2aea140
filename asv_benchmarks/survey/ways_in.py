"""Whole runs: through ``fit`` and the command line."""

import torch

import psd

from .. import peers
from ..floors import Work, rbm_flops
from ..measuring import run_python
from . import model_peers, models
from .cases import Case, Survey

_STEPS = 20


class NetworkFit(models.Networks):
    """Twenty steps of Adam, which make one epoch."""

    params = (
        ["fit, a network"],
        [
            Case("MLP 10-10-3"),
            Case("MLP 77-131-7, logistic", tensors=True),
            Case("MLP 300-500-10", "float64"),
            Case("MLP 300-500-10", threads=1),
            Case("tiny CNN"),
            Case("3x3 filters, stride 2"),
        ],
    )

    def contestants(self, function, case):
        net, rows = models.NETWORKS[case.size]
        (params, tensors), (ours, theirs) = self.initial(net), self.examples(net, _STEPS * rows)
        self.entries = theirs[0].numel() + 7 * _STEPS * sum(map(torch.numel, tensors.values()))
        options = {"optimizer": psd.optim.adam(), "epochs": 1, "batch_size": rows}

        def peer():
            # From the start each time: a network that knows its data has subnormal gradients.
            module.load_state_dict(start)
            peers.train_with_adam(module, *theirs, lambda _: 1e-3, _STEPS, rows, seed=0)

        module = model_peers.module_like(net, tensors)
        start = {name: tensor.clone() for name, tensor in module.state_dict().items()}
        return lambda: psd.fit(net, *ours, params=params, progress=False, **options), peer


class RbmFitting(Survey):
    """Twenty steps of PCD-1 with SGD, which make one epoch."""

    params = (["fit, an RBM"], models.RBM_CASES[:3])

    def work(self, function, case):
        (visible, hidden), rows = case.size, case.rows
        flops = rbm_flops(visible, hidden, rows, products=5)
        return Work(_STEPS * flops, _STEPS * visible * (rows + 2 * hidden), case.dtype)

    def contestants(self, function, case):
        (visible, hidden), rows = case.size, case.rows
        rbm = psd.models.RBM(visible, hidden, gibbs_steps=1, balance_modes=False)
        params, tensors = self.initial(rbm)
        x, data = self.placed(self.generator.random((_STEPS * rows, visible)) < 0.5)
        options = {"optimizer": psd.optim.sgd(0.01), "epochs": 1, "batch_size": rows}

        def peer():
            chains = data[:rows]
            for batch in torch.randperm(len(data), device=data.device).split(rows):
                chains = peers.pcd_step(tensors, data.index_select(0, batch), chains, 1, rate=0.01)

        return lambda: psd.fit(rbm, x, params=params, progress=False, **options), peer


_FLAGS = "--model mlp --optimizers adam=1e-3 --epochs 50 --batch-size 100 --output run.png"
# The same job: train on the digits, score, and draw the curve beside the filters.
_SCRIPT = """
import matplotlib.pyplot as plt
from sklearn import datasets, neural_network

x, y = datasets.load_digits(return_X_y=True)
x = (x / 16).astype("float32")
model = neural_network.MLPClassifier(batch_size=100, max_iter=50).fit(x[:1442], y[:1442])
print(model.score(x[1442:], y[1442:]))
figure, (curve, filters) = plt.subplots(1, 2)
curve.plot(model.loss_curve_)
filters.imshow(model.coefs_[0].T[:64].reshape(8, 8, 8, 8).swapaxes(1, 2).reshape(64, 64))
figure.savefig("run.png")
"""


class CommandLine(Survey):
    params = (["python -m psd"], [Case("an MLP on the digits")])
    against, track_peak_memory = "a scikit-learn script", None

    def contestants(self, function, case):
        return lambda: run_python("-m", "psd", *_FLAGS.split()), lambda: run_python("-c", _SCRIPT)
