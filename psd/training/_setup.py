"""From a call of `psd.fit` to its loop, and the run from which that starts."""

import functools
import math
from collections.abc import Mapping
from dataclasses import replace

from .. import _checks, _keys, _tree
from .._backend import Array, asarray_like, foreign_library, is_numpy, namespace, require_same_place
from .._device import map_arrays
from .._tree import Leaves
from ..models import Model
from ..optim import Optimizer
from ..optim._optimizer import Rule, bridged_rules, require_state
from ..optim._steepest import has_stopped
from ._batches import Batches
from ._call import Call
from ._checkpoints import Checkpoint
from ._course import Course
from ._defaults import default_batch_size, default_moves, default_optimizer
from ._encoding import encode
from ._fingerprints import fingerprint, in_order
from ._loop import Loop
from ._mpi import Ranks, Split, common_params, require_same_call, sharing_cores
from ._objectives import FunctionModel, as_model, starting_params, validator
from ._run import Origin, Run, RunState
from ._scales import measured_scales

_DEFAULT_EPOCHS = 10
# Independent streams of a run's random numbers.
_PARAMS, _BATCHES, _NOISE = range(3)


def train(call: Call, ranks: Ranks) -> Run:
    """Check the call and carry it out, as one of these ranks."""
    factor, call = _checked_factor(call.divergence_factor), call.placed()
    keeper, model = ranks.from_first(lambda: _checkpoint(call)), as_model(call.model, call.params)
    key = ranks.gather(_key(call, keeper))[0]
    batches = _batches(call, model, model._checked_data(*call.data), key)
    run = start = _start(call, model, batches, key, ranks, keeper is not None or ranks.count > 1)
    loop = _loop(call, model, batches, start, ranks)
    if keeper:
        loop, run = _kept(call, loop, start, keeper)
    loop = _in_parts(loop, run, ranks.count)
    try:
        with sharing_cores(ranks):
            return call.returned(loop.run(Course(_leaves(start), run, factor)))
    except Exception as error:
        if isinstance(carried := getattr(error, "run", None), Run):
            vars(error)["run"] = call.returned(carried)
        raise


def _start(
    call: Call, model: Model, batches: Batches, key: int, ranks: Ranks, is_thorough: bool
) -> Run:
    """The run before this call's first step, the same on every rank."""
    data, optimizer = batches.data, call.optimizer
    template = starting_params(model, call.params, _keys.derive(key, _PARAMS), data)
    leaves = model._checked_params(template)
    first = next(iter(leaves.values()))
    require_same_place({"params": first} | {f"data[{i}]": x for i, x in enumerate(data)})
    origin = _origin(call, batches, leaves, is_thorough)._replace(ranks=ranks.count)
    if ranks.count > 1:
        require_same_call(ranks, call, origin)
        leaves = common_params(ranks, leaves)
    scales = call.state.scales if call.state else None
    if optimizer is None:
        optimizer, scales = ranks.from_first(
            lambda: _default(model, leaves, batches, origin, key, scales)
        )
    state = _beside(first, call.state) if call.state else RunState(optimizer.init(leaves), key)
    state = state._replace(scales=scales)
    start = Run(_tree.unflatten(template, leaves), state, optimizer, {}, origin)
    _require_fitting_state(start, origin)
    return start


def _beside(param: Array, state: RunState) -> RunState:
    """A state of NumPy's arrays, as `psd.load` gives, serves PyTorch's and JAX's parameters."""
    if not foreign_library(param):
        return state
    return map_arrays(lambda x: asarray_like(x, param) if is_numpy(x) else x, state)


def _default(
    model: Model,
    params: Leaves,
    batches: Batches,
    origin: Origin,
    key: int,
    scales: dict[str, float] | None,
) -> tuple[Optimizer, dict[str, float] | None]:
    """The default optimizer and its scales. A run that goes on keeps those that it began with."""
    setting = model, params, batches.data, origin.last_step, min(batches.size, batches.rows)
    if scales is None and isinstance(model, FunctionModel):
        step = origin.first_step
        batch, noise = batches.at(step), _keys.derive(key, _NOISE, step)
        scales = measured_scales(model, params, batch, noise, default_moves(*setting))
    return default_optimizer(*setting, scales), scales


