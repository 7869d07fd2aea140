"""``python -m psd``: compare optimizers on one model and data set."""

import gc
import sys

from ._cli import main

if __name__ == "__main__":
    # Numba and matplotlib make many objects that are never garbage. Searching them while they
    # are imported, and again at the exit, would take a fifth of a short run.
    gc.set_threshold(100_000)
    status = main()
    gc.freeze()
    sys.exit(status)
