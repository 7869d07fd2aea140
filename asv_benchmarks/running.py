"""Choosing benchmarks by name, and measuring them in this process, without asv."""

import inspect
import itertools
import math
import sys

from . import (
    calls,
    estimators,
    gpu,
    growth,
    internals,
    loops,
    networks,
    operators,
    optimizers,
    proteins,
    quality,
    rbm,
    speedrun,
    startup,
    to_a_loss,
)
from .measuring import typical_seconds
from .racing import Race, label
from .survey import matrices, models, on_gpu, slow, units, ways_in

GROUPS = {
    "races": [operators, optimizers, rbm, networks, estimators],
    "survey": [matrices, models, units, ways_in],
    "startup": [startup],
    "growth": [growth],
    "quality": [quality],
    "speedrun": [speedrun],
    "calls": [calls],
    "proteins": [proteins],
    "loops": [loops],
    "internals": [internals],
    "to-a-loss": [to_a_loss],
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
            if is_own and not name.startswith("_") and not inspect.isabstract(kind):
                cases = itertools.product(*getattr(kind, "params", ()))
                yield from ((kind, params) for params in cases)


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


def _using(kind, params, action):
    """``action``'s result on a benchmark that is set up, or None if the machine cannot run it."""
    benchmark = kind()
    try:
        benchmark.setup(*params)
    except NotImplementedError as reason:
        print(f"skipped {label(*filter(None, _names(kind, params)))}: {reason}", file=sys.stderr)
        return None
    result = action(benchmark, params)
    if hasattr(benchmark, "teardown"):
        benchmark.teardown(*params)
    return result


def measured(kind, params):
    row = _using(kind, params, _race_row if issubclass(kind, Race) else _figures_row)
    return row and dict(zip(("work", "case"), _names(kind, params), strict=True)) | row


def _call_peers(survey, params):
    for peer in survey.peers:
        peer()
    survey.work(*params)


def rehearse():
    """Call every side of the survey once, on each function's first case, and count them."""
    firsts = {}
    for kind, params in benchmarks("survey"):
        # Two new processes would take as long as all the rest.
        if kind is not ways_in.CommandLine:
            firsts.setdefault(_names(kind, params)[0], (kind, params))
    for kind, params in firsts.values():
        _using(kind, params, _call_peers)
    return len(firsts)