def _loop(call: Call, model: Model, batches: Batches, start: Run, ranks: Ranks) -> Loop:
    assert start.origin is not None
    return Loop(
        model=model,
        rules=_rules(call, start),
        batches=batches,
        template=start.params,
        noise_key=_keys.derive(start.state.key, _NOISE),
        extras=call.extras,
        validate=validator(model, call.validation, start.params),
        callbacks=call.callbacks,
        report_every=start.origin.report_every,
        last_step=start.origin.last_step,
        progress=call.progress if ranks.number == 0 else False,
        checkpoint=None,
        ranks=ranks,
    )


def _kept(call: Call, loop: Loop, start: Run, keeper: Checkpoint) -> tuple[Loop, Run]:
    """The loop that saves, on rank 0, and the run that it goes on from."""
    run = keeper.resume(start, functools.partial(_replay, call, loop, start))
    if saves := loop.ranks.number == 0:
        keeper.begin(run)
    # The default optimizer is now the file's, which another release may have chosen.
    return replace(loop, rules=_rules(call, run), checkpoint=keeper if saves else None), run


def _in_parts(loop: Loop, run: Run, parts: int) -> Loop:
    """The loop that goes on from a run with each batch in so many parts."""
    if parts == loop.ranks.count == 1:
        return loop
    split = Split(loop.model, loop.batches, loop.ranks, parts, _leaves(run), run.state)
    return replace(loop, split=split)


def _origin(call: Call, batches: Batches, params: Leaves, is_thorough: bool) -> Origin:
    first_step = call.state.step if call.state else 0
    last_step = first_step + _checked_length(call.epochs, call.steps, batches)
    report_every = batches.per_epoch if call.report_every is None else call.report_every
    return Origin(
        model=encode(call.model),
        report_every=_checks.count("report_every", report_every),
        data=fingerprint(batches.data, is_thorough),
        start=None if call.params is None else fingerprint(in_order(params), is_thorough),
        first_step=first_step,
        last_step=last_step,
        batch_size=None if batches.is_full else batches.size,
        sampling=call.sampling,
        has_default_optimizer=call.optimizer is None,
        has_extras=call.extras is not None,
        library=namespace(next(iter(params.values()))).__name__.rpartition(".")[2],
    )


def _replay(call: Call, loop: Loop, start: Run, saved: Run) -> Run:
    """The steps with which a saved run opened, taken unseen with this call's code."""
    assert saved.origin is not None
    if call.optimizer is None:
        # The run will go on with the file's, whatever the default is now.
        fresh = start.state._replace(optimizer=saved.optimizer.init(start.params))
        start = replace(
            start, optimizer=saved.optimizer, state=start.state if call.state else fresh
        )
    loop = _in_parts(replace(loop, rules=_rules(call, start)), start, saved.origin.ranks)
    steps = len(saved.bookmark.opening)
    quiet = replace(loop, validate=lambda params: {}, callbacks=(), progress=False)
    course = Course(_leaves(start), start, math.inf)
    return replace(quiet, last_step=start.state.step + steps).run(course)


def _leaves(run: Run) -> Leaves:
    return _tree.flatten("params", run.params)


def _checkpoint(call: Call) -> Checkpoint | None:
    if call.checkpoint is None and call.checkpoint_every is not None:
        raise TypeError("checkpoint_every= needs checkpoint=, the path to save to")
    return None if call.checkpoint is None else Checkpoint(call.checkpoint, call.checkpoint_every)


def _key(call: Call, checkpoint: Checkpoint | None) -> int:
    state = call.state
    if state is None and call.rng is None and checkpoint and checkpoint.saved:
        state = checkpoint.saved.state
    return _keys.key_of(call.rng) if state is None else state.key


def _batches(call: Call, model: Model, data: tuple[Array, ...], key: int) -> Batches:
    if isinstance(size := call.batch_size, str):
        _checks.choice("batch_size", size, ["auto"])
        size = default_batch_size(model, data)
    return Batches(data, size, call.sampling, _keys.derive(key, _BATCHES))


def _rules(call: Call, run: Run) -> Mapping[str, Rule]:
    rules = run.optimizer.checked_rules(_leaves(run))
    return bridged_rules(rules, call.bridge) if call.bridge else rules


def _require_fitting_state(start: Run, origin: Origin) -> None:
    params, step = _leaves(start), start.state.step
    rules = start.optimizer.checked_rules(params)
    require_state(rules, params, start.state.optimizer)
    if step and not origin.has_extras and has_stopped(rules, step, origin.last_step - 1):
        raise ValueError(
            f"the optimizer's step size has fallen to 0 by step {step}, so nothing would "
            "move; give one with a longer schedule, or none"
        )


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
