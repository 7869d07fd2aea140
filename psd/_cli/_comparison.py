"""A comparison of optimizers: the model, the search for each step size, and the runs."""

import argparse
import functools
import inspect
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tqdm import tqdm

from .. import optim, presets
from ..datasets import Dataset, binarize
from ..models import CNN, MLP, RBM, Estimate, Network
from ..training import DivergenceError, Run, fit
from ._arguments import MODERN
from ._data import DATA_SETS, load_data, refuse_flags, split

# The first trials multiply the usual step size by these powers of the factor.
_SEARCH_FACTOR, _FIRST_POWERS = 6, (0, 1, -1, 2)
# Hidden units for rows of up to 64 features, such as the digits, and for longer rows.
_HIDDEN = {"rbm": (16, 500), "mlp": (100, 300), "cnn": (64, 64)}
_CHANNELS, _GIBBS_STEPS, _TEMPERATURES = (32, 32, 64), 10, 6000
# Each point of a large RBM's curve takes seconds of annealing.
_CURVE_POINTS, _LARGE_RBM_CURVE_POINTS = 12, 4


@dataclass(eq=False)
class Result:
    """An optimizer's run, with its curve. A run that diverged has no final score."""

    name: str
    step_size: float | None
    seconds: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    diverged: DivergenceError | None = None
    run: Run = field(init=False)
    final: Estimate = field(init=False)
    by_row: np.ndarray = field(init=False)


def inputs(model: RBM | Network, rows: Dataset) -> tuple[np.ndarray, ...]:
    """What the model trains on: the training rows, and for a network their labels."""
    return rows[: 1 if isinstance(model, RBM) else 2]


def evaluate(
    model: RBM | Network, params: Any, x: np.ndarray, y: np.ndarray, **annealing: Any
) -> tuple[Estimate, np.ndarray]:
    """The log-likelihood, accuracy or R^2, and each row's own up to a constant."""
    if not isinstance(model, RBM):
        by_row = _percentages(model.predict(params, x), y)
        return Estimate(mean := float(by_row.mean()), mean, mean), by_row
    # One draw whatever the seed, so that all runs can be compared.
    x = binarize(x)
    with warnings.catch_warnings():
        # The commands print the bounds.
        warnings.filterwarnings("ignore", "the bounds on log Z")
        return model.log_likelihood(params, x, **annealing), -model.free_energy(params, x)


def _percentages(predicted: Any, y: np.ndarray) -> np.ndarray:
    """Their mean is the accuracy, or for a float ``y`` R^2."""
    if y.dtype.kind == "f":
        return 100 * (1 - (predicted - y.astype(float)) ** 2 / y.var(dtype=float))
    return 100.0 * (predicted == y)


