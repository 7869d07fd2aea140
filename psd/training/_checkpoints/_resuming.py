"""Whether a call of `psd.fit` is the one that a saved run began, and where it then goes on."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ... import _tree
from ..._backend import asarray_like, namespace
from ...optim import State
from ...optim._optimizer import require_state
from .._divergence import OPENING_STEPS, DivergenceError
from .._encoding import encode, has_code
from .._fingerprints import Fingerprint, fingerprint, in_order
from .._run import Origin, Run
from ._storage import changes_of_method

# Takes a saved run's first steps again.
Replay = Callable[[Run], Run]

_BY_HAND = "(to go on from it all the same, give fit the params and state of psd.load(path))"


def changes(saved: Run, start: Run, replay: Replay) -> Iterator[str]:
    """Each reason why going on from ``saved`` would not give the run that begins at ``start``."""
    if saved.origin is None or start.origin is None:
        yield f"no record of its model and data {_BY_HAND}"
        return
    then, now, is_sequel = saved.origin, start.origin, _is_sequel(saved, start)
    yield from changes_of_method(saved, start, by_name=is_sequel)
    if not now.has_default_optimizer:
        yield from _changes_of_slots(saved, start)
    yield from changes_of_input(saved, start)
    if is_sequel:
        return
    if then.first_step != now.first_step or not _match(then.start, now.start):
        yield f"other starting parameters {_BY_HAND}"
    if saved.state.step > now.last_step:
        yield f"{saved.state.step} steps, more than the {now.last_step} that this call asks for"
    if now.has_default_optimizer and then.last_step != now.last_step:
        yield (
            f"another length, {then.last_step} steps and not {now.last_step}, on which the default "
            f"optimizer's schedule depends {_BY_HAND}"
        )
    runs_code = now.has_extras or has_code([now.model, encode(start.optimizer)])
    if runs_code and not _opens_alike(saved, start, replay):
        yield (
            "a different model or optimizer: your own code gives other numbers in the first steps. "
            f"It has changed, or it draws random numbers that are not from its rng {_BY_HAND}"
        )


def changes_of_input(saved: Run, run: Run) -> Iterator[str]:
    """How the data, the batches and the random numbers differ."""
    if (then := saved.origin) and (now := run.origin):
        if then.data.shapes != now.data.shapes:
            yield f"other data, of shapes {then.data.shapes} and not {now.data.shapes}"
        if not then.data.matches(now.data):
            yield "other data: the shapes are the same, but not the values, their order or dtype"
        for name in "batch_size", "sampling":
            if getattr(then, name) != getattr(now, name):
                yield f"{name}={getattr(then, name)!r}, not {getattr(now, name)!r}"
        if then.has_extras != now.has_extras:
            yield "extras, which this call lacks" if then.has_extras else "no extras"
    if saved.state.key != run.state.key:
        yield "another seed (rng=None takes the file's)"


def _changes_of_slots(saved: Run, start: Run) -> Iterator[str]:
    """A user's geometry or optimizer may have come to keep other ones."""
    leaves = _tree.flatten("params", saved.params)
    try:
        require_state(start.optimizer.checked_rules(leaves), leaves, saved.state.optimizer)
    except (TypeError, ValueError) as error:
        yield f"a different optimizer: {error}"


def _match(one: Fingerprint | None, other: Fingerprint | None) -> bool:
    return one.matches(other) if one and other else one is other


def _is_sequel(saved: Run, start: Run) -> bool:
    """Whether the call was given the very parameters and state with which the file ends."""
    if not (saved.origin and start.origin and start.state.step == saved.state.step > 0):
        return False
    end = fingerprint(in_order(_tree.flatten("params", saved.params)), is_thorough=True)
    return _match(end, start.origin.start)


def _opens_alike(saved: Run, start: Run, replay: Replay) -> bool:
    """Code is known by what it does, so it may be renamed, mended or run by another Python."""
    assert saved.origin is not None
    assert start.origin is not None
    if not saved.bookmark.opening:
        return True
    try:
        repeated = replay(saved)
    except DivergenceError:
        return False
    leaves = _tree.flatten("params", start.params).values()
    # Another processor may round differently, and another back end has other kernels too.
    power = 2 / 3 if saved.origin.library == start.origin.library else 1 / 3
    tolerance = max(float(namespace(x).finfo(x.dtype).eps) for x in leaves) ** power
    again, before = (np.array(run.bookmark.opening, float) for run in (repeated, saved))
    # A loss may pass through 0, so each column has the scale of its largest entry.
    scale = np.nan_to_num(np.abs(before)).max(axis=0)
    return bool(np.isclose(again, before, rtol=0, atol=tolerance * scale, equal_nan=True).all())


def resumed(saved: Run, start: Run) -> Run:
    """The saved run in the structure and on the device of ``start``, ready for its call."""
    assert saved.origin is not None
    assert start.origin is not None
    goes_on = saved.state.step < start.origin.last_step
    run = _without_last_report(saved, saved.origin) if goes_on else saved
    if _is_sequel(saved, start):
        bookmark = run.bookmark._replace(opening=(), awaits_callbacks=False)
        return replace(start, history=run.history, bookmark=bookmark)
    if goes_on and saved.origin.ranks != start.origin.ranks and _is_in_opening(saved):
        # A user's noise depends on the split, and the opening must have one, to be repeated.
        return start
    like, leaves = _tree.flatten("params", start.params), _tree.flatten("params", run.params)

    def placed(array: Any) -> Any:
        return None if array is None else asarray_like(array, next(iter(like.values())))

    slots = {
        name: {slot: placed(x) for slot, x in run.state.optimizer.slots[name].items()}
        for name in like
    }
    state = run.state._replace(
        optimizer=State(run.state.step, slots), chains=placed(run.state.chains)
    )
    return replace(
        run,
        params=_tree.unflatten(start.params, {name: placed(leaves[name]) for name in like}),
        state=state,
        optimizer=run.optimizer if start.origin.has_default_optimizer else start.optimizer,
        origin=start.origin._replace(ranks=saved.origin.ranks),
    )


def _is_in_opening(run: Run) -> bool:
    return len(run.bookmark.opening) < OPENING_STEPS


def _without_last_report(run: Run, then: Origin) -> Run:
    """A report that was made only because the run ended there is not one of a longer run's."""
    if (
        run.history.get("step", [])[-1:] != [then.last_step]
        or then.last_step % then.report_every == 0
    ):
        return run
    history = {name: column[:-1] for name, column in run.history.items()}
    return replace(run, history=history, bookmark=run.bookmark._replace(awaits_callbacks=False))
