"""The flags of both commands."""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import NoReturn

from .. import presets
from ._data import DATA_SETS
from ._studies import STUDIES

MODERN = ("adam", "muon", "adamspectral")
NAMES = (*presets.NAMES, *MODERN, "default")


class _Parser(argparse.ArgumentParser):
    """With the flags that both commands have."""

    def __init__(self, prog: str, description: str) -> None:
        super().__init__(prog, description=description, allow_abbrev=False)
        self.add_argument(
            "--folder", metavar="DIR", help="your copy of the data set; default: download it, once"
        )
        self.add_argument("--seed", type=_natural, default=0, metavar="N", help="default: 0")

    def error(self, message: str) -> NoReturn:
        """Leave the reporting to `main`, which prints one line and no usage."""
        raise ValueError(message)


def _number(kind: type, above: int, wanted: str) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            if above < (value := kind(text)) < math.inf:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {wanted}, not {text!r}")

    return convert


_count = _number(int, 0, "a whole number above 0")
_natural = _number(int, -1, "a whole number from 0")
_positive = _number(float, 0, "a number above 0")


def _optimizer(text: str) -> tuple[str, float | None]:
    name, has_step_size, step_size = text.partition("=")
    if name not in NAMES:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(NAMES)}")
    if has_step_size and name == "default":
        raise argparse.ArgumentTypeError("default chooses its own step size")
    return name, _positive(step_size) if has_step_size else None


def comparison_flags(argv: Sequence[str]) -> argparse.Namespace:
    """Those of ``python -m psd``. What depends on the data is None unless it was given."""
    parser = _Parser(
        "python -m psd",
        "Train one model with several optimizers, from one seed and on the same batches; print "
        "their scores and save a plot. For the paper's experiments, see python -m psd reproduce -h",
    )
    add = parser.add_argument
    sources = f"{', '.join(DATA_SETS)}, or your own .npy, .npz, .csv or .tsv file"
    add("--data", metavar="NAME_OR_FILE", help=f"{sources}; default: digits")
    add("--validation", action="store_true", help="score on a fifth of the training rows instead")
    add("--output", metavar="FILE", help="the plot; default: psd-MODEL-DATA.png")

    add = parser.add_argument_group("your own file").add_argument
    labels = "a column's name or number (-1 is the last), an array of a .npz, a .npy file, or none"
    add("--label", metavar="COLUMN", help=f"what to predict: {labels}")
    add("--task", choices=("classification", "regression"), help="default: as the labels suggest")
    add("--image", type=_count, nargs="+", metavar="N", help="flat rows are images: H W or H W C")
    add("--ignore", nargs="+", metavar="COLUMN", help="a table's columns to leave out")
    add("--header", choices=("yes", "no"), help="whether a table's first row is names")
    add("--decimal", choices=(".", ","), metavar="SIGN", help="a table's decimal sign, . or ,")

    add = parser.add_argument_group("model").add_argument
    usual = "default: rbm; cnn for cifar10, mlp for a file with labels"
    add("--model", choices=("rbm", "mlp", "cnn"), help=usual)
    add("--hidden", type=_count, nargs="+", metavar="N", help="the sizes of the hidden layers")
    add("--channels", type=_count, nargs="+", metavar="N", help="of a cnn's convolutions")
    add("--gibbs-steps", type=_count, metavar="K", help="the k of an rbm's PCD-k")

    add = parser.add_argument_group("training").add_argument
    names = f"any of {', '.join(NAMES)}; default is the choice of psd.fit"
    add("--optimizers", type=_optimizer, nargs="+", metavar="NAME[=STEP_SIZE]", help=names)
    trials = "step sizes to try for each optimizer that is given none; default: %(default)s"
    add("--trials", type=_natural, default=7, metavar="N", help=trials)
    add("--batch-size", type=_count, metavar="N", help="default: the model's own")

    budget = parser.add_argument_group("budget of each optimizer").add_mutually_exclusive_group()
    budget.add_argument("--epochs", type=_count, metavar="N")
    budget.add_argument("--steps", type=_count, metavar="N")
    budget.add_argument("--seconds", type=_positive, metavar="S")
    return parser.parse_args(argv)


def reproduction_flags(argv: Sequence[str]) -> argparse.Namespace:
    """Those of ``python -m psd reproduce``."""
    parser = _Parser(
        "python -m psd reproduce",
        "Run one of the paper's experiments, and save its numbers and curves. After an "
        "interruption, the same command goes on where it stopped.",
    )
    add = parser.add_argument
    add("name", choices=STUDIES)
    add("--protocol", choices=("short", "paper"), default="short", help="default: short")
    add("--budget", type=_count, metavar="N", help="each run's steps (RBM) or epochs (CNN)")
    add("--output", metavar="DIR", default="psd-results", help="default: psd-results")
    return parser.parse_args(argv)
