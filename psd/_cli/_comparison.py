"""A comparison of optimizers: the model, the search for each step size, and the runs."""

import argparse
import functools
import inspect
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from .. import optim, presets
from ..datasets import Dataset, binarize
from ..models import CNN, MLP, RBM, Estimate, Network
from ..training import DivergenceError, Run, fit
from ._data import DATA_SETS, Data, load_data, split

_MODERN = {name: getattr(optim, name) for name in ("adam", "muon", "adamspectral")}
_FACTORIES: dict[str, Callable[..., Any]] = {**presets.FACTORIES, **_MODERN}
NAMES = (*_FACTORIES, "default")
TRIALS = 7
# The first trials multiply the usual step size by these powers of the factor.
_SEARCH_FACTOR, _FIRST_POWERS = 6, (0, 1, -1, 2)
# Hidden units for rows of up to 64 features, such as the digits, and for longer rows.
_HIDDEN = {"rbm": (16, 500), "mlp": (100, 300), "cnn": (64, 64)}
_CHANNELS = (32, 32, 64)
_GIBBS_STEPS = 10
_TEMPERATURES = 6000
# Each point of a large RBM's curve takes seconds of annealing.
_CURVE_POINTS, _LARGE_RBM_CURVE_POINTS = 12, 4


class Contender(NamedTuple):
    """An optimizer's name, and its step size if that is known."""

    name: str
    step_size: float | None


@dataclass(frozen=True)
class Comparison:
    """What all the runs share. Each gets ``steps`` or ``seconds``, and the other is None."""

    kind: str  # of the model
    title: str
    model: RBM | Network
    data: Data
    held_out: str  # "test" or "validation"
    search_rows: Dataset | None  # the training rows, split again; None if nothing is searched
    contenders: list[Contender]
    trials: int
    batch_size: int
    steps: int | None
    seconds: float | None
    seed: int

    @property
    def score_name(self) -> str:
        """Such as "test accuracy (%)". Every score is better when it is higher."""
        if self.kind == "rbm":
            return f"{self.held_out} log-likelihood (nats)"
        return f"{self.held_out} {'R^2' if self.data.is_regression else 'accuracy'} (%)"

    @property
    def points(self) -> int:
        """How often a run is scored."""
        is_large_rbm = isinstance(self.model, RBM) and self.model.n_hidden > _HIDDEN["rbm"][0]
        return _LARGE_RBM_CURVE_POINTS if is_large_rbm else _CURVE_POINTS

    def loss(self, params: Any, rows: Dataset) -> float:
        """The model's own loss on the held-out part of ``rows``; for an RBM, minus log p."""
        if isinstance(self.model, RBM):
            # One draw whatever the seed, so that all runs can be compared.
            return self.model.scores(params, (binarize(rows.x_test),), seconds=1e6)["loss"]
        return self.model.evaluate(params, rows.x_test, rows.y_test)["loss"]

    def score(self, params: Any) -> float:
        """One point of a curve."""
        if isinstance(self.model, RBM):
            return -self.loss(params, self.data.rows)
        return self._row_scores(self.model.predict(params, self.data.rows.x_test)).mean()

    def final_score(self, params: Any) -> tuple[Estimate, np.ndarray]:
        """A run's result, and each held-out row's score up to a constant."""
        x = self.data.rows.x_test
        if isinstance(self.model, RBM):
            estimate = bounded_likelihood(self.model, params, x, max_temperatures=_TEMPERATURES)
            return estimate, -self.model.free_energy(params, binarize(x))
        by_row = self._row_scores(self.model.predict(params, x))
        return Estimate(mean := by_row.mean(), mean, mean), by_row

    def _row_scores(self, predicted: Any) -> np.ndarray:
        """Percentages whose mean is the accuracy, or R^2."""
        y = self.data.rows.y_test
        if self.data.is_regression:
            return 100 * (1 - (predicted - y.astype(float)) ** 2 / y.var(dtype=float))
        return 100.0 * (predicted == y)

    def baseline(self) -> tuple[str, float]:
        """The name and the score of a model that learns no relation between the columns."""
        x_train, y_train, x_test, _ = self.data.rows
        if self.kind == "rbm":
            # Laplace's rule, so that no held-out row is impossible.
            on = (x_train.sum(axis=0, dtype=float) + 1) / (len(x_train) + 2)
            seen = binarize(x_test).mean(axis=0, dtype=float)
            return "independent units", np.sum(seen * np.log(on) + (1 - seen) * np.log1p(-on))
        if self.data.is_regression:
            return "the training mean", self._row_scores(y_train.mean()).mean()
        return "the majority class", self._row_scores(np.bincount(y_train).argmax()).mean()


