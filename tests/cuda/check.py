"""``python tests/cuda/check.py``: the tests and the benchmarks on a GPU, in one table.

It runs from a checkout and installs nothing. The exit status is 0 if all ran and passed, 1 if not,
and 2 if the machine lacks something.
"""

import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOTAL_SECONDS, TEST_SECONDS = 470, 300
# What pip calls each module.
NEEDS = {
    "array_api_compat": "array-api-compat",
    "array_api_strict": "array-api-strict",
    "cupy": "cupy-cuda13x (or cupy-cuda12x)",
    "filelock": "filelock",
    "matplotlib": "matplotlib",
    "numba": "numba",
    "numpy": "numpy",
    "pytest": "pytest",
    "scipy": "scipy",
    "sklearn": "scikit-learn",
    "threadpoolctl": "threadpoolctl",
    "torch": "torch",
    "tqdm": "tqdm",
}
PROBE = """
import psd._cupy, torch
cupy = psd._cupy.require_gpu()
if not torch.cuda.is_available():
    raise SystemExit("this PyTorch cannot use the GPU")
print(f"{torch.cuda.get_device_name()}, CuPy {cupy.__version__}, PyTorch {torch.__version__}")
"""


def python(*args, seconds, **options):
    """Whether it succeeded in time."""
    try:
        done = subprocess.run([sys.executable, *args], cwd=ROOT, timeout=seconds, **options)
    except subprocess.TimeoutExpired:
        print(f"gpu-check: stopped after {seconds:.0f} s: {' '.join(args)}", file=sys.stderr)
        return False
    return done.returncode == 0


def what_is_missing():
    if absent := [name for module, name in NEEDS.items() if not importlib.util.find_spec(module)]:
        return f"{sys.executable} lacks {', '.join(absent)}"
    probe = subprocess.run(
        [sys.executable, "-c", PROBE], cwd=ROOT, stderr=subprocess.PIPE, text=True
    )
    return (probe.stderr.splitlines() or ["CuPy crashed"])[-1] if probe.returncode else None


def main():
    end = time.monotonic() + TOTAL_SECONDS
    if missing := what_is_missing():
        print(f"gpu-check: {missing}", file=sys.stderr)
        return 2
    tests = ["-m", "pytest", "-q", "-p", "tests.cuda.no_skips", "-k", "cupy or cuda", "tests"]
    # These have no CuPy cases, and import packages that the machine need not have.
    tests += [
        f"--ignore=tests/{name}" for name in ("cli", "estimators", "frameworks", "properties")
    ]
    if importlib.util.find_spec("xdist"):
        # With an empty cache, most of the time goes to compiling CuPy's own kernels.
        tests += ["-n", str(min(os.cpu_count() or 1, 8))]
    passed = python(*tests, seconds=TEST_SECONDS, stdout=sys.stderr)
    raced = python("-m", "asv_benchmarks.gpu", seconds=end - time.monotonic())
    for work, succeeded in ("the benchmarks", raced), ("the tests on CuPy", passed):
        print(f"| {work} | {'ok' if succeeded else 'FAILED'} | | | |")
    return 0 if passed and raced else 1


if __name__ == "__main__":
    sys.exit(main())
