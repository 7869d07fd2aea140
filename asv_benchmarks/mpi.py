"""``python -m asv_benchmarks.mpi [rbm|cnn ...]``: a step on two ranks, against one process."""

import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import psd

from .racing import load

_CNN = psd.models.CNN((32, 32, 3), channels=[32, 32, 64], dense=[64, 10], kernel_size=5)
# The data set, the model, the batch sizes, and the rows between two readings of the clock.
CASES = {
    "rbm": ("mnist", psd.models.RBM(784, 500), (250, 1000), 10_000),
    "cnn": ("cifar10", _CNN, (100, 400), 800),
}
# Ranks, and the threads of each.
LAYOUTS = (1, 1), (1, 2), (2, 1)
_ROWS, _READINGS, _ROUNDS = 6000, 4, 2


def milliseconds_per_step(name, batch_size, comm):
    """With the default optimizer. The first stretch is left out: its samples are not yet sparse."""
    source, model, _, rows = CASES[name]
    x, y = (array[:_ROWS] for array in load(source)[:2])
    data, steps = (x,) if name == "rbm" else (x, y), rows // batch_size
    options = {"steps": _READINGS * steps, "report_every": steps, "batch_size": batch_size}
    seconds = psd.fit(model, *data, **options, progress=False, comm=comm).history["seconds"]
    return 1000 * (seconds[-1] - seconds[0]) / (_READINGS - 1) / steps


def _as_rank(name):
    from mpi4py import MPI

    times = [milliseconds_per_step(name, size, MPI.COMM_WORLD) for size in CASES[name][2]]
    if MPI.COMM_WORLD.rank == 0:
        print(*times)


def launch(name, ranks, threads):
    """The milliseconds of a step at each batch size."""
    if not (mpiexec := shutil.which("mpiexec", path=Path(sys.executable).parent)):
        raise NotImplementedError("there is no mpiexec beside this Python")
    python = [sys.executable, "-m", "mpi4py", "-m", "asv_benchmarks.mpi", "--rank", name]
    output = subprocess.check_output(
        [mpiexec, "-n", str(ranks), *python],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"OMP_NUM_THREADS": str(threads)},
        stdin=subprocess.DEVNULL,
    )
    return [float(word) for word in output.split()]


class Scaling:
    params, param_names, timeout = (list(CASES), LAYOUTS), ("model", "ranks and threads"), 600

    def setup(self, name, layout):
        if not os.environ.get("PSD_DATA"):
            raise NotImplementedError("set PSD_DATA to the folder of real data sets")
        self.times = launch(name, *layout)

    def track_step(self, name, layout):
        return self.times[0]

    track_step.unit = "ms"


def print_table(names):
    print("| model | batch | 1 process, 1 thread | 1 process, 2 threads | 2 ranks, 1 thread each |")
    print("|---|---|---|---|---|")
    for name in names:
        rounds = [[launch(name, *layout) for layout in LAYOUTS] for _ in range(_ROUNDS)]
        for i, size in enumerate(CASES[name][2]):
            times = [statistics.fmean(r[j][i] for r in rounds) for j in range(len(LAYOUTS))]
            cells = " | ".join(f"{time:.3g} ms ({times[0] / time:.2f}x)" for time in times)
            print(f"| {name} | {size} | {cells} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        _as_rank(sys.argv[2])
    elif unknown := set(sys.argv[1:]) - set(CASES):
        sys.exit(f"unknown: {', '.join(unknown)}; choose from {', '.join(CASES)}")
    else:
        print_table(sys.argv[1:] or CASES)
