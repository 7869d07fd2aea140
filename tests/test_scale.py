"""Memory at ten times the work, data larger than memory, and requests that could never finish."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import psd
from psd import optim, theory
from psd.estimators import BernoulliRBM, MLPClassifier
from psd.models import MLP, RBM
from tests.test_footprint import scratch_bytes

COLUMNS = 512
NET, MACHINE = MLP([COLUMNS, 8, 2]), RBM(COLUMNS, 4, gibbs_steps=1)
NET_PARAMS, MACHINE_PARAMS = NET.init(), MACHINE.init()
ONE_EPOCH = {"batch_size": 128, "random_state": 0}
PASSES = {
    "fit": lambda x, y, path: psd.fit(NET, x, y, steps=2, validation=(x, y), checkpoint=path),
    "predict": lambda x, y, path: NET.predict(NET_PARAMS, x),
    "log_likelihood": lambda x, y, path: MACHINE.log_likelihood(MACHINE_PARAMS, x),
    "layer_smoothness": lambda x, y, path: theory.layer_smoothness(NET, NET_PARAMS, x),
    "classifier": lambda x, y, path: MLPClassifier(4, max_iter=1, **ONE_EPOCH).fit(x, y).predict(x),
    "transformer": lambda x, y, path: BernoulliRBM(4, n_iter=1, **ONE_EPOCH).fit_transform(x),
}


def vacant(folder):
    """A path with no run to go on from."""
    (path := folder / "run.npz").unlink(missing_ok=True)
    return path


@pytest.mark.parametrize("name", PASSES)
def test_ten_times_the_rows_cost_a_few_numbers_each(name, tmp_path, monkeypatch):
    monkeypatch.setattr(psd.models._rows, "CHUNK_ENTRIES", 128 * COLUMNS)

    def scratch(rows):
        x, y = np.zeros((rows, COLUMNS), np.uint8), np.arange(rows) % 2
        return scratch_bytes(lambda: PASSES[name](x, y, vacant(tmp_path)))

    # The smaller run must already fill the chunks, and the sample that sets a network's scale.
    assert scratch(5120) - scratch(512) < 4608 * COLUMNS / 2


@pytest.mark.parametrize("model", [lambda n: MLP([n, 200, 2]), lambda n: RBM(n, 200)])
def test_ten_times_the_parameters_cost_at_most_ten_times_the_memory(model, rng):
    def scratch(columns):
        data = rng.random((20, columns), np.float32), np.arange(20) % 2
        data = data[:1] if isinstance(model(columns), RBM) else data
        return scratch_bytes(lambda: psd.fit(model(columns), *data, steps=2))

    assert scratch(4000) < 11 * scratch(400)


def bowl(w, batch, rng):
    return w @ w / 2, w


def test_ten_times_the_steps_or_runs_hold_no_more_parameters(tmp_path):
    start = np.ones(2**13)

    def reporting(steps):
        options = {"checkpoint": vacant(tmp_path), "checkpoint_every": 5, "steps": steps}
        options["optimizer"] = optim.adamspectral()
        return psd.fit(bowl, params=start, validation=np.sum, callbacks=[id], **options)

    def sweeping(runs):
        options = {"optimizer": optim.sgd, "validation": np.sum, "extend": 0, "steps": 2}
        return psd.sweep(bowl, params=start, step_sizes=np.linspace(1, 0.1, runs), **options)

    for work in reporting, sweeping:
        few, many = (scratch_bytes(lambda n=n, work=work: work(n)) for n in (6, 60))
        assert many - few < 2 * start.nbytes


def test_many_samples_are_held_once():
    def draw():
        return MACHINE.sample(MACHINE_PARAMS, 4000, rng=0, burn_in=0, thin=1, n_chains=100)

    assert scratch_bytes(draw) < 4000 * COLUMNS * 4 / 2


def test_smoothness_needs_no_square_of_the_classes():
    net, x = MLP([4, 3, 2000]), np.ones((1, 4))
    params = net.init()
    assert scratch_bytes(lambda: theory.layer_smoothness(net, params, x)) < 2000**2 / 4


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's RLIMIT_DATA")
def test_under_a_memory_cap(tmp_path):
    command = [sys.executable, "-W", "error", "-m", "tests.capped", tmp_path]
    root = Path(__file__).parents[1]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == ["RBM", "MLP", "BernoulliRBM", "MLPClassifier", "MLPRegressor"]


def never(*arguments):
    raise AssertionError("work began")


def blank(*shape):
    """Zeros that take no memory."""
    return np.broadcast_to(np.float32(0), shape)


HOPELESS = {
    "exact_log_z": ("25", lambda: RBM(60, 60).log_partition(RBM(60, 60).init(), method="exact")),
    "hessian": (
        "4,096",
        lambda: psd.fit(
            never, params=blank(10**6), steps=1, optimizer=optim.newton(), extras=never
        ),
    ),
    "zca": ("12,288", lambda: psd.datasets.fit_zca(blank(10**6, 224, 224, 3))),
    # Few enough to end if they are let through.
    "newton_schulz": (r"\d", lambda: psd.newton_schulz(np.eye(2), 10**4, polynomial="muon")),
    "muon": (r"\d", lambda: optim.muon(steps=10**9)),
}


@pytest.mark.parametrize("name", HOPELESS)
def test_a_hopeless_request_is_refused_with_the_limit(name):
    limit, request = HOPELESS[name]
    with pytest.raises(ValueError, match=f"at most {limit}"):
        request()


def test_samples_that_no_memory_could_hold_are_refused_before_any_sweep(monkeypatch):
    monkeypatch.setattr(psd.models._gibbs.Machine, "sweep", never)
    with pytest.raises((ValueError, MemoryError), match=r"n_samples|Unable to allocate"):
        MACHINE.sample(MACHINE_PARAMS, 10**15)
