"""The entry point: commands, exit statuses and error lines."""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from .._extras import advice, missing
from . import _plot, _table, reproduce
from ._arguments import parse
from ._data import packages_for
from ._experiment import Experiment, prepare
from ._training import train


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status.

    Parameters
    ----------
    argv : list of str or None
        By default, the arguments of the process.

    Returns
    -------
    int
        0; 1 if there is no result; 2 for bad flags or files; 130 after an interrupt.
    """
    try:
        try:
            argv = sys.argv[1:] if argv is None else list(argv)
            is_reproduction = argv[:1] == ["reproduce"]
            work = reproduce.prepare(argv[1:]) if is_reproduction else _comparison(parse(argv))
        # Only here do these blame the user. From the work, a ValueError is a bug and shows as one.
        except (ValueError, OSError, ModuleNotFoundError) as error:
            return _fail(error, 2)
        return work()
    except (OSError, MemoryError) as error:
        return _fail(str(error) or "out of memory", 1)
    except KeyboardInterrupt:
        return _fail("interrupted", 130)


def _fail(cause: object, status: int) -> int:
    print("psd: error:", *str(cause).splitlines(), file=sys.stderr)
    return status


def _comparison(arguments: argparse.Namespace) -> Callable[[], int]:
    """A command checks all that it needs, and returns the work that is left."""
    lacking = _lacking_packages(arguments)
    output = arguments.output and _plot.checked_output(arguments.output)
    experiment = prepare(arguments)
    if not output and "matplotlib" not in lacking:
        output = _plot.checked_output(f"psd-{experiment.kind}-{Path(arguments.data).stem}.png")
    wish = "A run on the digits" if arguments.lacks_digits else "A plot"
    if len(lacking) > 1:
        wish += " with a plot"
    return functools.partial(
        _compare, experiment, output, advice(wish, *lacking) if lacking else ""
    )


def _lacking_packages(arguments: argparse.Namespace) -> list[str]:
    """Those that the run can do without. If it needs one, a single command installs them all."""
    needed = missing(*packages_for(arguments))
    plotting = missing("matplotlib")
    if needed or (plotting and arguments.output):
        raise ModuleNotFoundError(advice("this command", *needed, *plotting))
    return ["sklearn"] * arguments.lacks_digits + plotting


def _compare(experiment: Experiment, output: Path | None, closing: str) -> int:
    print(_table.heading(experiment), flush=True)
    results = []
    for contender in experiment.contenders:
        results.append(train(experiment, contender))
        print(_table.row(experiment, results[-1]), flush=True)
    if all(result.diverged for result in results):
        return _fail("every optimizer diverged; try smaller step sizes, as NAME=STEP_SIZE", 1)
    print(_table.verdict(experiment, results))
    if output:
        _plot.comparison(experiment, results).savefig(output)
        print(f"Saved {output}")
    if closing:
        print(closing)
    return 0
