import subprocess

import numpy as np
import pytest

import psd
from psd._kernels.compiling import note_miss
from psd.training import _head_start


@pytest.fixture
def children(monkeypatch):
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(_head_start, "_started", set())
    monkeypatch.setattr(_head_start, "threadpool_info", lambda: [{"num_threads": 2}])
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1]
    )
    return started


def missing_kernels(w, batch, rng):
    note_miss()
    return w @ w / 2, w


def test_the_other_process_does_its_work(children):
    with _head_start.head_start(None):
        note_miss()
        assert children[0].wait(timeout=200) == 0


def test_a_miss_starts_one_process_which_ends_with_the_run(children):
    for _ in range(2):
        psd.fit(missing_kernels, params=np.ones(2), steps=3)
    (child,) = children
    assert "float64" in child.args[-1]
    assert child.returncode is not None


def test_without_a_miss_or_a_python_to_run_none_starts(children, monkeypatch):
    with _head_start.head_start(None):
        pass
    note_miss()
    monkeypatch.setattr("sys.executable", "/opt/frozen-app")
    psd.fit(missing_kernels, params=np.ones(2), steps=3)
    assert not children
