"""``python -m asv_benchmarks [NAME ...]``: run the races here and print their table."""

import inspect
import itertools
import sys

from . import networks, operators, optimizers, rbm
from .racing import Race, Result


def races(modules):
    for module in modules:
        for race in vars(module).values():
            is_race = inspect.isclass(race) and issubclass(race, Race)
            if is_race and race.__module__ == module.__name__ and not inspect.isabstract(race):
                yield race


def print_table(race_types):
    print("| work | case | psd | peer | ratio |\n|---|---|---|---|---|")
    for race_type in race_types:
        for params in itertools.product(*race_type.params):
            race = race_type()
            try:
                race.setup(*params)
            except NotImplementedError as reason:
                cells = f"skipped: {reason} | |"
            else:
                cells = _cells(race.result())
            print(f"| {race_type.__name__} | {', '.join(map(str, params))} | {cells} |", flush=True)


def _cells(result: Result):
    times = (f"{t:.3g} s" if t >= 1 else f"{1000 * t:.3g} ms" for t in result[:2])
    return " | ".join([*times, f"{result.ratio:.2f}x"])


if __name__ == "__main__":
    known = {race.__name__: race for race in races([operators, optimizers, rbm, networks])}
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"unknown: {', '.join(unknown)}; choose from {', '.join(known)}")
    print_table(known[name] for name in sys.argv[1:] or known)
