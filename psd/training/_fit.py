"""`fit`: its arguments, and how MPI and a checkpoint wrap the loop."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from .. import _keys
from .._keys import Rng
from .._tree import Tree
from ..models import Model
from . import _checkpoints, _mpi
from ._call import Call
from ._divergence import DivergenceError
from ._loop import Loop
from ._progress import Progress
from ._run import Run, RunState
from ._settling import warn_if_unsettled
from ._setup import Setup


def fit(
    model: Model | Callable[..., tuple[Any, Tree]],
    *data: Any,
    optimizer: Any = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | Literal["auto"] | None = "auto",
    sampling: str = "shuffle",
    sample_weight: Any = None,
    augment: Callable[[tuple[Any, ...], np.random.Generator], tuple[Any, ...]] | None = None,
    params: Tree = None,
    state: RunState | None = None,
    extras: Callable[[Tree, tuple[Any, ...]], Mapping[str, Any]] | None = None,
    validation: Any = None,
    patience: int | None = None,
    callbacks: Sequence[Callable[[Run], bool | None]] = (),
    report_every: int | None = None,
    progress: bool | None = None,
    divergence_factor: float = 1e4,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    device: str | None = None,
    comm: Any = None,
    rng: Rng = 0,
) -> Run:
    """Train a model, or minimise a function that gives its own gradient.

    Parameters
    ----------
    model : psd.models.Model, or a function
        A function is called as ``model(params, batch, rng)`` and returns ``(loss, grads)``.
        ``batch`` is a tuple of rows, one entry for each array, and ``rng`` a NumPy generator.
        A gradient of None leaves its parameter alone.
    *data : arrays with the same number of rows
        ``x`` for an RBM, ``x, y`` for a network. They are never copied whole.
    optimizer : object with ``init`` and ``step``, or None
        Used as it is. Without one, the model chooses, and the step size falls to 0 at the end of
        the run.
    epochs, steps : int or None
        How much to train in this call. Give one of the two, or let the model choose.
    batch_size : int, "auto" or None
        None uses all rows at every step. "auto" suits the model and the number of rows.
    sampling : {"shuffle", "replacement", "sequential"}
        Visit each row once an epoch, in a new order; draw every row independently; or take the
        rows in their own order.
    sample_weight : array of shape (rows,), or None
        How much each row counts. It joins ``data`` as the last array.
    augment : function or None
        Called as ``augment(batch, rng)`` on a copy of each batch, a tuple of arrays, and returns
        the tuple to train on. See `psd.datasets.FlipAndShift`. Validation rows are not changed.
    params : arrays, or None
        Where to start. A function needs them; a model makes its own from ``rng`` and the data.
    state : RunState or None
        With ``params`` and ``optimizer`` from the same run, goes on exactly where that stopped.
    extras : function or None
        Called as ``extras(params, batch)`` before each step. Its dict goes to the optimizer's
        ``step`` as keywords, such as ``hessian`` or ``learning_rate``. It needs ``optimizer``.
    validation : array, tuple of arrays, function or None
        Data to score at each report, or a function from parameters to a number or a dict of them.
    patience : int or None
        Stop after so many reports in a row without a new least validation loss. The run then has
        the ``params`` and ``state`` of its best report. Without ``validation``, a random tenth of
        the rows, and at most 10,000, is held out for this.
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
    comm : mpi4py.MPI.Intracomm or None
        Split each batch, and an RBM's chains, over its ranks. All make the same call, with all of
        the data, and get the same `Run` or the same error. Rank 0 alone validates, calls the
        callbacks, shows progress and saves.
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
        If the run blows up; see ``divergence_factor``.
    CheckpointError
        If ``checkpoint`` is a damaged or foreign file, belongs to another run, or is in use.
    OSError
        If ``checkpoint`` cannot be written. Once training has begun, its ``run`` is the run so far.

    Warns
    -----
    ConvergenceWarning
        If neither ``epochs`` nor ``steps`` is given, and the run ends far from a minimum.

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
    if len(data) > 1 and isinstance(model, Model) and not model.takes_labels:
        raise TypeError(f"{type(model).__name__} takes one array and no labels, not {len(data)}")
    data += () if sample_weight is None else (sample_weight,)
    arguments = {name: x for name, x in locals().items() if name not in ("comm", "sample_weight")}
    with _mpi.joined(comm) as ranks, contextlib.ExitStack() as stack:
        call, file = Call(**arguments).placed(), None
        if checkpoint is not None and ranks.number == 0:
            file = stack.enter_context(_checkpoints.opened(checkpoint, checkpoint_every))
        try:
            return call.returned(_train(call, ranks, file))
        except Exception as error:
            if isinstance(carried := getattr(error, "run", None), Run):
                vars(error)["run"] = call.returned(carried)
            raise


def _train(call: Call, ranks: _mpi.Ranks, file: _checkpoints.Checkpoint | None) -> Run:
    saved = ranks.from_first(lambda: file.saved if file else None)
    setup = Setup(call, ranks.gather(_key(call, saved))[0], saved, ranks.count)
    params = setup.params
    if ranks.count > 1:
        _mpi.require_same_call(ranks, call, setup.origin)
        params = _mpi.common_params(ranks, params)
    run, make_loop = setup.start(params), functools.partial(Loop, setup)
    ranks.from_first(lambda: file.require_same_call(run, make_loop) if file else None)
    if saved:
        run, saved = _checkpoints.resumed(saved, run, call.patience), None
        if run.has_gone_back:
            return run
    loop = _mpi.SplitLoop(setup, run, ranks) if ranks.count > 1 else make_loop(run)
    progress = Progress(params, run, call.divergence_factor)
    try:
        if file:
            file.train(loop, progress, make_loop)
        else:
            for _ in loop.steps(progress):
                pass
    except DivergenceError as error:
        # One from another rank comes without a run.
        error.run = error.run or progress.snapshot()
        raise
    # After a callback's stop the file keeps the last step, from which to go on.
    progress.go_back_to_best()
    warn_if_unsettled(make_loop(run) if ranks.count > 1 else loop, progress, run.optimizer)
    return progress.snapshot()


def _key(call: Call, saved: Run | None) -> int:
    """A run that goes on keeps its key, and a fresh seed is drawn only once for a checkpoint."""
    if call.state is not None:
        return call.state.key
    return saved.state.key if saved and call.rng is None else _keys.key_of(call.rng)
