"""A run on several ranks: how they meet, split a batch, share cores and stay identical."""

from ._agreement import Lockstep, common_params, require_same, require_same_call
from ._ranks import Ranks, joined
from ._splitting import Split
from ._threads import sharing_cores

__all__ = [
    "Lockstep",
    "Ranks",
    "Split",
    "common_params",
    "joined",
    "require_same",
    "require_same_call",
    "sharing_cores",
]
