"""One contender's run, within a budget of steps or of seconds."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tqdm import tqdm

from ..training import DivergenceError, Run, fit
from ._contenders import Contender
from ._experiment import Experiment

_FIRST_STEPS = 2


@dataclass
class Result:
    """A contender's curve, and its run up to the last sound step."""

    contender: Contender
    run: Run = field(init=False)
    seconds: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    diverged: DivergenceError | None = None


def train(experiment: Experiment, contender: Contender) -> Result:
    """Train and score. Divergence is recorded, not raised."""
    result, has_steps = Result(contender), experiment.steps is not None
    budget, points = experiment.steps or experiment.seconds or 0, experiment.points
    layout = "{desc}: {percentage:3.0f}% |{bar:30}| {elapsed}{postfix}"
    bar = tqdm(desc=contender.name, total=budget, bar_format=layout, leave=False, disable=None)

    def record(run: Run) -> bool:
        result.seconds.append(run.state.seconds)
        result.scores.append(float(experiment.score.measure(run.params)))
        bar.n = min(run.state.step if has_steps else run.state.seconds, budget)
        bar.set_postfix_str(f"{experiment.score.name} {result.scores[-1]:.2f}")
        return not has_steps

    fit_model = functools.partial(
        fit,
        experiment.model,
        *experiment.data,
        batch_size=experiment.batch_size,
        rng=experiment.seed,
        callbacks=[record],
        progress=False,
    )
    with bar:
        try:
            if steps := experiment.steps:
                optimizer, stride = contender.optimizer(steps), max(steps // points, 1)
                result.run = fit_model(optimizer=optimizer, steps=steps, report_every=stride)
            elif experiment.seconds:
                result.run = _fit_for(experiment.seconds, points, fit_model, contender)
        except DivergenceError as error:
            result.run, result.diverged = error.run, error
    return result


def _fit_for(
    seconds: float, points: int, fit_model: Callable[..., Run], contender: Contender
) -> Run:
    """Train in stretches, each to the next report, so that the schedule ends with the time.

    Schedules count steps, so the run's length is estimated anew from its pace after each stretch.
    """
    total = points * _FIRST_STEPS
    run = fit_model(optimizer=contender.optimizer(total), steps=total, report_every=_FIRST_STEPS)
    while (total := round(run.state.step * seconds / run.state.seconds)) > (done := run.state.step):
        run = fit_model(
            optimizer=contender.optimizer(total),
            steps=total - done,
            report_every=done + max(total // points, 1),
            params=run.params,
            state=run.state,
        )
    return run


def best(experiment: Experiment, results: Sequence[Result]) -> Result:
    """Of the runs that did not diverge, the one with the best final score."""
    finished = (result for result in results if not result.diverged)
    return max(finished, key=lambda result: experiment.score.sign * result.scores[-1])
