"""A run on several MPI ranks: how they communicate, split a batch and stay identical."""

from ._agreement import common_params, require_same, require_same_call
from ._ranks import Ranks, joined
from ._split_loop import SplitLoop

__all__ = ["Ranks", "SplitLoop", "common_params", "joined", "require_same", "require_same_call"]
