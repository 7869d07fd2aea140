"""The command line: its two commands, exit statuses and error messages."""

import io
import sys
from collections.abc import Sequence

from ..training import CheckpointError
from ._report import Report
from ._reproduce import Reproduction

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return 0; 1 if there is no result; 2 for bad input; 130 if interrupted."""
    argv = sys.argv[1:] if argv is None else list(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Names from the user's file are printed even where the locale cannot encode them.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            command = Reproduction(argv[1:]) if argv[:1] == ["reproduce"] else Report(argv)
        # These are faults of the input only here. Later, a ValueError is a bug and shows as one.
        except (ValueError, OSError, ModuleNotFoundError) as error:
            return _fail(error, 2)
        command.run()
    except (OSError, MemoryError, CheckpointError, FloatingPointError) as error:
        return _fail(str(error) or "out of memory", 1)
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    return 0


def _fail(cause: object, status: int) -> int:
    print("psd: error:", *str(cause).splitlines(), file=sys.stderr)
    return status