@dataclass(eq=False)
class Result:
    """A contender's run, with its curve. A run that diverged has no final score."""

    contender: Contender
    run: Run = field(init=False)
    seconds: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    final: Estimate = field(init=False)
    by_row: np.ndarray = field(init=False)
    diverged: DivergenceError | None = None


def inputs(model: RBM | Network, rows: Dataset) -> tuple[np.ndarray, ...]:
    """What the model trains on: the training rows, and for a network their labels."""
    return rows[: 1 if isinstance(model, RBM) else 2]


def bounded_likelihood(rbm: RBM, params: Any, x: np.ndarray, **options: Any) -> Estimate:
    """Of binarized rows, and without the warning of wide bounds, which the commands print."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the bounds on log Z")
        return rbm.log_likelihood(params, binarize(x), **options)


def usual_model(name: str) -> str:
    """The default model for one of the known data sets."""
    return "cnn" if name == "cifar10" else "rbm"


def require_model_flags(kind: str, arguments: argparse.Namespace) -> None:
    """Refuse the flags of another kind of model."""
    if arguments.gibbs_steps and kind != "rbm":
        raise ValueError(f"--gibbs-steps is for --model rbm, not {kind}")
    if arguments.channels and kind != "cnn":
        raise ValueError(f"--channels is for --model cnn, not {kind}")
    if kind == "rbm" and len(arguments.hidden or ()) > 1:
        raise ValueError("an rbm has one hidden layer, so --hidden takes one size")


def prepare(arguments: argparse.Namespace) -> Comparison:
    """Load the data, build the model, and take from the model what the flags leave open."""
    data = load_data(arguments)
    is_labelled_file = arguments.data not in DATA_SETS and data.has_labels
    kind = arguments.model or ("mlp" if is_labelled_file else usual_model(arguments.data))
    require_model_flags(kind, arguments)
    model, model_name = _model(kind, arguments, data)
    x, y = data.rows[:2]
    arrays = model.check_data(inputs(model, data.rows))
    batch_size = min(arguments.batch_size or model.default_batch_size(arrays) or len(x), len(x))
    names = presets.NAMES if kind == "rbm" else _MODERN
    contenders = [Contender(*each) for each in arguments.optimizers or ((n, None) for n in names)]
    trials = arguments.trials if any(map(_is_open, contenders)) else 0
    steps = arguments.epochs * math.ceil(len(x) / batch_size) if arguments.epochs else None
    if not (steps or arguments.seconds):
        # An optimizer's trials and its run together take as many steps as `fit` would.
        steps = arguments.steps or math.ceil(model.default_steps(arrays, batch_size) / (trials + 1))
    return Comparison(
        kind=kind,
        title=f"{model_name} on {data.name}",
        model=model,
        data=data,
        held_out="validation" if arguments.validation else "test",
        search_rows=split(f"the training part of {data.name}", x, y) if trials else None,
        contenders=contenders,
        trials=trials,
        batch_size=batch_size,
        steps=steps,
        seconds=arguments.seconds,
        seed=arguments.seed,
    )


def _model(kind: str, arguments: argparse.Namespace, data: Data) -> tuple[RBM | Network, str]:
    """The model, and its name in titles."""
    row = data.rows.x_train.shape[1:]
    features = math.prod(row)
    hidden = arguments.hidden or [_HIDDEN[kind][features > 64]]
    if kind == "rbm":
        k = arguments.gibbs_steps or _GIBBS_STEPS
        return RBM(features, hidden[0], k), f"RBM {features} x {hidden[0]} (PCD-{k})"
    if not data.has_labels:
        raise ValueError(f"--model {kind} needs labels, and {data.name} has none; give --label")
    loss = "squared_error" if data.is_regression else "cross_entropy"
    dense = [*hidden, data.outputs]
    if kind == "mlp":
        return MLP([features, *dense], loss=loss), f"MLP {_joined([features, *dense])}"
    if len(row) != 3:
        raise ValueError(f"--model cnn needs images, and {data.name} has flat rows; give --image")
    channels = list(arguments.channels or _CHANNELS)
    if 2 ** len(channels) > (side := min(row[:2])):
        raise ValueError(f"--channels: {side} pixels cannot be halved {len(channels)} times")
    model = CNN(row, channels=channels, dense=dense, kernel_size=5, loss=loss)
    return model, f"CNN {_joined(channels)} (5x5), dense {_joined(dense)}"


def _joined(sizes: list[int]) -> str:
    return "-".join(map(str, sizes))


def _is_open(contender: Contender) -> bool:
    """Whether its step size is still to be chosen. `psd.fit` chooses that of "default"."""
    return contender.step_size is None and contender.name != "default"


def _usual_step_size(name: str, model: RBM | Network) -> float:
    if name in presets.NAMES:
        return presets.settings(name, model).learning_rate
    return inspect.signature(_FACTORIES[name]).parameters["learning_rate"].default


def _optimizer(contender: Contender, model: RBM | Network, steps: int) -> Any:
    """With the schedule that all share: constant for half of ``steps``, then falling to 0."""
    name, peak = contender
    if peak is None:
        return None
    schedule = functools.partial(optim.LinearDecay, steps=steps, hold=0.5)
    if name in _MODERN:
        return _FACTORIES[name](schedule(peak))
    scales = presets.step_scales(name, model)
    rates = {parameter: schedule(peak * scale) for parameter, scale in scales.items()}
    # Here "ssd" is the exact one on networks too, so that it differs from "ssd-f".
    keywords = {} if name == "ssd" else presets.settings(name, model).keywords
    return _FACTORIES[name](rates or schedule(peak), **keywords)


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


def train(comparison: Comparison, contender: Contender) -> Result:
    """Choose the step size if need be, then train and score. Divergence is recorded, not raised."""
    trials = comparison.trials if _is_open(contender) else 0
    layout = "{desc}: {percentage:3.0f}% |{bar:30}| {elapsed}{postfix}"
    total = trials + comparison.points
    bar = tqdm(desc=contender.name, total=total, bar_format=layout, leave=False, disable=None)
    with bar:

        def loss_of(step_size: float) -> float:
            bar.set_postfix_str(f"trying {step_size:.3g}")
            bar.update()
            return _trial_loss(comparison, Contender(contender.name, step_size))

        if _is_open(contender):
            start = _usual_step_size(contender.name, comparison.model)
            contender = contender._replace(step_size=search(loss_of, start, trials))
        result = Result(contender)

        def record(run: Run) -> None:
            result.seconds.append(run.state.seconds)
            result.scores.append(comparison.score(run.params))
            bar.set_postfix_str(f"{comparison.score_name} {result.scores[-1]:.2f}")
            bar.update(bar.n < total)

        try:
            result.run = _fit(
                comparison, contender, comparison.data.rows, comparison.points, record
            )
            result.final, result.by_row = comparison.final_score(result.run.params)
        except DivergenceError as error:
            result.run, result.diverged = error.run, error
    return result


def _trial_loss(comparison: Comparison, contender: Contender) -> float:
    """The loss on held-out training rows, after a run as long as the real one."""
    rows, points = comparison.search_rows, 1 if comparison.steps else comparison.points
    assert rows is not None
    try:
        run = _fit(comparison, contender, rows, points, lambda run: None)
    except DivergenceError:
        return math.inf
    loss = comparison.loss(run.params, rows)
    return math.inf if math.isnan(loss) else loss


def _fit(
    comparison: Comparison,
    contender: Contender,
    rows: Dataset,
    points: int,
    record: Callable[[Run], None],
) -> Run:
    """Train for the comparison's budget, and call ``record`` about ``points`` times on the way."""
    optimizer = functools.partial(_optimizer, contender, comparison.model)
    seconds = comparison.seconds
    fit_model = functools.partial(
        fit,
        comparison.model,
        *inputs(comparison.model, rows),
        batch_size=min(comparison.batch_size, len(rows.x_train)),
        rng=comparison.seed,
        # With a budget of seconds, each call of `fit` ends at its first report.
        callbacks=[record, lambda run: seconds is not None],
        progress=False,
    )
    total = comparison.steps or 2 * points
    run = fit_model(optimizer=optimizer(total), steps=total, report_every=math.ceil(total / points))
    # Schedules count steps, so the number that fits in the time is estimated anew at each report.
    while seconds:
        done = run.state.step
        if (total := round(done * seconds / run.state.seconds)) <= done:
            break
        run = fit_model(
            optimizer=optimizer(total),
            steps=total - done,
            report_every=done + math.ceil(total / points),
            params=run.params,
            state=run.state,
        )
    return run
