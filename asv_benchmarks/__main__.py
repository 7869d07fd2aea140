"""Run benchmarks here, and print their tables as Markdown."""

import argparse
import inspect
import itertools
import json
import math
import sys
from pathlib import Path

from . import (
    calls,
    estimators,
    gpu,
    growth,
    networks,
    operators,
    optimizers,
    quality,
    rbm,
    report,
    startup,
)
from .measuring import typical_seconds
from .racing import Race, label
from .survey import matrices, models, on_gpu, slow, ways_in

GROUPS = {
    "races": [operators, optimizers, rbm, networks, estimators],
    "survey": [matrices, models, ways_in],
    "startup": [startup],
    "growth": [growth],
    "quality": [quality],
    "calls": [calls],
    "slow": [slow],
    "gpu": [gpu],
    "gpu-survey": [on_gpu],
}
USUAL = ["races", "survey", "startup"]


def benchmarks(group):
    """The group's classes, each with every combination of its parameters."""
    for module in GROUPS[group]:
        for name, kind in vars(module).items():
            is_own = inspect.isclass(kind) and kind.__module__ == module.__name__
            if not is_own or name.startswith("_") or inspect.isabstract(kind):
                continue
            if issubclass(kind, Race) or group != "races":
                yield from ((kind, params) for params in itertools.product(*kind.params))


def _names(kind, params):
    return kind().names(*params) if issubclass(kind, Race) else (kind.__name__, label(*params))


def selected(names, case=""):
    """By the name of a group, a class or a work. Only its group's name selects a slow one."""
    known = {}
    for group in GROUPS:
        for kind, params in benchmarks(group):
            work, its_case = _names(kind, params)
            for name in {group, kind.__name__} | ({work} if group != "slow" else set()):
                known.setdefault(name, []).extend([(kind, params)] if case in its_case else [])
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"unknown: {'; '.join(unknown)}. Choose from {'; '.join(sorted(known))}")
    if not (chosen := [*dict.fromkeys(entry for name in names for entry in known[name])]):
        raise ValueError(f"no case has {case!r} in its name")
    return chosen


def _race_row(race, params):
    ours, peer, ratio = (None if math.isnan(value) else value for value in race.result())
    work = race.work(*params)
    row = {"psd": ours, "peer": peer, "floor": work and work.floor(race.device), "ratio": ratio}
    return row | {"against": race.against, "headline": race.headline}


def _figures_row(benchmark, params):
    figures = {}
    for name, method in inspect.getmembers(benchmark, inspect.ismethod):
        kind, _, subject = name.replace("_", " ").partition(" ")
        if kind == "time":
            figures[kind] = typical_seconds(lambda m=method: m(*params), budget=0.1), "seconds"
        elif kind == "track":
            figures[subject] = method(*params), method.unit
    return {"figures": figures}


def measured(kind, params):
    """One row, or None if this machine lacks what it needs."""
    benchmark, (work, case) = kind(), _names(kind, params)
    try:
        benchmark.setup(*params)
        measure = _race_row if isinstance(benchmark, Race) else _figures_row
        return {"work": work, "case": case} | measure(benchmark, params)
    except NotImplementedError as reason:
        print(f"skipped {label(work, case)}: {reason}", file=sys.stderr)
    finally:
        if hasattr(benchmark, "teardown"):
            benchmark.teardown(*params)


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
    return parser


def _run(chosen, rows, path, stream):
    """Measure into ``rows``, where a new row takes the place of an old one."""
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


def main(arguments=None):
    parser = _parser()
    options = parser.parse_args(arguments)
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
    races = [row for row in rows.values() if "ratio" in row]
    if races and not is_streamed:
        print(report.every_case(races) if options.full else report.summary(races))
    for table in report.figure_tables(row for row in rows.values() if "figures" in row):
        print(f"\n{table}")
    if options.plot:
        report.draw(races, options.plot)


if __name__ == "__main__":
    main()
