"""`fit`: checking its arguments, and setting up the loop."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from .. import _checks, _keys, _tree
from .._backend import require_same_place
from .._device import to_device
from .._keys import Rng
from .._tree import Tree
from ..models import Model
from ..optim import Optimizer
from ..optim._optimizer import require_state
from ..optim._steepest import has_stopped
from ._batches import Batches
from ._defaults import default_batch_size, default_optimizer
from ._loop import Loop
from ._objectives import as_model, starting_params, validator
from ._run import Run, RunState

_DEFAULT_EPOCHS = 10
# Independent streams of a run's random numbers.
_PARAMS, _BATCHES, _NOISE = range(3)


def fit(
    model: Model | Callable[..., tuple[Any, Tree]],
    *data: Any,
    optimizer: Optimizer | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | Literal["auto"] | None = "auto",
    sampling: str = "shuffle",
    params: Tree = None,
    state: RunState | None = None,
    extras: Callable[[Tree, tuple[Any, ...]], Mapping[str, Any]] | None = None,
    validation: Any = None,
    callbacks: Sequence[Callable[[Run], bool | None]] = (),
    report_every: int | None = None,
    progress: bool | None = None,
    divergence_factor: float = 1e4,
    device: str | None = None,
    rng: Rng = 0,
) -> Run:
    """Train a model, or minimise a function that gives its own gradient.

    Parameters
    ----------
    model : a model from `psd.models`, or a function
        A function is called as ``model(params, batch, rng)`` and returns ``(loss, grads)``.
        ``batch`` is a tuple of rows, one entry for each array, and ``rng`` a NumPy generator.
    *data : arrays with the same number of rows
        ``x`` for an RBM, ``x, y`` for a network. They are never copied whole.
    optimizer : Optimizer or None
        Used as it is. Without one, `fit` picks one for the model, whose step size falls to 0 at
        the end of the run.
    epochs, steps : int or None
        How much to train in this call; give one of the two. The default is 10 epochs.
    batch_size : int, "auto" or None
        None uses all rows at every step. "auto" suits the model and the number of rows.
    sampling : {"shuffle", "replacement"}
        Visit each row once an epoch, in a new order, or draw every row independently.
    params : arrays, or None
        Where to start. A function needs them; a model makes its own from ``rng`` and the data.
    state : RunState or None
        With ``params`` and ``optimizer`` from the same run, goes on exactly where that stopped.
    extras : function or None
        Called as ``extras(params, batch)`` before each step. Its dict goes to the optimizer's
        ``step`` as keywords, such as ``hessian`` or ``learning_rate``. It needs ``optimizer``.
    validation : array, tuple of arrays, function or None
        Data to score at each report, or a function from parameters to a number or a dict of them.
    callbacks : sequence of functions
        Each is called with the `Run` so far at each report. One that returns True ends the run.
    report_every : int or None
        Steps between entries of the history. By default an epoch. The last step always reports.
    progress : bool or None
        Whether to show a progress bar. By default, only in a terminal or a notebook.
    divergence_factor : float
        The run has diverged when a value is not finite; when the loss passes 100 times this
        multiple of its start; or when a parameter's largest entry passes this multiple of its
        start and the loss, if the model has one, 100 times its own. Starts below 1 count as 1.
    device : {"cpu", "cuda"} or None
        Copy the data, ``validation``, ``params`` and ``state`` there first; the results stay
        there. With None the arrays choose. A GPU is waited for only at a report, or after 500
        steps without one, so a divergence is raised then, with the step at which it began.
    rng : int, numpy.random.Generator or None
        One seed gives every optimizer the same initial parameters and batches.

    Returns
    -------
    Run
        Its history's ``"loss"`` is the mean over the steps since the last report; for an RBM, the
        reconstruction error of the last batch. ``"seconds"`` leaves out compilation, validation
        and callbacks.

    Raises
    ------
    DivergenceError

    Examples
    --------
    >>> def quadratic(w, batch, rng):
    ...     return ((w - 3) ** 2).sum() / 2, w - 3
    >>> run = psd.fit(quadratic, params=np.zeros(2), optimizer=psd.optim.sgd(0.5), steps=40)
    >>> run.params.round(6)
    array([3., 3.])
    >>> run.history["loss"][:3]
    [9.0, 2.25, 0.5625]
    """
    if device is not None:
        data, validation, params, state = _placed(device, data, validation, params, state)
    model = as_model(model, params)
    _check_resumption(params, state, optimizer)
    _check_extras(extras, optimizer)
    data, key = model._checked_data(*data), _keys.key_of(rng) if state is None else state.key
    if isinstance(batch_size, str):
        _checks.choice("batch_size", batch_size, ["auto"])
        batch_size = default_batch_size(model, data)
    batches = Batches(data, batch_size, sampling, _keys.derive(key, _BATCHES))
    steps = _checked_length(epochs, steps, batches)
    params = starting_params(model, params, _keys.derive(key, _PARAMS), data)
    leaves = model._checked_params(params)
    require_same_place(
        {"params": next(iter(leaves.values()))} | {f"data[{i}]": x for i, x in enumerate(data)}
    )
    if optimizer is None:
        last_step = steps + (state.step if state else 0)
        optimizer = default_optimizer(
            model, leaves, data, last_step, min(batches.size, batches.rows)
        )
    state = state or RunState(optimizer.init(leaves), key)
    rules = optimizer.checked_rules(leaves)
    require_state(rules, leaves, state.optimizer)
    if state.step and extras is None and has_stopped(rules, state.step, state.step + steps - 1):
        raise ValueError(
            f"the optimizer's step size has fallen to 0 by step {state.step}, so nothing would "
            "move; give one with a longer schedule, or none"
        )
    if report_every is None:
        report_every = batches.per_epoch
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise TypeError(f"callbacks must be a list of functions, not {callbacks!r}")
    loop = Loop(
        model=model,
        optimizer=optimizer,
        rules=rules,
        batches=batches,
        template=params,
        noise_key=_keys.derive(key, _NOISE),
        extras=extras,
        validate=validator(model, validation, params),
        callbacks=callbacks,
        report_every=_checks.count("report_every", report_every),
        progress=None if progress is None else _checks.flag("progress", progress),
        divergence_factor=_checked_factor(divergence_factor),
    )
    return loop.run(leaves, state, steps)


def _placed(device: str, data: tuple[Any, ...], validation: Any, params: Tree, state: Any) -> Any:
    """Lists and numbers that stand for arrays become arrays first, or they would stay behind."""
    data = tuple(_checks.array(f"data[{i}]", x) for i, x in enumerate(data))
    if validation is not None and not callable(validation):
        arrays = validation if isinstance(validation, tuple) else (validation,)
        validation = tuple(_checks.array("validation", x) for x in arrays)
    if params is not None:
        params = _tree.unflatten(params, _tree.flatten("params", params))
    return to_device((data, validation, params, state), device)


def _check_resumption(params: Tree, state: Any, optimizer: Any) -> None:
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must come from psd.optim, such as sgd(0.1), not {optimizer!r}")
    if state is not None and not isinstance(state, RunState):
        raise TypeError(f"state must be the state of an earlier run, not {type(state).__name__}")
    if state is not None and params is None:
        raise TypeError("state= needs params= from the same run")


def _check_extras(extras: Any, optimizer: Optimizer | None) -> None:
    if extras is not None and not callable(extras):
        raise TypeError(f"extras must be a function of params and batch, not {extras!r}")
    if extras is not None and optimizer is None:
        raise TypeError("extras= needs optimizer=, whose step takes them")


def _checked_length(epochs: int | None, steps: int | None, batches: Batches) -> int:
    if epochs is not None and steps is not None:
        raise TypeError("give epochs or steps, not both")
    if steps is not None:
        return _checks.count("steps", steps)
    if epochs is None and not batches.data:
        raise TypeError("without data, fit needs steps=")
    return batches.per_epoch * _checks.count(
        "epochs", _DEFAULT_EPOCHS if epochs is None else epochs
    )


def _checked_factor(factor: float) -> float:
    return (
        math.inf if factor == math.inf else _checks.number("divergence_factor", factor, minimum=1)
    )
