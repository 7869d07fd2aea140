"""The flags, and the checks that need no data."""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import NoReturn

from .._extras import missing
from ._comparison import NAMES, TRIALS, require_model_flags, usual_model
from ._data import DATA_SETS, WITHOUT_FILES, suffix_of
from ._files import SUFFIXES, TABLES

_FILES = f"{', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]}"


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
natural = _number(int, -1, "a whole number from 0")
_positive = _number(float, 0, "a number above 0")


def _optimizer(text: str) -> tuple[str, float | None]:
    name, has_step_size, step_size = text.partition("=")
    if name not in NAMES:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(NAMES)}")
    if has_step_size and name == "default":
        raise argparse.ArgumentTypeError("default chooses its own step size")
    return name, _positive(step_size) if has_step_size else None


def _data(text: str) -> str:
    if text not in DATA_SETS and suffix_of(text) not in SUFFIXES:
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither one of {', '.join(DATA_SETS)} nor a {_FILES} file"
        )
    return text


def _parser() -> Parser:
    parser = Parser(
        prog="python -m psd",
        description="Train one model with several optimizers, from one seed and on the same "
        "batches; print their scores and save a plot.",
        epilog="To run the paper's experiments, see python -m psd reproduce --help.",
        allow_abbrev=False,
    )
    add = parser.add_argument_group("data").add_argument
    add(
        "--data",
        type=_data,
        metavar="NAME_OR_FILE",
        help=f"{', '.join(DATA_SETS)}, or your own {_FILES} file; default: digits",
    )
    add("--folder", metavar="DIR", help="your copy of the data set; default: download it, once")
    add("--validation", action="store_true", help="score on a fifth of the training rows instead")
    add = parser.add_argument_group("your own file").add_argument
    add(
        "--label",
        metavar="COLUMN",
        help="what to predict: a table's column by name or number (-1 is the last), an array of "
        "a .npz, a second .npy file, or none",
    )
    add("--task", choices=("classification", "regression"), help="default: as the labels suggest")
    add("--image", type=count, nargs="+", metavar="N", help="flat rows are images: H W or H W C")
    add("--ignore", nargs="+", metavar="COLUMN", help="a table's columns to leave out")
    add("--header", choices=("yes", "no"), help="whether a table's first row is names")
    add("--decimal", choices=(".", ","), metavar="SIGN", help="a table's decimal sign, . or ,")
    add = parser.add_argument_group("model").add_argument
    add(
        "--model",
        choices=("rbm", "mlp", "cnn"),
        help="default: rbm; cnn for cifar10, mlp for a file with labels",
    )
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
    add(
        "--trials",
        type=natural,
        default=TRIALS,
        metavar="N",
        help=f"step sizes to try for each optimizer that is given none; default: {TRIALS}",
    )
    add("--batch-size", type=count, metavar="N", help="default: the model's own")
    add("--seed", type=natural, default=0, metavar="N", help="default: 0")
    budget = parser.add_argument_group("budget of each optimizer").add_mutually_exclusive_group()
    budget.add_argument("--epochs", type=count, metavar="N")
    budget.add_argument("--steps", type=count, metavar="N")
    budget.add_argument("--seconds", type=_positive, metavar="S")
    parser.add_argument("--output", metavar="FILE", help="the plot; default: psd-MODEL-DATA.png")
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """The flags, with the data chosen. Those that do not fit together raise ValueError."""
    arguments = _parser().parse_args(argv)
    arguments.lacks_digits = arguments.data is None and bool(missing("sklearn"))
    arguments.data = arguments.data or ("bars" if arguments.lacks_digits else "digits")
    _require_data_flags(arguments)
    # Before a download or a long read, where the model is known by then.
    if arguments.model or arguments.data in DATA_SETS:
        require_model_flags(arguments.model or usual_model(arguments.data), arguments)
    return arguments


def _require_data_flags(arguments: argparse.Namespace) -> None:
    is_file = arguments.data not in DATA_SETS
    if arguments.folder is not None and (is_file or arguments.data in WITHOUT_FILES):
        raise ValueError("--folder needs --data to name the data set that is in it")
    for flag in "label", "task", "image":
        if getattr(arguments, flag) is not None and not is_file:
            raise ValueError(f"--{flag} is for your own {_FILES} file, given as --data")
    for flag in "ignore", "header", "decimal":
        if getattr(arguments, flag) is not None and suffix_of(arguments.data) not in TABLES:
            raise ValueError(f"--{flag} is for a table, given as --data FILE.csv")
    if arguments.image and len(arguments.image) not in (2, 3):
        raise ValueError("--image takes a height, a width and perhaps a number of channels")
