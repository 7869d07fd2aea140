"""``python -m psd``: compare optimizers on one model and data set."""

import sys

from ._cli import main

if __name__ == "__main__":
    sys.exit(main())
