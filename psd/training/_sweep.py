"""Choosing a step size on held-out data."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import _checks, _keys, _tree
from .._keys import Rng
from .._tree import Leaves, Tree
from ..models import Estimate
from ..optim import sgd
from ._divergence import DivergenceError
from ._fit import fit
from ._mpi import joined, require_same
from ._run import Run
from ._validation import reported_loss, require_loss

_KEPT_FOR_SCORING = "validation", "rng", "batch_size", "sample_weight", "device", "comm"


class Sweep(NamedTuple):
    """The result of `psd.sweep`.

    Attributes
    ----------
    step_size : float
        The one with the least validation loss.
    run : Run
        The run with that step size.
    losses : dict
        The validation loss by step size, in rising order; infinite where the run diverged.
    """

    step_size: float
    run: Run
    losses: dict[float, float]


def search(
    loss_of: Callable[[float], float], step_sizes: Iterable[float], extend: int
) -> dict[float, float]:
    """Each step size's loss, in rising order. The grid grows while an end of it is the best."""
    losses = {size: loss_of(size) for size in sorted(set(step_sizes))}
    for _ in range(extend if len(losses) > 1 else 0):
        sizes = sorted(losses)
        best = min(sizes, key=losses.__getitem__)
        if sizes[0] < best < sizes[-1]:
            break
        size = float(f"{best * best / sizes[1 if best == sizes[0] else -2]:.3g}")
        losses[size] = loss_of(size)
    return dict(sorted(losses.items()))


def sweep(
    model: Any,
    *data: Any,
    optimizer: Callable[[float], Any],
    step_sizes: Iterable[float],
    validation: Any,
    extend: int = 2,
    rng: Rng = 0,
    **options: Any,
) -> Sweep:
    """Train once for each step size, from the same start and batches, and keep the best run.

    Parameters
    ----------
    model, *data, rng, **options
        As for `fit`, but without ``checkpoint``.
    optimizer : function
        From a step size to an optimizer, such as `psd.optim.sgd` itself.
    step_sizes : positive numbers
    validation : array, tuple of arrays, or function
        Held-out data, never the test set; or a function from parameters to a loss, where lower is
        better. It is scored at the end of each run. An RBM's data is scored by minus its
        log-likelihood, which for a large model means annealing.
    extend : int
        While the best step size is the smallest or the largest, try up to this many more beyond it.

    Returns
    -------
    Sweep
        The best ``step_size``, its ``run``, and all the ``losses``.

    Raises
    ------
    DivergenceError
        If every run diverges.
    ValueError
        If the function's number is one for which higher is better, such as an accuracy: it rose as
        the training loss fell.

    Examples
    --------
    >>> def bowl(w, batch, rng):
    ...     return (4 * w * w).sum() / 2, 4 * w
    >>> result = psd.sweep(bowl, params=np.ones(1), steps=3, optimizer=psd.optim.sgd,
    ...                    step_sizes=[0.0625, 0.125], validation=lambda w: abs(w[0]))
    >>> result.step_size, result.losses
    (0.25, {0.0625: 0.421875, 0.125: 0.125, 0.25: 0.0, 0.5: 1.0})
    """
    comm = options.get("comm")
    with joined(comm) as ranks:
        sizes, extend = _checked_sizes(step_sizes), _checks.count("extend", extend, minimum=0)
        _check_setting(optimizer, validation, options)
        require_same(ranks, {"step_sizes": sorted(set(sizes)), "extend": extend})
        # A generator would give each run another start.
        seed = rng if isinstance(rng, int | np.integer) else ranks.gather(_keys.key_of(rng))[0]
    if callable(validation):
        validation = _refusing_likelihoods(validation)
    options = {"report_every": 2**62, "validation": validation, "rng": seed} | options
    # The least training loss so far, with that run's parameters.
    most_learned: list[tuple[float, Tree]] = []
    best: list[tuple[float, float, Run]] = []
    failures: list[DivergenceError] = []

    def run_at(params: Tree, **changes: Any) -> Run:
        """A step that does not move, and always has the same batch."""
        still = {"optimizer": sgd(0), "steps": 1, "params": params, "progress": False}
        kept = {name: x for name, x in options.items() if name in _KEPT_FOR_SCORING}
        return fit(model, *data, **kept | still | changes)

    def score(point: Leaves) -> float:
        return reported_loss(run_at(_tree.unflatten(start.params, point)).history)[0]

    def loss_of(size: float) -> float:
        with joined(comm):
            chosen = optimizer(size)
        try:
            run = fit(model, *data, optimizer=chosen, **options)
        except DivergenceError as error:
            failures[:] = [error]
            return math.inf
        loss = math.inf if math.isnan(last := reported_loss(run.history)[-1]) else last
        if "validation_loss" not in run.history:
            training_loss = run_at(run.params, validation=None).history["loss"][0]
            if not most_learned or training_loss < most_learned[0][0]:
                most_learned[:] = [(training_loss, run.params)]
        if not best or loss < best[0][0]:
            best[:] = [(loss, size, run)]
        return loss

    losses = search(loss_of, sizes, extend)
    if not best:
        raise failures[0]
    for training_loss, params in most_learned:
        if training_loss < (start := run_at(options.get("params"))).history["loss"][0]:
            way = (_tree.flatten("params", tree) for tree in (start.params, params))
            require_loss(score, *way)
    return Sweep(*best[0][1:], losses)


def _refusing_likelihoods(validation: Callable[[Tree], Any]) -> Callable[[Tree], Any]:
    def checked(params: Tree) -> Any:
        result = validation(params)
        if isinstance(result.get("loss") if isinstance(result, Mapping) else result, Estimate):
            raise ValueError(
                "validation must return a loss, where lower is better, but it returned a "
                "log-likelihood. Return minus its value, or give the held-out rows themselves"
            )
        return result

    return checked


def _checked_sizes(step_sizes: Iterable[float]) -> list[float]:
    if not np.iterable(step_sizes):
        raise TypeError(f"step_sizes must be a list of numbers, not {step_sizes!r}")
    sizes = [_checks.number("step_sizes", size, minimum=1e-300) for size in step_sizes]
    if not sizes:
        raise ValueError("step_sizes is empty")
    return sizes


def _check_setting(optimizer: Any, validation: Any, options: dict[str, Any]) -> None:
    if not callable(optimizer):
        raise TypeError(f"optimizer must be a function of the step size, not {optimizer!r}")
    if validation is None:
        raise TypeError("sweep needs validation: held-out data, or a function to a loss")
    if options.get("checkpoint") is not None:
        raise TypeError("sweep takes no checkpoint: a file holds one run. Use psd.save on the best")
