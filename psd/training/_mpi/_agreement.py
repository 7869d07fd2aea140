"""That all the ranks make the same run: the same call at the start, the same bits ever after."""

import json
from typing import Any

import numpy as np

from ..._backend import asarray_like
from ..._device import map_arrays, to_device
from ..._tree import Leaves
from .._call import Call
from .._course import Course
from .._encoding import encode
from .._fingerprints import fingerprint, in_order
from .._run import Origin, RunState
from ._ranks import Ranks


def _checksum(params: Leaves) -> int | None:
    return fingerprint(in_order(params), is_thorough=True).whole


def _arrays_of(state: RunState) -> Leaves:
    slots = state.optimizer.slots
    arrays = {f"{name}/{slot}": x for name in slots for slot, x in slots[name].items()}
    return arrays if state.chains is None else arrays | {"chains": state.chains}


def _text(description: Any) -> str:
    return json.dumps(description, default=lambda array: _checksum({"": array}))


def require_same(ranks: Ranks, arguments: dict[str, Any]) -> None:
    """Refuse the first of these in which any rank differs."""
    calls = ranks.gather(arguments)
    for name in arguments:
        if odd := [rank for rank, call in enumerate(calls) if call[name] != calls[0][name]]:
            raise ValueError(
                f"rank {odd[0]} and rank 0 differ in their {name}. Every rank must make the same "
                "call, with all of the data: it takes its own rows of each batch"
            )


def require_same_call(ranks: Ranks, call: Call, origin: Origin) -> None:
    """Refuse ranks that were given different arguments, where those affect the steps."""
    state, is_seed = call.state, isinstance(call.rng, int | np.integer)
    own = {
        "model": _text(origin.model),
        "data": origin.data,
        "params": origin.start,
        "state": state and (state.step, state.key, _checksum(_arrays_of(state))),
        "rng": call.rng if is_seed and state is None else None,
        "optimizer": _text(encode(call.optimizer, [origin.first_step])),
        "batch_size": origin.batch_size,
        "sampling": origin.sampling,
        "epochs or steps": origin.last_step,
        "report_every": origin.report_every,
        "divergence_factor": float(call.divergence_factor),
        "extras": origin.has_extras,
        "device or array library": origin.library,
    }
    require_same(ranks, own)


def _differ(ranks: Ranks, arrays: Leaves) -> bool:
    return len(set(ranks.gather(_checksum(arrays)))) > 1


def _firsts(ranks: Ranks, arrays: dict[str, Any], like: Leaves) -> dict[str, Any]:
    """Rank 0's arrays in the place of these, on the device of ``like``."""
    sent, place = ranks.from_first(lambda: to_device(arrays, "cpu")), next(iter(like.values()))
    if ranks.number == 0:
        return arrays
    return {name: map_arrays(lambda x: asarray_like(x, place), sent[name]) for name in arrays}


def common_params(ranks: Ranks, params: Leaves) -> Leaves:
    """Rank 0's, since those that a model makes from the data may be rounded differently."""
    return _firsts(ranks, params, params) if _differ(ranks, params) else params


class Lockstep:
    """Keeps the ranks' parameters identical.

    They get the same gradients, so on like machines there is nothing to do. Other processors may
    round a step differently, and a user's code may be random. So checksums are compared now and
    then, and from the first difference on, rank 0 sends its parameters after every step.
    """

    def __init__(self, ranks: Ranks, first_step: int) -> None:
        self._ranks, self._first_step, self._drifts = ranks, first_step, False

    def follow(self, course: Course, reports: bool) -> None:
        """After each step, once it is known to be sound."""
        (params, state), ranks = course.sound, self._ranks
        if not self._drifts and (reports or (state.step - self._first_step).bit_count() == 1):
            self._drifts = _differ(ranks, params)
        if self._drifts:
            params = _firsts(ranks, params, params)
        if reports:
            state = state._replace(seconds=ranks.gather(state.seconds)[0])
        course.adopt(params, state)

    def finish(self, course: Course) -> None:
        """After the last step. The optimizer's slots can differ while the parameters do not."""
        params, state = course.sound
        if _differ(self._ranks, _arrays_of(state)):
            slots = _firsts(self._ranks, state.optimizer.slots, params)
            course.adopt(params, state._replace(optimizer=state.optimizer._replace(slots=slots)))
