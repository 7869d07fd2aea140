"""The command line: its two commands, exit statuses and error messages."""

import argparse
import functools
import io
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from .._extras import advice, missing
from ..training import CheckpointError
from . import _report, _reproduce
from ._arguments import parse
from ._comparison import Comparison, prepare, train

__all__ = ["main"]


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
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Names from the user's file are printed even where the locale cannot encode them.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            argv = sys.argv[1:] if argv is None else list(argv)
            is_reproduction = argv[:1] == ["reproduce"]
            work = _reproduce.prepare(argv[1:]) if is_reproduction else _prepare(parse(argv))
        # These are faults of the input only here. Later, a ValueError is a bug and shows as one.
        except (ValueError, OSError, ModuleNotFoundError) as error:
            return _fail(error, 2)
        return work()
    except (OSError, MemoryError, CheckpointError) as error:
        return _fail(str(error) or "out of memory", 1)
    except KeyboardInterrupt:
        return _fail("interrupted", 130)


def _fail(cause: object, status: int) -> int:
    print("psd: error:", *str(cause).splitlines(), file=sys.stderr)
    return status


def _prepare(arguments: argparse.Namespace) -> Callable[[], int]:
    """Check all that a comparison needs, and return the work that is left."""
    no_plot = missing("matplotlib")
    output = arguments.output and _report.checked_output(arguments.output)
    if output and no_plot:
        raise ModuleNotFoundError(advice("--output", *no_plot))
    try:
        comparison = prepare(arguments)
    except ModuleNotFoundError as error:
        # So that the second attempt does not end without its plot.
        package = str(error.name).partition(".")[0]
        raise ModuleNotFoundError(advice("this command", package, *no_plot)) from None
    if not (output or no_plot):
        output = _report.checked_output(f"psd-{comparison.kind}-{Path(arguments.data).stem}.png")
    lacking = ["sklearn"] * arguments.lacks_digits + no_plot
    closing = advice("The full demo" if arguments.lacks_digits else "A plot", *lacking)
    return functools.partial(_compare, comparison, output, closing if lacking else "")


def _compare(comparison: Comparison, output: Path | None, closing: str) -> int:
    print(_report.heading(comparison), flush=True)
    results = []
    for contender in comparison.contenders:
        results.append(train(comparison, contender))
        print(_report.row(comparison, results[-1]), flush=True)
    if all(result.diverged for result in results):
        return _fail("every optimizer diverged; try smaller step sizes, as NAME=STEP_SIZE", 1)
    print(_report.verdict(comparison, results))
    if output:
        _report.draw(comparison, results).savefig(output)
        print(f"Saved {output}")
    if closing:
        print(closing)
    return 0
