"""A program that trains on a mapped file that it has no memory to load. It takes a folder."""

import contextlib
import re
import resource
import sys
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import psd
from psd.estimators import BernoulliRBM, MLPClassifier, MLPRegressor

# The file has 256 MiB, and even half of it would not fit, whatever the heap has free.
ROWS, COLUMNS, SPARE_BYTES = 2**16, 2**10, 48 * 2**20


def mapped(path, rows):
    """Zeros, which take no room on disk, apart from 64 ones that tell the classes."""
    np.lib.format.open_memmap(path, "w+", np.float32, (rows, COLUMNS))[:: rows // 64, 0] = 1
    x = np.load(path, mmap_mode="r")
    return x, x[:, 0].astype(int)


def train_all(x, y):
    """Yield each name once its model has trained, and has been applied to every row."""
    rbm, net = psd.models.RBM(COLUMNS, 2, gibbs_steps=1), psd.models.MLP([COLUMNS, 2, 2])
    assert rbm.log_likelihood(psd.fit(rbm, x, steps=9).params, x).value > -10
    yield "RBM"
    assert net.evaluate(psd.fit(net, x, y, steps=9).params, x, y)["accuracy"] >= np.mean(y == 0)
    yield "MLP"
    options = {"batch_size": 512, "random_state": 0}
    assert BernoulliRBM(2, n_iter=1, **options).fit_transform(x).shape == (len(x), 2)
    yield "BernoulliRBM"
    for kind in MLPClassifier, MLPRegressor:
        model = kind(hidden_layer_sizes=2, max_iter=1, **options)
        assert np.isfinite(model.fit(x, y).predict(x)).all()
        yield kind.__name__


def cap_memory():
    used = 1024 * int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    resource.setrlimit(resource.RLIMIT_DATA, (used + SPARE_BYTES, used + SPARE_BYTES))


def main(folder):
    # Loading and compiling the kernels is no part of the bill.
    list(train_all(*mapped(folder / "small.npy", 2048)))
    x, y = mapped(folder / "large.npy", ROWS)
    cap_memory()
    with contextlib.suppress(MemoryError):
        np.empty(x.shape, np.float16)
        sys.exit("the cap does not hold")
    print(*train_all(x, y))


if __name__ == "__main__":
    with threadpool_limits(1):
        main(Path(sys.argv[1]))