class Comparison:
    """What all the runs share: the flags, with the model's choices for those that are left open."""

    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags, self.data = flags, load_data(flags)
        self.rows, rows = self.data.rows, len(self.data.rows.x_train)
        usual = "mlp" if flags.data not in DATA_SETS and self.data.has_labels else "rbm"
        self.kind = flags.model or ("cnn" if flags.data == "cifar10" else usual)
        self.model, self.model_name = self._model()
        arrays = self.model.check_data(inputs(self.model, self.rows))
        self.batch_size = min(flags.batch_size or self.model.default_batch_size(arrays), rows)
        names = presets.NAMES if self.kind == "rbm" else MODERN
        self.contenders = flags.optimizers or [(name, None) for name in names]
        self.trials = flags.trials if any(_is_open(*each) for each in self.contenders) else 0
        if self.trials:
            self.search_rows = split(f"the training part of {self.data.name}", *self.rows[:2])
        self.steps = flags.steps or (flags.epochs or 0) * math.ceil(rows / self.batch_size)
        if not (self.steps or flags.seconds):
            # An optimizer's trials and its run together take as many steps as `fit` would.
            steps = self.model.default_steps(arrays, self.batch_size)
            self.steps = math.ceil(steps / (self.trials + 1))
        is_large_rbm = isinstance(self.model, RBM) and self.model.n_hidden > _HIDDEN["rbm"][0]
        self.points = _LARGE_RBM_CURVE_POINTS if is_large_rbm else _CURVE_POINTS
        # Every score is better when it is higher.
        score = "R^2 (%)" if self.data.is_regression else "accuracy (%)"
        score = "log-likelihood (nats)" if self.kind == "rbm" else score
        self.score_name = f"{'validation' if flags.validation else 'test'} {score}"

    def _model(self) -> tuple[RBM | Network, str]:
        """The model, and its name in titles."""
        flags, kind, data, row = self.flags, self.kind, self.data, self.rows.x_train.shape[1:]
        refuse_flags(flags, kind != "rbm", ["gibbs_steps"], f"--model rbm, not {kind}")
        refuse_flags(flags, kind != "cnn", ["channels"], f"--model cnn, not {kind}")
        features = math.prod(row)
        hidden = flags.hidden or [_HIDDEN[kind][features > 64]]
        if kind == "rbm":
            if len(hidden) > 1:
                raise ValueError("an rbm has one hidden layer, so --hidden takes one size")
            k = flags.gibbs_steps or _GIBBS_STEPS
            return RBM(features, hidden[0], k), f"RBM {features} x {hidden[0]} (PCD-{k})"
        if not data.has_labels:
            raise ValueError(f"--model {kind} needs labels, and {data.name} has none; give --label")
        loss = "squared_error" if data.is_regression else "cross_entropy"
        dense = [*hidden, data.outputs]
        if kind == "mlp":
            return MLP([features, *dense], loss=loss), f"MLP {_joined([features, *dense])}"
        if len(row) != 3:
            raise ValueError(f"--model cnn needs images, and {data.name} is flat; give --image")
        channels = list(flags.channels or _CHANNELS)
        if 2 ** len(channels) > (side := min(row[:2])):
            raise ValueError(f"--channels: {side} pixels cannot be halved {len(channels)} times")
        model = CNN(row, channels=channels, dense=dense, kernel_size=5, loss=loss)
        return model, f"CNN {_joined(channels)} (5x5), dense {_joined(dense)}"

    def baseline(self) -> tuple[str, float]:
        """The name and the score of a model that learns no relation between the columns."""
        x_train, y_train, x_test, y_test = self.rows
        if self.kind == "rbm":
            # Laplace's rule, so that no held-out row is impossible.
            on = (x_train.sum(axis=0, dtype=float) + 1) / (len(x_train) + 2)
            seen = binarize(x_test).mean(axis=0, dtype=float)
            return "independent units", np.sum(seen * np.log(on) + (1 - seen) * np.log1p(-on))
        if self.data.is_regression:
            return "the training mean", _percentages(y_train.mean(), y_test).mean()
        return "the majority class", _percentages(np.bincount(y_train).argmax(), y_test).mean()

    def score(self, params: Any) -> float:
        """One point of a curve. For an RBM it is rougher than the final score, and quicker."""
        if self.kind == "rbm":
            return -self._loss(params, self.rows)
        return evaluate(self.model, params, *self.rows[2:])[0].value

    def _loss(self, params: Any, rows: Dataset) -> float:
        held_out = (binarize(rows.x_test),) if self.kind == "rbm" else rows[2:]
        return self.model.scores(params, self.model.check_data(held_out))["loss"]

    def train(self, name: str, step_size: float | None) -> Result:
        """Choose the step size if need be, then train and score. Divergence is only recorded."""
        total = self.points + self.trials * _is_open(name, step_size)
        layout = "{desc}: {percentage:3.0f}% |{bar:30}| {elapsed}{postfix}"
        result = Result(name, step_size)

        def trial(step_size: float) -> float:
            bar.set_postfix_str(f"trying {step_size:.3g}")
            bar.update()
            try:
                run = self._fit(name, step_size, self.search_rows, 1 if self.steps else self.points)
            except DivergenceError:
                return math.inf
            loss = self._loss(run.params, self.search_rows)
            return math.inf if math.isnan(loss) else loss

        def record(run: Run) -> None:
            result.seconds.append(run.state.seconds)
            result.scores.append(self.score(run.params))
            bar.set_postfix_str(f"{self.score_name} {result.scores[-1]:.2f}")
            bar.update(bar.n < total)

        with tqdm(desc=name, total=total, bar_format=layout, leave=False, disable=None) as bar:
            if _is_open(name, step_size):
                result.step_size = search(trial, _usual_step_size(name, self.model), self.trials)
            try:
                result.run = self._fit(name, result.step_size, self.rows, self.points, record)
                result.final, result.by_row = evaluate(
                    self.model, result.run.params, *self.rows[2:], max_temperatures=_TEMPERATURES
                )
            except DivergenceError as error:
                result.run, result.diverged = error.run, error
        return result

    def _fit(
        self, name: str, step_size: float | None, rows: Dataset, points: int, *callbacks: Any
    ) -> Run:
        """Train for the budget, and call the callbacks about ``points`` times on the way."""
        seconds, total, done = self.flags.seconds, self.steps or 2 * points, 0
        so_far: dict[str, Any] = {}
        while total > done:
            run = fit(
                self.model,
                *inputs(self.model, rows),
                optimizer=step_size and _optimizer(name, step_size, self.model, total),
                steps=total - done,
                batch_size=min(self.batch_size, len(rows.x_train)),
                report_every=done + math.ceil(total / points),
                callbacks=[*callbacks, lambda run: seconds is not None],
                progress=False,
                rng=self.flags.seed,
                **so_far,
            )
            # Schedules count steps. So with a budget of seconds, `fit` stops at its first report,
            # and the number of steps that fit in the time is estimated anew.
            done, so_far = run.state.step, {"params": run.params, "state": run.state}
            total = round(done * seconds / run.state.seconds) if seconds else done
        return run


