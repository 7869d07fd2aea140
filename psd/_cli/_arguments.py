"""The flags, and the checks that need no data."""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import NoReturn

from ._contenders import NAMES
from ._experiment import DATA_SETS, MODELS


class Parser(argparse.ArgumentParser):
    """A parser whose errors are exceptions."""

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


count = _number(int, 0, "a whole number above 0")
seed = _number(int, -1, "a whole number from 0")
_positive = _number(float, 0, "a number above 0")


def _optimizer(text: str) -> tuple[str, float | None]:
    name, has_step_size, step_size = text.partition("=")
    if name not in NAMES:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(NAMES)}")
    if has_step_size and name == "default":
        raise argparse.ArgumentTypeError("default chooses its own step size")
    return name, _positive(step_size) if has_step_size else None


def _parser() -> Parser:
    parser = Parser(
        prog="python -m psd",
        description="Train one model with several optimizers, from one seed and on the same "
        "batches; print their scores and save a plot.",
        epilog="To run the paper's experiments, see python -m psd reproduce --help.",
        allow_abbrev=False,
    )
    add = parser.add_argument_group("data").add_argument
    add("--data", choices=DATA_SETS, default="digits", help="default: digits, which need no files")
    add("--folder", metavar="DIR", help="the data set's folder, or the one above it")
    add(
        "--validation",
        action="store_true",
        help="hold out every fifth training row and score on those, to choose step sizes",
    )
    add = parser.add_argument_group("model").add_argument
    add("--model", choices=MODELS, help="default: rbm, and cnn for cifar10")
    add("--hidden", type=count, nargs="+", metavar="N", help="the sizes of the hidden layers")
    add("--channels", type=count, nargs="+", metavar="N", help="of a cnn's convolutions")
    add("--gibbs-steps", type=count, metavar="K", help="the k of an rbm's PCD-k")
    add = parser.add_argument_group("training").add_argument
    add(
        "--optimizers",
        type=_optimizer,
        nargs="+",
        metavar="NAME[=STEP_SIZE]",
        help=f"any of {', '.join(NAMES)}; default is the choice of psd.fit",
    )
    add("--batch-size", type=count, metavar="N")
    add("--seed", type=seed, default=0, metavar="N", help="default: 0")
    budget = parser.add_argument_group("budget of each optimizer").add_mutually_exclusive_group()
    budget.add_argument("--epochs", type=count, metavar="N")
    budget.add_argument("--steps", type=count, metavar="N")
    budget.add_argument("--seconds", type=_positive, metavar="S")
    parser.add_argument("--output", metavar="FILE", help="the plot; default: psd-MODEL-DATA.png")
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """The flags, with the model chosen. Those that do not fit together raise ValueError."""
    arguments = _parser().parse_args(argv)
    data = arguments.data
    model = arguments.model = arguments.model or ("cnn" if data == "cifar10" else "rbm")
    if data == "digits" and arguments.folder is not None:
        raise ValueError("--folder needs --data to say which data set is in it")
    if data != "digits" and arguments.folder is None:
        raise ValueError(f"--data {data} needs --folder: nothing is downloaded")
    if arguments.gibbs_steps and model != "rbm":
        raise ValueError(f"--gibbs-steps is for --model rbm, not {model}")
    if arguments.channels and model != "cnn":
        raise ValueError(f"--channels is for --model cnn, not {model}")
    if model == "rbm" and len(arguments.hidden or ()) > 1:
        raise ValueError("an rbm has one hidden layer, so --hidden takes one size")
    return arguments
