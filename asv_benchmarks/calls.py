"""The public functions that have no peer."""

import tempfile
import types
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import psd
from psd import datasets, optim, plotting, presets, theory

from .measuring import peak_bytes
from .racing import load


def _inputs(folder):
    generator = np.random.default_rng(0)
    net, rbm = psd.models.MLP([131, 77, 10], "tanh"), psd.models.RBM(131, 77)
    x = (generator.random((1000, 131)) < 0.3).astype(np.float32)
    y, hidden = generator.integers(10, size=len(x)), x[:, :77].copy()
    run = psd.fit(net, x, y, steps=5, progress=False)
    psd.save(path := Path(folder, "run.npz"), run)
    g, hessian = generator.standard_normal((333, 777)), np.cov(generator.random((300, 900)))
    arrays = {"x": x, "y": y, "hidden": hidden, "g": g, "hessian": hessian, "v": hessian[0]}
    models = {"net": net, "params": run.params, "rbm": rbm, "weights": rbm.init()}
    return types.SimpleNamespace(run=run, path=path, zca=datasets.fit_zca(x), **arrays, **models)


def _gradient(i):
    return lambda params: i.net.loss_and_grad(params, i.x[:50], i.y[:50])[1]


def _step(optimizer, i, **extras):
    return optimizer.step(i.v, i.v, optimizer.init(i.v), **extras)


def _fit(i, **options):
    return psd.fit(i.net, i.x, i.y, steps=20, progress=False, **options)


def _sweep(i):
    grid = {"optimizer": optim.adam, "step_sizes": [1e-3, 1e-2, 1e-1], "extend": 0}
    return psd.sweep(i.net, i.x, i.y, validation=(i.x, i.y), steps=20, progress=False, **grid)


def _axes():
    return Figure().add_subplot()


# Each takes the inputs. Functions of a few numbers alone are left out.
CALLS = {
    "fit, with the defaults": _fit,
    "fit, with a preset": lambda i: _fit(i, optimizer=presets.optimizer("rmsspectral", i.net)),
    "fit, with ssd_extras": lambda i: _fit(
        i, optimizer=optim.ssd(0), extras=theory.ssd_extras(i.net)
    ),
    "fit, a function": lambda i: psd.fit(
        lambda w, batch, rng: (w @ w / 2, w), params=i.v, steps=100, progress=False
    ),
    "sweep": _sweep,
    "check_grad": lambda i: psd.check_grad(i.net, i.x[:50], i.y[:50]),
    "save": lambda i: psd.save(i.path, i.run),
    "load": lambda i: psd.load(i.path),
    "to_device": lambda i: psd.to_device(i.params, "cpu"),
    "sharp, p=3": lambda i: psd.sharp(i.g, p=3),
    "flat, p=3": lambda i: psd.flat(i.g, p=3),
    "newton": lambda i: _step(optim.newton(), i, hessian=i.hessian),
    "preconditioned": lambda i: _step(optim.preconditioned(0.1), i, preconditioner=i.hessian),
    "Network.init": lambda i: i.net.init(),
    "RBM.init": lambda i: i.rbm.init(data=i.x),
    "RBM.energy": lambda i: i.rbm.energy(i.weights, i.x, i.hidden),
    "RBM.visible_means": lambda i: i.rbm.visible_means(i.weights, i.hidden),
    "RBM.log_likelihood": lambda i: i.rbm.log_likelihood(i.weights, i.x, progress=False),
    "binarize": lambda i: datasets.binarize(i.x),
    "fit_zca": lambda i: datasets.fit_zca(i.x),
    "ZCA.apply": lambda i: i.zca.apply(i.x),
    "load_digits": lambda i: datasets.load_digits(),
    "norm": lambda i: theory.norm(i.g),
    "dual_norm": lambda i: theory.dual_norm(i.g),
    "majorization": lambda i: theory.majorization(1.0, i.g, i.g, 2.0),
    "minimizing_step": lambda i: theory.minimizing_step(i.g, 2.0),
    "guaranteed_decrease": lambda i: theory.guaranteed_decrease(i.g, 2.0),
    "log_sum_exp": lambda i: theory.log_sum_exp(i.v),
    "lse_bound": lambda i: theory.lse_bound(i.g[0], i.g[1]),
    "lse_gap": lambda i: theory.lse_gap(1000),
    "composite_majorization": lambda i: theory.composite_majorization(1.0, i.g[0], i.g[1]),
    "softmax_bound": lambda i: theory.softmax_bound(i.x, i.x, i.x, i.y),
    "rbm_bound": lambda i: theory.rbm_bound(i.rbm, 1.0, i.weights, i.weights),
    "layer_smoothness": lambda i: theory.layer_smoothness(i.net, i.params, i.x),
    "local_smoothness": lambda i: theory.local_smoothness(_gradient(i), i.params, steps=5),
    "compare_geometries": lambda i: theory.compare_geometries(_gradient(i), i.params, steps=5),
    "condition_number": lambda i: theory.condition_number(i.hessian),
    "step_count": lambda i: theory.step_count(i.hessian, 1e-6),
    "learning_curves": lambda i: plotting.learning_curves({"run": i.run}, ax=_axes()),
    "filters": lambda i: plotting.filters(i.g[:, :625], ax=_axes()),
    "samples": lambda i: plotting.samples(i.x[:, :121], ax=_axes()),
    "spectrum": lambda i: plotting.spectrum(i.g, ax=_axes()),
}


class _Alone:
    param_names = ("function",)

    def time_call(self, name):
        self.call(name)

    def track_peak_memory(self, name):
        return peak_bytes(lambda: self.call(name))

    track_peak_memory.unit = "bytes"


class Calls(_Alone):
    params = (list(CALLS),)

    def setup(self, name):
        self.folder = tempfile.TemporaryDirectory()
        self.inputs = _inputs(self.folder.name)
        self.call(name)

    def teardown(self, name):
        self.folder.cleanup()

    def call(self, name):
        CALLS[name](self.inputs)


class Loaders(_Alone):
    """From files that the system has cached. Fashion-MNIST has MNIST's reader and sizes."""

    params = (["load_mnist", "load_cifar10", "load_silhouettes"],)

    def setup(self, name):
        self.call(name)

    def call(self, name):
        load(name.removeprefix("load_"))
