"""That all the ranks make the same run: the same call at the start, the same bits ever after."""

import json
from typing import Any

import numpy as np
from array_api_compat import is_array_api_obj

from ... import _tree
from ..._backend import Array, asarray_like
from ..._device import to_device
from ..._tree import Leaves, Tree
from .._call import Call
from .._encoding import encode
from .._fingerprints import fingerprint, in_order
from .._run import Origin
from ._ranks import Ranks


def _checksum(tree: Tree) -> int | None:
    arrays = {name: x for name, x in _tree.leaves_of(tree) if is_array_api_obj(x)}
    return fingerprint(in_order(arrays), is_thorough=True).whole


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
        "model": json.dumps(origin.model, default=_checksum),
        "data": origin.data,
        "params": origin.start,
        "state": state and (state.step, state.key, _checksum(state)),
        "rng": call.rng if is_seed and state is None else None,
        "optimizer": json.dumps(encode(call.optimizer, [origin.first_step]), default=_checksum),
        "batch_size": origin.batch_size,
        "sampling": origin.sampling,
        "epochs or steps": origin.last_step,
        "report_every": origin.report_every,
        "divergence_factor": float(call.divergence_factor),
        "augment": json.dumps(origin.augment),
        "patience": call.patience,
        "extras": origin.has_extras,
        "device or array library": origin.library,
    }
    require_same(ranks, own)


def differ(ranks: Ranks, tree: Tree) -> bool:
    """Whether any rank has other bits in its arrays."""
    return len(set(ranks.gather(_checksum(tree)))) > 1


def from_first_rank(ranks: Ranks, tree: Tree, like: Array) -> Tree:
    """Rank 0's version of a tree, on the device of ``like``."""
    sent = ranks.from_first(lambda: to_device(dict(_tree.leaves_of(tree)), "cpu"))
    if ranks.number == 0:
        return tree
    return _tree.unflatten(tree, _tree.map_arrays(lambda x: asarray_like(x, like), sent))


def common_params(ranks: Ranks, params: Leaves) -> Leaves:
    """Rank 0's, since those that a model makes from the data may be rounded differently."""
    like = next(iter(params.values()))
    return from_first_rank(ranks, params, like) if differ(ranks, params) else params
