"""A damaged cache, a changed Numba or a small stack never costs a result."""

import ast
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import psd
from psd._kernels.cpu import cache

PACKAGE = Path(psd.__file__).parent
TRAINS = """
import sys, warnings
import numpy as np, psd
from psd.models import CNN, MLP, RBM

def train():
    x = (np.random.default_rng(0).random((60, 64)) < 0.3).astype(np.float32)
    y, images = x[:, 0].astype(int), x.reshape(-1, 8, 8, 1)
    runs = [
        psd.fit(MLP([64, 90, 2]), x, y, steps=3, optimizer=psd.optim.adamspectral()),
        psd.fit(CNN((8, 8, 1), [4], [2]), images, y, steps=3, optimizer=psd.optim.sgd(0.1)),
        psd.fit(RBM(64, 20), x, steps=3, optimizer=psd.optim.ssd(0.01)),
    ]
    return np.concatenate([array.ravel() for run in runs for array in run.params.values()])
"""


def python(program, **environment):
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", program],
        cwd=PACKAGE.parent,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_damaged_kernels_are_compiled_again(tmp_path):
    def files_after_a_run():
        program = "import psd; assert psd.flat([3.0, -4.0]).tolist() == [7, -7]"
        python(program, NUMBA_CACHE_DIR=str(tmp_path))
        return {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*.nbc")}

    first = files_after_a_run()
    assert first
    for file in first:
        contents = file.read_bytes()
        file.write_bytes(contents[:4096] + bytes(4096) + contents[8192:])
    repaired = files_after_a_run()
    assert repaired.keys() == first.keys()
    assert all(map(cache.read, repaired))
    assert files_after_a_run() == repaired


def test_any_flipped_bit_or_lost_end_is_noticed(tmp_path):
    path = cache.path_of(tmp_path, "kernel", "key")
    cache.write(path, b"code")
    stored = path.read_bytes()
    assert cache.read(path) == b"code"
    for at in range(len(stored)):
        flipped = stored[:at] + bytes([stored[at] ^ 1 << at % 8]) + stored[at + 1 :]
        for damaged in flipped, stored[:at]:
            path.write_bytes(damaged)
            assert cache.read(path) is None


def test_a_file_under_the_name_of_another_is_noticed(tmp_path):
    one, other = (cache.path_of(tmp_path, "kernel", key) for key in ("float32", "float64"))
    cache.write(one, b"code")
    assert cache.read(one.rename(other)) is None


def test_only_stale_files_are_removed(tmp_path, monkeypatch):
    in_use, unused, new = (cache.path_of(tmp_path, "kernel", cpu) for cpu in "abc")
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_SOURCES", "0" * 12)
        outdated = cache.path_of(tmp_path, "kernel", "a")
    bytecode, now = tmp_path / "team.pyc", time.time()
    for path, days_unread in (in_use, 1), (unused, 40), (outdated, 0), (bytecode, 40):
        path.touch()
        os.utime(path, (now - 86400 * days_unread, now - 86400 * 50))
    cache.write(new, b"code")
    assert set(tmp_path.iterdir()) == {in_use, new, bytecode}


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path):
    path = cache.path_of(tmp_path / "gone", "kernel", "key")
    cache.write(path, b"code")
    assert cache.read(path) is None


@pytest.mark.parametrize(
    ("change", "environment", "warning"),
    [
        ("", {"NUMBA_DISABLE_JIT": "1"}, None),
        ("import numba; del numba.core.compiler.CompileResult._reduce", {}, "_reduce"),
    ],
    ids=["disabled", "changed"],
)
def test_models_train_without_the_kernels(tmp_path, change, environment, warning):
    program = f"""{TRAINS}
{change}
with warnings.catch_warnings(record=True, action="always") as caught:
    np.save({str(tmp_path / "params.npy")!r}, train())
assert psd._kernels.cpu_kernels(np.ones(1)) is None
for each in caught:
    print(each.message)
"""
    messages = python(program, **environment).splitlines()
    assert [warning in message for message in messages] == [True] * bool(warning)
    exec(TRAINS, names := {})
    np.testing.assert_allclose(np.load(tmp_path / "params.npy"), names["train"](), atol=1e-3)


@pytest.mark.parametrize(
    "change",
    ["sys.modules['numba'] = None", "import numba; numba.core.cgutils.alloca_once = lambda: None"],
    ids=["cannot_be_imported", "takes_other_arguments"],
)
def test_a_numba_that_fails_in_another_way(tmp_path, change):
    program = f"""
import sys, warnings, psd
{change}
with warnings.catch_warnings(record=True, action="always") as caught:
    print(psd.flat([3.0, -4.0]).tolist(), len(caught))
"""
    assert python(program, NUMBA_CACHE_DIR=str(tmp_path)) == "[7.0, -7.0] 1\n"


def test_one_module_imports_the_private_parts_of_numba():
    def imports(file):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield from (f"{getattr(node, 'module', '')}.{name.name}" for name in node.names)

    def is_private(name):
        return "numba" in name and not name.startswith(("numba.types", "numba.extending"))

    users = [file.name for file in PACKAGE.rglob("*.py") if any(map(is_private, imports(file)))]
    assert users == ["compiler.py"]


def test_products_in_a_thread_with_a_small_stack():
    program = """
import os, threading, numpy as np
from concurrent.futures import ThreadPoolExecutor
from psd._kernels import matmul

x = np.random.default_rng(0).random((600, 600))
few = x * (x > 0.9)
cases = [(x, x), (x.T, x), (x.T, x[:, :9]), (few, x, "left"), (few.T, x, "left")]
expected = [matmul(*case) for case in cases]
threading.stack_size(max(2**15, os.sysconf("SC_THREAD_STACK_MIN")))
with ThreadPoolExecutor(1) as pool:
    for case, product in zip(cases, expected):
        assert np.array_equal(pool.submit(matmul, *case).result(), product)
        assert np.allclose(product, case[0] @ case[1])
"""
    python(program)
