"""Many parameters as one vector, for the methods that see them all together."""

import itertools
import math

from .._backend import Array, cast, detached, namespace, zeros_like
from .._tree import Leaves


class Packing:
    """Arrays like ``leaves``, each flattened by rows and joined in order, in their widest dtype."""

    def __init__(self, leaves: Leaves) -> None:
        self.leaves, self.xp = leaves, namespace(next(iter(leaves.values())))
        self.dtype = self.xp.result_type(*leaves.values())
        ends = itertools.accumulate((math.prod(x.shape) for x in leaves.values()), initial=0)
        self.spans = dict(
            zip(leaves, itertools.starmap(slice, itertools.pairwise(ends)), strict=True)
        )

    def pack(self, arrays: Leaves) -> Array:
        """One vector, with zeros for the arrays that are absent."""
        parts = [
            detached(arrays[name]) if name in arrays else zeros_like(like, like.shape)
            for name, like in self.leaves.items()
        ]
        return self.xp.concat([self.xp.reshape(cast(x, self.dtype), (-1,)) for x in parts])

    def unpack(self, x: Array) -> Leaves:
        """A vector in the shapes and dtypes of the leaves."""
        return {
            name: cast(self.xp.reshape(x[self.spans[name]], like.shape), like.dtype)
            for name, like in self.leaves.items()
        }

    def free_entries(self, grads: Leaves) -> Array | None:
        """1 for the entries that have a gradient and 0 for the others, or None if all have one."""
        if len(grads) == len(self.leaves):
            return None
        return self.pack({name: self.xp.ones_like(x) for name, x in grads.items()})
