"""The text that a comparison prints."""

import math
from collections.abc import Sequence

from ..presets import RANK
from ._contenders import EUCLIDEAN
from ._experiment import Experiment
from ._training import Result, best

_COLUMNS = "{:<13}{:>10}{:>8}{:>9}  {}"


def heading(experiment: Experiment) -> str:
    """What is about to run, and the names of the columns."""
    lines = [
        experiment.note,
        f"{experiment.title}: {experiment.terms}.",
        experiment.score.note,
        "Seconds leave out scoring, and the compiling of kernels that delays a first run.",
    ]
    has_ssd_f = any(contender.name == "ssd-f" for contender in experiment.contenders)
    matrices = [shape for shape in experiment.model.param_shapes().values() if len(shape) > 1]
    if has_ssd_f and all(min(shape[0], math.prod(shape[1:])) <= RANK for shape in matrices):
        lines.append(f"Rank {RANK} covers a model this small, so ssd-f is the same as ssd.")
    if any(contender.for_visible_bias for contender in experiment.contenders):
        lines.append("Under rmsspectral, the visible biases take rmsprop's steps.")
    names = _COLUMNS.format("optimizer", "step size", "steps", "seconds", experiment.score_name)
    return "\n".join([*filter(None, lines), "", names])


def row(experiment: Experiment, result: Result) -> str:
    """One contender's line."""
    contender, state = result.contender, result.run.state
    if error := result.diverged:
        outcome = f"diverged at step {error.step}, in {error.parameter}"
    else:
        outcome = f"{result.scores[-1]:{len(experiment.score_name)}.2f}"
        outcome += experiment.score.remark(result.run.params)
    step_size = f"{contender.step_size:.3g}" if contender.step_size else "-"
    return _COLUMNS.format(contender.name, step_size, state.step, f"{state.seconds:.2f}", outcome)


def verdict(experiment: Experiment, results: Sequence[Result]) -> str:
    """The best run, and how soon it matched the best Euclidean one."""
    winner = best(experiment, results)
    ties = [r for r in results if not r.diverged and r.scores[-1] == winner.scores[-1]]
    text = f"\nBest: {' = '.join(label(experiment, result) for result in ties)}."
    euclidean = [r for r in results if r.contender.name in EUCLIDEAN and not r.diverged]
    if not euclidean or (rival := best(experiment, euclidean)) is winner:
        return text
    target, sign = rival.scores[-1], experiment.score.sign
    ours, theirs = (_holds_from(result, target, sign) for result in (winner, rival))
    return (
        f"{text} It holds {target:.2f} or better from {ours:.2f} s on;\n"
        f"the best Euclidean optimizer, {label(experiment, rival)}, from {theirs:.2f} s on."
    )


def _holds_from(result: Result, target: float, sign: int) -> float:
    # The first crossing would reward a noisy curve for one lucky point.
    misses = [i for i, score in enumerate(result.scores) if sign * score < sign * target]
    return result.seconds[max(misses, default=-1) + 1]


def label(experiment: Experiment, result: Result) -> str:
    """A contender's name, with its step size if another has the same name."""
    name, step_size = result.contender.name, result.contender.step_size
    is_shared = sum(contender.name == name for contender in experiment.contenders) > 1
    return f"{name}={step_size:.3g}" if is_shared and step_size else name
