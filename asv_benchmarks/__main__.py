"""Run benchmarks here, and print their tables as Markdown."""

import argparse
import itertools
import json
import sys
from pathlib import Path

from . import report
from .racing import Race
from .running import GROUPS, USUAL, measured, rehearse, selected


def _parser():
    parser = argparse.ArgumentParser("python -m asv_benchmarks", description=__doc__)
    groups = f"the groups are {', '.join(GROUPS)} (default: {' '.join(USUAL)})"
    parser.add_argument("names", nargs="*", help=f"a group, a class or a work; {groups}")
    parser.add_argument("--case", default="", metavar="TEXT", help="only cases that have this text")
    parser.add_argument("--full", action="store_true", help="print every case, not a summary")
    parser.add_argument(
        "--load",
        type=Path,
        metavar="JSON",
        help="start from saved figures, and run only what is named",
    )
    parser.add_argument("--save", type=Path, metavar="JSON", help="write the figures as they come")
    parser.add_argument("--plot", type=Path, metavar="IMAGE", help="draw the headline ratios")
    parser.add_argument("--quick", action="store_true", help="only see that the survey runs")
    return parser


def _run(chosen, rows, path, stream):
    """Measure into ``rows``, where a new row takes the place of an old one."""
    if any(issubclass(kind, Race) for kind, _ in chosen):
        print(report.header(*report.RACE_COLUMNS), file=stream)
    for row in filter(None, itertools.starmap(measured, chosen)):
        rows[row["work"], row["case"]] = row
        if "ratio" in row:
            print(report.race_line(row), file=stream, flush=True)
        _save(rows, path)


def _save(rows, path):
    if path:
        lines = ",\n".join(json.dumps(row) for row in rows.values())
        path.write_text(f"[\n{lines}\n]\n")


def _present(rows, options, is_streamed):
    races = [row for row in rows if "ratio" in row]
    if races and not is_streamed:
        print(report.every_case(races) if options.full else report.summary(races))
    for table in report.figure_tables(row for row in rows if "figures" in row):
        print(f"\n{table}")
    if options.plot:
        report.draw(races, options.plot)


def main(arguments=None):
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.quick:
        print(f"{rehearse()} functions and their peers ran")
        return
    try:
        saved = json.loads(options.load.read_text()) if options.load else []
        names = options.names or ([] if options.load else USUAL)
        chosen = selected(names, options.case) if names else []
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for path in filter(None, (options.save, options.plot)):
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    rows = {(row["work"], row["case"]): row for row in saved}
    # With nothing to merge, the full table is printed as it grows: a run may be cut short.
    is_streamed = options.full and not saved
    if chosen:
        _run(chosen, rows, options.save, sys.stdout if is_streamed else sys.stderr)
    _present(rows.values(), options, is_streamed)


if __name__ == "__main__":
    main()
