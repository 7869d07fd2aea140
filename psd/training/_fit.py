"""`fit`: checking its arguments, and setting up the loop."""

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from .. import _checks, _keys, _tree
from .._backend import namespace, require_same_place
from .._device import to_device
from .._keys import Rng
from .._tree import Leaves, Tree
from ..models import Model
from ..optim import Optimizer
from ..optim._optimizer import Rule, require_state
from ..optim._steepest import has_stopped
from ._batches import Batches
from ._checkpoint import Checkpoint
from ._course import Course
from ._defaults import default_batch_size, default_optimizer
from ._encoding import encode
from ._fingerprints import fingerprint, in_order
from ._loop import Loop
from ._objectives import as_model, starting_params, validator
from ._run import Origin, Run, RunState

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
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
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
    checkpoint : str, path or None
        A file that keeps the run: written at the start, as it goes, on an interrupt and at the end.
        If it is there, the same call goes on from it, bit for bit, to the same total length.
    checkpoint_every : int or None
        Steps between saves. By default 5 seconds, or 100 times a save's own time if that is more.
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
        reconstruction error of the last batch. ``"seconds"`` leaves out compilation, validation,
        callbacks and saving.

    Raises
    ------
    DivergenceError
    CheckpointError
        If ``checkpoint`` is a damaged or foreign file, or belongs to another run.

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
    keeper = _checkpoint(checkpoint, checkpoint_every)
    if device is not None:
        data, validation, params, state = _placed(device, data, validation, params, state)
    objective = as_model(model, params)
    _check_resumption(params, state, optimizer)
    _check_functions(extras, optimizer, callbacks)
    data, key = objective._checked_data(*data), _key(rng, state, keeper)
    batches = _batches(objective, data, batch_size, sampling, key)
    first_step = state.step if state else 0
    last_step = first_step + _checked_length(epochs, steps, batches)
    template = starting_params(objective, params, _keys.derive(key, _PARAMS), data)
    leaves = objective._checked_params(template)
    first = next(iter(leaves.values()))
    require_same_place({"params": first} | {f"data[{i}]": x for i, x in enumerate(data)})
    report_every = batches.per_epoch if report_every is None else report_every
    is_thorough, factor = keeper is not None, _checked_factor(divergence_factor)
    origin = Origin(
        model=encode(model),
        data=fingerprint(data, is_thorough),
        start=None if params is None else fingerprint(in_order(leaves), is_thorough),
        first_step=first_step,
        last_step=last_step,
        batch_size=None if batches.is_full else batches.size,
        sampling=sampling,
        report_every=_checks.count("report_every", report_every),
        has_default_optimizer=optimizer is None,
        has_extras=extras is not None,
        library=namespace(first).__name__.rpartition(".")[2],
    )
    if optimizer is None:
        rows = min(batches.size, batches.rows)
        optimizer = default_optimizer(objective, leaves, data, last_step, rows)
    state = state or RunState(optimizer.init(leaves), key)
    loop = Loop(
        model=objective,
        rules=_checked_rules(optimizer, leaves, state, origin),
        batches=batches,
        template=template,
        noise_key=_keys.derive(key, _NOISE),
        extras=extras,
        validate=validator(objective, validation, template),
        callbacks=callbacks,
        report_every=origin.report_every,
        last_step=last_step,
        progress=None if progress is None else _checks.flag("progress", progress),
        checkpoint=keeper,
    )
    run = start = Run(_tree.unflatten(template, leaves), state, optimizer, {}, origin)
    if keeper:
        run = keeper.begin(start, functools.partial(_replay, loop, start))
        # The default optimizer is now the file's, which another release may have chosen.
        loop = replace(loop, rules=run.optimizer.checked_rules(leaves))
    return loop.run(Course(leaves, run, factor))


def _replay(loop: Loop, start: Run, steps: int) -> Run:
    """The first steps of a run, unseen."""
    quiet = replace(loop, validate=lambda params: {}, callbacks=(), progress=False, checkpoint=None)
    course = Course(_tree.flatten("params", start.params), start, math.inf)
    return replace(quiet, last_step=start.state.step + steps).run(course)


def _checkpoint(path: Any, every: int | None) -> Checkpoint | None:
    if path is None and every is not None:
        raise TypeError("checkpoint_every= needs checkpoint=, the path to save to")
    return None if path is None else Checkpoint(path, every)


def _key(rng: Rng, state: RunState | None, checkpoint: Checkpoint | None) -> int:
    if state is None and rng is None and checkpoint and checkpoint.saved:
        state = checkpoint.saved.state
    return _keys.key_of(rng) if state is None else state.key


def _batches(model: Model, data: tuple[Any, ...], size: Any, sampling: str, key: int) -> Batches:
    if isinstance(size, str):
        _checks.choice("batch_size", size, ["auto"])
        size = default_batch_size(model, data)
    return Batches(data, size, sampling, _keys.derive(key, _BATCHES))


def _checked_rules(
    optimizer: Optimizer, params: Leaves, state: RunState, origin: Origin
) -> Mapping[str, Rule]:
    rules = optimizer.checked_rules(params)
    require_state(rules, params, state.optimizer)
    if (
        state.step
        and not origin.has_extras
        and has_stopped(rules, state.step, origin.last_step - 1)
    ):
        raise ValueError(
            f"the optimizer's step size has fallen to 0 by step {state.step}, so nothing would "
            "move; give one with a longer schedule, or none"
        )
    return rules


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


def _check_functions(extras: Any, optimizer: Optimizer | None, callbacks: Any) -> None:
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise TypeError(f"callbacks must be a list of functions, not {callbacks!r}")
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
