"""A preconditioner with one factor for a matrix's rows and one for its columns."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .. import _checks
from .._backend import Array, reshaped
from .._kernels import History
from .._kernels.kronecker import Averaging, Full, Layout, LowRank, outer, whiten
from .._kinds import storable
from .._tree import Leaves
from ._geometries import matrix_shape
from ._parts import Part, checked
from ._state import Shapes

# After the first steps, the factors take in a gradient and renew a root at these intervals.
_FIRST_STEPS, _STEPS_PER_TERM, _STEPS_PER_ROOT = 8, 3, 12
# A momentum that neither decays nor takes in the gradient.
_AS_IT_IS = History(momentum_decay=1.0, from_momentum=1.0, gradient_scale=0.0)


@functools.lru_cache(maxsize=1024)
def _layout(shape: tuple[int, ...], rank: int, max_side: int) -> Layout:
    """The shorter side's factor, which in a square is that of the inputs, and then the other's."""
    shape = (1, *matrix_shape(shape))[-2:]
    axis, short, long = int(shape[1] <= shape[0]), min(shape), max(shape)
    # These limits keep the state within four times the matrix. A small one's vectors count too.
    rank = min(rank, short, long // 3 if long > 20 else (long + 3) // 5)
    first = LowRank(axis, short, min(rank, short // 2)) if short > max_side else Full(axis, short)
    return Layout(shape, [first, LowRank(1 - axis, long, rank)] if rank else [first])


@storable("kronecker")
@dataclass(frozen=True)
class Kronecker(Part):
    """Undo the covariances ``L`` of a gradient's rows and ``R`` of its columns.

    The shorter side gets a full factor. The longer one keeps the size of each row and a few leading
    eigenvectors, so its cost grows only in proportion to its length. For a tall matrix, with ``~``
    for a running average of terms that are each scaled to the same total::

        r ~ the sum of G * G over each row
        P = sqrt(sqrt(r / max(r)) + 0.03)
        H = G / P²
        L ~ H R⁻¹ H.T        R ~ H.T L⁻¹ H
        D = geometry(L^(-1/2) (M / P) R^(-1/2)) / P

    Each factor is measured after the other is undone, as in KL-Shampoo (Lin et al. 2025). After the
    first 8 steps they take in every third gradient, and the full one's inverse root is renewed
    every 12 steps. A row or column of ``D`` fades to 0 between 12 and 24 steps after its gradient
    has vanished. A vector counts as a matrix of one row.

    Parameters
    ----------
    decay : float in [0, 1)
        Of the running averages, for each step.
    rank : int
        The most eigenvectors that a factor of low rank keeps.
    max_side : int
        If even the shorter side is longer than this, both factors are of low rank.
    """

    decay: float = 0.9
    rank: int = 64
    max_side: int = 4096

    def __post_init__(self) -> None:
        _checks.store(
            self,
            decay=_checks.number("decay", self.decay, below=1),
            rank=_checks.count("rank", self.rank),
            max_side=_checks.count("max_side", self.max_side),
        )

    def _layout(self, shape: tuple[int, ...]) -> Layout:
        return _layout(shape, self.rank, self.max_side)

    def _slot_shapes(self, shape: tuple[int, ...]) -> Shapes:
        return dict(self._layout(shape).slot_shapes)

    def _averaging(self, step: int) -> Averaging:
        steps = 1 if step < _FIRST_STEPS else _STEPS_PER_TERM
        gain = 0.0 if step % steps else (1 - self.decay**steps) / (1 - self.decay ** (step + 1))
        renews_root = step % _STEPS_PER_ROOT == 0 or step in (1, 3, _FIRST_STEPS - 1)
        return Averaging(step, self.decay, gain, renews_root)

    @checked
    def wrap(
        self, x: Array, slots: Leaves, step: int, gradient: Array, geometry: Callable[..., Array]
    ) -> tuple[Array, Leaves]:
        """Enter a gradient into the factors, and take the geometry's direction under them.

        Parameters
        ----------
        x : array of shape (n,) or (m, n)
            The momentum, or the gradient if there is none.
        slots : dict of arrays
            From `init` or the last call.
        step : int
            How many gradients came before this one.
        gradient : array of the shape of ``x``
        geometry : function
            From an array of that shape to its steepest direction.

        Returns
        -------
        array, dict of arrays
            The direction ``D``, and the new slots.
        """
        layout, slots = self._layout(x.shape), slots | {"momentum": x}
        with np.errstate(all="ignore"):
            [(x, after, _)] = whiten(
                [gradient], [slots], [layout], self._averaging(step), _AS_IT_IS
            )
        del slots["momentum"]
        return geometry(x) * reshaped(outer(after, layout.shape[0]), x.shape), slots
