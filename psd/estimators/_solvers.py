"""The spectral solver: `psd.fit` on a `Network`, with scikit-learn's parameters and attributes."""

import math
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state

from .. import _checks, optim
from .._tree import Leaves
from ..models import MLP, Dense, Network, _network_defaults
from ..models._columns import Columns, effective_rows
from ..models._network_defaults import BATCH, HOLD, SHORT_RUN, STEPS, Defaults
from ..training import Run, RunState, fit
from ._common import is_auto
from ._scaling import TargetScaling, distinct_rows, outlier_weights, rebalanced

Data = tuple[Any, ...]  # x, y and perhaps the rows' weights

_LOSSES = {
    "softmax": "cross_entropy",
    "logistic": "logistic",
    "identity": "squared_error",
    "exp": "poisson",
}
# scikit-learn's defaults for `max_iter` and `tol`.
_MOST_EPOCHS, _TOLERANCE = 200, 1e-4
# The root mean square of AdamSpectral's step, over its learning rate.
_STEP_RMS = 0.2
# A short run's weight decay, as a multiple of `Defaults.chance`, and its limit.
_DECAY, _MOST_DECAY = 7.0, 0.8
_SMALL_TABLE = 2**16


class Memory(NamedTuple):
    """What the next ``partial_fit`` goes on from. A warm start takes only the statistics."""

    inputs: Columns
    targets: Columns | None
    state: RunState | None
    kind: tuple[Any, ...]  # all that the form of the state depends on
    cooling: float


def train(mlp: Any, x: Any, y: np.ndarray, weights: Any, is_new: bool, incremental: bool) -> None:
    """Fit to validated data, whose ``y`` has a column for each output, and set the attributes."""
    sizes = [x.shape[1], *np.atleast_1d(mlp.hidden_layer_sizes).tolist(), y.shape[1]]
    sizes = [_checks.count("hidden_layer_sizes", size) for size in sizes]
    if is_new:
        _forget(mlp, sizes)
    elif sizes != (fitted := _fitted_sizes(mlp)):
        raise ValueError(
            f"the fitted layers have sizes {fitted}, but hidden_layer_sizes and y ask for "
            f"{sizes}; call fit without warm_start to begin again"
        )
    net, random = _network(mlp, sizes), check_random_state(mlp.random_state)
    y = y.argmax(axis=1) if net.loss == "cross_entropy" else y
    data, held_out = _split(mlp, (x, y) if weights is None else (x, y, weights), random)
    # A fixed `random_state` must not give every call the same order of rows.
    seed = int(random.randint(2**31)) + mlp.t_
    Training(mlp, net, data, held_out, incremental).run(seed, is_new)


def _forget(mlp: Any, sizes: list[int]) -> None:
    mlp.n_layers_, mlp.n_outputs_, mlp.t_, mlp.loss_curve_ = len(sizes), sizes[-1], 0, []
    mlp.best_loss_ = mlp.validation_scores_ = mlp.best_validation_score_ = mlp._spectral = None


def _network(mlp: Any, sizes: list[int]) -> Network:
    loss = _LOSSES[mlp.out_activation_]
    if mlp.activation == "identity":
        return Network(sizes[0], [Dense(size) for size in sizes[1:]], loss)
    return MLP(sizes, mlp.activation, loss)


def _fitted_sizes(mlp: Any) -> list[int]:
    return [len(mlp.coefs_[0]), *map(len, mlp.intercepts_)]


def _params(mlp: Any) -> Leaves:
    """scikit-learn's weights are (inputs, outputs), and a network's the other way round."""
    weights = {f"{i}.weight": coef.T for i, coef in enumerate(mlp.coefs_)}
    return weights | {f"{i}.bias": bias for i, bias in enumerate(mlp.intercepts_)}


def logits(mlp: Any, x: Any) -> np.ndarray:
    """A fitted perceptron's outputs before their activation, of shape (rows, outputs)."""
    net, dtype = _network(mlp, _fitted_sizes(mlp)), np.result_type(x.dtype, mlp.coefs_[0])
    return net.apply({name: p.astype(dtype, copy=False) for name, p in _params(mlp).items()}, x)


def _split(mlp: Any, data: Data, random: np.random.RandomState) -> tuple[Data, Data | None]:
    """The rows to train on, and those for early stopping. Rows of weight 0 are in neither."""
    if len(data) == 3 and not data[2].all():
        data = tuple(array[data[2] != 0] for array in data)
    if not mlp.early_stopping:
        return data, None
    if (rows := data[0].shape[0]) * mlp.validation_fraction <= 1:
        raise ValueError(
            f"The validation set is too small: validation_fraction={mlp.validation_fraction} "
            f"of n_samples={rows} is fewer than 2 rows"
        )
    strata = data[1] if is_classifier(mlp) and mlp.n_outputs_ == 1 else None
    parts = train_test_split(
        *data, test_size=mlp.validation_fraction, random_state=random, stratify=strata
    )
    return tuple(parts[::2]), tuple(parts[1::2])


