"""``python -m psd reproduce NAME``: run a published experiment, or go on with one."""

import argparse
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...datasets import fit_zca
from .._arguments import Parser, count, seed
from .._data import DATA_SETS
from .._plot import blank_figure
from . import _report
from ._ledger import Ledger
from ._studies import STUDIES, Study
from ._trials import Trials


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser(
        prog="python -m psd reproduce",
        description="Run one of the paper's experiments, and save its numbers and curves. "
        "After an interruption, the same command goes on where it stopped.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("name", choices=STUDIES)
    add(
        "--folder",
        metavar="DIR",
        help="the data set's folder, or the one above it; else it is downloaded",
    )
    add("--protocol", choices=("short", "paper"), default="short", help="default: short")
    add(
        "--budget", type=count, metavar="N", help="steps of each RBM run, or epochs of each CNN run"
    )
    add("--seed", type=seed, default=0, metavar="N", help="default: 0")
    add("--output", metavar="DIR", default="psd-results", help="default: psd-results")
    return parser.parse_args(argv)


def prepare(argv: Sequence[str]) -> Callable[[], int]:
    """Check all that the command needs, and return the work that is left."""
    arguments = _parse(argv)
    study = STUDIES[arguments.name]
    protocol = getattr(study, arguments.protocol)
    stem = f"{arguments.name}-{arguments.protocol}-seed{arguments.seed}"
    if arguments.budget:
        protocol = replace(protocol, budgets=dict.fromkeys(protocol.budgets, (arguments.budget,)))
        stem += f"-budget{arguments.budget}"
    figure, dataset = blank_figure(), DATA_SETS[study.data][1](arguments.folder)
    folder = Path(os.path.expanduser(arguments.output))
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"seed": arguments.seed, "published": study.published, "rows": len(dataset.x_train)}
    ledger = Ledger(
        folder / f"{stem}.json", settings | vars(protocol) | {"model": repr(protocol.model)}
    )
    return functools.partial(_run, study, Trials(protocol, dataset, arguments.seed, ledger), figure)


def _run(study: Study, trials: Trials, figure: Any) -> int:
    score = f"{trials.protocol.scored} {'log p (nats)' if trials.is_rbm else 'accuracy (%)'}"
    print(f"Published {study.published}.\n")
    print(_report.COLUMNS.format("optimizer", "steps", "seconds", score), flush=True)
    if study.whitens:
        data = trials.dataset
        whiten = fit_zca(data.x_train).apply
        trials = replace(
            trials, dataset=data._replace(x_train=whiten(data.x_train), x_test=whiten(data.x_test))
        )
    results = []
    for result in trials.results():
        print(_report.row(result), flush=True)
        results.append(result)
    curve = "reconstruction error" if trials.is_rbm else "accuracy (%)"
    figure.suptitle(trials.ledger.path.stem, fontsize=14, fontweight="bold")
    _report.draw(figure, results, f"{curve} on 1,000 test rows", score, trials.protocol.target)
    figure.savefig(picture := trials.ledger.path.with_suffix(".png"))
    print(f"\nSaved {trials.ledger.path} and {picture}")
    return 0
