"""The text that a comparison prints."""

from collections.abc import Sequence

from ._contenders import EUCLIDEAN
from ._experiment import Experiment
from ._training import Result, best

_COLUMNS = "{:<13}{:>10}{:>8}{:>9}  {}"


def heading(experiment: Experiment) -> str:
    """What is about to run, and the names of the columns."""
    lines = [
        f"{experiment.title}: {experiment.terms}.",
        experiment.score.note,
        "Seconds leave out scoring, and the compiling of kernels that delays a first run.",
    ]
    names = _COLUMNS.format("optimizer", "step size", "steps", "seconds", experiment.score_name)
    return "\n".join([*filter(None, lines), "", names])


def row(experiment: Experiment, result: Result) -> str:
    """One contender's line."""
    contender, state = result.contender, result.run.state
    if error := result.diverged:
        outcome = f"diverged at step {error.step}, in {error.parameter}"
    else:
        outcome = f"{result.scores[-1]:{len(experiment.score_name)}.2f}"
    step_size = f"{contender.step_size:.3g}" if contender.step_size else "-"
    return _COLUMNS.format(contender.name, step_size, state.step, f"{state.seconds:.2f}", outcome)


def verdict(experiment: Experiment, results: Sequence[Result]) -> str:
    """The best run, and how soon it matched the best Euclidean one."""
    winner = best(experiment, results)
    text = f"\nBest: {label(experiment, winner)}."
    euclidean = [r for r in results if r.contender.name in EUCLIDEAN and not r.diverged]
    if not euclidean or (rival := best(experiment, euclidean)) is winner:
        return text
    target, sign = rival.scores[-1], experiment.score.sign
    ours, theirs = (
        next(
            t for t, score in zip(r.seconds, r.scores, strict=True) if sign * (score - target) >= 0
        )
        for r in (winner, rival)
    )
    return (
        f"{text} It reached {target:.2f} in {ours:.2f} s; "
        f"the best Euclidean optimizer, {label(experiment, rival)}, in {theirs:.2f} s."
    )


def label(experiment: Experiment, result: Result) -> str:
    """A contender's name, with its step size if another has the same name."""
    name, step_size = result.contender.name, result.contender.step_size
    is_shared = sum(contender.name == name for contender in experiment.contenders) > 1
    return f"{name}={step_size:.3g}" if is_shared and step_size else name