def _joined(sizes: list[int]) -> str:
    return "-".join(map(str, sizes))


def _is_open(name: str, step_size: float | None) -> bool:
    """Whether the step size is still to be chosen. `psd.fit` chooses that of "default"."""
    return step_size is None and name != "default"


def _usual_step_size(name: str, model: RBM | Network) -> float:
    if name in MODERN:
        return inspect.signature(getattr(optim, name)).parameters["learning_rate"].default
    return presets.settings(name, model).learning_rate


def _optimizer(name: str, peak: float, model: RBM | Network, steps: int) -> Any:
    """With the schedule that all share: constant for half of ``steps``, then falling to 0."""
    schedule = functools.partial(optim.LinearDecay, steps=steps, hold=0.5)
    if name in MODERN:
        return getattr(optim, name)(schedule(peak))
    rates = {key: schedule(peak * scale) for key, scale in presets.step_scales(name, model).items()}
    # Here "ssd" is the exact one on networks too, so that it differs from "ssd-f".
    keywords = {} if name == "ssd" else presets.settings(name, model).keywords
    return presets.FACTORIES[name](rates or schedule(peak), **keywords)


def search(loss_of: Callable[[float], float], start: float, trials: int) -> float:
    """The best of exactly ``trials`` step sizes.

    The first trials span a wide range whatever their losses, because the loss is flat where steps
    are far too short, and can have two minima. After that, a trial lies further out while the best
    is at an end, and otherwise halves the wider gap beside the best, on a logarithmic scale.
    """
    losses: dict[float, float] = {}  # by the power of the factor
    best = 0.0
    for trial in range(trials):
        below, above = [p for p in losses if p < best], [p for p in losses if p > best]
        if trial < len(_FIRST_POWERS):
            power: float = _FIRST_POWERS[trial]
        elif below and above:
            far = max(max(below), min(above), key=lambda p: (abs(p - best), -losses[p]))
            power = (best + far) / 2
        else:
            power = best - 1 if above else best + 1
        losses[power] = loss_of(start * _SEARCH_FACTOR**power)
        best = min(sorted(losses), key=losses.__getitem__)
    return start * _SEARCH_FACTOR**best
