"""Whether a call of `psd.fit` is the one that a saved run began, and where it then goes on."""

import bisect
import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from array_api_compat import is_array_api_obj

from ... import _tree
from ..._backend import Array, asarray_like, detached, namespace, to_numpy
from ..._tree import Leaves, Tree
from .._encoding import differences, encode, has_code
from .._fingerprints import Fingerprint, fingerprint, in_order
from .._loop import Loop
from .._run import Best, Origin, Run, RunState, reports_since
from ._storage import changes_of_method

MakeLoop = Callable[[Run], Loop]

# At a minimum a gradient is rounding noise, so the trial step starts a little way from there.
_TRIAL_SCALE = 0.9
_BY_HAND = "(to go on from it all the same, give fit the params and state of psd.load(path))"


def changes(saved: Run, start: Run, make_loop: MakeLoop) -> Iterator[str]:
    """Each reason why going on from ``saved`` would not give the run that begins at ``start``."""
    if saved.origin is None or start.origin is None:
        yield f"no record of its model and data {_BY_HAND}"
        return
    then, now, is_sequel = saved.origin, start.origin, _is_sequel(saved, start)
    yield from changes_of_method(saved, start, by_name=is_sequel)
    yield from _changes_of_input(then, now)
    if saved.state.key != start.state.key:
        yield "another seed (rng=None takes the file's)"
    if is_sequel:
        return
    if then.first_step != now.first_step or not _match(then.start, now.start):
        yield f"other starting parameters {_BY_HAND}"
    if saved.state.step > now.last_step:
        yield f"{saved.state.step} steps, more than the {now.last_step} that this call asks for"
    if "optimizer" in now.defaults and then.last_step != now.last_step:
        yield (
            f"another length, {then.last_step} steps and not {now.last_step}, on which the default "
            f"optimizer's schedule depends {_BY_HAND}"
        )
    run = resumed(saved, start)
    try:
        make_loop(run) if _runs_code(run) else trial_step(make_loop, run)
    # No user's code has run, so the file is at fault, in any of a dozen ways.
    except Exception as error:
        yield f"a state that does not suit this model and optimizer: {error}"
        return
    if needs_trial(run) and not _computes_alike(make_loop, saved, run, start):
        yield (
            "a different model or optimizer: your own code gives other numbers. It has changed, "
            "it remembers something outside its state, or it draws random numbers that are not "
            f"from its rng {_BY_HAND}"
        )


def _changes_of_input(then: Origin, now: Origin) -> Iterator[str]:
    if then.data.shapes != now.data.shapes:
        yield f"other data, of shapes {then.data.shapes} and not {now.data.shapes}"
    if not then.data.matches(now.data):
        yield "other data: the shapes are the same, but not the values, their order or dtype"
    for name in "batch_size", "sampling":
        if getattr(then, name) != getattr(now, name):
            yield f"{name}={getattr(then, name)!r}, not {getattr(now, name)!r}"
    if then.has_extras != now.has_extras:
        yield "extras, which this call lacks" if then.has_extras else "no extras"
    for change in differences("augment", then.augment, now.augment, by_name=False):
        yield f"other augmentation: {change}"


def _match(one: Fingerprint | None, other: Fingerprint | None) -> bool:
    return one.matches(other) if one and other else one is other


def _is_sequel(saved: Run, start: Run) -> bool:
    """Whether the call was given the very parameters and state with which the file ends."""
    if not (saved.origin and start.origin and start.state.step == saved.state.step > 0):
        return False
    end = fingerprint(in_order(_tree.flatten("params", saved.params)), is_thorough=True)
    return _match(end, start.origin.start)


def _runs_code(run: Run) -> bool:
    assert run.origin is not None
    parts = [run.origin.model, run.origin.augment, encode(run.optimizer)]
    return run.origin.has_extras or has_code(parts)


def needs_trial(run: Run) -> bool:
    """Whether any of a run's steps came from a user's code, which no file can hold."""
    return run.origin is not None and run.state.step > run.origin.first_step and _runs_code(run)


def _copy(x: Array) -> Array:
    return namespace(x).asarray(detached(x), copy=True)


def _summary(x: Array, is_signed: bool) -> float:
    """A positive number that changes with an array's size, and if asked with its direction."""
    entries = to_numpy(detached(x)).astype(float).ravel()
    size = math.sqrt(np.mean(entries**2)) if entries.size else 0.0
    if not (is_signed and size):
        return size
    waves = np.cos(1 + 2.4 * np.arange(entries.size))
    return 4 * size + float(np.sum(entries * waves)) / math.sqrt(entries.size)