def _better_penalty(net: Network, data: Data, penalty: float, seed: int) -> float:
    """The noise penalty or a quarter of it, whichever does better on held-out rows in short trials.

    The whole penalty keeps out noise, but also detail that precise measurements can support.
    """
    parts = train_test_split(*data, test_size=0.25, random_state=seed % 2**32)
    training, held_out = (net.check_data(tuple(parts[i::2])) for i in (0, 1))
    start, steps = net.init(seed, training), STEPS // 3
    usual = net.default_optimizer(start, training, steps, BATCH)
    options: dict[str, Any] = {"steps": steps, "batch_size": BATCH, "progress": False, "rng": seed}

    def loss(penalty: float) -> float:
        optimizer = replace(usual, noise_penalty=penalty)
        run = fit(net, *training, params=start, optimizer=optimizer, **options)
        return net.scores(run.params, held_out)["loss"]

    return min(penalty, penalty / 4, key=loss)


class Training:
    """One call of ``fit`` or ``partial_fit``."""

    def __init__(
        self, mlp: Any, net: Network, data: Data, held_out: Data | None, incremental: bool
    ) -> None:
        self.mlp, self.net, self.incremental = mlp, net, incremental
        self.data, self.held_out, self.rows = data, held_out, data[0].shape[0]
        self.memory: Memory | None = getattr(mlp, "_spectral", None)
        self.anneals = is_auto(mlp.learning_rate) and not incremental
        self.earlier_epochs = len(getattr(mlp, "loss_curve_", ()))
        self.batch_size = self._batch_size()
        self.per_epoch = math.ceil(self.rows / self.batch_size)
        self.epochs = self._epochs()
        weights = data[2] if len(data) == 3 else np.ones(self.rows)
        self.mean_weight, self.evidence = weights.mean(), effective_rows(weights)
        if self.per_epoch == 1 and not incremental and math.prod(data[0].shape) <= _SMALL_TABLE:
            self.data = distinct_rows(*data)
        # Unless the user set a rule for stopping, the first steps are never judged by it.
        self.grace = STEPS if self.anneals and is_auto(mlp.tol) and not held_out else 0
        # The share of the step size that is left, and the record for the rule.
        self.cooling, self.best, self.stalled = 1.0, -math.inf, 0

    def _batch_size(self) -> int:
        if not is_auto(self.mlp.batch_size):
            return min(int(self.mlp.batch_size), self.rows)
        largest = max(self.net.default_batch_size(self.data), BATCH)
        # A last batch of a few rows would get a whole step.
        return math.ceil(self.rows / math.ceil(self.rows / largest))

    def _epochs(self) -> int:
        if self.incremental:
            return 1
        if not is_auto(self.mlp.max_iter):
            return int(self.mlp.max_iter)
        if not (self.anneals and is_auto(self.mlp.learning_rate_init)):
            return _MOST_EPOCHS
        steps = _network_defaults.steps(self.net, self.data, self.batch_size, SHORT_RUN)
        return min(steps // self.per_epoch, _MOST_EPOCHS)

    def run(self, seed: int, is_new: bool) -> None:
        """Train, and set the estimator's attributes."""
        mlp, memory, raw = self.mlp, self.memory, self._measure()
        # A stream's first row shows no units, and leaves the first or last layer at 0.
        is_new |= bool(memory and not all(c.spread.any() for c in memory[:2] if c))
        is_single = (self.data[0] if is_new else mlp.coefs_[0]).dtype == np.float32
        dtype = np.dtype(raw.dtype if is_single else np.float64)
        targets = raw.targets if self.net.loss == "squared_error" else None
        self.scaling = TargetScaling(targets, f"{mlp.n_layers_ - 2}.", dtype)
        defaults = Defaults(self.net, raw.inputs, self.scaling.statistics(raw.targets))
        start = self.net.init(seed) if is_new else _params(mlp)
        start = {name: start[name].astype(dtype, order="C") for name in self.net.param_shapes()}
        if self.incremental and is_new:
            # A stream in order does not return to its first rows, so random outputs would remain.
            start[f"{mlp.n_layers_ - 2}.weight"] /= 4
        elif self.incremental and memory:
            start = rebalanced(start, memory.inputs, raw.inputs)
        self.params = (defaults.start if is_new else self.scaling.coordinates.standardized)(start)
        self.state, kind = None, (dtype, mlp.beta_1 == 0)
        if self.incremental and not is_new and memory and memory.kind == kind:
            self.state, self.cooling = memory.state, memory.cooling
            self.best, self.stalled = -(mlp.best_loss_ or math.inf), mlp._no_improvement_count

        mlp.n_iter_, mlp.loss_curve_ = 0, list(getattr(mlp, "loss_curve_", ()))
        x, y, *weights = self.data
        if (trust := outlier_weights(x, raw.inputs)) is not None:
            weights = [trust * weights[0] if weights else trust]
        data, optimizer = (x, self.scaling.targets(y), *weights), self._optimizer(defaults)
        # Trials need rows to hold out, and would take longer than a run of a few epochs.
        has_trials = is_new and self.rows > BATCH and self.epochs > 3 * SHORT_RUN
        if has_trials and optimizer.noise_penalty and not is_classifier(mlp):
            penalty = _better_penalty(self.net, data, optimizer.noise_penalty, seed)
            optimizer = replace(optimizer, noise_penalty=penalty)
        self._fit(data, optimizer, seed)
        params, layers = self.scaling.coordinates.raw(self.params), range(mlp.n_layers_ - 1)
        mlp.coefs_ = [params[f"{i}.weight"].T for i in layers]
        mlp.intercepts_ = [params[f"{i}.bias"] for i in layers]
        mlp._spectral = Memory(raw.inputs, raw.targets, self.state, kind, self.cooling)
        # scikit-learn's solvers read these if they go on from here.
        mlp._no_improvement_count = self.stalled
        mlp._best_coefs, mlp._best_intercepts = mlp.coefs_, mlp.intercepts_

    def _measure(self) -> Any:
        """The statistics of all the rows since the weights were drawn."""
        new: Any = Defaults.of(self.net, self.data)
        inputs, targets = new.inputs, new.targets
        if old := self.memory:
            inputs, targets = old.inputs.merged(inputs), old.targets and old.targets.merged(targets)
        if not self.incremental:
            # A warm start mostly brings the same rows again.
            inputs = inputs._replace(rows=self.evidence)
        return Defaults(self.net, inputs, targets)

    def _fit(self, data: Data, optimizer: optim.Standardized, seed: int) -> None:
        mlp = self.mlp
        if is_auto(mlp.tol):
            unit = self.scaling.loss_unit * sum(optimizer.scaling.loss_units)
            self.tolerance = _TOLERANCE * (1.0 if self.held_out else unit)
        else:
            self.tolerance = mlp.tol
        try:
            fit(
                self.net,
                *data,
                optimizer=optimizer,
                epochs=self.epochs,
                batch_size=self.batch_size,
                sampling="shuffle" if mlp.shuffle else "sequential",
                params=self.params,
                # Each call has its own rows, so only the optimizer's state goes on.
                state=self.state and RunState(self.state.optimizer, seed),
                callbacks=[self._end_epoch],
                progress=False,
                rng=seed,
            )
        except KeyboardInterrupt:
            if self.incremental:
                raise
            warnings.warn("Training interrupted by user.", stacklevel=2)
            return
        if not (self.incremental or self.anneals or self.stalled > mlp.n_iter_no_change):
            warnings.warn(
                f"The spectral solver reached max_iter={self.epochs} before it converged.",
                ConvergenceWarning,
                stacklevel=2,
            )

    def _optimizer(self, defaults: Defaults) -> optim.Standardized:
        mlp, steps = self.mlp, self.epochs * self.per_epoch
        if is_auto(mlp.learning_rate_init):
            rows = self.rows + (mlp.t_ + 1 if self.incremental else 0)
            batch_size = _network_defaults.effective_batch(self.batch_size, rows)
            sizes = defaults.step_sizes(STEPS if self.incremental else steps, batch_size)
        else:
            # As for Adam, it is how far a weight moves in a step.
            rates = {"weight": mlp.learning_rate_init / _STEP_RMS, "bias": mlp.learning_rate_init}
            sizes = {name: rates[name.partition(".")[2]] for name in self.params}
        weights, biases = (
            {name: self._schedule(size) for name, size in sizes.items() if name.endswith(kind)}
            for kind in ("weight", "bias")
        )
        decay, noise_penalty = self._regularization(defaults, max(sizes.values()))
        betas = mlp.beta_1, mlp.beta_2
        inner = optim.partition(
            {"*.weight": optim.adamspectral(weights, *betas, weight_decay=decay)},
            default=optim.adam(biases, *betas, mlp.epsilon),
        )
        # scikit-learn divides `alpha` by a batch's total weight, and "auto" batches by up to 200.
        rows = min(self.rows, BATCH) if is_auto(mlp.batch_size) else self.batch_size
        penalty = 0.0 if is_auto(mlp.alpha) else mlp.alpha / (rows * self.mean_weight)
        warmup = 0 if self.earlier_epochs else min(steps, self.grace) // 2
        return optim.Standardized(inner, defaults.scaling(), penalty, noise_penalty, warmup)

    def _regularization(self, defaults: Defaults, step_size: float) -> tuple[float, float]:
        """The weight decay, which serves a short run, and the noise penalty for a long one."""
        if not is_auto(self.mlp.weight_decay):
            return self.mlp.weight_decay, 0.0
        if self.incremental:
            return 0.0, defaults.noise_penalty(math.inf)
        epochs = self.epochs + self.earlier_epochs
        decay = min(_DECAY * defaults.chance, _MOST_DECAY) * min(SHORT_RUN / epochs, 1)
        # Decay also bounds the weights, and narrow layers need large ones.
        narrowest = min(np.atleast_1d(self.mlp.hidden_layer_sizes), default=0)
        decay *= min(narrowest / 100, 1) / defaults.weight_size
        return min(decay, 0.2 / step_size), defaults.noise_penalty(epochs)

    def _schedule(self, peak: float) -> Any:
        mlp = self.mlp
        if mlp.learning_rate == "invscaling":
            return lambda step: peak * (len(mlp.loss_curve_) + 1) ** -mlp.power_t
        if not is_auto(mlp.learning_rate):
            return lambda step: peak * self.cooling
        if self.incremental:
            # A stream has no end to aim at.
            return lambda step: peak / math.sqrt(4 + step / 25)
        if is_auto(mlp.learning_rate_init):
            # A loop of short warm starts must cool down too, though no call knows of the next.
            peak *= math.sqrt(self.epochs / (self.epochs + self.earlier_epochs))
        fall = optim.LinearDecay(peak, self.epochs * self.per_epoch, HOLD)
        return lambda step: min(fall(step), peak * self.cooling)

    def _end_epoch(self, run: Run) -> bool:
        """Record it, and say whether to stop."""
        mlp, self.state = self.mlp, run.state
        mlp.n_iter_, mlp.t_ = mlp.n_iter_ + 1, mlp.t_ + self.rows
        mlp.loss_ = run.history["loss"][-1] * self.scaling.loss_unit
        mlp.loss_curve_.append(mlp.loss_)
        if self.held_out:
            score = self._validation_score(run.params, *self.held_out)
            mlp.validation_scores_ = [*(getattr(mlp, "validation_scores_", None) or ()), score]
            mlp.best_validation_score_ = max(mlp.validation_scores_)
        else:
            score = -mlp.loss_
            mlp.best_loss_ = min(mlp.loss_, getattr(mlp, "best_loss_", None) or math.inf)
        # A small validation set has many ties, and the later weights have learnt more.
        if score >= self.best or not self.held_out:
            self.params = run.params
        self._say(f"Iteration {mlp.n_iter_}, loss = {mlp.loss_:.8f}")
        if self.held_out:
            self._say(f"Validation score: {score:f}")
        return run.state.optimizer.step > self.grace and self._has_converged(score)

    def _has_converged(self, score: float) -> bool:
        """scikit-learn's rule: over ``n_iter_no_change`` epochs in a row gain under ``tol``."""
        mlp = self.mlp
        self.stalled = self.stalled + 1 if score < self.best + self.tolerance else 0
        self.best = max(self.best, score)
        if self.anneals:
            # So a run that stalls has cooled down by the time that it stops.
            self.cooling = min(max(2 - 2 * self.stalled / (mlp.n_iter_no_change + 1), 0.1), 1)
        if self.stalled <= mlp.n_iter_no_change:
            return False
        reason = f"No gain of tol={self.tolerance:f} in {self.stalled} epochs."
        if mlp.learning_rate == "adaptive" and self.cooling > 1e-3:
            self.cooling, self.stalled = self.cooling / 5, 0
            self._say(f"{reason} Dividing the learning rate by 5.")
            return False
        self._say(f"{reason} Stopping.")
        return True

    def _validation_score(self, params: Leaves, x: Any, y: Any, weights: Any = None) -> float:
        score = accuracy_score if is_classifier(self.mlp) else r2_score
        return score(self.scaling.targets(y), self.net.predict(params, x), sample_weight=weights)

    def _say(self, line: str) -> None:
        if self.mlp.verbose:
            print(line)
