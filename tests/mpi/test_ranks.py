"""Real ranks on this machine. Each takes a second to start, so one launch runs all the checks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import psd

ROOT = Path(psd.__file__).parents[1]
# Enough to compile the kernels.
SECONDS = 240


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_check_on_ranks(ranks, tmp_path):
    pytest.importorskip("mpi4py")
    if not (mpiexec := shutil.which("mpiexec", path=Path(sys.executable).parent)):
        pytest.skip("there is no mpiexec beside this Python")
    python = [sys.executable, "-W", "error", "-m", "mpi4py", "-m", "tests.mpi.on_ranks", tmp_path]
    result = subprocess.run(
        [mpiexec, "-n", str(ranks), *python],
        cwd=ROOT,
        env=os.environ | {"MPIEXEC_TIMEOUT": str(SECONDS)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=SECONDS + 10,
    )
    assert (result.returncode, result.stdout.count("is done")) == (0, ranks), (
        result.stdout + result.stderr
    )


def test_without_comm_mpi4py_is_not_needed_and_with_it_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert psd.fit(psd.models.RBM(4, 2), np.eye(4), steps=1).state.step == 1
    with pytest.raises(ModuleNotFoundError, match=r"comm= needs mpi4py.*pip install"):
        psd.fit(psd.models.RBM(4, 2), np.eye(4), comm=True)


def test_a_wrong_comm_is_refused_without_starting_mpi():
    pytest.importorskip("mpi4py")
    with pytest.raises(TypeError, match="comm must be an mpi4py Intracomm"):
        psd.fit(psd.models.RBM(4, 2), np.eye(4), comm="world")
    assert "mpi4py.MPI" not in sys.modules