def trial_step(make_loop: MakeLoop, run: Run) -> list[float | None]:
    """One step near a run's end, as a few numbers: for its loss, gradient, move and new state."""
    leaves = _tree.flatten("params", run.params).items()
    params = {name: namespace(x).asarray(_TRIAL_SCALE * x) for name, x in leaves}
    # Copies, so that code which works in place does not disturb the run.
    loop = make_loop(replace(run, optimizer=copy.deepcopy(run.optimizer)))
    with np.errstate(all="ignore"):
        moved, state, loss, grads, _ = loop.step(*_tree.map_arrays(_copy, (params, run.state)))
        moves = [moved[name] - params[name] for name in params]
        numbers = [loss, *(sum(_summary(x, True) for x in xs) for xs in (grads.values(), moves))]
        # Singular vectors have no sign of their own, and those of a sketch depend on rounding.
        for name, x in sorted(_tree.leaves_of(state), key=lambda pair: pair[0]):
            if is_array_api_obj(x) and not name.endswith("sketch"):
                numbers.append(_summary(x, False))
    return [float(x) if x is not None and math.isfinite(x) else None for x in numbers]


def _computes_alike(make_loop: MakeLoop, saved: Run, run: Run, start: Run) -> bool:
    """Code is known by what it does, so it may be renamed, mended or run by another Python."""
    assert saved.origin is not None
    assert start.origin is not None
    params, before = _tree.flatten("params", start.params), saved.loop_state.trial
    if before is not None:
        again = trial_step(make_loop, run)
    elif saved.origin.start and saved.origin.ranks == 1:
        # `save` has no code to try. But the first loss can be had again from the given start.
        loss = make_loop(run).gradient(params, start.state)[0]
        before, again = [saved.loop_state.first_loss], [None if loss is None else float(loss)]
    else:
        return True
    # Another processor may round differently, and another back end has other kernels too.
    power = 1 / 2 if saved.origin.library == start.origin.library else 1 / 3
    tolerance = max(float(namespace(x).finfo(x.dtype).eps) for x in params.values()) ** power
    return len(before) == len(again) and all(
        a is None or (b is not None and math.isclose(a, b, rel_tol=tolerance))
        for a, b in zip(before, again, strict=True)
    )


def resumed(saved: Run, start: Run, patience: int | None = None) -> Run:
    """The saved run in the structure and on the device of ``start``, ready for its call."""
    assert saved.origin is not None
    assert start.origin is not None
    is_sequel, best = _is_sequel(saved, start), saved.loop_state.best if patience else None
    reached = max([saved.state.step, *saved.history.get("step", [])[-1:]])
    is_over = reached >= start.origin.last_step and (best is not None or not saved.has_gone_back)
    if patience and best:
        is_over |= reports_since(best, saved.history) >= patience
    run = saved if is_over and not is_sequel else _ready_to_go_on(saved, saved.origin)
    like = next(iter(_tree.flatten("params", start.params).values()))

    def placed(params: Tree, state: RunState) -> tuple[Leaves, RunState]:
        arrays = _tree.flatten("params", params), state
        params, state = _tree.map_arrays(lambda x: asarray_like(x, like), arrays)
        own = _tree.retyped(state.optimizer, start.state.optimizer)
        return params, state._replace(optimizer=own)

    loop_state = run.loop_state._replace(best=best and Best(best.loss, *placed(*best[1:])))
    if is_sequel:
        loop_state = loop_state._replace(first_loss=None, awaits_callbacks=False)
        return replace(start, history=run.history, loop_state=loop_state)
    params, state = placed(run.params, run.state)
    # The default goes on as the file has it, since another release may have chosen it.
    is_files = "optimizer" in start.origin.defaults and not has_code(encode(run.optimizer))
    return replace(
        run,
        params=_tree.unflatten(start.params, params),
        state=state,
        optimizer=run.optimizer if is_files else start.optimizer,
        origin=start.origin._replace(ranks=saved.origin.ranks),
        loop_state=loop_state,
    )


def _ready_to_go_on(run: Run, then: Origin) -> Run:
    """Without the reports past its step, and one that it made only because it ended there."""
    steps, step = run.history.get("step", []), run.state.step
    is_extra = step == then.last_step and step % then.report_every != 0
    if (kept := bisect.bisect(steps, step - is_extra)) == len(steps):
        return run
    history = {name: column[:kept] for name, column in run.history.items()}
    return replace(run, history=history, loop_state=run.loop_state._replace(awaits_callbacks=False))
